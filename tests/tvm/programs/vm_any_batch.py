"""A classifier compiled once, and run on batches of any size."""

import numpy as np

import tvm
from tvm import relay
from tvm.runtime.vm import VirtualMachine

random = np.random.default_rng(0)
params = {name: random.normal(size=shape).astype("float32") for name, shape in {"w": (3, 5), "b": (3,)}.items()}
data, offset = relay.var("data", shape=(relay.Any(), 5)), relay.var("offset", shape=(relay.Any(), 3))
w, b = (relay.var(name, shape=value.shape) for name, value in params.items())
scores = relay.nn.bias_add(relay.nn.dense(data, w), b) + offset
results = relay.Tuple([relay.nn.softmax(scores), relay.argmax(scores, axis=1)])
mod = relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function([data, offset, w, b], results)))
print(relay.pretty_print(mod["main"].ret_type))

with tvm.transform.PassContext(opt_level=3):
    executable = relay.vm.compile(mod, target="llvm", params=params)
print(executable.globals, executable.get_function_params("main"))

vm = VirtualMachine(executable, tvm.cpu())
for rows, offset_rows in [(1, 1), (3, 3), (4, 1)]:
    x, shift = (random.normal(size=shape).astype("float32") for shape in [(rows, 5), (offset_rows, 3)])
    probabilities, classes = vm.run(x, offset=shift, **params)
    print(probabilities.numpy().round(4).tolist(), classes.numpy().tolist(), classes.dtype)

print(vm.get_input_index("offset"), vm.get_input_index("w"))
vm.set_input("main", data=x[:2], offset=shift)
vm.set_one_input("main", "offset", tvm.nd.array(np.float32([[9, 0, 0]])))
vm.invoke_stateful("main")
print([output.shape for output in vm.get_outputs()], vm.get_outputs()[1].numpy().tolist())
print(len(vm.benchmark(tvm.cpu(), x, shift, repeat=3, number=1).results))
print(len(vm.module.time_evaluator("invoke", tvm.cpu(), number=1, repeat=2)("main").results))
