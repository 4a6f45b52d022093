"""Converters for operators whose indices, or whose results' sizes, come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, expanded, reshaped, widened
from tilewright.frontends.pytorch.maths import scaled
from tilewright.frontends.pytorch.shaping import positions, transposed_back
from tilewright.graph import Value, varying
from tilewright.graph.effects import checked
from tilewright.graph.measuring import measure_size
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import Shape, is_empty, is_one, product, same_size
from tilewright.ops.rules import Requirements, normal_axis

_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _vector(x: Value) -> Value:
    """PyTorch lets a scalar stand for a vector of one element."""
    return reshaped(x, x.shape or (1,))


def within(indices: Value, size: Dim, *, from_end: bool = False) -> Value:
    """The indices, which are all checked even if only some of the result is used. Few operators take negative ones."""
    wide, limit = converted(indices, "int64"), converted(size, "int64")
    holds = ops.bitwise_and(ops.greater_equal(wide, ops.negative(limit) if from_end else 0), ops.less(wide, limit))
    return checked(indices, holds, "an index is out of range")


def _along(x: Value, axis: int, indices: Value) -> Value:
    return within(_vector(indices), _vector(x).shape[axis])


CONVERTERS.update(
    {
        "aten.embedding": lambda table, indices, *_: ops.take(table, within(indices, table.shape[0]), axis=0),
        "aten.index_select": lambda x, axis, i, *, out: reshaped(
            ops.take(_vector(x), _along(x, axis, i), axis=axis), out.shape
        ),
        "aten.nonzero": lambda x: ops.swap_last_axes(varying.nonzero(x)),
    }
)


@converts("aten.gather")
def _gather(x: Value, axis: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    if is_empty(indices.shape):
        return expanded(converted(0, x.dtype), indices.shape)
    return reshaped(ops.take_along_axis(_vector(x), _along(x, axis, indices), axis=axis), indices.shape)


@converts("aten.one_hot.default", "tilewright.one_hot")
def _one_hot(indices: Value, classes: Dim = -1) -> Value:
    if same_size(classes, -1):
        classes = measure_size(ops.add(ops.reduce_max(indices), 1))
    hot = ops.equal(ops.expand_dims(within(indices, classes), [-1]), positions(classes))
    return converted(hot, "int64")


@converts("aten.masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = Requirements().broadcast(x.shape, mask.shape)
    return varying.compress(expanded(x, shape), expanded(mask, shape))


@converts("aten.masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value, *, out: Result) -> Value:
    mask, count = expanded(mask, out.shape), product(source.shape)
    taken = converted(reshaped(mask, (product(out.shape),)), "int64")
    fits = ops.less_equal(ops.reduce_sum(taken), converted(count, "int64"))
    places = ops.minimum(ops.cumsum(taken, axis=0, exclusive=True), converted(count, "int64"))
    values = ops.take(ops.pad(reshaped(source, (count,)), widths=[(0, 1)]), reshaped(places, out.shape), axis=0)
    return checked(ops.where(mask, values, x), fits, "masked_scatter has fewer values than its mask has places")


@converts("aten._embedding_bag", "aten._embedding_bag_forward_only")
def _embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    _scales_gradient: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Value | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
    *,
    out: Result,
) -> list[Value]:
    """The modes are sum, mean and maximum. What belongs to no bag goes to one more, which is dropped."""
    indices, offsets = converted(within(indices, table.shape[0]), "int64"), converted(offsets, "int64")
    bags, places = out.shape[0], positions(indices.shape[0])
    edges = ops.concatenate(offsets, reshaped(converted(indices.shape[0], "int64"), (1,)), axis=0)
    in_order = ops.less_equal(offsets, ops.slice_axis(edges, 0, 1, None))
    offsets = checked(offsets, in_order, "the offsets of embedding_bag decrease, or lie beyond its indices")
    offsets = checked(offsets, ops.equal(ops.slice_axis(offsets, 0, 0, 1), 0), "the first offset must be 0")
    owners = ops.maximum(ops.subtract(ops.searchsorted(offsets, places, right=True), 1), 0)
    owners = ops.where(ops.equal(indices, padding), converted(bags, "int64"), owners)

    def gathered(terms: Value, start: Any, combine: str) -> Value:
        empty = expanded(converted(start, terms.dtype), (as_dim(bags + 1), *terms.shape[1:]))
        return ops.scatter_nd(empty, ops.expand_dims(owners, [1]), terms, combine=combine)

    rows = widened(ops.take(table, indices, axis=0))
    counts = gathered(expanded(converted(1, "int32"), (indices.shape[0], 1)), 0, "add")
    if mode == 2:  # eager keeps a NaN only if it comes first in its bag
        is_later = ops.greater(places, ops.take(gathered(places, indices.shape[0], "min"), owners, axis=0))
        rows = ops.where(ops.bitwise_and(ops.isnan(rows), ops.expand_dims(is_later, [1])), -math.inf, rows)
        y = ops.where(ops.greater(counts, 0), gathered(rows, -math.inf, "max"), 0)
    else:
        y = gathered(rows if weights is None else ops.multiply(rows, ops.expand_dims(widened(weights), [1])), 0, "add")
        y = ops.divide(y, converted(ops.maximum(counts, 1), y.dtype)) if mode == 1 else y
    return [converted(ops.strided_view(y, axis=0, start=0, size=bags), table.dtype)]


@converts("aten.repeat_interleave.Tensor")
def _repeated_positions(counts: Value, *, output_size: Any = None) -> Value:
    wide = checked(converted(counts, "int64"), ops.greater_equal(counts, 0), "a count of repeats is negative")
    total, ends = ops.reduce_sum(wide), ops.cumsum(wide, axis=0)
    size = measure_size(total) if output_size is None else output_size
    if output_size is not None:
        ends = checked(ends, ops.equal(total, converted(size, "int64")), "the repeats don't add up to output_size")
    return converted(ops.searchsorted(ends, positions(size), right=True), counts.dtype)


@converts("aten.histc")
def _histogram(x: Value, bins: int = 100, low: float = 0, high: float = 0) -> Value:
    if low >= high:
        raise Error("it needs the range of its bins")
    flat = converted(reshaped(x, (product(x.shape),)), "float64" if x.dtype == "float64" else "float32")
    inside = ops.bitwise_and(ops.greater_equal(flat, low), ops.less_equal(flat, high))
    places = ops.divide(ops.multiply(ops.subtract(flat, low), bins), high - low)
    places = converted(ops.where(inside, ops.minimum(places, bins - 1), 0), "int64")
    zeros = expanded(converted(0, "int32"), (bins,))
    counts = ops.scatter_along_axis(zeros, places, converted(inside, "int32"), combine="add")
    return converted(counts, x.dtype)


class _Selection:
    """NumPy's advanced indexing. `order` moves the indexed axes to the front, and `points` are positions in them."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        spread: list[Value | None] = []
        for index in indices:
            if index is None or index.dtype not in ("bool", "uint8"):
                spread.append(index if index is None else within(index, x.shape[len(spread)], from_end=True))
                continue
            rows = varying.nonzero(index)
            spread += [ops.squeeze(row, [0]) for row in ops.split(rows, 0, [1] * index.ndim)]
        self.indices = {axis: index for axis, index in enumerate(spread) if index is not None}
        self.order = (*self.indices, *(axis for axis in range(x.ndim) if axis not in self.indices))
        self.shape: Shape = Requirements().broadcast(*(index.shape for index in self.indices.values()))
        # Indices side by side leave their axes in their place. Otherwise those come first.
        first, count = min(self.indices), len(self.shape)
        before = first if max(self.indices) - first < len(self.indices) else 0
        rank = count + x.ndim - len(self.indices)
        self.result_order = (*range(count, count + before), *range(count), *range(count + before, rank))

    @property
    def points(self) -> Value:
        columns = [ops.broadcast_to(converted(index, "int64"), shape=self.shape) for index in self.indices.values()]
        return ops.stack(columns, axis=len(self.shape))


