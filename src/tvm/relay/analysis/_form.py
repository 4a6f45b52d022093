"""Whether a program has a certain form."""

from __future__ import annotations

from tvm.error import TVMError
from tvm.ir import structural_equal
from tvm.relay._normal_forms import shared_between_blocks
from tvm.relay.expr import Constant, Expr, Function, Let, Tuple, Var, bound_vars, post_order


def all_vars(expr: Expr) -> list[Var]:
    return [part for part in post_order(expr) if isinstance(part, Var)]


def well_formed(expr: Expr) -> bool:
    """Whether each variable is bound at most once, and then used only where it is bound."""
    bound = bound_vars(expr)
    free: dict[Expr, set[Expr]] = {}
    for part in post_order(expr):
        own = part.params if isinstance(part, Function) else [part.var] if isinstance(part, Let) else []
        used: set[Expr] = {part} if isinstance(part, Var) else set()
        free[part] = used.union(*(free[child] for child in part.children)).difference(own)
    return len(bound) == len(set(bound)) and free[expr].isdisjoint(bound)


def check_constant(expr: Expr) -> bool:
    return all(isinstance(part, Constant | Tuple) for part in post_order(expr))


def check_basic_block_normal_form(expr: Expr) -> bool:
    """As in TVM, it gives True or raises an error."""
    if shared := shared_between_blocks(expr):
        raise TVMError(f"several blocks use this, so a let must bind it, as ToBasicBlockNormalForm does:\n{shared[0]}")
    return True


def alpha_equal(lhs: object, rhs: object) -> bool:
    return structural_equal(lhs, rhs)


def graph_equal(lhs: Expr, rhs: Expr) -> bool:
    return structural_equal(lhs, rhs, map_free_vars=True)
