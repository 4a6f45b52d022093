"""Questions about Relay programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tvm._modules import missing_attribute
from tvm.ir import structural_equal
from tvm.relay._operator import Op
from tvm.relay.expr import Call, Constant, Expr, Tuple, Var, bound_vars, free_vars, post_order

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


def alpha_equal(lhs: Any, rhs: Any) -> bool:
    return structural_equal(lhs, rhs)


def graph_equal(lhs: Expr, rhs: Expr) -> bool:
    return structural_equal(lhs, rhs, map_free_vars=True)


__getattr__ = missing_attribute(__name__)