@converts("aten.index", "aten._unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    chosen = _Selection(x, indices)
    if len(chosen.indices) == 1:
        ((axis, index),) = chosen.indices.items()
        return ops.take(x, index, axis=axis)
    return ops.transpose(ops.gather_nd(ops.transpose(x, axes=chosen.order), chosen.points), axes=chosen.result_order)


@converts("aten.index_put", "aten._unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    values, mask = converted(values, x.dtype), indices[-1]
    if mask and mask.dtype.is_bool and not any(indices[:-1]) and all(map(is_one, values.shape)):
        mask = ops.reshape(mask, shape=(*mask.shape, *[1] * (x.ndim - len(indices) + 1 - mask.ndim)))
        return ops.where(mask, ops.add(x, reshaped(values, ())) if accumulate else reshaped(values, ()), x)
    chosen = _Selection(x, indices)
    moved = ops.transpose(x, axes=chosen.order)
    wanted = (*chosen.shape, *moved.shape[len(chosen.indices) :])
    values = reshaped(values, values.shape[max(values.ndim - len(wanted), 0) :])
    updates = transposed_back(
        expanded(values, tuple(wanted[axis] for axis in chosen.result_order)), chosen.result_order
    )
    combine = ("max" if x.dtype.is_bool else "add") if accumulate else "replace"
    return transposed_back(ops.scatter_nd(moved, chosen.points, updates, combine=combine), chosen.order)


def _put_along(x: Value, axis: int, indices: Value, values: Value, accumulate: bool) -> Value:
    before = [None] * normal_axis(axis, _vector(x).ndim)
    return reshaped(_index_put(_vector(x), [*before, _along(x, axis, indices)], values, accumulate), x.shape)


@converts("aten.index_copy")
def _index_copy(x: Value, axis: int, indices: Value, values: Value) -> Value:
    return _put_along(x, axis, indices, values, accumulate=False)


@converts("aten.index_add")
def _index_add(x: Value, axis: int, indices: Value, values: Value, *, alpha: Any = 1) -> Value:
    return converted(_put_along(widened(x), axis, indices, scaled(widened(values), alpha), accumulate=True), x.dtype)


@converts("aten.max_unpool2d", "aten.max_unpool3d")
def _unpool(x: Value, indices: Value, size: Sequence[Dim], *_: Any, out: Result) -> Value:
    planes, area = x.shape[: -len(size)], product(x.shape[-len(size) :])
    zeros = expanded(converted(0, x.dtype), (*planes, product(out.shape[-len(size) :])))
    return reshaped(_scatter(zeros, -1, *(reshaped(y, (*planes, area)) for y in (indices, x))), out.shape)


@converts("aten.scatter")
def _scatter(x: Value, axis: int, indices: Value, updates: Any, *, reduce: str | None = None) -> Value:
    if is_empty(indices.shape):
        return x
    indices, updates = _along(x, axis, indices), converted(updates, x.dtype)
    updates = updates if updates.ndim else expanded(updates, indices.shape)
    combine = _COMBINATIONS[reduce] if reduce else "replace"
    return reshaped(ops.scatter_along_axis(_vector(x), indices, updates, axis=axis, combine=combine), x.shape)


@converts("aten.scatter_add")
def _scatter_add(x: Value, axis: int, indices: Value, updates: Value) -> Value:
    return _scatter(x, axis, indices, updates, reduce="add")


@converts("aten.scatter_reduce")
def _scatter_reduce(
    x: Value, axis: int, indices: Value, updates: Value, how: str, *, include_self: bool = True
) -> Value:
    if not include_self:
        neutral = {"prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}.get(how, 0)
        x = _scatter(x, axis, indices, neutral)
    if how != "mean":
        return _scatter(x, axis, indices, updates, reduce=how)
    total = _scatter_add(widened(x), axis, indices, updates)
    counts = _scatter(expanded(converted(int(include_self), total.dtype), x.shape), axis, indices, 1, reduce="add")
    divide = ops.divide if x.dtype.is_float else ops.floor_divide
    return converted(divide(total, ops.maximum(counts, 1)), x.dtype)
