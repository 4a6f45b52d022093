"""Type inference: a program is lowered, and a copy of it is marked with the types that its values had."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm.relay import ty
from tvm.relay._lower import Closure, Lowering, settled
from tvm.relay._operator import Op
from tvm.relay.expr import Expr, Function, Var, rewrite


def infer_function(function: Function, functions: Mapping[str, Any]) -> Function:
    lowering = Lowering(functions)
    args = [lowering.parameter(param) for param in function.params]
    lowering.apply(function, args)
    settled(tuple(args))
    lowering.results[function] = Closure(function, None)  # type: ignore[arg-type]

    def typed(old: Expr, new: Expr) -> Expr:
        if old not in lowering.results or isinstance(old, Op):
            return new
        kind = lowering.type_of(lowering.results[old])
        if isinstance(old, Var) and isinstance(old.type_annotation, ty.IncompleteType | None):
            new = Var(old.name_hint, kind)
        if isinstance(new, Function) and isinstance(kind, ty.FuncType):
            new.ret_type = kind.ret_type
        new._checked_type_ = kind
        return new

    return rewrite(function, typed)
