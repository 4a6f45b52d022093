"""Operators that rearrange elements, or make them from their positions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright import ir
from tilewright.dtype import FLOAT32, INT32, INT64
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_dim, intrinsics
from tilewright.ir.shapes import (
    ceil_div,
    format_shape,
    is_one,
    larger,
    product,
    ravel,
    same_shape,
    same_size,
    smaller,
    unravel,
)
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.properties import Application, Properties, always, broadcast_operands
from tilewright.ops.rules import Requirements, broadcast_indices, normal_axes, normal_axis, replaced, same_dtype, widen
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Requirement

_TO_THE_END = 2**31 - 1
"""Exporters give a slice such a bound, or a larger one, for none."""


def reshape_indices(indices: Sequence[Expr], old: Sequence[Dim], new: Sequence[Dim]) -> list[Expr]:
    """The indices in shape `new` of the element at `indices` in shape `old`.

    Runs of axes with equal products are mapped apart from each other, so that untouched axes keep their indices.
    """
    result: list[Expr] = []
    i = j = 0
    while i < len(old) or j < len(new):
        ends = ((a, b) for a in range(i + 1, len(old) + 1) for b in range(j + 1, len(new) + 1))
        a, b = next(((a, b) for a, b in ends if same_size(product(old[i:a]), product(new[j:b]))), (len(old), len(new)))
        kept = [0 if is_one(size) else index for index, size in zip(indices[i:a], old[i:a], strict=True)]
        result += unravel(ravel(kept, old[i:a]), new[j:b])
        i, j = a, b
    return result


def _after_reshape(call: Application, indices: Sequence[Expr]) -> Sequence[Expr]:
    return reshape_indices(indices, call.operands[0].shape, call.output.shape)


@operator(Kind.MOVEMENT, Properties(destination=_after_reshape, is_identity=always))
def reshape(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """One size may be -1, for whatever is left."""
    sizes, requires = list(map(as_dim, shape)), Requirements()
    message = f"can't reshape {format_shape(x.shape)} to {format_shape(sizes)}"
    free = [axis for axis, size in enumerate(sizes) if same_size(size, -1)]
    if free:
        whole, rest = list(x.shape), []
        for size in (size for size in sizes if not same_size(size, -1)):
            # Equal factors cancel, which a division of their multiplied-out products may not show. So do zeros.
            twin = next((n for n, old in enumerate(whole) if same_size(old, size)), None)
            if twin is None:
                rest.append(size)
            else:
                del whole[twin]
        if len(free) > 1 or same_size(product(rest), 0):
            raise Error(message)
        sizes[free[0]] = as_dim(product(whole) // product(rest))
    requires.equal(product(x.shape), product(sizes), message)
    return compute(sizes, lambda *i: x[reshape_indices(i, sizes, x.shape)], "reshape", requires)


def _after_transpose(call: Application, indices: Sequence[Expr]) -> Sequence[Expr]:
    return [indices[axis] for axis in call.attrs["axes"]]


def _keeps_axes(call: Application) -> bool:
    return list(call.attrs["axes"]) == list(range(call.output.ndim))


@operator(Kind.MOVEMENT, Properties(destination=_after_transpose, is_identity=_keeps_axes))
def transpose(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    order = [normal_axis(axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise Error(f"the axes {list(axes)} are not an order of the {x.ndim} axes of {format_shape(x.shape)}")
    return compute(
        [x.shape[axis] for axis in order], lambda *i: x[[i[order.index(n)] for n in range(x.ndim)]], "transpose"
    )


def _is_prefix(call: Application) -> bool:
    return call.attrs.get("step", 1) == 1 and same_size(call.attrs["start"], 0)


@operator(Kind.MOVEMENT, Properties(is_identity=_is_prefix))
def strided_view(x: Tensor, *, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    """`size` elements along an axis, all of which must exist."""
    requires, ends = Requirements(), map(ir.as_index, (start, start + (size - 1) * step))
    exist = ir.all_of(*((end >= 0) & (end < x.shape[axis]) for end in ends))
    requires.that(ir.any_of(size <= 0, exist), f"a part lies outside axis {axis} of {format_shape(x.shape)}")
    shape = replaced(x.shape, axis, size)
    return compute(shape, lambda *i: x[replaced(i, axis, start + i[axis] * step)], "slice", requires)


_REPEATS = Properties(reread=broadcast_operands, is_identity=always)


@operator(Kind.MOVEMENT, _REPEATS)
def broadcast_to(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """Broadcasts `x` and `shape` together."""
    requires = Requirements()
    result = requires.broadcast(x.shape, tuple(map(as_dim, shape)))
    return compute(result, lambda *i: x[broadcast_indices(x.shape, i)], "broadcast_to", requires)


@operator(Kind.MOVEMENT)
def provided(x: Tensor, *, requires: Sequence[Requirement]) -> Tensor:
    """`x` itself, once conditions on other sizes have been checked."""
    return compute(x.shape, lambda *i: x[i], "provided", requires)


@operator(Kind.MOVEMENT)
def stretch(x: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """Broadcasts `x` to a shape of its rank, even if it is not yet known which of its sizes are 1."""
    requires, pairs = Requirements(), list(zip(x.shape, map(as_dim, shape), strict=True))
    message = f"the shapes {format_shape(x.shape)} and {format_shape(shape)} don't broadcast together"
    for own, size in pairs:
        requires.that(ir.equal(own, 1) | ir.equal(own, size), message)

    def element(*i: Expr) -> Expr:
        return x[[n if same_size(*pair) else ir.minimum(n, pair[0] - 1) for n, pair in zip(i, pairs, strict=True)]]

    return compute(shape, element, "stretch", requires)


@operator(Kind.MOVEMENT, _REPEATS)
def tile(x: Tensor, *, repeats: Sequence[Dim]) -> Tensor:
    if len(repeats) != x.ndim:
        raise Error(f"the repeats {format_shape(repeats)} don't match the shape {format_shape(x.shape)}")
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda *i: x[[index % size for index, size in zip(i, x.shape, strict=True)]], "tile")


@operator(
    Kind.MOVEMENT, Properties(is_identity=lambda call: all(same_shape(pair, (0, 0)) for pair in call.attrs["widths"]))
)
def pad(x: Tensor, fill: Tensor | None = None, *, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant") -> Tensor:
    """A negative width crops. The modes are NumPy's constant, edge, reflect and wrap."""
    if len(widths) != x.ndim:
        raise Error(f"there are {len(widths)} pairs of widths for the shape {format_shape(x.shape)}")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"unknown padding mode {mode!r}")
    padded = [axis for axis, pair in enumerate(widths) if not all(isinstance(w, int) and w <= 0 for w in pair)]
    requires = Requirements()
    if mode != "constant":
        requires.that(ir.all_of(*(x.shape[axis] > 0 for axis in padded)), f"an empty axis has no {mode} to pad with")

    def source(index: Expr, size: Dim) -> Expr:
        if mode != "reflect":
            return ir.clamp(index, 0, size - 1) if mode == "edge" else index % size
        period = larger(2 * size - 2, 1)
        return ir.minimum(index % period, period - index % period)

    def element(*i: Expr) -> Expr:
        at = [index - before for index, (before, _) in zip(i, widths, strict=True)]
        if mode != "constant":
            return x[[source(index, x.shape[axis]) if axis in padded else index for axis, index in enumerate(at)]]
        inside = ir.all_of(*((at[axis] >= 0) & (at[axis] < x.shape[axis]) for axis in padded))
        return ir.if_then_else(inside, x[at], ir.cast(0 if fill is None else fill[(0,) * fill.ndim], x.dtype))

    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return compute(shape, element, "pad", requires)


