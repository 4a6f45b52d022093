"""To A-normal form and back, with dead code, inlining and one function for each call."""

import numpy as np

import tvm
from tvm import relay


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


def lets(expr):
    """What each binding of the outermost block is."""
    kinds = []
    while isinstance(expr, relay.Let):
        kinds.append(expr.value.op.name if isinstance(expr.value, relay.Call) else type(expr.value).__name__)
        expr = expr.body
    return kinds


T = relay.transform
x, unused, y = relay.var("x", shape=(2,)), relay.var("unused"), relay.var("y", shape=(2,))
shared = relay.exp(x)
choice = relay.If(relay.sum(x) > relay.const(0.0), shared + x, -shared)
mod = T.InferType()(tvm.IRModule.from_expr(relay.Let(unused, relay.log(x), choice)))

normal = T.ToANormalForm()(mod)
print(lets(normal["main"].body))
print(lets(T.DeadCodeElimination()(T.InferType()(normal))["main"].body))
print(lets(T.DeadCodeElimination(inline_once=True)(T.InferType()(normal))["main"].body))
graph = T.ToGraphNormalForm()(normal)
print(lets(graph["main"].body), names(graph["main"]), lets(T.ToBasicBlockNormalForm()(graph)["main"].body))

square = relay.GlobalVar("square")
mod = tvm.IRModule({square: relay.Function([y], y * y, y.type_annotation).with_attr("Inline", 1)})
mod = T.InferType()(mod)
mod["main"] = relay.Function([x], x - square(shared))
inlined = T.Inline()(T.InferType()(mod))
print([name.name_hint for name in inlined.get_global_vars()], names(inlined["main"]))
apart = T.FuseOps(0)(T.InferType()(inlined))
print(names(apart["main"]), int(apart["main"].body.op.attrs["Primitive"]))
print(relay.create_executor("vm", normal).evaluate()(np.float32([1, 0])).numpy())
