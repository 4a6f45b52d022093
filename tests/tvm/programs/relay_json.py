"""A model kept as JSON beside its parameters, then loaded and built."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay.backend import Executor, Runtime

x, w = relay.var("x", shape=(2, 4)), relay.var("w", shape=(6, 4))
left, right = relay.split(relay.nn.dense(x, w), 2, axis=1)
gated = relay.tanh(left) * relay.sigmoid(right) + relay.const(np.float32([1 / 3, 0, -1]))
mod = tvm.IRModule.from_expr(relay.Function([x, w], gated).with_attr("author", "me"))
weights = {"w": np.random.default_rng(0).normal(size=(6, 4)).astype("float32")}

text, content = tvm.ir.save_json(mod), relay.save_param_dict(weights)
loaded, params = tvm.ir.load_json(text), relay.load_param_dict(content)
print(tvm.ir.structural_equal(loaded, mod), tvm.ir.structural_hash(loaded) == tvm.ir.structural_hash(mod))
print(loaded["main"].attrs["author"], [param.name_hint for param in loaded["main"].params], list(params))
print(relay.pretty_print(tvm.ir.load_json(tvm.ir.save_json(x.type_annotation))))

factory = relay.build(loaded, "llvm", executor=Executor("graph"), runtime=Runtime("cpp"), params=params)
module = graph_executor.GraphModule(factory["default"](tvm.cpu()))
module.run(x=np.arange(8, dtype="float32").reshape(2, 4) / 4)
print(module.get_output(0).numpy().round(4).tolist(), sorted(map(str, Runtime.list_registered())))
