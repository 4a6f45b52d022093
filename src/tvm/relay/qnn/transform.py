"""Passes over quantised operators. A build needs neither, since it compiles those operators as they are."""

from __future__ import annotations

from tilewright.graph import Graph
from tvm.relay._from_graph import module_of
from tvm.relay._lower import Lowering, leaves
from tvm.relay._rewriting import fixed_shape, remade, substituted
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, Var
from tvm.relay.transform._hooks import legalizing
from tvm.transform import Pass


def _in_plain_operators(old: Call, new: Call) -> Expr:
    """What a build makes of it. A call whose sizes are not fixed stays."""
    if not old.op.name.startswith("qnn.") or fixed_shape(old) is None:
        return new
    values: dict[Var, Expr] = {}

    def stand_in(before: Expr, after: Expr) -> Expr:
        if isinstance(before, Tuple) and isinstance(after, Tuple):
            return Tuple(map(stand_in, before.fields, after.fields))
        if isinstance(after, Constant):
            return after
        var = Var(f"p{len(values)}", before.checked_type)
        values[var] = after
        return var

    call, lowering = remade(new, map(stand_in, old.args, new.args)), Lowering({})
    if any(fixed_shape(value) is None for value in old.args if not isinstance(value, Tuple)):
        return new
    inputs = [lowering.parameter(var) for var in values]
    (result,) = leaves(lowering.apply(Function(values, call), inputs))
    plain = module_of(Graph(inputs, [("result", result)]), freeze=True)[0]["main"]
    return substituted(plain.body, dict(zip(plain.params, values.values(), strict=True)))


def CanonicalizeOps() -> Pass:
    """Writes each with operators that know nothing of scales, or as its hook "FTVMQnnCanonicalize" says."""
    return legalizing("QnnCanonicalize", "FTVMQnnCanonicalize", _in_plain_operators)


def Legalize() -> Pass:
    """Calls the hooks of `register_qnn_legalize`."""
    return legalizing("QnnLegalize", "FTVMQnnLegalize")
