"""Reductions over axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dtype import BOOL, INT64, DType
from tilewright.errors import Error
from tilewright.ir import Expr, ExprLike, Var, as_expr, binary, cast, const
from tilewright.ir.printer import Printer
from tilewright.ir.traverse import substituter
from tilewright.te.tensor import Axis


@dataclass(frozen=True, eq=False)
class Reducer:
    """How to combine values: `combined` in terms of the running values `left` and the new ones `right`.

    `op` names the binary operator if the reducer is just that, in which case it may be regrouped freely.
    """

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    combined: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    op: str | None = None

    def combine(self, running: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        values = dict(zip(self.left + self.right, [*running, *new], strict=True))
        return list(map(substituter(values), self.combined))


def make_reducer(
    name: str,
    combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[ExprLike]],
    identity: Sequence[Expr],
    op: str | None = None,
) -> Reducer:
    left = tuple(Var("x", value.dtype, is_data=True) for value in identity)
    right = tuple(Var("y", value.dtype, is_data=True) for value in identity)
    combined = [cast(value, start.dtype) for value, start in zip(combine(left, right), identity, strict=True)]
    return Reducer(name, left, right, tuple(combined), tuple(identity), op)


@functools.cache
def operator_reducer(op: str, dtype: DType) -> Reducer:
    identity = {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest, "or": 0, "and": -1}[op]
    name = {"add": "sum", "mul": "prod"}.get(op, op)
    return make_reducer(name, lambda x, y: [binary(op, x[0], y[0])], [const(identity, dtype)], op)


class Reduce(Expr):
    """Value `value_index` of `reducer` applied to `sources` at the points of `axes` where `condition` holds.

    The axes' ranges are operands too, since they may depend on variables that get substituted.
    """

    __slots__ = ()

    @property
    def reducer(self) -> Reducer:
        return self.detail[0]

    @property
    def value_index(self) -> int:
        return self.detail[1]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.detail[2]

    @property
    def condition(self) -> Expr:
        return self.operands[0]

    @property
    def sources(self) -> tuple[Expr, ...]:
        return self.operands[1 : 1 + len(self.reducer.identity)]

    @property
    def ranges(self) -> list[tuple[Expr, Expr]]:
        """Each axis's begin and extent."""
        bounds = self.operands[1 + len(self.reducer.identity) :]
        return list(zip(bounds[::2], bounds[1::2], strict=True))

    def sibling(self, value_index: int) -> Reduce:
        """Another value of the same reduction."""
        dtype = self.reducer.identity[value_index].dtype
        return Reduce.intern(dtype, self.operands, (self.reducer, value_index, self.axes), is_data=True)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Reduce.intern(self.dtype, tuple(operands), self.detail, is_data=True)

    def _find_free_vars(self) -> frozenset[Var]:
        return super()._find_free_vars().difference(self.axes)

    def format(self, printer: Printer) -> str:
        sources = ", ".join(map(printer.expr, self.sources))
        where = "" if self.condition is const(True) else f", where={printer.expr(self.condition)}"
        return f"{self.reducer.name}({sources}, axis=[{', '.join(map(printer.name, self.axes))}]{where})"


def reduce_axis(extent: ExprLike, name: str = "k", begin: ExprLike = 0, dtype: Any = INT64) -> Axis:
    return Axis(name, extent, begin, is_reduction=True, dtype=dtype)


def reduce(
    reducer: Reducer, sources: Sequence[ExprLike], axis: Axis | Sequence[Axis], where: ExprLike | None = None
) -> list[Expr]:
    """One expression for each value that `reducer` combines."""
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    for each in axes:
        if not (isinstance(each, Axis) and each.is_reduction):
            raise Error(f"can't reduce over {each}: make the axis with reduce_axis()")
    values = [cast(source, start.dtype) for source, start in zip(sources, reducer.identity, strict=True)]
    bounds = [cast(bound, each.dtype) for each in axes for bound in (each.begin, each.extent)]
    operands = (cast(True if where is None else where, BOOL), *values, *bounds)
    return [Reduce.intern(value.dtype, operands, (reducer, n, axes), is_data=True) for n, value in enumerate(values)]


def reduce_by(op: str, source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None) -> Expr:
    """A reduction by a binary operator: add, mul, min, max, and, or."""
    value = as_expr(source)
    return reduce(operator_reducer(op, value.dtype), [value], axis, where)[0]


def sum(source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None) -> Expr:
    return reduce_by("add", source, axis, where)


def max(source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None) -> Expr:
    return reduce_by("max", source, axis, where)


def min(source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None) -> Expr:
    return reduce_by("min", source, axis, where)
