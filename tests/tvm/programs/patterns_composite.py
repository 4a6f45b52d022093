"""MergeComposite with a table of patterns and a check, and DefuseOps to undo it."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


dense = dp.is_op("nn.dense")(dp.wildcard(), dp.is_constant())
biased = dp.is_op("nn.bias_add")(dense, dp.wildcard())
table = [
    ("lib.dense_relu", dp.is_op("nn.relu")(biased), lambda call: int(call.args[0].args[0].attrs.units) == 3),
    ("lib.dense", biased | dense),
]

x = y = relay.var("x", shape=(1, 3))
for n, units in enumerate((3, 2)):
    weight = relay.const(np.arange(units * 3, dtype="float32").reshape(units, 3) - 2)
    y = relay.nn.relu(relay.nn.bias_add(relay.nn.dense(y, weight, units=units), relay.var(f"b{n}", shape=(units,))))
mod = relay.transform.InferType()(tvm.IRModule.from_expr(y))
merged = relay.transform.MergeComposite(table)(mod)


def describe(expr):
    if isinstance(expr, relay.Function) and "Composite" in expr.attrs:
        print(expr.attrs["Composite"], expr.attrs["PartitionedFromPattern"], names(expr))
        print([(param.name_hint, param.checked_type.concrete_shape) for param in expr.params])


relay.analysis.post_order_visit(merged["main"].body, describe)
inlined = relay.transform.DefuseOps()(merged)
print(tvm.ir.structural_equal(inlined, mod))
inputs = np.float32([[1, 2, 3]]), np.float32([1, -100, 2]), np.float32([70, -1])
print(relay.create_executor("graph", inlined).evaluate()(*inputs).numpy())
