"""A program for classic Apache TVM: it builds a Relay network, exports it, loads it and runs it."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor, utils

data, weight = relay.var("data", shape=(4, 64)), relay.var("weight", shape=(10, 64))
mod = tvm.IRModule.from_expr(relay.Function([data, weight], relay.nn.softmax(relay.nn.dense(data, weight))))

random = np.random.default_rng(0)
x, w = random.standard_normal((4, 64), "float32"), random.standard_normal((10, 64), "float32") / 8
with tvm.transform.PassContext(opt_level=3):
    factory = relay.build(mod, target="llvm", params={"weight": tvm.nd.array(w)})

folder = utils.tempdir()
factory.export_library(folder.relpath("net.tar"))  # a .so works too, and needs a linker
library = tvm.runtime.load_module(folder.relpath("net.tar"))

module = graph_executor.GraphModule(library["default"](tvm.cpu()))
module.set_input("data", x)
module.run()
scores = module.get_output(0).numpy()

powers = np.exp(x @ w.T)
np.testing.assert_allclose(scores, powers / powers.sum(axis=1, keepdims=True), rtol=1e-4)
print("classes:", scores.argmax(axis=1))
