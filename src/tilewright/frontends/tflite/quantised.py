"""Converters for 8-bit operators, which round exactly as LiteRT's reference kernels do.

A difference of one step in an early layer grows to many in a deep model's output, so nearly equal would not do. Whether
a ratio of scales is taken in float32 or in float64 is part of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32
from tilewright.errors import Error
from tilewright.frontends.tflite import layers, maths, shaping
from tilewright.frontends.tflite.codes import Coding, Quantised, along, scaled, scaled_by_parts
from tilewright.frontends.tflite.images import channels_first, channels_last, each_position
from tilewright.frontends.tflite.table import QUANTISED, activation_range
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.graph import Value, apply, constant
from tilewright.graph.constants import scalar_value
from tilewright.graph.measuring import integers, named
from tilewright.graph.passes.matching import made_by
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import larger, product, same_shape
from tilewright.ops import fixed_point
from tilewright.ops.windows import Slide

_SUM_BITS, _SQUARE_BITS, _RESIZE_BITS = 20, 7, 10
"""The fractional bits of the terms of a sum, of those of a squared difference, and of a position between pixels."""


def _zero(x: Quantised) -> Value:
    return constant(x.coding.zero, x.codes.dtype)


def _factor(x: Coding, scales: np.ndarray, result: Coding) -> np.ndarray:
    """From a sum of products to the result's steps."""
    if x.dtype == "uint8":
        return (x.scale * scales).astype(np.float64) / float(result.scale)
    return float(x.scale) * scales.astype(np.float64) / float(result.scale)


def _biased(total: Value, bias: Value | None, axis: int) -> Value:
    if bias is None:
        return total
    if bias.dtype is not INT32:
        raise Error(f"its bias must be int32, not {bias.dtype}")
    return ops.add(total, ops.along_axis(ops.reshape(bias, shape=(-1,)), axis, total.ndim))


def _image(total: Value, factor: np.ndarray, result: Coding, activation: int) -> Value:
    bounds = activation_range(activation)
    steps = scaled(total, factor, 1, signed=result.limits(*bounds)[0] < 0)
    return channels_last(result.codes(steps, *bounds))


def _without_padding(x: Value, zero: int, slides: Sequence[Slide]) -> tuple[Value, Sequence[Slide]]:
    """A convolution pads with the zero point itself."""
    pad = made_by(x, ops.pad)
    if pad is None or "mode" in pad.attrs or len(pad.operands) < 2 or scalar_value(pad.operands[1]) != zero:
        return x, slides
    batch, channels, *widths = pad.attrs["widths"]
    if not same_shape((*batch, *channels), (0,) * 4):
        return x, slides
    wider = zip(slides, widths, strict=True)
    return pad.operands[0], [replace(s, before=as_dim(s.before + a), after=as_dim(s.after + b)) for s, (a, b) in wider]


@QUANTISED.converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(
    x: Quantised,
    w: Quantised,
    bias: Value | None = None,
    *,
    kind: str,
    results: Sequence[Tensor],
    padding: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    activation: int = 0,
) -> Value:
    result, (scales, zeros) = Coding.of(results[0]), w.by_channel(0 if kind == "CONV_2D" else 3)
    extents, sizes = x.codes.shape[1:-1], w.codes.shape[1:-1]
    slides = layers.window(extents, sizes, (stride_h, stride_w), padding, (dilation_h, dilation_w))
    image, window = _without_padding(channels_first(x.codes), x.coding.zero, slides)
    filters, groups = layers.filters_and_groups(x.codes, w.codes, kind)
    total = ops.integer_conv(image, filters, _zero(x), along(zeros, 0, 4), window=tuple(window), groups=groups)
    return _image(_biased(total, bias, 1), _factor(x.coding, scales, result), result, activation)


@QUANTISED.converts("TRANSPOSE_CONV")
def _transpose_conv(
    shape: Value,
    w: Quantised,
    x: Quantised,
    bias: Value | None = None,
    *,
    results: Sequence[Tensor],
    padding: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    activation: int = 0,
) -> Value:
    result, (scales, zeros), sizes = Coding.of(results[0]), w.by_channel(0), list(map(named, integers(shape)))
    window = layers.transposed_window(x.codes, w.codes, sizes, (stride_h, stride_w), padding)
    filters = ops.subtract(ops.cast(w.codes, dtype=INT32), along(zeros.astype(np.int32), 0, 4))
    image = x.coding.steps(channels_first(x.codes))
    total = ops.conv_transpose(image, ops.transpose(filters, axes=(3, 0, 1, 2)), window=window)
    return _image(_biased(total, bias, 1), _factor(x.coding, scales, result), result, activation)


