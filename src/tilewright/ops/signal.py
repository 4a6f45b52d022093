"""Fourier transforms, as matrix products. A last axis of 1 holds a real number, and one of 2 a complex number."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.dtype import FLOAT32, FLOAT64, as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_dim, intrinsics
from tilewright.ir.shapes import ceil_div, format_shape, is_one, is_static, larger, product
from tilewright.ops import pointwise as pw
from tilewright.ops.definition import AnyTensor, Attribute, Kind, Operator, Traced, operator
from tilewright.ops.linear import dot
from tilewright.ops.movement import pad, reshape, slice_axis, strided_view, transpose
from tilewright.ops.rules import Requirements, accumulator, normal_axis
from tilewright.te import Tensor, compute

__all__ = ["dft", "frames", "mel_weights"]

_LONGEST_DIRECT = 512
"""A longer transform is split into two shorter ones, if its length has factors. If not, it is a convolution."""
_LONGEST_SIDE = 2**11
"""The first two factors of a convolution's length go up to this."""


def dft(x: AnyTensor, *, axis: int, length: Dim, inverse: bool = False, onesided: bool = False) -> AnyTensor:
    """The axis is cut or padded with zeros to `length`. A `onesided` spectrum is the first half of a real signal's."""
    axis, last = normal_axis(axis, x.ndim), x.ndim - 1
    allowed = (1, 2) if not onesided else (2,) if inverse else (1,)
    if axis == last or not isinstance(x.shape[-1], int) or x.shape[-1] not in allowed:
        sizes = " or ".join(map(str, allowed))
        raise Error(f"the signal must lie before a last axis of size {sizes}, but its shape is {format_shape(x.shape)}")
    if isinstance(length, int) and length < 1:
        raise Error(f"a transform can't have the length {length}")
    order = (*(n for n in range(last) if n != axis), axis, last)
    y, half = pw.cast(transpose(x, axes=order), dtype=accumulator(x.dtype)), as_dim(length // 2 + 1)
    if onesided and inverse:
        y = _transform(_mirror_weighted(slice_axis(y, -2, 0, half), length=length), length, length, 1, inverse)
    else:
        y = _transform(slice_axis(y, -2, 0, length), length, half if onesided else length, 2, inverse)
    y = _divided(y, by=length) if inverse else y
    return transpose(pw.cast(y, dtype=x.dtype), axes=tuple(map(order.index, range(x.ndim))))


def _transform(x: AnyTensor, length: Dim, bins: Dim, parts: int, inverse: bool) -> AnyTensor:
    """Along the axis before the last, which may be short. Gives the first `bins` results, and `parts` of each."""
    factors = _factors(length) if isinstance(length, int) else None
    if factors is None or max(factors) > _LONGEST_DIRECT:
        return slice_axis(_by_convolution(x, length, bins, inverse), -1, 0, parts)
    return _by_factors(x, factors, bins, parts, inverse)


def _factors(length: int) -> tuple[int, ...]:
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return (length,) if length <= _LONGEST_DIRECT or rows == 1 else _factors(rows) + _factors(length // rows)


def _by_factors(x: AnyTensor, factors: Sequence[Dim], bins: Dim, parts: int, inverse: bool) -> AnyTensor:
    *outer, count, given = x.shape
    length, rows, columns = product(factors), factors[0], product(factors[1:])
    if len(factors) == 1:
        turns = _table(x, _roots_of_unity, length=length, shape=(count, given, bins, parts), inverse=inverse)
        sums = dot(reshape(x, shape=(*outer, count * given)), reshape(turns, shape=(count * given, bins * parts)))
        return reshape(sums, shape=(*outer, bins, parts))
    # Cooley and Tukey: transform the columns of a matrix, turn each element, and transform the rows.
    swap = (*range(len(outer)), len(outer) + 1, len(outer), len(outer) + 2)
    x = pad(x, widths=(*[(0, 0)] * len(outer), (0, as_dim(length - count)), (0, 0)))
    y = _by_factors(transpose(reshape(x, shape=(*outer, rows, columns, given)), axes=swap), [rows], rows, 2, inverse)
    turns = _table(x, _roots_of_unity, length=length, shape=(columns, 1, rows, 2), inverse=inverse)
    y = _times(y, reshape(turns, shape=(columns, rows, 2)))
    y = _by_factors(transpose(y, axes=swap), factors[1:], columns, parts, inverse)
    return strided_view(
        reshape(transpose(y, axes=swap), shape=(*outer, length, parts)), axis=len(outer), start=0, size=bins
    )


def _by_convolution(x: AnyTensor, length: Dim, bins: Dim, inverse: bool) -> AnyTensor:
    """Bluestein's method. As 2nk = n² + k² - (k - n)², a transform is a convolution between two products with a chirp.

    That is done by transforms of any length that is long enough, so of one that has three short factors.
    """
    least = larger(as_dim(2 * length - 1), 1)
    side: Dim = _LONGEST_SIDE
    for bit in reversed(range(_LONGEST_SIDE.bit_length() - 1)):
        side = as_dim(ir.select(ir.as_index(least) <= 8**bit, ir.as_index(2**bit), side))
    factors = (side, side, ceil_div(least, product([side, side])))
    period = product(factors)

    def chirp(size: Dim, *, inverse: bool) -> AnyTensor:
        return _table(x, _chirp, length=length, size=size, period=period, inverse=inverse)

    signal = _by_factors(_times(x, chirp(x.shape[-2], inverse=inverse)), factors, period, 2, inverse=False)
    response = _divided(_by_factors(chirp(period, inverse=not inverse), factors, period, 2, inverse=False), by=period)
    return _times(_by_factors(_times(signal, response), factors, bins, 2, inverse=True), chirp(bins, inverse=inverse))


def _table(like: AnyTensor, op: Operator[Tensor], **attrs: Attribute) -> AnyTensor:
    attrs["dtype"] = like.dtype
    return like.trace(op, (), attrs) if isinstance(like, Traced) else op(**attrs)


def _cosine(quarters: Expr, length: Dim, sizes: Sequence[Dim], dtype: str) -> Expr:
    """Of so many quarters of a step, of which `length` make a turn. The angle is folded so that zeros are exact."""
    # A table that is made when the model runs must not need float64, which some GPUs lack.
    real = FLOAT64 if is_static((length, *sizes)) else as_dtype(dtype)
    phase = quarters % (4 * length)
    angle = ir.cast(length - ir.minimum(phase, 4 * length - phase), real) / ir.cast(length, real)
    return ir.cast(intrinsics.sin(angle * (math.pi / 2)), dtype)


@operator(Kind.HEAVY)
def _roots_of_unity(*, length: Dim, shape: tuple[Dim, ...], inverse: bool, dtype: str) -> Tensor:
    """At (n, p, k, q), how much of part p of sample n goes into part q of bin k."""

    def element(n: Expr, p: Expr, k: Expr, q: Expr) -> Expr:
        return _cosine(4 * n * k * (1 if inverse else -1) + (p - q) * length, length, shape, dtype)

    return compute(shape, element, "roots_of_unity")


@operator(Kind.HEAVY)
def _chirp(*, length: Dim, size: Dim, period: Dim, inverse: bool, dtype: str) -> Tensor:
    """exp(-πin² / length), or its conjugate if `inverse`. In the second half of the period, n counts from its end."""

    def element(position: Expr, part: Expr) -> Expr:
        n = ir.minimum(position, period - position)
        return _cosine(4 * n * n * (1 if inverse else -1) - part * 2 * length, 2 * length, [size], dtype)

    return compute((size, 2), element, "chirp")


@operator(Kind.HEAVY)
def _times(x: Tensor, factor: Tensor) -> Tensor:
    """The product with complex numbers that have the shape of its last axes."""

    def element(*i: Expr) -> Expr:
        at, part = i[x.ndim - factor.ndim : -1], i[-1]
        real = x[(*i[:-1], 0)] * factor[(*at, part)]
        if is_one(x.shape[-1]):
            return real
        return real + x[(*i[:-1], 1)] * factor[(*at, 1 - part)] * ir.cast(2 * part - 1, x.dtype)

    return compute((*x.shape[:-1], 2), element, "times")


@operator(Kind.MOVEMENT)
def _mirror_weighted(spectrum: Tensor, *, length: Dim) -> Tensor:
    """Doubles the bins of half a spectrum that also stand for their mirror images."""

    def element(*i: Expr) -> Expr:
        return ir.select((i[-2] > 0) & (2 * i[-2] < length), spectrum[i] * 2, spectrum[i])

    return compute(spectrum.shape, element, "mirror_weighted")


@pw.elementwise
def _divided(x: Expr, *, by: Dim) -> Expr:
    return x / ir.cast(by, x.dtype)


@operator(Kind.MOVEMENT)
def frames(x: Tensor, *, length: Dim, step: int) -> Tensor:
    """From (batch, samples, parts) to (batch, frames, length, parts), with a frame every `step` samples."""
    requires = Requirements()
    message = f"can't cut a signal of shape {format_shape(x.shape)} into frames of {length}, {step} apart"
    requires.that(x.ndim == 3 and step > 0 and ir.all_of(length > 0, length <= x.shape[1]), message)
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    return compute(shape, lambda n, frame, k, part: x[n, frame * step + k, part], "frames", requires)


@operator(Kind.HEAVY)
def mel_weights(low: Tensor, high: Tensor, rate: Tensor, *, bands: Dim, length: Dim) -> Tensor:
    """The (bins, bands) matrix of triangles, evenly spaced in mels from `low` to `high` hertz, with corners on bins."""
    real = FLOAT64 if low.dtype is FLOAT64 else FLOAT32
    first, last, per_second = (ir.cast(x[(0,) * x.ndim], real) for x in (low, high, rate))
    first, last = intrinsics.log1p(first / 700), intrinsics.log1p(last / 700)

    def corner(n: Expr) -> Expr:
        hertz = 700 * intrinsics.expm1(first + (last - first) * ir.cast(n, real) / ir.cast(bands + 2, real))
        return intrinsics.floor(ir.cast(length + 1, real) * hertz / per_second)

    def element(position: Expr, band: Expr) -> Expr:
        at, (left, peak, right) = ir.cast(position, real), (corner(band + n) for n in range(3))
        slope = ir.select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return ir.select(at.equal(peak), 1, ir.select((at > left) & (at < right), slope, 0))

    return compute((length // 2 + 1, bands), element, "mel_weights")
