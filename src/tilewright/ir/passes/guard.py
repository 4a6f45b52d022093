"""Checked mode: a load or a store outside its buffer is left undone, and the kernel reports which it was."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from tilewright.errors import Error
from tilewright.ir.arith import as_dim
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Address, Call, Const, Dim, Expr, Load, Ramp, Select, Var, as_index, const, if_then_else
from tilewright.ir.intrinsics import ATOMIC_ADD, across_lanes, guard
from tilewright.ir.stmt import Alias, Allocate, Block, Function, If, Let, Stmt, Store
from tilewright.ir.traverse import map_operands, map_statement, rewrite_statements, statements


def is_checked_mode() -> bool:
    text = os.environ.get("TILEWRIGHT_CHECKED") or "0"
    if text not in ("0", "1"):
        raise Error(f"TILEWRIGHT_CHECKED must be 0 or 1, not {text!r}")
    return text == "1"


def guarded_sizes(buffers: Iterable[Buffer]) -> list[Dim]:
    """The sizes whose variables a kernel must be given, whether it uses them or not, for its guards to know them."""
    return [buffer.span for buffer in buffers] if is_checked_mode() else []


def ask_for_guards(function: Function) -> Function:
    """The attribute holds the names that its errors will use, since the key of the cache is blind to all others."""
    own = [stmt.buffer for stmt in statements(function.body) if isinstance(stmt, Allocate | Alias)]
    names = tuple(each.name for each in (function, *function.params, *own))
    return replace(function, attributes=replace(function.attributes, guarded=names))


def guard_accesses(function: Function) -> Function:
    """The function with guards, if they were asked for. Its attribute `strays` is then that of its kernel.

    It comes after vectorizing, and leaves each access as it was, so that the code under test is the code that runs.
    """
    if not function.attributes.guarded:
        return function
    guards = _Guards(function)
    body = rewrite_statements(function.body, guards.statement)
    return replace(function, body=body, attributes=replace(function.attributes, strays=tuple(guards.strays)))


class _Guards:
    def __init__(self, function: Function) -> None:
        self._function = function
        # A kernel may read a size from memory, before anything else.
        read = [stmt.var for stmt in statements(function.body) if isinstance(stmt, Let) and stmt.var.is_size]
        self._sizes = {*function.params, *read}
        self._done: dict[tuple[Expr, bool], Expr] = {}
        self.strays: dict[str, int] = {}

    def statement(self, stmt: Stmt) -> Block:
        stmt = map_statement(stmt, self._expr)
        if not isinstance(stmt, Store):
            return (stmt,)
        # Either may have effects, which must happen once, and in all threads.
        held = {x: Var("stored", x.dtype, is_data=True) for x in (stmt.value, stmt.index) if self._must_hold(x)}
        value, index = held.get(stmt.value, stmt.value), held.get(stmt.index, stmt.index)
        allowed = self._allowed(stmt.buffer, index, "writes", masked=False)
        if isinstance(allowed, Const):
            return (stmt,)
        return (*(Let(var, x) for x, var in held.items()), If(allowed, (Store(stmt.buffer, index, value),)))

    @staticmethod
    def _must_hold(value: Expr) -> bool:
        return value.is_data and not isinstance(value, Ramp)

    def _expr(self, node: Expr, masked: bool = False) -> Expr:
        """Where `masked`, only some of a vector's lanes touch memory."""
        if node.is_data and (node, masked) not in self._done:
            self._done[node, masked] = self._guarded(node, masked)
        return self._done.get((node, masked), node)

    def _guarded(self, node: Expr, masked: bool) -> Expr:
        if isinstance(node, Select) and node.lazy:
            condition, *branches = node.operands
            by_lane = masked or condition.dtype.lanes > 1
            return node.rebuild([self._expr(condition, masked), *(self._expr(x, by_lane) for x in branches)])
        node = map_operands(node, lambda operand: self._expr(operand, masked))
        place = node.operands[0] if isinstance(node, Call) and node.intrinsic is ATOMIC_ADD else None
        if isinstance(place, Address):
            return if_then_else(self._allowed(place.buffer, place.index, "writes", masked), node, const(0, node.dtype))
        if isinstance(node, Load):
            return if_then_else(self._allowed(node.buffer, node.index, "reads", masked), node, const(0, node.dtype))
        return node

    def _allowed(self, buffer: Buffer, index: Expr, verb: str, masked: bool) -> Expr:
        span = as_index(as_dim(buffer.span))
        is_known = span.free_vars.issubset(self._sizes)

        def inside(position: Expr) -> Expr:
            return (as_index(position) >= 0) & (as_index(position) < span if is_known else True)

        if masked:
            allowed = inside(index)
        elif isinstance(index, Ramp):
            allowed = inside(index.base) & inside(index.base + index.stride * (index.dtype.lanes - 1))
        else:
            allowed = across_lanes("and", inside(index))
        if isinstance(allowed, Const) and allowed.value:
            return allowed
        stray = f"kernel '{self._function.name}' {verb} outside its buffer '{buffer.name}' of {span} elements"
        return guard(allowed, self.strays.setdefault(stray, 2 + len(self.strays)))  # 1 is for an index from data