@operator(Kind.MOVEMENT, Properties(is_identity=lambda call: len(call.operands) == 1))
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    same_dtype(*parts)
    axis, shape, requires = normal_axis(axis, parts[0].ndim), parts[0].shape, Requirements()
    starts: list[Dim] = [0]
    for part in parts:
        message = f"can't join {format_shape(parts[0].shape)} and {format_shape(part.shape)} along axis {axis}"
        requires.that(part.ndim == len(shape), message)
        shape = tuple(a if n == axis else requires.equal(a, part.shape[n], message) for n, a in enumerate(shape))
        starts.append(as_dim(starts[-1] + part.shape[axis]))

    def among(first: int, stop: int, i: Sequence[Expr]) -> Expr:
        if stop - first == 1:
            return parts[first][replaced(i, axis, i[axis] - starts[first])]
        middle = (first + stop) // 2
        return ir.if_then_else(i[axis] < starts[middle], among(first, middle, i), among(middle, stop, i))

    return compute(replaced(shape, axis, starts[-1]), lambda *i: among(0, len(parts), i), "concatenate", requires)


@operator(Kind.MOVEMENT)
def arange(*, size: Dim) -> Tensor:
    """The int64 numbers from 0 up to `size`."""
    return compute([size], lambda i: i, "arange")


