"""Base classes for programs that walk or rewrite Relay, with a method for each kind of expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.ir import Op, Type
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    RefCreate,
    RefRead,
    RefWrite,
    Tuple,
    TupleGetItem,
    Var,
    require_expr,
)

_METHODS = {
    Call: "visit_call",
    Constant: "visit_constant",
    Function: "visit_function",
    GlobalVar: "visit_global_var",
    If: "visit_if",
    Let: "visit_let",
    Op: "visit_op",
    RefCreate: "visit_ref_create",
    RefRead: "visit_ref_read",
    RefWrite: "visit_ref_write",
    Tuple: "visit_tuple",
    TupleGetItem: "visit_tuple_getitem",
    Var: "visit_var",
}


def _by_default(method: Callable[[Any, Expr], object]) -> Callable[[type], type]:
    def decorate(functor: type) -> type:
        for name in _METHODS.values():
            setattr(functor, name, method)
        return functor

    return decorate


def _undefined(self: ExprFunctor, expr: Expr) -> None:
    raise NotImplementedError(f"{type(self).__name__} has no method for a {type(expr).__name__}")


@_by_default(_undefined)
class ExprFunctor:
    """`visit` calls the method for the expression's kind, once for each expression."""

    def __init__(self) -> None:
        self.memo_map: dict[Expr, Any] = {}

    def visit(self, expr: Expr) -> Any:
        if require_expr(expr) not in self.memo_map:
            method = next(name for kind, name in _METHODS.items() if isinstance(expr, kind))
            self.memo_map[expr] = getattr(self, method)(expr)
        return self.memo_map[expr]

    def visit_type(self, typ: Type) -> Type:
        return typ


def _visit_parts(self: ExprFunctor, expr: Expr) -> None:
    for child in expr.children:
        self.visit(child)


def _rebuild(self: ExprFunctor, expr: Expr) -> Expr:
    children = [self.visit(child) for child in expr.children]
    is_same = all(new is old for new, old in zip(children, expr.children, strict=True))
    return expr if is_same else expr.with_children(children)


@_by_default(_visit_parts)
class ExprVisitor(ExprFunctor):
    """Each method visits the expression's parts."""


@_by_default(_rebuild)
class ExprMutator(ExprFunctor):
    """Each method rebuilds the expression from what visiting its parts gives. If they are the same, so is it."""

    visit_global_id = _rebuild
