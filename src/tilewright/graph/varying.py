"""Operators whose results' sizes depend on their operands' values. Each counts first, and then gathers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph import containers
from tilewright.graph.flow import loop
from tilewright.graph.measuring import measure_size
from tilewright.graph.nodes import Value, apply, constant
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape, product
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


def suppress(boxes: Value, scores: Value, most: Value, overlap: Value, least_score: Value | None) -> Value:
    """Greedy non-maximum suppression of `boxes[batch, box]`, each two opposite corners, by `scores[batch, class, box]`.

    It gives a row of batch, class and box for each that stays: at most `most` to a class, and the best first. A box
    goes if it overlaps a better one by more than `overlap`, or scores no more than `least_score`.
    """
    if boxes.ndim != 3 or scores.ndim != 3:
        raise Error(
            f"the boxes {format_shape(boxes.shape)} and the scores {format_shape(scores.shape)} need three axes"
        )
    eligible = ops.greater(scores, least_score) if least_score else ops.equal(scores, scores)
    # Few boxes are usually eligible, so each class keeps only its own. The box past the end stands for none.
    count = measure_size(ops.maximum(ops.reduce_max(ops.count_true(eligible)), 0))
    chosen = _first_true(eligible, count + 1)
    alive = ops.less(chosen, ops.reshape(apply(ops.sizes, values=scores.shape[2:]), shape=()))
    points = ops.take_along_axis(ops.pad(scores, widths=[(0, 0), (0, 0), (0, 1)]), chosen, axis=2)
    padded = ops.pad(boxes, widths=[(0, 0), (0, 1), (0, 0)])
    corners = ops.gather_nd(padded, ops.expand_dims(chosen, [3]), batch_axes=1)

    def take_best(_: Value, state: Sequence[Value]) -> tuple[Value, list[Value]]:
        best = ops.best_alive(points, state[0])
        left = ops.outlive(corners, state[0], best, overlap)
        box = ops.take_along_axis(ops.where(state[0], chosen, -1), best, axis=2)
        return _any(left), [left, box]

    _, picks = loop(take_best, [alive], most, _any(alive), [points, corners, chosen, overlap])
    table = ops.squeeze(containers.stack(picks, axis=2), [3])
    kept = nonzero(ops.greater_equal(table, 0))
    numbers = ops.gather_nd(table, ops.swap_last_axes(kept))
    return ops.swap_last_axes(ops.concatenate(ops.slice_axis(kept, 0, 0, 2), ops.expand_dims(numbers, [0]), axis=0))


def _any(mask: Value) -> Value:
    return ops.greater(ops.reduce_sum(ops.cast(mask, dtype="int64")), 0)