@QUANTISED.converts("FULLY_CONNECTED")
def _fully_connected(
    x: Quantised,
    w: Quantised,
    bias: Value | None = None,
    *,
    results: Sequence[Tensor],
    activation: int = 0,
    keep_num_dims: int = 0,
) -> Value:
    result, (scales, zeros) = Coding.of(results[0]), w.by_channel(0)
    rows, columns = layers.rows_of(x.codes, w.codes, keep_num_dims), ops.swap_last_axes(w.codes)
    total = ops.dot(rows, columns, lambda a, b: ops.integer_matmul(a, b, _zero(x), along(zeros, 1, 2)))
    parts = fixed_point.split_factor(float(x.coding.scale) * scales.astype(np.float64) / float(result.scale))
    steps = fixed_point.scale_rounding_once(_biased(total, bias, -1), *(along(each, 0, 1) for each in parts))
    return result.codes(steps, *activation_range(activation))


@QUANTISED.converts("BATCH_MATMUL")
def _batch_matmul(a: Quantised, b: Quantised, *, results: Sequence[Tensor], adj_x: int = 0, adj_y: int = 0) -> Value:
    result = Coding.of(results[0])
    total = ops.integer_matmul(*layers.factors(a.codes, b.codes, adj_x, adj_y), _zero(a), _zero(b))
    return result.codes(scaled(total, float(a.coding.scale * b.coding.scale) / float(result.scale)))


@QUANTISED.converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(
    x: Quantised,
    *,
    kind: str,
    results: Sequence[Tensor],
    padding: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    filter_h: int = 0,
    filter_w: int = 0,
    activation: int = 0,
) -> Value:
    result, image = Coding.of(results[0]), channels_first(x.codes)
    window = layers.window(image.shape[2:], (filter_h, filter_w), (stride_h, stride_w), padding)
    if kind == "MAX_POOL_2D":
        pooled = ops.max_pool(image, window=window)
    else:
        mean = ops.average_pool(ops.cast(image, dtype=FLOAT32), window=window)
        pooled = ops.cast(ops.cast(ops.round_away(mean), dtype=INT32), dtype=result.dtype)
    least, most = result.limits(*activation_range(activation))
    return channels_last(ops.clip(pooled, least + result.zero, most + result.zero) if activation else pooled)


@QUANTISED.converts("ADD", "SUB", "SQUARED_DIFFERENCE")
def _add(a: Quantised, b: Quantised, *, kind: str, results: Sequence[Tensor], activation: int = 0) -> Value:
    result, bounds = Coding.of(results[0]), activation_range(activation)
    bits, power = (_SQUARE_BITS, 2) if kind == "SQUARED_DIFFERENCE" else (_SUM_BITS, 1)
    unit = 2 * float(max(a.coding.scale, b.coding.scale))

    def term(coding: Coding, codes: Value) -> Value:
        factor = float(coding.scale) / unit
        if factor == 0.5:
            return ops.left_shift(coding.steps(codes), bits - 1)
        return scaled(ops.left_shift(coding.steps(codes), bits), factor)

    def combined(first: Value, second: Value) -> Value:
        total = (ops.add if kind == "ADD" else ops.subtract)(term(a.coding, first), term(b.coding, second))
        total = ops.multiply(total, total) if power == 2 else total
        factor = (unit / 2**bits) ** power / float(result.scale)
        return result.codes(scaled(total, factor, signed=result.limits(*bounds)[0] < 0), *bounds)

    return each_position(combined, [a.codes, b.codes])


@QUANTISED.converts("MUL")
def _multiply(a: Quantised, b: Quantised, *, results: Sequence[Tensor], activation: int = 0) -> Value:
    result = Coding.of(results[0])

    def combined(first: Value, second: Value) -> Value:
        total = ops.multiply(a.coding.steps(first), b.coding.steps(second))
        steps = scaled(total, float(a.coding.scale) * float(b.coding.scale) / float(result.scale))
        return result.codes(steps, *activation_range(activation))

    return each_position(combined, [a.codes, b.codes])


@QUANTISED.converts("ABS", "QUANTIZE", *maths.RECTIFIERS)
def _requantise(x: Quantised, *, kind: str, results: Sequence[Tensor]) -> Value:
    given, result = x.coding, Coding.of(results[0])
    factor = float(given.scale) / float(result.scale) if kind == "QUANTIZE" else given.scale / result.scale

    def recoded(codes: Value) -> Value:
        steps = ops.absolute(given.steps(codes)) if kind == "ABS" else given.steps(codes)
        return result.codes(steps if factor == 1 else scaled(steps, factor), *maths.RECTIFIERS.get(kind, ()))

    return each_position(recoded, [x.codes])


@QUANTISED.converts("LEAKY_RELU", "PRELU")
def _leaky(x: Quantised, slope: Quantised | None = None, *, results: Sequence[Tensor], alpha: float = 0.0) -> Value:
    given, result = x.coding, Coding.of(results[0])

    def leaked(codes: Value, *slopes: Value) -> Value:
        steps = given.steps(codes)
        below = ops.multiply(steps, slope.coding.steps(*slopes)) if slope else steps
        factor = given.scale * (slope.coding.scale if slope else np.float32(alpha)) / result.scale
        above = scaled(steps, given.scale / result.scale, signed=False)
        return result.codes(ops.where(ops.less(steps, 0), scaled(below, factor), above))

    return each_position(leaked, [x.codes, slope.codes] if slope else [x.codes])


