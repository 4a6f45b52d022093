"""Converters for operators that make, rearrange and index tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.tflite.images import channels_first, channels_last, is_image
from tilewright.frontends.tflite.table import MOVING, REAL, known
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.graph import Value, apply, constant, varying
from tilewright.graph.effects import checked
from tilewright.graph.measuring import broadcast_shape, integers, may_be_negative, named, stretched_to
from tilewright.ir import Dim, as_dim, as_index, equal, select
from tilewright.ir.shapes import ceil_div, larger, product, same_size
from tilewright.ops.rules import normal_axis

_REFLECT, _SYMMETRIC = 0, 1

MOVING.update(
    BROADCAST_ARGS=lambda a, b: _vector(broadcast_shape(_sizes(a), _sizes(b)), a),
    BROADCAST_TO=lambda x, shape: ops.broadcast_to(stretched_to(x, _sizes(shape)), shape=_sizes(shape)),
    DENSIFY=lambda x: x,  # a sparse constant is read as a dense one
    EXPAND_DIMS=lambda x, axis: ops.expand_dims(x, known(axis, "axis")),
    FILL=lambda shape, value: ops.broadcast_to(_scalar(value), shape=_sizes(shape)),
    GATHER_ND=lambda x, indices: ops.gather_nd(x, _positions(indices)),
    RANK=lambda x: constant(x.ndim, "int32"),
    REVERSE_V2=lambda x, axes: functools.reduce(ops.flip, known(axes, "axes"), x),
    TILE=lambda x, repeats: ops.tile(x, repeats=_sizes(repeats)),
    TRANSPOSE=lambda x, axes: ops.transpose(x, axes=[normal_axis(n, x.ndim) for n in known(axes, "permutation")]),
    WHERE=lambda x: ops.swap_last_axes(varying.nonzero(x)),
    ZEROS_LIKE=lambda x: ops.broadcast_to(constant(0, x.dtype), shape=x.shape),
)
REAL["EMBEDDING_LOOKUP"] = lambda indices, table: ops.take(table, _positions(indices))


def _sizes(value: Value) -> tuple[Dim, ...]:
    return tuple(map(named, integers(value)))


def _vector(sizes: Sequence[Dim], like: Value | Tensor) -> Value:
    return ops.cast(apply(ops.sizes, values=tuple(sizes)), dtype=like.dtype)


def _scalar(value: Value) -> Value:
    return ops.reshape(value, shape=())


def _positions(indices: Value) -> Value:
    """Ours would count from the end."""
    return checked(indices, ops.greater_equal(indices, 0), "an index is negative")


def _pairs(value: Value) -> list[tuple[Dim, Dim]]:
    sizes = _sizes(value)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Error(f"its paddings {list(sizes)} can't be negative")
    return list(zip(sizes[::2], sizes[1::2], strict=True))


@MOVING.converts("SHAPE")
def _shape(x: Value, *, results: Sequence[Tensor]) -> Value:
    return _vector(x.shape, results[0])


@MOVING.converts("RESHAPE")
def _reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    if shape is not None and shape.ndim == 1:
        return ops.reshape(x, shape=_sizes(shape))
    return ops.reshape(x, shape=() if new_shape == (0,) else new_shape)  # as early converters wrote a scalar's


@MOVING.converts("SQUEEZE")
def _squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return ops.squeeze(x, squeeze_dims or None)


@MOVING.converts("CONCATENATION")
def concatenate(*parts: Value, axis: int = 0) -> Value:
    rank = parts[0].ndim
    if rank > 2 and normal_axis(axis, rank) == rank - 1 and any(map(is_image, parts)):
        return channels_last(ops.concatenate(*map(channels_first, parts), axis=1))
    return ops.concatenate(*parts, axis=axis)


@MOVING.converts("PACK")
def _pack(*parts: Value, axis: int = 0) -> Value:
    return ops.stack(parts, axis)


def _equal_parts(x: Value, axis: int, count: int, results: Sequence[Tensor]) -> list[Value]:
    if count != len(results):
        raise Error(f"it makes {count} parts, but has {len(results)} outputs")
    return ops.split(x, axis, [as_dim(x.shape[normal_axis(axis, x.ndim)] // count)] * count)


@MOVING.converts("UNPACK")
def _unpack(x: Value, *, results: Sequence[Tensor], num: int = 0, axis: int = 0) -> list[Value]:
    return [ops.squeeze(part, [axis]) for part in _equal_parts(x, axis, num, results)]


@MOVING.converts("SPLIT")
def _split(axis: Value, x: Value, *, results: Sequence[Tensor], num_splits: int = 0) -> list[Value]:
    (along,) = known(axis, "axis")
    return _equal_parts(x, along, num_splits, results)


@MOVING.converts("SPLIT_V")
def _split_by_lengths(x: Value, lengths: Value, axis: Value, *, num_splits: int = 0) -> list[Value]:
    (along,), sizes = known(axis, "axis"), _sizes(lengths)
    rest = as_dim(x.shape[normal_axis(along, x.ndim)] - sum(sizes) - 1)
    return ops.split(x, along, [rest if same_size(size, -1) else size for size in sizes])


def _zero_of(tensor: Tensor) -> Value | None:
    return constant(tensor.quantisation.zero[0], tensor.dtype) if tensor.quantisation else None


@MOVING.converts("PAD", "PADV2")
def _pad(x: Value, paddings: Value, fill: Value | None = None, *, results: Sequence[Tensor]) -> Value:
    widths, fill = _pairs(paddings), _scalar(fill) if fill else _zero_of(results[0])
    if is_image(x):
        return channels_last(ops.pad(channels_first(x), fill, widths=[widths[0], widths[-1], *widths[1:-1]]))
    return ops.pad(x, fill, widths=widths)


@MOVING.converts("MIRROR_PAD")
def _mirror_pad(x: Value, paddings: Value, *, mode: int = _REFLECT) -> Value:
    if mode == _REFLECT:
        return ops.pad(x, widths=_pairs(paddings), mode="reflect")
    if mode != _SYMMETRIC:
        raise Error(f"its mode, number {mode}, is not supported")
    for axis, (size, (before, after)) in enumerate(zip(x.shape, _pairs(paddings), strict=True)):
        if not same_size(before + after, 0):
            first = ops.strided_view(x, axis=axis, start=0, size=before)
            last = ops.strided_view(x, axis=axis, start=as_dim(size - after), size=after)
            x = ops.concatenate(ops.flip(first, axis), x, ops.flip(last, axis), axis=axis)
    return x


@MOVING.converts("SLICE")
def _slice(x: Value, begin: Value, size: Value) -> Value:
    for axis, (whole, first, count) in enumerate(zip(x.shape, _sizes(begin), integers(size), strict=True)):
        length = named(select(equal(count, -1), as_index(whole - first), as_index(count)))
        x = checked(x, (as_index(first) >= 0) & (as_index(first + length) <= whole), "a slice is out of range")
        x = ops.strided_view(x, axis=axis, start=first, size=length)
    return x


@MOVING.converts("STRIDED_SLICE")
def _strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: int = 0,
) -> Value:
    entries, axis = list(zip(integers(begin), integers(end), known(strides, "strides"), strict=True)), 0
    for n, (first, last, step) in enumerate(entries):
        if ellipsis_mask >> n & 1:
            axis = x.ndim - sum(not new_axis_mask >> later & 1 for later in range(n + 1, len(entries)))
        elif new_axis_mask >> n & 1:
            x, axis = ops.expand_dims(x, [axis]), axis + 1
        elif shrink_axis_mask >> n & 1:
            x = ops.take(x, _scalar(apply(ops.sizes, values=(0 if begin_mask >> n & 1 else first,))), axis=axis)
        else:
            stop = as_dim(first + last) if offset else last
            x = ops.slice_axis(
                x, axis, None if begin_mask >> n & 1 else first, None if end_mask >> n & 1 else stop, step
            )
            if may_be_negative(first, last) and x.node:
                x = x.node.op(*x.node.inputs, **x.node.attrs | {"size": named(x.node.attrs["size"])})
            axis += 1
    return x


@MOVING.converts("DYNAMIC_UPDATE_SLICE")
def _update_slice(x: Value, update: Value, starts: Value) -> Value:
    """The update is moved so that it fits."""
    lengths, whole = _vector(update.shape, starts), _vector(x.shape, starts)
    first = ops.clip(starts, constant(0, starts.dtype), ops.subtract(whole, lengths))
    return ops.strided_set(x, update, first, ops.add(first, lengths))


@MOVING.converts("GATHER")
def _gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis, indices = normal_axis(axis, x.ndim), _positions(indices)
    shared = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not shared:
        return ops.take(x, indices, axis=axis)
    batch, outer, inner = map(product, (x.shape[:shared], x.shape[shared:axis], x.shape[axis + 1 :]))
    count, rows = product(indices.shape[shared:]), ops.reshape(x, shape=(batch, outer, x.shape[axis], inner))
    spread = ops.broadcast_to(ops.reshape(indices, shape=(batch, 1, count, 1)), shape=(batch, outer, count, inner))
    shape = (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])
    return ops.reshape(ops.take_along_axis(rows, spread, axis=2), shape=shape)


@MOVING.converts("SCATTER_ND")
def _scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    zeros = ops.broadcast_to(constant(0, updates.dtype), shape=_sizes(shape))
    return ops.scatter_nd(zeros, _positions(indices), updates, combine="add")


@MOVING.converts("ONE_HOT")
def _one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    (count,) = _sizes(depth)
    return ops.one_hot(indices, _scalar(on), _scalar(off), depth=count, axis=axis, wrap=False)


@MOVING.converts("TOPK_V2")
def _top_k(x: Value, k: Value, *, results: Sequence[Tensor]) -> list[Value]:
    (count,) = _sizes(k)
    values, positions = ops.top_k(x, k=count)
    return [values, ops.cast(positions, dtype=results[1].dtype)]


@MOVING.converts("RANGE")
def _range(start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = map(_scalar, (start, limit, delta))
    if start.dtype.is_float:  # LiteRT counts in that type
        (count,) = _sizes(ops.cast(ops.ceil(ops.divide(ops.subtract(limit, start), delta)), dtype="int64"))
    else:
        (first,), (last,), (step,) = integers(start), integers(limit), known(delta, "step")
        count = named(larger(ceil_div(as_dim((last - first) * (1 if step > 0 else -1)), abs(step)), 0))
    return ops.add(ops.multiply(ops.cast(apply(ops.arange, size=count), dtype=start.dtype), delta), start)


@MOVING.converts("REVERSE_SEQUENCE")
def _reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    fit = ops.bitwise_and(ops.greater_equal(lengths, 0), ops.less_equal(lengths, _vector([x.shape[seq_dim]], lengths)))
    return ops.reverse_sequence(
        x, checked(lengths, fit, "a length is out of range"), axis=seq_dim, batch_axis=batch_dim
    )


@MOVING.converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _move_blocks(x: Value, *, kind: str, block_size: int = 0) -> Value:
    move = ops.depth_to_space if kind == "DEPTH_TO_SPACE" else ops.space_to_depth
    return channels_last(move(channels_first(x), block_size))


@MOVING.converts("SPACE_TO_BATCH_ND")
def _space_to_batch(x: Value, blocks: Value, paddings: Value, *, results: Sequence[Tensor]) -> Value:
    return ops.space_to_batch(x, known(blocks, "block"), _pairs(paddings), _zero_of(results[0]))


@MOVING.converts("BATCH_TO_SPACE_ND")
def _batch_to_space(x: Value, blocks: Value, crops: Value) -> Value:
    sizes = known(blocks, "block")
    whole = ops.batch_to_space(x, sizes, [(0, 0)] * len(sizes))
    for axis, (before, after) in enumerate(_pairs(crops), 1):
        whole = ops.strided_view(whole, axis=axis, start=before, size=as_dim(whole.shape[axis] - before - after))
    return whole
