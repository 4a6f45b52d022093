"""Questions about Relay programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tilewright.graph.constants import constant_array
from tvm._modules import missing_attribute
from tvm.relay._operator import Op
from tvm.relay._text import format_attribute
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, Var, bound_vars, free_vars, post_order

__all__ = [
    "all_vars",
    "alpha_equal",
    "bound_vars",
    "check_constant",
    "free_vars",
    "graph_equal",
    "list_op_freqs",
    "post_order_visit",
    "well_formed",
]


def post_order_visit(expr: Expr, fvisit: Callable[[Expr], Any]) -> None:
    for part in post_order(expr):
        fvisit(part)


def all_vars(expr: Expr) -> list[Var]:
    return [part for part in post_order(expr) if isinstance(part, Var)]


def well_formed(expr: Expr) -> bool:
    """Whether each variable is bound at most once."""
    bound = bound_vars(expr)
    return len(bound) == len(set(bound))


def check_constant(expr: Expr) -> bool:
    return all(isinstance(part, Constant | Tuple) for part in post_order(expr))


def list_op_freqs(mod: Any) -> dict[str, int]:
    calls = [part for part in post_order(mod["main"]) if isinstance(part, Call) and isinstance(part.op, Op)]
    return dict(Counter(call.op.name for call in calls))


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two programs differ at most in their variables' names."""
    if not map_free_vars and free_vars(lhs) != free_vars(rhs):
        return False
    parts = post_order(lhs), post_order(rhs)
    if len(parts[0]) != len(parts[1]):
        return False
    partner = dict(zip(*parts, strict=True))
    return all(
        type(a) is type(b) and [partner[child] for child in a.children] == list(b.children) and _own(a) == _own(b)
        for a, b in partner.items()
    )


def _own(expr: Expr) -> Any:
    """All that an expression is, but for its parts."""
    match expr:
        case Var():
            return expr.type_annotation
        case Constant():
            return expr.value.dtype, expr.value.shape, constant_array(expr.value).tobytes()
        case Call() | Function():
            return {name: format_attribute(value) for name, value in expr.attrs.items()}
    return getattr(expr, "index", None), getattr(expr, "name_hint", None), getattr(expr, "name", None)


def alpha_equal(lhs: Any, rhs: Any) -> bool:
    return structural_equal(lhs, rhs) if isinstance(lhs, Expr) else lhs == rhs


def graph_equal(lhs: Expr, rhs: Expr) -> bool:
    return structural_equal(lhs, rhs, map_free_vars=True)


__getattr__ = missing_attribute(__name__)