@QUANTISED.converts("HARD_SWISH")
def _hard_swish(x: Quantised, *, results: Sequence[Tensor]) -> Value:
    given, result = x.coding, Coding.of(results[0])
    fine = given.scale / np.float32(128)
    gate, linear = (
        tuple(map(int, fixed_point.split_factor(float(fine / unit)))) for unit in (np.float32(3 / 2**15), result.scale)
    )

    def swished(codes: Value) -> Value:
        return result.codes(fixed_point.hard_swish_steps(given.steps(codes), gate=gate, linear=linear))

    return each_position(swished, [x.codes])


@QUANTISED.converts("MEAN", "SUM")
def _reduce(x: Quantised, axes: Value, *, kind: str, results: Sequence[Tensor], keep_dims: int = 0) -> Value:
    given, result, chosen = x.coding, Coding.of(results[0]), maths.reduced_axes(x.codes, axes)
    count = product(x.codes.shape[axis] for axis in chosen) if kind == "MEAN" else 1
    total = maths.reduced(ops.reduce_sum, each_position(given.steps, [x.codes]), chosen, keep_dims)
    multiplier, exponent = map(int, fixed_point.split_factor(float(given.scale) / float(result.scale)))
    if isinstance(count, int):
        shift = min(max(count, 1).bit_length() - 1, 31 + exponent)
        parts = np.array((multiplier << shift) // max(count, 1), np.int32), np.array(exponent - shift, np.int32)
        return each_position(lambda y: result.codes(scaled_by_parts(y, *parts)), [total])
    counted = _integer(larger(count, 1))
    bits = ops.reduce_sum(ops.cast(ops.greater_equal(counted, constant(2 ** np.arange(1, 33))), dtype="int64"))
    shifts = ops.minimum(bits, 31 + exponent)
    divided = ops.floor_divide(ops.left_shift(constant(multiplier, "int64"), shifts), counted)
    factor = (ops.cast(each, dtype=INT32) for each in (divided, ops.subtract(exponent, shifts)))
    return result.codes(fixed_point.scale_by(total, *factor))


def _integer(size: Dim) -> Value:
    return ops.reshape(apply(ops.sizes, values=(as_dim(size),)), shape=())


@QUANTISED.converts("CONCATENATION")
def _concatenate(*parts: Quantised, results: Sequence[Tensor], axis: int = 0) -> Value:
    result = Coding.of(results[0])

    def recoded(part: Quantised) -> Value:
        factor = part.coding.scale * (np.float32(1) / result.scale)
        shift = constant(np.float32(-part.coding.zero) * factor)
        real = ops.add(ops.multiply(ops.cast(part.codes, dtype=FLOAT32), constant(factor)), shift)
        return result.codes(ops.cast(ops.round_away(real), dtype=INT32))

    return shaping.concatenate(*(x.codes if x.coding == result else recoded(x) for x in parts), axis=axis)


@QUANTISED.converts("RESIZE_BILINEAR")
def _resize_bilinear(x: Quantised, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    """For int8, the distance between samples is rounded to 1/1024 of a pixel."""
    image = channels_first(x.codes)
    if image.dtype == "uint8":
        real = channels_last(ops.cast(image, dtype=FLOAT32))
        resized = layers.resize_bilinear(real, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
        return each_position(lambda y: ops.cast(ops.add(y, 0.5), dtype=image.dtype), [resized])
    total, one = ops.cast(image, dtype=INT32), 1 << _RESIZE_BITS
    for axis, new in zip((2, 3), layers.new_size(size), strict=True):
        old = image.shape[axis]
        above, below = (old - 1, larger(as_dim(new - 1), 1)) if align_corners else (old, new)
        stride = _integer((above * one + below // 2) // below)
        source = ops.multiply(apply(ops.arange, size=new), stride)
        if half_pixel_centers:
            source = ops.maximum(ops.add(source, ops.subtract(ops.right_shift(stride, 1), one // 2)), 0)
        weight = ops.along_axis(ops.cast(ops.bitwise_and(source, one - 1), dtype=INT32), axis, 4)
        pixel, last = ops.right_shift(source, _RESIZE_BITS), _integer(old - 1)
        first, second = (ops.take(total, ops.minimum(ops.add(pixel, n), last), axis=axis) for n in (0, 1))
        total = ops.add(ops.multiply(first, ops.subtract(one, weight)), ops.multiply(second, weight))
    nudged = ops.add(ops.add(total, ops.right_shift(total, 31)), one * one // 2)
    return channels_last(ops.cast(ops.right_shift(nudged, 2 * _RESIZE_BITS), dtype=image.dtype))
