"""Trains a classifier with a graph executor, whose module comes from the pass FirstOrderGradient."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay import testing

data, labels = relay.var("data", shape=(8, 4)), relay.var("labels", shape=(8, 3))
logits = testing.layers.dense_add_bias(data, units=3, name="fc")
loss = relay.nn.cross_entropy(relay.nn.softmax(logits), labels)
_, params = testing.create_workload(logits)
mod = relay.transform.InferType()(tvm.IRModule.from_expr(loss))
names = [param.name_hint for param in mod["main"].params]

mod = relay.transform.FirstOrderGradient()(mod)
module = graph_executor.GraphModule(relay.build(mod, "llvm")["default"](tvm.cpu()))
random = np.random.RandomState(1)
module.set_input(data=random.randn(8, 4).astype("float32"), labels=np.eye(3, dtype="float32")[random.randint(0, 3, 8)])
weights = {name: params[name].numpy() for name in ("fc_weight", "fc_bias")}
for step in range(6):
    module.run(**weights)
    print(step, round(float(module.get_output(0).numpy()), 4))
    for name in weights:
        weights[name] -= 0.5 * module.get_output(1 + names.index(name)).numpy()
