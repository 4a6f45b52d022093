"""The rarer ways to rearrange elements, most of them shorthands for reshapes and transposes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_dim
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import format_shape, larger, product
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.movement import broadcast_to, concatenate, expand_dims, pad, reshape, slice_axis, transpose
from tilewright.ops.rules import Requirements, normal_axis, replaced
from tilewright.te import Tensor, compute

__all__ = [
    "batch_to_space",
    "change_layout",
    "depth_to_space",
    "dilate",
    "flip",
    "repeat",
    "reverse_sequence",
    "sequence_mask",
    "sliding_window",
    "space_to_batch",
    "space_to_depth",
    "stack",
    "unravel_index",
]


def flip(x: AnyTensor, axis: int) -> AnyTensor:
    return slice_axis(x, axis, None, None, -1)


def repeat(x: AnyTensor, count: Dim, axis: int) -> AnyTensor:
    """Each element `count` times in a row."""
    axis = normal_axis(axis, x.ndim)
    spread = expand_dims(x, [axis + 1])
    spread = broadcast_to(spread, shape=replaced(spread.shape, axis + 1, count))
    return reshape(spread, shape=replaced(x.shape, axis, x.shape[axis] * count))


def stack(parts: Sequence[AnyTensor], axis: int = 0) -> AnyTensor:
    return concatenate(*(expand_dims(part, [axis]) for part in parts), axis=axis)


@operator(Kind.MOVEMENT)
def dilate(x: Tensor, *, strides: Sequence[int], fill: float = 0.0) -> Tensor:
    """Spreads the elements `strides` apart, with `fill` between them."""
    if len(strides) != x.ndim or min(strides, default=1) < 1:
        raise Error(f"dilating {format_shape(x.shape)} needs a positive stride for each axis, not {list(strides)}")

    def element(*i: Expr) -> Expr:
        hit = ir.all_of(*((index % stride).equal(0) for index, stride in zip(i, strides, strict=True)))
        return ir.select(hit, x[[n // stride for n, stride in zip(i, strides, strict=True)]], ir.cast(fill, x.dtype))

    shape = [larger(as_dim((size - 1) * stride + 1), 0) for size, stride in zip(x.shape, strides, strict=True)]
    return compute(shape, element, "dilate")


def _one_length_each(x: Tensor, lengths: Tensor, batch_axis: int) -> Requirements:
    requires = Requirements()
    message = f"lengths of shape {format_shape(lengths.shape)} don't fit axis {batch_axis} of {format_shape(x.shape)}"
    requires.that(lengths.ndim == 1, message)
    requires.equal(lengths.shape[0], x.shape[batch_axis], message)
    return requires


@operator(Kind.MOVEMENT)
def reverse_sequence(x: Tensor, lengths: Tensor, *, axis: int, batch_axis: int) -> Tensor:
    """Reverses the first `lengths[n]` elements of sequence n. A length is clamped to that of the axis."""
    axis, batch_axis = normal_axis(axis, x.ndim), normal_axis(batch_axis, x.ndim)

    def element(*i: Expr) -> Expr:
        length = ir.minimum(ir.cast(lengths[i[batch_axis]], "int64"), x.shape[axis])
        return x[replaced(i, axis, ir.select(i[axis] < length, length - 1 - i[axis], i[axis]))]

    return compute(x.shape, element, "reverse_sequence", _one_length_each(x, lengths, batch_axis))


@operator(Kind.MOVEMENT)
def sequence_mask(x: Tensor, lengths: Tensor, *, axis: int, batch_axis: int, fill: float = 0.0) -> Tensor:
    """`fill` after the first `lengths[n]` elements of sequence n."""
    axis, batch_axis = normal_axis(axis, x.ndim), normal_axis(batch_axis, x.ndim)
    return compute(
        x.shape,
        lambda *i: ir.select(i[axis] < lengths[i[batch_axis]], x[i], ir.cast(fill, x.dtype)),
        "sequence_mask",
        _one_length_each(x, lengths, batch_axis),
    )


@operator(Kind.MOVEMENT)
def unravel_index(positions: Tensor, shape: Tensor) -> Tensor:
    """The indices, along a new first axis, of row-major positions in a tensor whose sizes `shape` holds."""
    rank = shape.shape[0] if shape.ndim == 1 else None
    if not isinstance(rank, int):
        raise Error(f"a shape must be a vector of known length, not a tensor of shape {format_shape(shape.shape)}")

    def element(axis: Expr, *i: Expr) -> Expr:
        sizes = [ir.as_index(shape[n]) for n in range(rank)]
        stride = product(ir.select(axis < n, size, 1) for n, size in enumerate(sizes))
        return ir.cast(checked_index(positions[i], product(sizes)) // stride % shape[axis], positions.dtype)

    return compute((rank, *positions.shape), element, "unravel_index")


def _shuffled(x: AnyTensor, parts: Sequence[Dim], order: Sequence[int], shape: Sequence[Dim]) -> AnyTensor:
    return reshape(transpose(reshape(x, shape=tuple(parts)), axes=tuple(order)), shape=tuple(shape))


def _image_sizes(x: AnyTensor, block: int) -> Sequence[Dim]:
    if x.ndim != 4 or block < 1:
        raise Error(f"can't move blocks of size {block} in a tensor of shape {format_shape(x.shape)}")
    return x.shape


def depth_to_space(x: AnyTensor, block: int, *, blocks_first: bool = True) -> AnyTensor:
    """On (batch, channels, height, width). The channels are (row, column, channel), or else (channel, row, column)."""
    n, c, h, w = _image_sizes(x, block)
    depth = c // (block * block)
    parts = (block, block, depth) if blocks_first else (depth, block, block)
    order = (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3)
    return _shuffled(x, (n, *parts, h, w), order, (n, depth, h * block, w * block))


def space_to_depth(x: AnyTensor, block: int, *, blocks_first: bool = True) -> AnyTensor:
    n, c, h, w = _image_sizes(x, block)
    parts = (n, c, h // block, block, w // block, block)
    order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
    return _shuffled(x, parts, order, (n, c * block * block, h // block, w // block))


def space_to_batch(
    x: AnyTensor, blocks: Sequence[int], widths: Sequence[tuple[Dim, Dim]], fill: AnyTensor | float | None = None
) -> AnyTensor:
    """Pads the axes after the first, and moves each position within a block into the batch."""
    count = len(blocks)
    x = pad(x, fill, widths=((0, 0), *map(tuple, widths), *[(0, 0)] * (x.ndim - 1 - count)))
    outer, rest = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)], x.shape[1 + count :]
    parts = [x.shape[0], *(size for pair in zip(outer, blocks, strict=True) for size in pair), *rest]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, len(parts))]
    return _shuffled(x, parts, order, (x.shape[0] * product(blocks), *outer, *rest))


def batch_to_space(x: AnyTensor, blocks: Sequence[int], crops: Sequence[tuple[int, int]]) -> AnyTensor:
    count, batch = len(blocks), x.shape[0] // product(blocks)
    spatial = [axis for n in range(count) for axis in (count + 1 + n, n)]
    order = [count, *spatial, *range(2 * count + 1, count + x.ndim)]
    shape = [batch, *(size * block for size, block in zip(x.shape[1:], blocks, strict=False)), *x.shape[1 + count :]]
    widths = ((0, 0), *((-before, -after) for before, after in crops), *[(0, 0)] * (x.ndim - 1 - count))
    return pad(_shuffled(x, (*blocks, batch, *x.shape[1:]), order, shape), widths=widths)


def change_layout(x: AnyTensor, old: str, new: str) -> AnyTensor:
    """Between layouts such as NCHW, NHWC and NCHW8c, where 8c is a block of 8 that has been split from C."""
    before, after = layout_axes(old), layout_axes(new)
    whole = [name for name in before if name.isupper()]
    if len(before) != x.ndim or sorted(whole) != sorted(name for name in after if name.isupper()):
        raise Error(f"can't change a tensor of shape {format_shape(x.shape)} from the layout {old} to {new}")
    if old == new:
        return x

    def joined(axes: dict[str, int]) -> list[str]:
        return [part for name in whole for part in (name, name.lower()) if part in axes]

    sizes = dict(zip(before, x.shape, strict=True))
    x = transpose(x, axes=tuple(map(list(before).index, joined(before))))
    if len(before) > len(whole) or len(after) > len(whole):
        full = {name: sizes[name] * before.get(name.lower(), 1) for name in whole}
        parts = [after[name] or full[name] // after.get(name.lower(), 1) for name in joined(after)]
        x = reshape(x, shape=tuple(parts))
    return transpose(x, axes=tuple(map(joined(after).index, after)))


def layout_axes(layout: str) -> dict[str, int]:
    """Each axis's letter, with its size if it is a block, and else 0."""
    found = re.findall(r"[A-Z]|[1-9]\d*[a-z]", layout)
    axes = {axis[-1]: int(axis[:-1] or 0) for axis in found}
    if "".join(found) != layout or len(axes) != len(found) or not all(name.upper() in axes for name in axes):
        raise Error(f"{layout!r} is not a layout, such as NCHW or NCHW8c")
    return axes


@operator(Kind.MOVEMENT)
def sliding_window(x: Tensor, *, axis: int, size: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The axes from `axis` on become the windows' places, and new axes after them the places within a window."""
    axis, requires = normal_axis(axis, x.ndim), Requirements()
    if not len(size) == len(strides) == x.ndim - axis or min(*size, *strides) < 1:
        raise Error(f"windows over {x.ndim - axis} axes need so many positive sizes and strides, not {size}, {strides}")
    spans = list(zip(x.shape[axis:], size, strides, strict=True))
    for extent, length, _ in spans:
        requires.that(extent >= length, f"a window of {tuple(size)} doesn't fit the shape {format_shape(x.shape)}")

    def element(*i: Expr) -> Expr:
        places = zip(i[axis : x.ndim], strides, i[x.ndim :], strict=True)
        return x[(*i[:axis], *(window * stride + within for window, stride, within in places))]

    counts = [(extent - length) // stride + 1 for extent, length, stride in spans]
    return compute((*x.shape[:axis], *counts, *size), element, "sliding_window", requires)
