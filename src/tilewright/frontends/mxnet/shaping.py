"""MXNet's operators that move and pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.mxnet.layers import converts, flattened
from tilewright.graph import Value
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import format_shape, same_size
from tilewright.ops.rules import normal_axis, one_of

converts("Flatten")(flattened)


def coded_shape(old: Sequence[Dim], codes: Sequence[Dim], *, reverse: bool = False) -> tuple[Dim, ...]:
    """A new shape in which 0 copies a size, -2 copies the rest, -3 merges two, and -4 splits one into the next two.

    -1 stays, to be inferred. With `reverse`, sizes and codes pair up from the right.
    """
    if reverse:
        return coded_shape(old[::-1], codes[::-1])[::-1]
    sizes, rest = iter(old), iter(codes)
    new: list[Dim] = []
    try:
        for code in rest:
            if same_size(code, -2):
                new.extend(sizes)
            elif same_size(code, -3):
                new.append(next(sizes) * next(sizes))
            elif same_size(code, -4):
                size, a, b = next(sizes), next(rest), next(rest)
                new += [size // b if same_size(a, -1) else a, size // a if same_size(b, -1) else b]
            else:
                size = next(sizes) if same_size(code, 0) else next(sizes, code)
                new.append(size if same_size(code, 0) else code)
    except StopIteration:
        raise Error(f"can't reshape {format_shape(old)} to {format_shape(codes)}") from None
    return tuple(map(as_dim, new))


def _several(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


@converts("Reshape")
def reshape(x: Value, *, shape: Any, reverse: bool = False) -> Any:
    return ops.reshape(x, shape=coded_shape(x.shape, _several(shape), reverse=reverse))


@converts("reshape_like")
def reshape_like(x: Value, like: Value) -> Any:
    return ops.reshape(x, shape=like.shape)


@converts("transpose")
def transpose(x: Value, *, axes: Any = ()) -> Any:
    return ops.transpose(x, axes=axes or tuple(reversed(range(x.ndim))))


@converts("SwapAxis")
def swap_axes(x: Value, *, dim1: int = 0, dim2: int = 0) -> Any:
    axes = list(range(x.ndim))
    axes[dim1], axes[dim2] = axes[dim2], axes[dim1]
    return ops.transpose(x, axes=tuple(axes))


@converts("expand_dims")
def expand_dims(x: Value, *, axis: int) -> Any:
    return ops.expand_dims(x, [axis])


@converts("squeeze")
def squeeze(x: Value, *, axis: Any = None) -> Any:
    result = ops.squeeze(x, None if axis is None else _several(axis))
    return result if result.ndim else ops.expand_dims(result, [0])


@converts("Concat")
def concatenate(*parts: Value, dim: int = 1) -> Any:
    return ops.concatenate(*parts, axis=dim)


@converts("stack")
def stack(*parts: Value, axis: int = 0) -> Any:
    return ops.stack(parts, axis)


@converts("SliceChannel")
def split(x: Value, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Any:
    parts = ops.split(x, axis, [x.shape[normal_axis(axis, x.ndim)] // num_outputs] * num_outputs)
    return [ops.squeeze(part, [axis]) for part in parts] if squeeze_axis else parts


@converts("slice")
def slice_axes(x: Value, *, begin: Any, end: Any, step: Any = ()) -> Any:
    for axis, (start, stop, stride) in enumerate(itertools.zip_longest(*map(_several, (begin, end, step)))):
        x = ops.slice_axis(x, axis, start, stop, stride or 1)
    return x


@converts("slice_axis")
def slice_axis(x: Value, *, axis: int, begin: int, end: int | None = None) -> Any:
    return ops.slice_axis(x, axis, begin, end)


@converts("slice_like")
def slice_like(x: Value, like: Value, *, axes: Any = ()) -> Any:
    for axis in _several(axes) or range(x.ndim):
        x = ops.slice_axis(x, axis, 0, like.shape[normal_axis(axis, x.ndim)])
    return x


@converts("Pad")
def pad(x: Value, *, mode: str, pad_width: Any, constant_value: float = 0) -> Any:
    return ops.pad(x, constant_value, widths=tuple(zip(pad_width[::2], pad_width[1::2], strict=True)), mode=mode)


@converts("tile")
def tile(x: Value, *, reps: Any) -> Any:
    repeats = (1,) * (x.ndim - len(_several(reps))) + _several(reps)
    return ops.tile(ops.expand_dims(x, range(len(repeats) - x.ndim)), repeats=repeats)


@converts("repeat")
def repeat(x: Value, *, repeats: int, axis: int | None = None) -> Any:
    return ops.repeat(ops.reshape(x, shape=(-1,)) if axis is None else x, repeats, axis or 0)


@converts("reverse")
def reverse(x: Value, *, axis: Any) -> Any:
    for each in _several(axis):
        x = ops.flip(x, each)
    return x


@converts("broadcast_to")
def broadcast_to(x: Value, *, shape: Any) -> Any:
    return ops.broadcast_to(x, shape=tuple(size or 1 for size in shape))


@converts("broadcast_like")
def broadcast_like(x: Value, like: Value) -> Any:
    return ops.broadcast_to(x, shape=like.shape)


@converts("take")
def take(x: Value, indices: Value, *, axis: int = 0, mode: str = "clip") -> Any:
    one_of(mode, ("clip", "wrap", "raise"), "mode")
    size, whole = x.shape[normal_axis(axis, x.ndim)], ops.cast(indices, dtype="int64")
    if mode != "raise":
        whole = ops.clip(whole, 0, size - 1) if mode == "clip" else ops.floor_mod(whole, size)
    return ops.take(x, whole, axis=axis)


@converts("depth_to_space")
def depth_to_space(x: Value, *, block_size: int) -> Any:
    return ops.depth_to_space(x, block_size)


@converts("space_to_depth")
def space_to_depth(x: Value, *, block_size: int) -> Any:
    return ops.space_to_depth(x, block_size)
