"""FakeQuantizationToInteger, with rules of one's own for operators that have none."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.qnn import op as qnn
from tvm.relay.transform import fake_quantization_to_integer as rules

KEY = "FTVMFakeQuantizationToInteger"


def flipped(expr, type_map):
    given, out = type_map[expr.args[0]], type_map[expr]
    print(given.scale.data.numpy(), given.zero_point.data.numpy(), given.dtype, out.scale.data.numpy())
    return [expr, given]


x, w = relay.var("x", shape=(2, 3), dtype="int8"), relay.const(np.int8([[1, -2, 3], [4, 5, -6]]))
real = qnn.dequantize(x, relay.const(0.5), relay.const(3))
real = relay.nn.relu(relay.tile(relay.reverse(real, 1), (2, 1)))
real = relay.nn.dense(real, qnn.dequantize(w, relay.const(0.25), relay.const(0)))
mod = tvm.IRModule.from_expr(qnn.quantize(real, relay.const(0.125), relay.const(-1), out_dtype="int8"))
mod = relay.transform.InferType()(mod)
print(sorted((str(name), int(n)) for name, n in relay.analysis.list_fake_quantized_op_freqs(mod).items()))

unchanged = relay.transform.FakeQuantizationToInteger()(mod)
relay.op.register_fake_quantization_to_integer("reverse", flipped)
rules.register_unary_identity("tile")
converted = relay.transform.FakeQuantizationToInteger(hard_fail=True)(mod)
for name in ("reverse", "tile"):
    relay.op.get(name).reset_attr(KEY)
for each in (unchanged, converted):
    print(sorted(map(str, relay.analysis.list_op_freqs(each).keys())))
    print(relay.create_executor("graph", each).evaluate()(np.int8([[9, -7, 4], [5, 20, 11]])).numpy())
