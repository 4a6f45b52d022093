"""Operators whose results' sizes depend on their operands' values. Each counts first, and then gathers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.flow import loop
from tilewright.graph.measuring import measure_size, named
from tilewright.graph.nodes import Value, apply, constant, typical
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import ceil_div, format_shape, larger, product, smaller
from tilewright.ops.rules import normal_axis, replaced


def _truths(x: Value) -> Value:
    return x if x.dtype.is_bool else ops.not_equal(x, 0)


def _first_true(mask: Value, count: Dim) -> Value:
    """Where along the last axis the first `count` true elements are. Past the last of them, it is that axis's size."""
    running = ops.cumsum(ops.cast(mask, dtype="int64"), axis=-1)
    wanted = ops.broadcast_to(apply(ops.arange, size=count), shape=(*mask.shape[:-1], count))
    return ops.searchsorted(running, wanted, right=True)


def true_positions(mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    flat = ops.reshape(_truths(mask), shape=(product(mask.shape),))
    return _first_true(flat, measure_size(ops.count_true(flat)))


def nonzero(x: Value) -> Value:
    """The indices of the elements that are not zero, in a row for each axis."""
    positions = true_positions(x)
    if x.ndim == 0:
        return ops.broadcast_to(constant(0, "int64"), shape=(0, *positions.shape))
    strides = apply(ops.sizes, values=tuple(product(x.shape[axis + 1 :]) for axis in range(x.ndim)))
    sizes = apply(ops.sizes, values=x.shape)
    return ops.floor_mod(ops.floor_divide(positions, ops.expand_dims(strides, [1])), ops.expand_dims(sizes, [1]))


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    return (ops.reshape(x, shape=(product(x.shape),)), 0) if axis is None else (x, normal_axis(axis, x.ndim))


def compress(x: Value, keep: Value, axis: int | None = None) -> Value:
    """The slices along an axis, or else the elements, for which the vector `keep` is true. It may be shorter."""
    x, axis = _along(x, axis)
    return ops.take(x, true_positions(keep), axis=axis)


def distinct(x: Value, axis: int | None = None, *, ordered: bool = True) -> list[Value]:
    """The distinct slices along an axis, or else elements; where each first stands; each one's place among them; and
    how often each occurs. They are sorted, or else in the order of their first occurrences."""
    x, axis = _along(x, axis)
    keys = x
    if x.ndim > 1:
        columns = ops.transpose(x, axes=(*(n for n in range(x.ndim) if n != axis), axis))
        keys = _column_ranks(ops.reshape(columns, shape=(product(replaced(x.shape, axis, 1)), x.shape[axis])))
    _, firsts, inverse, count, counts = ops.unique(keys, ordered=ordered)
    size = measure_size(count)
    firsts, counts = (ops.strided_view(y, axis=0, start=0, size=size) for y in (firsts, counts))
    return [ops.take(x, firsts, axis=axis), firsts, inverse, counts]


def _column_ranks(matrix: Value) -> Value:
    """For each column, how many come before it in a dictionary's order.

    Each row is ranked alone. The ranks of two rows are then the digits of one key, until one row is left.
    """
    count = matrix.shape[1]

    def ranked(keys: Value) -> Value:
        return ops.searchsorted(ops.sort(keys), keys)

    def halved(ranks: Value) -> Value:
        pairs = ceil_div(ranks.shape[0], 2)
        even = ops.pad(ranks, widths=((0, as_dim(2 * pairs - ranks.shape[0])), (0, 0)))
        high, low = (ops.strided_view(even, axis=0, start=n, size=pairs, step=2) for n in (0, 1))
        return ranked(ops.add(ops.multiply(high, apply(ops.sizes, values=(count,))), low))

    def has_several(ranks: Value) -> Value:
        return ops.greater(apply(ops.sizes, values=ranks.shape[:1]), 1)

    def turn(_: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
        fewer = halved(state[0])
        return has_several(fewer), [fewer]

    ranks = ranked(matrix)
    if isinstance(matrix.shape[0], int):
        while typical(ranks.shape[0]) > 1:
            ranks = halved(ranks)
    else:
        (ranks,) = loop(turn, [ranks], None, has_several(ranks), [matrix])
    return ops.reduce_sum(ranks, axes=0)  # of one row, or of none


def suppress(
    boxes: Value, scores: Value, most: Dim, overlap: Value, least_score: Value | None, *, centred: bool = False
) -> Value:
    """A row of image, class and box for each of `ops.greedy_picks`."""
    if boxes.ndim != 3 or scores.ndim != 3:
        raise Error(
            f"the boxes {format_shape(boxes.shape)} and the scores {format_shape(scores.shape)} need three axes"
        )
    most = named(smaller(larger(most, 0), scores.shape[2]))
    picks, counts = ops.greedy_picks(scores, boxes, overlap, least_score, most=most, centred=centred)
    counts = ops.reshape(counts, shape=(product(counts.shape),))
    ends, places = ops.cumsum(counts, axis=0), apply(ops.arange, size=measure_size(ops.reduce_sum(counts)))
    return ops.listed_picks(picks, ends, ops.searchsorted(ends, places, right=True))
