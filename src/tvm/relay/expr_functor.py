"""Base classes for programs that walk or rewrite Relay, with a method for each kind of expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.relay._operator import Op
from tvm.relay.expr import Call, Constant, Expr, Function, GlobalVar, If, Let, Tuple, TupleGetItem, Var, require_expr

_METHODS = {
    Call: "visit_call",
    Constant: "visit_constant",
    Function: "visit_function",
    GlobalVar: "visit_global_var",
    If: "visit_if",
    Let: "visit_let",
    Op: "visit_op",
    Tuple: "visit_tuple",
    TupleGetItem: "visit_tuple_getitem",
    Var: "visit_var",
}


class ExprFunctor:
    def __init__(self) -> None:
        self.memo_map: dict[Expr, Any] = {}

    def visit(self, expr: Expr) -> Any:
        if require_expr(expr) not in self.memo_map:
            method = next(name for kind, name in _METHODS.items() if isinstance(expr, kind))
            self.memo_map[expr] = getattr(self, method)(expr)
        return self.memo_map[expr]


def _by_default(method: Callable[[Any, Expr], Any]) -> Callable[[type], type]:
    def decorate(functor: type) -> type:
        for name in _METHODS.values():
            setattr(functor, name, method)
        return functor

    return decorate


def _visit_parts(self: ExprFunctor, expr: Expr) -> None:
    for child in expr.children:
        self.visit(child)


def _rebuild(self: ExprFunctor, expr: Expr) -> Expr:
    return expr.with_children([self.visit(child) for child in expr.children])


@_by_default(_visit_parts)
class ExprVisitor(ExprFunctor):
    """Each method visits the expression's parts."""


@_by_default(_rebuild)
class ExprMutator(ExprFunctor):
    """Each method rebuilds the expression from what visiting its parts gives."""
