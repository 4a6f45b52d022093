"""Sorting and searching. Sorts are stable, and NaN counts as larger than any number."""

from __future__ import annotations

from tilewright import ir, te
from tilewright.ir import Dim, Expr, as_index
from tilewright.ir.intrinsics import isnan
from tilewright.ir.shapes import format_shape, larger
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.indexing import take_along_axis
from tilewright.ops.movement import strided_view
from tilewright.ops.rules import Requirements, normal_axis, replaced, same_dtype
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Axis

__all__ = ["argsort", "searchsorted", "sort", "top_k", "top_positions"]

_RUN = 64
"""Up to this length, counting each element's predecessors beats merging."""


def _below(a: Expr, b: Expr) -> Expr:
    return (a < b) | (isnan(b) & ~isnan(a))


@operator(Kind.HEAVY)
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> Tensor:
    """The int64 positions of the elements in order. Short runs are sorted by rank, and then merged in pairs.

    An axis of symbolic length is one run here. A model's kernels don't follow this definition.
    """
    axis = normal_axis(axis, x.ndim)
    size = x.shape[axis]
    run = _RUN if isinstance(size, int) else larger(size, 1)

    def precedes(i: tuple[Expr, ...], first: Expr, second: Expr) -> Expr:
        a, b = x[replaced(i, axis, first)], x[replaced(i, axis, second)]
        a, b = (b, a) if descending else (a, b)
        return _below(a, b) | (~_below(b, a) & (first < second))

    def own_run(i: tuple[Expr, ...]) -> tuple[Expr, Axis]:
        start = i[axis] // run * run if isinstance(size, int) else as_index(0)
        return start, te.reduce_axis(ir.minimum(size - start, run), begin=start)

    def rank(*i: Expr) -> Expr:
        start, k = own_run(i)
        return start + te.sum(as_index(precedes(i, k, i[axis])), k)

    ranks = compute(x.shape, rank, "rank")

    def ranked(*i: Expr) -> Expr:
        _, k = own_run(i)
        return te.sum(ir.select(ranks[replaced(i, axis, k)].equal(i[axis]), k, 0), k)

    def merged(order: Tensor, width: int) -> Tensor:
        def element(*i: Expr) -> Expr:
            start, done = i[axis] // (2 * width) * (2 * width), i[axis] % (2 * width)
            left, right = ir.minimum(size - start, width), ir.clamp(size - start - width, 0, width)

            def heads(a: Expr, b: Expr) -> list[Expr]:
                return [order[replaced(i, axis, ir.clamp(at, 0, size - 1))] for at in (start + a, start + width + b)]

            # A binary search for how many of the elements before this one came from the left run.
            taken, most = ir.maximum(done - right, 0), ir.minimum(done, left)
            for bit in reversed(range(width.bit_length())):
                more = taken + (1 << bit)
                taken = ir.select((more <= most) & precedes(i, *heads(more - 1, done - more)), more, taken)
            a, b = heads(taken, done - taken)
            return ir.select((taken < left) & ((done - taken >= right) | precedes(i, a, b)), a, b)

        return compute(x.shape, element, "merge")

    order, width = compute(x.shape, ranked, "argsort"), _RUN
    while isinstance(size, int) and width < size:
        order, width = merged(order, width), 2 * width
    return order


def sort(x: AnyTensor, *, axis: int = -1, descending: bool = False) -> AnyTensor:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


@operator(Kind.HEAVY)
def top_positions(x: Tensor, *, k: Dim, axis: int, largest: bool) -> Tensor:
    axis, requires = normal_axis(axis, x.ndim), Requirements()
    message = f"can't take {k} elements along axis {axis} of {format_shape(x.shape)}"
    requires.that(ir.all_of(k >= 0, k <= x.shape[axis]), message)
    first = strided_view(argsort(x, axis=axis, descending=largest), axis=axis, start=0, size=k)
    return compute(first.shape, lambda *i: first[i], "top_positions", requires)


def top_k(x: AnyTensor, *, k: Dim, axis: int = -1, largest: bool = True) -> tuple[AnyTensor, AnyTensor]:
    """The `k` largest or smallest elements in order, and their int64 positions."""
    positions = top_positions(x, k=k, axis=axis, largest=largest)
    return take_along_axis(x, positions, axis=axis), positions


@operator(Kind.HEAVY)
def searchsorted(ordered: Tensor, values: Tensor, *, right: bool = False) -> Tensor:
    """The int64 place for each value along the last axis of `ordered`: a vector, or a row for each row of values."""
    same_dtype(ordered, values)
    requires = Requirements()
    message = f"can't search {format_shape(ordered.shape)} for values of shape {format_shape(values.shape)}"
    requires.that(ordered.ndim == 1 or ordered.ndim == values.ndim > 0, message)
    for rows, value_rows in zip(ordered.shape[:-1], values.shape, strict=False):
        requires.equal(rows, value_rows, message)
    size = ordered.shape[-1]

    def element(*i: Expr) -> Expr:
        def passes(k: Expr) -> Expr:
            entry = ordered[(*i[: ordered.ndim - 1], k)]
            return ~_below(values[i], entry) if right else _below(entry, values[i])

        if not isinstance(size, int):
            k = te.reduce_axis(size)
            return te.sum(as_index(passes(k)), k)
        count = as_index(0)
        for bit in reversed(range(size.bit_length())):
            more = count + (1 << bit)
            count = ir.select((more <= size) & passes(ir.minimum(more, size) - 1), more, count)
        return count

    return compute(values.shape, element, "searchsorted", requires)
