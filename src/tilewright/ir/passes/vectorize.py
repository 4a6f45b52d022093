"""Turns vectorized loops into vector operations. A loop that can't be expressed so stays a serial loop.

The body may hold further loops, and private buffers, which get a copy for each lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.dtype import INT32, INT64
from tilewright.ir.arith import Analyzer
from tilewright.ir.buffer import Buffer
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import (
    Address,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    broadcast,
    const,
    load,
    pack,
    ramp,
)
from tilewright.ir.intrinsics import PREFETCH
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.stmt import Allocate, Block, Evaluate, For, Function, If, Let, Loop, Stmt, Store
from tilewright.ir.traverse import block_nodes, map_operands, nodes, rewrite_statements, substitute, substitute_block


class _NotVectorizable(Exception):
    pass


def vectorize_loops(function: Function) -> Function:
    analyzer = Analyzer()

    def rule(stmt: Stmt) -> Block:
        return _vectorize(stmt, analyzer) if isinstance(stmt, For) and stmt.kind is Loop.VECTORIZED else (stmt,)

    return replace(function, body=rewrite_statements(function.body, rule))


def _vectorize(loop: For, analyzer: Analyzer) -> Block:
    if isinstance(loop.extent, Const) and loop.extent.value > 1:
        try:
            return _Vectorizer(loop.var, loop.extent.value, analyzer).block(loop.body)
        except _NotVectorizable:
            pass
    return (replace(loop, kind=Loop.SERIAL),)


def _has_effects(expr: Expr) -> bool:
    """Effects must happen once for each lane."""
    return expr.is_data and any(isinstance(node, Call) and node.intrinsic.has_effects for node in nodes(expr))


class _Vectorizer:
    def __init__(self, lane: Var, lanes: int, analyzer: Analyzer) -> None:
        self.lane, self.lanes, self.analyzer = lane, lanes, analyzer
        self.vectors: dict[Expr, Expr] = {lane: ramp(const(0, lane.dtype), 1, lanes)}
        self.widened: dict[Buffer, Buffer] = {}
        self.varying: dict[Expr, bool] = {}

    def block(self, block: Block) -> Block:
        return tuple(self._statements(block))

    def _statements(self, block: Block) -> Iterator[Stmt]:
        for position, stmt in enumerate(block):
            if isinstance(stmt, Let) and not stmt.value.is_data and self._varies(stmt.value):
                # An index must stay visible for its stride to be found.
                yield from self._statements(substitute_block(block[position + 1 :], {stmt.var: stmt.value}))
                return
            yield from self._statement(stmt)

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        match stmt:
            case Store(buffer, index, value):
                element = self.expr(load(buffer, index))
                if element.dtype.lanes != self.lanes or buffer.dtype.lanes > 1:
                    raise _NotVectorizable
                assert isinstance(element, Load)
                yield Store(element.buffer, element.index, broadcast(self.expr(value), self.lanes))
            case Let(var, value) if self._varies(value):
                vector = self.expr(value)
                wide = self.vectors[var] = Var(var.name, vector.dtype, is_data=True)
                yield Let(wide, vector)
            case Let(_, value) if not _has_effects(value):
                yield stmt
            case Allocate(buffer) if buffer.dtype.lanes == 1:
                self.widened[buffer] = Buffer(buffer.name, buffer.dtype, (buffer.span, self.lanes), scope=buffer.scope)
                yield Allocate(self.widened[buffer])
            case Evaluate(Call(intrinsic=hint) as value) if hint is PREFETCH and not self._varies(value):
                yield stmt
            case For(_, extent, body, kind) if not self._varies(extent) and kind in (Loop.SERIAL, Loop.UNROLLED):
                yield replace(stmt, body=self.block(body))
            case If(condition, body, otherwise) if not self._varies(condition):
                yield If(condition, self.block(body), self.block(otherwise))
            case If(condition, body, _) if not self.widened and not self._uses_vectors(stmt):
                one_by_one = For(self.lane, const(self.lanes, self.lane.dtype), (stmt,))
                yield If(self._holds_in_every_lane(condition), self.block(body), (one_by_one,))
            case _:
                raise _NotVectorizable

    def _uses_vectors(self, stmt: Stmt) -> bool:
        # Not by `_varies`, which would remember its answer for variables that the statement has yet to define.
        variables = (node for node in block_nodes((stmt,)) if isinstance(node, Var) and node is not self.lane)
        return any(self.vectors.get(var, var) is not var for var in variables)

    def _holds_in_every_lane(self, condition: Expr) -> Expr:
        if isinstance(condition, Binary) and condition.op == "and":
            return self._holds_in_every_lane(condition.a) & self._holds_in_every_lane(condition.b)
        lanes: range | tuple[int, int] = range(self.lanes)
        ordered = isinstance(condition, Binary) and condition.op in ("lt", "le") and condition.a.dtype in (INT32, INT64)
        if ordered and not self._split(condition.operands[1] - condition.operands[0])[2].terms:
            lanes = (0, self.lanes - 1)  # it is linear in the lane, so the ends decide
        return all_of(*(substitute(condition, {self.lane: lane}) for lane in lanes))

    def _varies(self, expr: Expr) -> bool:
        if expr not in self.varying:
            private = isinstance(expr, Load | Address) and expr.buffer in self.widened
            own = private or (isinstance(expr, Var) and self.vectors.get(expr, expr) is not expr)
            self.varying[expr] = own or any(map(self._varies, expr.operands))
        return self.varying[expr]

    def expr(self, node: Expr) -> Expr:
        result = self.vectors.get(node)
        if result is None:
            result = self.vectors[node] = self._widen(node)
        return result

    def _widen(self, node: Expr) -> Expr:
        if isinstance(node, Load | Address) and node.buffer in self.widened:
            if isinstance(node, Address) or node.dtype.lanes > 1:
                raise _NotVectorizable
            return load(self.widened[node.buffer], self.expr(node.index * self.lanes + self.lane))
        if not any(map(self._varies, node.operands)):
            if _has_effects(node):
                raise _NotVectorizable
            return node
        lanewise = isinstance(node, Binary | Cast | Select | Load) or (
            isinstance(node, Call) and node.intrinsic.lanewise
        )
        if not lanewise or node.dtype.lanes > 1:
            raise _NotVectorizable
        if node.dtype in (INT32, INT64) and isinstance(node, Binary | Cast):
            index = self._index(node)
            if index is not None:
                return index
        return map_operands(node, self.expr)

    def _split(self, index: Expr) -> tuple[Polynomial, Polynomial, Polynomial]:
        """An index as base + stride * lane + rest, where neither base nor stride varies."""
        varying, base = self.analyzer.polynomial(index).partition(lambda atoms, _: any(map(self._varies, atoms)))
        stride, rest = varying.divide(Polynomial.of(self.lane))
        if any(map(self._varies, stride.atoms())):
            return base, Polynomial.of(0), varying
        return base, stride, rest

    def _index(self, index: Expr) -> Expr | None:
        """A ramp, or a base plus constants, which back ends load without a gather."""
        base, stride, rest = self._split(index)
        if not rest.terms:
            return ramp(base.to_expr(index.dtype), stride.to_expr(index.dtype), self.lanes)
        offsets = (stride * Polynomial.of(self.lane) + rest).to_expr(index.dtype)
        if offsets.free_vars == {self.lane} and not any(isinstance(node, Load | Call) for node in nodes(offsets)):
            values = evaluate(offsets, {self.lane: range(self.lanes)})
            return base.to_expr(index.dtype) + pack([const(value) for value in values])
        return None
