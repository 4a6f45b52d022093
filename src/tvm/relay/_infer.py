"""Type inference: a program is lowered, and a copy of it is marked with the types that its values had."""

from __future__ import annotations

from collections.abc import Mapping

from tvm.relay import ty
from tvm.relay._lower import Lowering
from tvm.relay._operator import Op
from tvm.relay._typing import is_complete
from tvm.relay._values import Closure, settled
from tvm.relay.expr import Expr, Function, Var, post_order, rewrite


def infer_function(function: Function, functions: Mapping[str, Function]) -> Function:
    lowering = Lowering(functions)
    args = [lowering.parameter(param) for param in function.params]
    lowering.apply(function, args)
    settled(tuple(args))
    _enter_uncalled(function, lowering)

    def typed(old: Expr, new: Expr) -> Expr:
        if isinstance(old, Op) or not (old in lowering.results or old is function):
            return new
        kind = lowering.function_type(old) if isinstance(old, Function) else lowering.type_at(old)
        if isinstance(old, Var) and old.type_annotation and is_complete(old.type_annotation):
            kind = old.type_annotation
        elif isinstance(old, Var):
            new = Var(old.name_hint, kind, old.span)
        if isinstance(new, Function) and isinstance(kind, ty.FuncType):
            new.ret_type = kind.ret_type
        new._checked_type_ = kind
        return new

    return rewrite(function, typed)


def _enter_uncalled(function: Function, lowering: Lowering) -> None:
    """Functions that are only made, or passed on, get their types from their parameters'. Outer ones go first."""
    for part in reversed(post_order(function)):
        closure = lowering.results.get(part)
        if not (isinstance(part, Function) and isinstance(closure, Closure)) or part in lowering.called:
            continue
        if all(is_complete(param.type_annotation) for param in part.params):
            lowering.path.store = lowering.first_contents | lowering.path.store
            lowering.call(closure, [lowering.parameter(param) for param in part.params])
