"""Loops, as functions that call themselves last. Those become the Plan's loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tvm.relay.expr import Expr, Function, If, Let, Tuple, Var


def while_loop(
    cond: Callable[..., Expr], loop_vars: Sequence[Expr], loop_bodies: Callable[..., Iterable[Expr]]
) -> Expr:
    """A function from the variables' first values to the tuple of their last. Both callables take the variables."""
    loop = Var("while_loop")
    params = [
        Var(each.name_hint, each.type_annotation) if isinstance(each, Var) else Var(f"arg{n}", each._checked_type_)
        for n, each in enumerate(loop_vars)
    ]
    body = If(cond(*params), loop(*loop_bodies(*params)), Tuple(params))
    return Let(loop, Function(params, body), loop)
