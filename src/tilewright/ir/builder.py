"""The loop builder, with which kernels are written.

b = Builder()
with b.parallel(rows) as i, b.loop(columns // 8) as j, b.vectorize(8) as lane:
    b.store(y[i, j * 8 + lane], x[i, j * 8 + lane] * 2)
function = b.function("double", [x, y])
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from tilewright.dtype import BOOL, VOID, DType
from tilewright.ir.buffer import Buffer, Scope
from tilewright.ir.expr import Const, Dim, Expr, ExprLike, Load, Var, as_expr, as_index, broadcast, cast
from tilewright.ir.stmt import (
    NO_ATTRIBUTES,
    Alias,
    Allocate,
    Attributes,
    Block,
    Evaluate,
    For,
    Function,
    If,
    Let,
    Loop,
    Stmt,
    Store,
    While,
)


class Builder:
    def __init__(self) -> None:
        self._open: list[list[Stmt]] = [[]]

    def emit(self, *statements: Stmt) -> None:
        self._open[-1].extend(statements)

    def block(self) -> Block:
        """All that has been built."""
        (statements,) = self._open
        return tuple(statements)

    def function(
        self, name: str, params: Sequence[Buffer | Var], attributes: Attributes = NO_ATTRIBUTES, *, result: DType = VOID
    ) -> Function:
        return Function(name, tuple(params), self.block(), attributes, result)

    # Simple statements

    def store(self, element: Expr, value: ExprLike) -> None:
        """Writes to the place that `element`, a load such as `y[i, j]`, reads."""
        assert isinstance(element, Load), f"can't store to {element}"
        stored = broadcast(as_expr(value, element.dtype), element.dtype.lanes)
        self.emit(Store(element.buffer, element.index, stored))

    def let(self, value: ExprLike, name: str = "t") -> Expr:
        """Evaluates `value` here, once. The simplifier doesn't see through it, so leave indices as expressions."""
        expr = as_expr(value)
        if isinstance(expr, Const | Var):
            return expr
        var = Var(name, expr.dtype, is_data=expr.is_data)
        self.emit(Let(var, expr))
        return var

    def evaluate(self, effect: Expr) -> None:
        self.emit(Evaluate(effect))

    def allocate(
        self,
        name: str,
        dtype: Any,
        shape: Sequence[Dim] = (),
        scope: Scope = Scope.LOCAL,
        strides: Sequence[Dim] | None = None,
    ) -> Buffer:
        buffer = Buffer(name, dtype, shape, strides, scope)
        self.emit(Allocate(buffer))
        return buffer

    def variable(self, name: str, initial: Expr) -> Expr:
        """A private value that `store` can change."""
        element = self.allocate(name, initial.dtype)[()]
        self.store(element, initial)
        return element

    def alias(self, name: str, dtype: Any, shape: Sequence[Dim], address: Expr, scope: Scope = Scope.GLOBAL) -> Buffer:
        buffer = Buffer(name, dtype, shape, scope=scope)
        self.emit(Alias(buffer, address))
        return buffer

    # Loops

    @contextlib.contextmanager
    def loop(self, extent: ExprLike, name: str = "i", kind: Loop = Loop.SERIAL, thread: str = "") -> Iterator[Var]:
        var = Var(name, is_size=True)
        with self._nested() as body:
            yield var
        self.emit(For(var, as_index(extent), tuple(body), kind, thread))

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Dim], name: str = "i", kind: Loop = Loop.SERIAL) -> Iterator[list[Var]]:
        """A nest with a loop for each extent."""
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent, f"{name}{n}", kind)) for n, extent in enumerate(extents)]

    def unroll(self, extent: int, name: str = "u") -> AbstractContextManager[Var]:
        return self.loop(extent, name, Loop.UNROLLED)

    def vectorize(self, lanes: int, name: str = "lane") -> AbstractContextManager[Var]:
        return self.loop(lanes, name, Loop.VECTORIZED)

    def parallel(self, extent: ExprLike, name: str = "task") -> AbstractContextManager[Var]:
        return self.loop(extent, name, Loop.PARALLEL)

    def threads(self, extent: ExprLike, thread: str) -> AbstractContextManager[Var]:
        return self.loop(extent, thread.replace("Idx.", "_"), Loop.THREAD, thread)

    @contextlib.contextmanager
    def while_(self, condition: ExprLike) -> Iterator[None]:
        with self._nested() as body:
            yield
        self.emit(While(cast(condition, BOOL), tuple(body)))

    # Branches

    @contextlib.contextmanager
    def if_(self, condition: ExprLike) -> Iterator[None]:
        with self._nested() as body:
            yield
        self.emit(If(cast(condition, BOOL), tuple(body)))

    @contextlib.contextmanager
    def else_(self) -> Iterator[None]:
        branch = self._open[-1].pop()
        assert isinstance(branch, If) and not branch.otherwise, "else_ must follow if_"
        with self._nested() as body:
            yield
        self.emit(replace(branch, otherwise=tuple(body)))

    @contextlib.contextmanager
    def _nested(self) -> Iterator[list[Stmt]]:
        self._open.append([])
        try:
            yield self._open[-1]
        finally:
            self._open.pop()
