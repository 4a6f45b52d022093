"""Converters for operators whose indices, or whose results' sizes, come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, converted, converts, expanded, reshaped
from tilewright.frontends.pytorch.shaping import positions, transposed_back
from tilewright.graph import Value, varying
from tilewright.graph.measuring import measure_size
from tilewright.ir.shapes import Shape, is_one, product
from tilewright.ops.rules import Requirements

_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _vector(x: Value) -> Value:
    """PyTorch lets a scalar stand for a vector of one element."""
    return reshaped(x, x.shape or (1,))


CONVERTERS.update(
    {
        "aten.embedding": lambda table, indices, *_: ops.take(table, indices, axis=0),
        "aten.index_select": lambda x, axis, i, *, out: reshaped(
            ops.take(_vector(x), _vector(i), axis=axis), out.shape
        ),
        "aten.nonzero": lambda x: ops.swap_last_axes(varying.nonzero(x)),
    }
)


@converts("aten.gather")
def _gather(x: Value, axis: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    return reshaped(ops.take_along_axis(_vector(x), _vector(indices), axis=axis), indices.shape)


@converts("aten.masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = Requirements().broadcast(x.shape, mask.shape)
    return varying.compress(expanded(x, shape), expanded(mask, shape))


@converts("aten.repeat_interleave.Tensor")
def _repeated_positions(counts: Value, *, output_size: Any = None) -> Value:
    size = measure_size(ops.reduce_sum(converted(counts, "int64"))) if output_size is None else output_size
    ends = ops.cumsum(converted(counts, "int64"), axis=0)
    return converted(ops.searchsorted(ends, positions(size), right=True), counts.dtype)


@converts("aten.histc")
def _histogram(x: Value, bins: int = 100, low: float = 0, high: float = 0) -> Value:
    if low >= high:
        raise Error("it needs the range of its bins")
    flat = converted(reshaped(x, (product(x.shape),)), "float64" if x.dtype == "float64" else "float32")
    inside = ops.bitwise_and(ops.greater_equal(flat, low), ops.less_equal(flat, high))
    places = ops.divide(ops.multiply(ops.subtract(flat, low), bins), high - low)
    places = converted(ops.where(inside, ops.minimum(places, bins - 1), 0), "int64")
    counts = _scatter_add(expanded(converted(0, "int32"), (bins,)), 0, places, inside)
    return converted(counts, x.dtype)


class _Selection:
    """NumPy's advanced indexing. `order` moves the indexed axes to the front, and `points` are positions in them."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        spread: list[Value | None] = []
        for index in indices:
            if index is None or index.dtype not in ("bool", "uint8"):
                spread.append(index)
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


@converts("aten.scatter")
def _scatter(x: Value, axis: int, indices: Value, updates: Any, *, reduce: str | None = None) -> Value:
    indices, updates = _vector(indices), converted(updates, x.dtype)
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
    counts = _scatter(expanded(converted(int(include_self), x.dtype), x.shape), axis, indices, 1, reduce="add")
    divide = ops.divide if x.dtype.is_float else ops.floor_divide
    return divide(_scatter_add(x, axis, indices, updates), ops.maximum(counts, 1))
