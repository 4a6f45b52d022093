"""Between nested tuples and flat lists of their tensors."""

from __future__ import annotations

from collections.abc import Iterable

from tvm.relay.expr import Expr, Tuple, TupleGetItem
from tvm.relay.ty import TupleType, Type


def flatten_tuple_type(ty: Type) -> list[Type]:
    return [leaf for field in ty.fields for leaf in flatten_tuple_type(field)] if isinstance(ty, TupleType) else [ty]


def from_tuple_type(ty: Type, expr: Expr) -> list[Expr]:
    if not isinstance(ty, TupleType):
        return [expr]
    return [leaf for n, field in enumerate(ty.fields) for leaf in from_tuple_type(field, TupleGetItem(expr, n))]


def to_tuple_type(ty: Type, exprs: Iterable[Expr]) -> Expr:
    rest = iter(exprs)
    return Tuple([to_tuple_type(field, rest) for field in ty.fields]) if isinstance(ty, TupleType) else next(rest)
