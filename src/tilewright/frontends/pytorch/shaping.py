"""Converters for operators that make and rearrange tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir, ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, expanded, reshaped
from tilewright.graph import Value, apply
from tilewright.graph.effects import checked
from tilewright.ir import Dim, as_dim, as_index
from tilewright.ir.shapes import is_empty, is_one, is_static, larger, product, same_shape, same_size, smaller
from tilewright.ops.contraction import diagonal
from tilewright.ops.rules import accumulator, normal_axis, replaced


@converts(
    "aten.alias", "aten.clone", "aten.detach", "aten.lift_fresh_copy", "aten._to_copy", "prims.convert_element_type"
)
def _same(x: Value, *_: Any, out: Result) -> Value:
    return converted(x, out.dtype)


@converts("aten.reshape.default", "aten.view.default", "aten._unsafe_view", "aten._reshape_alias")
@converts("aten.squeeze", "aten.unsqueeze")
def _reshape(x: Value, *_: Any, out: Result) -> Value:
    return reshaped(x, out.shape)


@converts("aten.view.dtype")
def _reinterpret(x: Value, _: Any, *, out: Result) -> Value:
    if x.dtype.bytes != out.dtype.bytes:
        raise Error(f"can't view {x.dtype} values as {out.dtype}, which has another width")
    return ops.reinterpret(x, dtype=out.dtype)


def filled(number: Any, out: Result) -> Value:
    return expanded(converted(number, out.dtype), out.shape)


CONVERTERS.update(
    {
        "aten.expand": lambda x, _, *, implicit=False, out: expanded(x, out.shape),
        "aten.permute": lambda x, axes: ops.transpose(x, axes=tuple(normal_axis(axis, x.ndim) for axis in axes)),
        "aten._neg_view": lambda x: ops.negative(x),
        "aten.flip": lambda x, axes: functools.reduce(ops.flip, axes if x.ndim else (), x),
        "aten.tril": lambda x, k=0: ops.triangle(x, converted(k, "int64"), upper=False),
        "aten.triu": lambda x, k=0: ops.triangle(x, converted(k, "int64"), upper=True),
        "aten.copy": lambda _, source, non_blocking=False, *, out: filled(source, out),
        "aten.scalar_tensor": lambda number, *, out: filled(number, out),
        **dict.fromkeys(("aten.full", "aten.full_like", "aten.fill"), lambda _, number, *, out: filled(number, out)),
        **dict.fromkeys(("aten.empty", "aten.empty_like", "aten.empty_strided"), lambda *_, out: filled(0, out)),
        **dict.fromkeys(("aten.empty_permuted", "aten.new_empty_strided"), lambda *_, out: filled(0, out)),
    }
)


def positions(size: Dim) -> Value:
    return apply(ops.arange, size=size)


def _real(out: Result) -> str:
    """A constant costs nothing in float64, which some GPUs lack."""
    return "float64" if is_static(out.shape) or out.dtype == "float64" else "float32"


@converts("aten.linspace")
def _evenly_spaced(start: Any, end: Any, steps: Dim, *, out: Result) -> Value:
    """Each half is counted from its own end. Integers are truncated from float64, and their bounds first."""
    if out.dtype.is_float:
        real = _real(out) if isinstance(start, int | float) and isinstance(end, int | float) else accumulator(out.dtype)
    else:
        real, start, end = "float64", converted(start, out.dtype), converted(end, out.dtype)
    start, end, done, last = (converted(x, real) for x in (start, end, positions(steps), as_dim(steps - 1)))
    step = ops.divide(ops.subtract(end, start), ops.maximum(last, 1))
    rising = ops.add(start, ops.multiply(step, done))
    falling = ops.subtract(end, ops.multiply(step, ops.subtract(last, done)))
    is_early = ops.less(positions(steps), converted(larger(as_dim(steps // 2), 1), "int64"))
    return converted(ops.where(is_early, rising, falling), out.dtype)


@converts("aten.arange")
def _range(*bounds: Any, out: Result) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if out.dtype.is_integer:  # eager drops the fractions first
        start, step = (converted(number, "int64") for number in (start, step))
        return converted(ops.add(ops.multiply(positions(out.shape[0]), step), start), out.dtype)
    exact = _real(out) if any(isinstance(number, float | Value) for number in (start, step)) else "int64"
    steps = ops.multiply(converted(positions(out.shape[0]), exact), converted(step, exact))
    return converted(ops.add(steps, converted(start, exact)), out.dtype)


def _from_start(index: Dim, size: Dim) -> Dim:
    """Where an index lies that may count from the end."""
    if isinstance(index, int):
        return as_dim(index + size) if index < 0 else index
    return as_dim(ir.select(index < 0, index + size, index))


def _part(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    if step == 1 and same_size(start, 0) and same_size(size, x.shape[axis]):
        return x
    return ops.strided_view(x, axis=axis, start=start, size=size, step=1 if is_one(size) else step)


@converts("aten.slice")
def _slice(x: Value, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1, *, out: Result) -> Value:
    axis = normal_axis(axis, x.ndim)
    if not out.is_known:
        return ops.slice_axis(x, axis, start, stop, step)
    return _part(x, axis, larger(_from_start(0 if start is None else start, x.shape[axis]), 0), out.shape[axis], step)


@converts("aten.select")
def _select(x: Value, axis: int, index: Dim) -> Value:
    axis = normal_axis(axis, x.ndim)
    return ops.squeeze(_part(x, axis, _from_start(index, x.shape[axis]), 1), [axis])


@converts("aten.split_with_sizes")
def _split(x: Value, lengths: Sequence[Dim], axis: int = 0) -> list[Value]:
    return ops.split(x, axis, lengths)


@converts("aten.cat")
def _concatenate(parts: Sequence[Value], axis: int = 0, *, out: Result) -> Value:
    kept = [converted(part, out.dtype) for part in parts if not is_empty(part.shape)]
    return ops.concatenate(*kept, axis=normal_axis(axis, kept[0].ndim)) if kept else filled(0, out)


@converts("aten.repeat")
def _repeat(x: Value, repeats: Sequence[Dim]) -> Value:
    return ops.tile(reshaped(x, (*[1] * (len(repeats) - x.ndim), *x.shape)), repeats=tuple(repeats))


@converts("aten.roll")
def _roll(x: Value, shifts: Sequence[Dim], axes: Sequence[int] = ()) -> Value:
    if not axes or not x.ndim:
        return reshaped(_roll(reshaped(x, (product(x.shape),)), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, (normal_axis(axis, x.ndim) for axis in axes), strict=True):
        moved = as_dim(shift % larger(x.shape[axis], 1))
        rest = as_dim(x.shape[axis] - moved)
        x = ops.concatenate(_part(x, axis, rest, moved), _part(x, axis, 0, rest), axis=axis)
    return x


def _widths(x: Value, amounts: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [*[(0, 0)] * (x.ndim - len(pairs)), *reversed(pairs)]


@converts("aten.constant_pad_nd")
def _pad(x: Value, amounts: Sequence[Dim], fill: Any = 0) -> Value:
    return ops.pad(x, converted(fill, x.dtype), widths=_widths(x, amounts))


def _padding(mode: str) -> Callable[..., Value]:
    return lambda x, amounts: ops.pad(x, widths=_widths(x, amounts), mode=mode)


for _rank in (1, 2, 3):
    CONVERTERS[f"aten.reflection_pad{_rank}d"] = _padding("reflect")
    CONVERTERS[f"aten.replication_pad{_rank}d"] = _padding("edge")


@converts("aten.slice_scatter")
def _set_slice(x: Value, part: Value, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Value:
    axis = normal_axis(axis, x.ndim)
    size, part = x.shape[axis], converted(part, x.dtype)
    if same_shape(part.shape, x.shape) or is_empty(part.shape):
        return x if is_empty(part.shape) else part
    first = smaller(larger(_from_start(0 if start is None else start, size), 0), size)
    spread = part if step == 1 else ops.dilate(part, strides=replaced([1] * x.ndim, axis, step))
    end = as_dim(first + spread.shape[axis])
    # One padding and one choice, however often this is repeated, where a concatenation would read `x` twice.
    placed = ops.pad(spread, widths=replaced([(0, 0)] * x.ndim, axis, (first, as_dim(size - end))))
    at = ops.subtract(positions(size), converted(first, "int64"))
    inside = ops.bitwise_and(ops.greater_equal(at, 0), ops.less(at, converted(spread.shape[axis], "int64")))
    chosen = inside if step == 1 else ops.bitwise_and(inside, ops.equal(ops.floor_mod(at, step), 0))
    return ops.where(ops.along_axis(chosen, axis, x.ndim), placed, x)


@converts("aten.select_scatter")
def _set_one(x: Value, part: Value, axis: int, index: Dim) -> Value:
    axis = normal_axis(axis, x.ndim)
    size, place = x.shape[axis], as_index(_from_start(index, x.shape[axis]))
    part = checked(part, (place >= 0) & (place < size), "its index is out of range")  # tracing doesn't check it
    chosen = ops.equal(positions(size), converted(as_dim(place), "int64"))
    return ops.where(ops.along_axis(chosen, axis, x.ndim), ops.expand_dims(converted(part, x.dtype), [axis]), x)


@converts("aten.diagonal")
def _diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1, *, out: Result) -> Value:
    first, second = normal_axis(first, x.ndim), normal_axis(second, x.ndim)
    x = _part(_part(x, first, max(-offset, 0), out.shape[-1]), second, max(offset, 0), out.shape[-1])
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    return diagonal(x, sources=tuple(others.index(n) if n in others else len(others) for n in range(x.ndim)))


def lattice(shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> Value:
    """The position of each element of a tensor with these strides."""
    total = converted(offset, "int64")
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = ops.multiply(positions(size), converted(stride, "int64"))
        total = ops.add(total, ops.reshape(steps, shape=(size, *[1] * (len(shape) - 1 - axis))))
    return total


@converts("aten.unfold")
def _unfold(x: Value, axis: int, size: Dim, step: Dim, *, out: Result) -> Value:
    if not x.ndim:
        return expanded(x, out.shape)
    axis = normal_axis(axis, x.ndim)
    windows = ops.take(x, lattice((out.shape[axis], size), (step, 1)), axis=axis)
    return ops.transpose(windows, axes=(*(n for n in range(windows.ndim) if n != axis + 1), axis + 1))


def _storage_order(x: Value, example: Any, out: Result) -> tuple[int, ...]:
    """The axes from the outermost in. Strides speak of PyTorch's storage, so `x` must fill that."""
    strides, (start,) = out.sizes(example.stride()), out.sizes([example.storage_offset()])
    order, step = [axis for axis, size in enumerate(x.shape) if is_one(size)], as_dim(1)
    while found := [axis for axis in range(x.ndim) if axis not in order and same_size(strides[axis], step)]:
        order, step = [found[0], *order], as_dim(step * x.shape[found[0]])
    if len(order) < x.ndim or not same_size(start, 0):
        raise Error("its operand is a part of a larger tensor; give it a contiguous copy")
    return tuple(order)


