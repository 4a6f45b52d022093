"""Base classes for programs that walk or rewrite Relay, with a method for each kind of expression."""

from __future__ import annotations

import sys
from typing import Any

from tvm._modules import missing_member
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
_DEEPEST_STACK = 10_000


class ExprFunctor:
    """`visit` calls the method for the expression's kind, once for each expression."""

    def __init__(self) -> None:
        self.memo_map: dict[Expr, Any] = {}
        # Programs' own methods recurse as deep as their networks are, and count on the limit that TVM sets.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_STACK))

    def visit(self, expr: Expr) -> Any:
        if require_expr(expr) not in self.memo_map:
            method = next(name for kind, name in _METHODS.items() if isinstance(expr, kind))
            self.memo_map[expr] = getattr(self, method)(expr)
        return self.memo_map[expr]

    def visit_type(self, typ: Type) -> Type:
        return typ

    def _undefined(self, _: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method for a {type(_).__name__}")

    visit_call = visit_constant = visit_function = visit_global_var = visit_if = visit_let = visit_op = _undefined
    visit_ref_create = visit_ref_read = visit_ref_write = visit_tuple = visit_tuple_getitem = visit_var = _undefined
    __getattr__ = missing_member(f"{__name__}.ExprFunctor")


class ExprVisitor(ExprFunctor):
    """Each method visits the expression's parts."""

    def _visit_parts(self, expr: Expr) -> None:
        for child in expr.children:
            self.visit(child)

    def visit_call(self, call: Call) -> Any:
        self._visit_parts(call)

    def visit_constant(self, const: Constant) -> Any:
        self._visit_parts(const)

    def visit_function(self, fn: Function) -> Any:
        self._visit_parts(fn)

    def visit_global_var(self, gv: GlobalVar) -> Any:
        self._visit_parts(gv)

    def visit_if(self, i: If) -> Any:
        self._visit_parts(i)

    def visit_let(self, let: Let) -> Any:
        self._visit_parts(let)

    def visit_op(self, op: Op) -> Any:
        self._visit_parts(op)

    def visit_ref_create(self, r: RefCreate) -> Any:
        self._visit_parts(r)

    def visit_ref_read(self, r: RefRead) -> Any:
        self._visit_parts(r)

    def visit_ref_write(self, r: RefWrite) -> Any:
        self._visit_parts(r)

    def visit_tuple(self, tup: Tuple) -> Any:
        self._visit_parts(tup)

    def visit_tuple_getitem(self, t: TupleGetItem) -> Any:
        self._visit_parts(t)

    def visit_var(self, var: Var) -> Any:
        self._visit_parts(var)


class ExprMutator(ExprFunctor):
    """Each method rebuilds the expression from what visiting its parts gives. If they are the same, so is it."""

    def _rebuilt(self, expr: Expr) -> Expr:
        children = [self.visit(child) for child in expr.children]
        is_same = all(new is old for new, old in zip(children, expr.children, strict=True))
        return expr if is_same else expr.with_children(children)

    def visit_call(self, call: Call) -> Any:
        return self._rebuilt(call)

    def visit_constant(self, const: Constant) -> Any:
        return self._rebuilt(const)

    def visit_function(self, fn: Function) -> Any:
        return self._rebuilt(fn)

    def visit_global_var(self, gvar: GlobalVar) -> Any:
        return self._rebuilt(gvar)

    def visit_if(self, ite: If) -> Any:
        return self._rebuilt(ite)

    def visit_let(self, let: Let) -> Any:
        return self._rebuilt(let)

    def visit_op(self, op: Op) -> Any:
        return self._rebuilt(op)

    def visit_ref_create(self, r: RefCreate) -> Any:
        return self._rebuilt(r)

    def visit_ref_read(self, r: RefRead) -> Any:
        return self._rebuilt(r)

    def visit_ref_write(self, r: RefWrite) -> Any:
        return self._rebuilt(r)

    def visit_tuple(self, tup: Tuple) -> Any:
        return self._rebuilt(tup)

    def visit_tuple_getitem(self, op: TupleGetItem) -> Any:
        return self._rebuilt(op)

    def visit_var(self, var: Var) -> Any:
        return self._rebuilt(var)

    def visit_global_id(self, global_var: GlobalVar) -> Any:
        return self._rebuilt(global_var)