@operator(Kind.ELEMENTWISE)
def range_length(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """ceil((limit - start) / step) of three scalars, at least 0, or -1 if the step is zero.

    Nothing is rounded to float32 on the way. Those become integers, since some devices have no float64.
    """
    first, last, by = (widen(x[()]) for x in (start, limit, step))
    rises, falls = (first < last) & (by > 0), (first > last) & (by < 0)
    a, b, c = _in_common_units([first, last, by]) if by.dtype is FLOAT32 else (first, last, by)
    count = ir.cast(intrinsics.ceil((b - a) / c), INT64) if c.dtype.is_float else -((a - b) // c)
    length = ir.select(rises | falls, ir.maximum(count, 1), ir.select(by.equal(0), -1, 0))
    return compute((), lambda: length, "range_length")


def _in_common_units(numbers: Sequence[Expr]) -> list[Expr]:
    """float32s as integers in the same proportions, of which the largest has 61 bits."""
    bits = [ir.as_index(intrinsics.reinterpret(intrinsics.absolute(x), INT32)) for x in numbers]
    exponents = [ir.maximum(each >> 23, 1) for each in bits]
    top = functools.reduce(ir.maximum, exponents)
    sizes = [(each - (e - 1 << 23)) << 37 >> ir.minimum(top - e, 62) for each, e in zip(bits, exponents, strict=True)]
    return [ir.select(x < 0, -size, size) for x, size in zip(numbers, sizes, strict=True)]


@operator(Kind.MOVEMENT)
def sizes(*, values: Sequence[Dim]) -> Tensor:
    """Sizes, as an int64 vector."""

    def element(position: Expr) -> Expr:
        result = ir.as_index(0)
        for n, value in enumerate(values):
            result = ir.select(position.equal(n), ir.as_index(value), result)
        return result

    return compute([len(values)], element, "sizes")


@operator(Kind.MOVEMENT)
def triangle(x: Tensor, diagonal: Tensor, *, upper: bool) -> Tensor:
    """Zero on one side of a diagonal of the last two axes."""

    def element(*i: Expr) -> Expr:
        above = i[-1] - i[-2] - diagonal[(0,) * diagonal.ndim]
        return ir.select(above >= 0 if upper else above <= 0, x[i], ir.const(0, x.dtype))

    return compute(x.shape, element, "triangle")


def slice_axis(x: AnyTensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> AnyTensor:
    """`x[start:stop:step]` along an axis, by Python's rules."""
    axis = normal_axis(axis, x.ndim)
    size = x.shape[axis]
    if step == 0:
        raise Error("a slice's step can't be zero")
    low, high = (0, size) if step > 0 else (-1, as_dim(size - 1))

    def position(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        if isinstance(index, int) and abs(index) >= _TO_THE_END and not isinstance(size, int):
            return high if index > 0 else low
        if isinstance(index, int) and isinstance(size, int):
            return max(low, min(index + size * (index < 0), high))
        return smaller(larger(as_dim(ir.select(index < 0, ir.as_index(index) + size, ir.as_index(index))), low), high)

    first, last = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    if step > 0 and not isinstance(size, int):
        # A start past the end, or a stop before the beginning, leaves nothing whether it is clamped or not.
        first = start if isinstance(start, int) and 0 <= start < _TO_THE_END else first
        last = as_dim(size + stop) if isinstance(stop, int) and -_TO_THE_END < stop < 0 else last
    span = (last - first) * (1 if step > 0 else -1)
    step = max(-(2**62), min(step, 2**62))
    count = larger(as_dim((span - 1) // abs(step) + 1), 0)
    if isinstance(start, int) and isinstance(stop, int) and (start < 0) == (stop < 0):
        # Bounds that count from the same end limit the count whatever the size, which broadcasts need to see.
        most = max(ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step), 0)
        count = smaller(count, most) if most <= 1 else count
    return strided_view(x, axis=axis, start=first, size=count, step=1 if is_one(count) else step)


def split(x: AnyTensor, axis: int, lengths: Sequence[Dim]) -> list[AnyTensor]:
    axis = normal_axis(axis, x.ndim)
    starts: list[Dim] = [0]
    for length in lengths:
        starts.append(as_dim(starts[-1] + length))
    if isinstance(starts[-1], int) and isinstance(x.shape[axis], int) and starts[-1] != x.shape[axis]:
        raise Error(f"the lengths {format_shape(lengths)} don't add up to the size {x.shape[axis]} of axis {axis}")
    # The reshape changes nothing, but requires the lengths to add up.
    whole = reshape(x, shape=replaced(x.shape, axis, starts[-1]))
    return [
        strided_view(whole, axis=axis, start=start, size=size) for start, size in zip(starts, lengths, strict=False)
    ]


def expand_dims(x: AnyTensor, axes: Sequence[int]) -> AnyTensor:
    shape = list(x.shape)
    for axis in normal_axes(axes, x.ndim + len(axes)):
        shape.insert(axis, 1)
    return reshape(x, shape=tuple(shape))


def squeeze(x: AnyTensor, axes: Sequence[int] | None = None) -> AnyTensor:
    if axes is None and not all(isinstance(size, int) for size in x.shape):
        raise Error(f"can't tell which axes of {format_shape(x.shape)} have size 1; name the axes, or fix the shapes")
    dropped = [n for n, size in enumerate(x.shape) if is_one(size)] if axes is None else normal_axes(axes, x.ndim)
    return reshape(x, shape=tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def swap_last_axes(x: AnyTensor) -> AnyTensor:
    return transpose(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
