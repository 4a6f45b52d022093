"""Turns fake-quantized regions into integer operators."""

import numpy as np

import tvm
from tvm import relay

random = np.random.RandomState(4)
const, qnn = relay.const, relay.qnn.op
a, b = (relay.var(name, shape=(1, 2, 2, 2), dtype="int8") for name in "ab")
x, y = qnn.dequantize(a, const(0.5), const(2)), qnn.dequantize(b, const(0.25), const(-1))
codes = const(random.randint(-9, 9, (2, 2, 1, 1)).astype("int8"))
weights = qnn.dequantize(codes, const(np.array([0.03, 0.07], "float32")), const(0), axis=0)
conv = relay.nn.conv2d(x, weights, kernel_size=(1, 1), channels=2)
matrix = qnn.dequantize(const(random.randint(-9, 9, (3, 8)).astype("int8")), const(0.02), const(0))
regions = {
    "conv": relay.nn.relu(relay.nn.bias_add(conv, const(np.array([1.3, -0.4], "float32")))),
    "dense": relay.nn.dense(relay.nn.batch_flatten(x), matrix),
    "add": x + y,
    "subtract": x - const(1.0),
    "multiply": x * y,
    "clip": relay.transpose(relay.clip(x, 0.0, 6.0), (0, 2, 3, 1)),
    "maximum": relay.maximum(x, y),
    "concatenate": relay.concatenate([x, y], 1),
    "pad": relay.nn.pad(relay.nn.max_pool2d(x, (2, 2)), [(0, 0)] * 3 + [(1, 1)], 1.0),
    "mean": relay.mean(x, 1),
    "pool": relay.nn.global_avg_pool2d(y),
    "sigmoid": relay.sigmoid(y),
    "softmax": relay.nn.softmax(y),
}


def operators(expr):
    calls = []
    relay.analysis.post_order_visit(expr, calls.append)
    return [call.op.name for call in calls if isinstance(call, relay.Call)]


def typed(body):
    return relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function([a, b], body)))


mod = typed(relay.Tuple([qnn.quantize(region, const(0.3), const(1)) for region in regions.values()]))
integer = relay.transform.FakeQuantizationToInteger()(mod)
inputs = random.randint(-12, 12, (2, 1, 2, 2, 2)).astype("int8")
results = relay.create_executor("graph", integer, tvm.cpu(), "llvm").evaluate()(*inputs)
for name, field, result in zip(regions, integer["main"].body.fields, results, strict=True):
    print(name, operators(field), result.numpy().reshape(-1).tolist())

print(operators(relay.transform.FakeQuantizationToInteger(use_qat=True)(typed(relay.nn.softmax(conv)))["main"]))
try:
    relay.transform.FakeQuantizationToInteger(hard_fail=True)(typed(qnn.quantize(relay.sin(x), const(0.3), const(1))))
except Exception:
    print("sin has no integer form")
