"""Counts a network's operators and arithmetic, and takes a part of it out."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay import analysis, nn


def ones(*shape):
    return relay.const(np.ones(shape, "float32"))


x = relay.var("x", shape=(2, 4, 5, 5))
y = nn.relu(nn.conv2d(x, ones(6, 2, 3, 3), groups=2, channels=6, kernel_size=(3, 3)))
up = nn.conv2d_transpose(y, ones(6, 4, 3, 3), channels=4, kernel_size=(3, 3))
rows = nn.dense(nn.batch_flatten(relay.concatenate([up, -x], 1)), ones(3, 200))
result = nn.batch_matmul(relay.reshape(rows, (2, 1, 3)), ones(2, 7, 3)).astype("int8")
mod = relay.transform.InferType()(tvm.IRModule.from_expr(result))

print(analysis.get_total_mac_number(mod["main"]), sorted(map(str, analysis.all_dtypes(mod["main"]))))
print(sorted((str(name), int(count)) for name, count in analysis.list_op_freqs(mod).items()))
print(analysis.count_layers(mod, ["nn.conv2d", "nn.dense", "negative"]))
for number in (1, 3, 6):
    body = relay.transform.InferType()(analysis.extract_intermdeiate_expr(mod, number))["main"].body
    print(body.op.name, body.checked_type.concrete_shape)
twice = tvm.IRModule.from_expr(nn.max_pool2d(nn.max_pool2d(x, 3, padding=1), 3, padding=1))
print([function.body.op.name for function in analysis.extract_fused_functions(twice).values()])
