"""Writes lets and ifs as Python statements."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tvm.error import TVMError
from tvm.ir import IncompleteType, Type
from tvm.relay.expr import Expr, If, Let, Var
from tvm.relay.expr import var as make_var


@dataclass
class _Block:
    bindings: list[tuple[Var, Expr]] = field(default_factory=list)
    result: Expr | None = None
    awaiting_else: tuple[Expr, Expr] | None = None

    def expr(self) -> Expr:
        if self.result is None:
            raise TVMError("an if_scope needs an else_scope" if self.awaiting_else else "a scope must end with ret()")
        body = self.result
        for var, value in reversed(self.bindings):
            body = Let(var, value, body)
        return body


class ScopeBuilder:
    def __init__(self) -> None:
        self._blocks = [_Block()]

    def let(self, var: Any, value: Expr) -> Var:
        """`var` is a variable, a name, or a name and a type."""
        if not isinstance(var, Var):
            var = make_var(var) if isinstance(var, str) else make_var(*var)
        self._blocks[-1].bindings.append((var, value))
        return var

    def ret(self, value: Expr) -> None:
        if self._blocks[-1].result is not None:
            raise TVMError("this scope already has a result")
        self._blocks[-1].result = value

    @contextlib.contextmanager
    def if_scope(self, cond: Expr) -> Iterator[None]:
        self._blocks.append(_Block())
        yield
        branch = self._blocks.pop().expr()
        self._blocks[-1].awaiting_else = (cond, branch)

    @contextlib.contextmanager
    def else_scope(self) -> Iterator[None]:
        started = self._blocks[-1].awaiting_else
        if started is None:
            raise TVMError("an else_scope must follow an if_scope")
        self._blocks.append(_Block())
        yield
        self.ret(If(*started, self._blocks.pop().expr()))

    def type_of(self, expr: Expr) -> Type | None:
        """A variable's declared type. Anything else is bound to a variable whose type is yet to be inferred."""
        if isinstance(expr, Var):
            return expr.type_annotation
        return self.let(Var("unify", IncompleteType()), expr).type_annotation

    def get(self) -> Expr:
        return self._blocks[-1].expr()
