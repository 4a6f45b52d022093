"""Arguments that TVM let pass, and that programs therefore hold."""

import numpy as np

import tvm
from tvm import relay

x = relay.var("x", shape=(1, 1, 4, 4))
rows = relay.reshape(x, (4, 4))
results = [
    relay.segment_sum(rows, relay.const([1, 0, 1]), 2),
    relay.trunc_divide(relay.cast(rows, "int"), relay.const(-3)),
    relay.trunc_mod(relay.cast(rows, "float"), relay.const(-2.5)),
    relay.reshape(x, relay.var("shape", shape=(2,), dtype="float32")),
    relay.reshape(relay.const([1, 2]), relay.const([2.0, 1.0])),
]
module = tvm.IRModule.from_expr(relay.Tuple(results))
image = np.arange(16, dtype="float32").reshape(1, 1, 4, 4) - 5
for result in relay.create_executor("vm", module).evaluate()(image, np.float32([2, 8])):
    print(result.dtype, result.numpy())

offset, weight = relay.var("offset"), relay.var("weight")
deformed = relay.nn.deformable_conv2d(x, offset, weight, channels=3, kernel_size=(3, 3), padding=(1, 1))
for param in relay.transform.InferType()(tvm.IRModule.from_expr(deformed))["main"].params:
    print(param.name_hint, [int(size) for size in param.checked_type.shape])

strided = relay.nn.conv2d(x, relay.var("weight"), strides=(2, 1, 1, 1), channels=1, kernel_size=(2, 2))
print([int(size) for size in relay.transform.InferType()(tvm.IRModule.from_expr(strided))["main"].ret_type.shape])
