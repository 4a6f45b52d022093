"""Operators whose results' sizes depend on their operands' values. Each counts first, and then gathers."""

from __future__ import annotations

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.measuring import measure_size, named
from tilewright.graph.nodes import Value, apply, constant
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape, larger, product, smaller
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
        rows = ops.transpose(x, axes=(axis, *(n for n in range(x.ndim) if n != axis)))
        keys = ops.row_ranks(ops.reshape(rows, shape=(x.shape[axis], product(replaced(x.shape, axis, 1)))))
    _, firsts, inverse, count, counts = ops.unique(keys, ordered=ordered)
    size = measure_size(count)
    firsts, counts = (ops.strided_view(y, axis=0, start=0, size=size) for y in (firsts, counts))
    return [ops.take(x, firsts, axis=axis), firsts, inverse, counts]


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