def transposed_back(x: Value, order: Sequence[int]) -> Value:
    return ops.transpose(x, axes=tuple(map(order.index, range(len(order)))))


@converts("aten.as_strided")
def _as_strided(x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Any = None, *, out: Result) -> Value:
    example = out.operands[0]
    own, (start,) = out.sizes(example.stride()), out.sizes([example.storage_offset()])
    same_steps = all(is_one(size) or same_size(a, b) for size, a, b in zip(shape, own, strides, strict=False))
    if same_shape(x.shape, shape) and same_steps and (offset is None or same_size(offset, start)):
        return x
    stored = reshaped(ops.transpose(x, axes=_storage_order(x, example, out)), (product(x.shape),))
    return ops.take(stored, lattice(shape, strides, 0 if offset is None else offset), axis=0)


@converts("aten.as_strided_scatter")
def _set_strided(x: Value, part: Value, shape: Any, strides: Any, offset: Any = None, *, out: Result) -> Value:
    order = _storage_order(x, out.operands[0], out)
    stored = ops.transpose(x, axes=order)
    places = ops.expand_dims(lattice(shape, strides, 0 if offset is None else offset), [-1])
    changed = ops.scatter_nd(reshaped(stored, (product(x.shape),)), places, converted(part, x.dtype))
    return transposed_back(reshaped(changed, stored.shape), order)


@converts("aten.diagonal_scatter")
def _set_diagonal(x: Value, part: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    first, second = normal_axis(first, x.ndim), normal_axis(second, x.ndim)
    order = (*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second)
    changed = ops.set_diagonals(ops.transpose(x, axes=order), converted(part, x.dtype), band=(offset, offset))
    return transposed_back(changed, order)
