"""What FoldConstant computes, and what it leaves."""

import numpy as np

import tvm
from tvm import relay


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


x, v = relay.var("x", shape=(2, 2)), relay.var("v")
k = relay.const(np.float32([[1, 2], [3, 4]]))
quantised = relay.qnn.op.quantize(k, relay.const(0.5), relay.const(1))
cases = {
    "arithmetic": (k + k) * relay.const(0.25),
    "partly": x + relay.transpose(k) * k,
    "shape": relay.shape_of(relay.exp(x)) * relay.ndarray_size(x),
    "zeros": relay.zeros((2,), "float32") + relay.const(1.0),
    "full": relay.full(relay.const(7.0), (2,), "float32"),
    "range": relay.arange(relay.const(3.0)),
    "constant let": relay.Let(v, k * k, v - k),
    "other let": relay.Let(v, -x, v + v),
    "field": relay.split(k, 2)[1],
    "branch": relay.If(relay.sum(k) > relay.const(9.0), -x, relay.exp(x)),
    "primitive": relay.Function([], k + k).with_attr("Primitive", 1)(),
    "quantised": quantised,
}
for name, expr in cases.items():
    body = relay.transform.FoldConstant()(relay.transform.InferType()(tvm.IRModule.from_expr(expr)))["main"].body
    print(name, type(body).__name__, body.data.numpy().tolist() if isinstance(body, relay.Constant) else names(body))
mod = relay.transform.InferType()(tvm.IRModule.from_expr(quantised))
print(relay.transform.FoldConstant(fold_qnn=True)(mod)["main"].body.data.numpy().tolist())
mod = tvm.IRModule.from_expr(relay.reshape(x, relay.shape_of(relay.reshape(x, (4, 1)))))
print(names(mod["main"]), names(relay.transform.DynamicToStatic()(mod)["main"]))
