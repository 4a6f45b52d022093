"""Converters for convolutions, products, pooling and resizing."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.tflite.images import channels_first, channels_last
from tilewright.frontends.tflite.table import MOVING, REAL, activated
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.graph import Value, apply
from tilewright.graph.measuring import integers, named, stretched
from tilewright.graph.nodes import typical
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import format_shape, larger, same_shape, same_size
from tilewright.ops.windows import Slide

_SAME, _VALID = 0, 1


def window(
    extents: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int], padding: int, dilations: Sequence[int] = ()
) -> tuple[Slide, ...]:
    if padding not in (_SAME, _VALID):
        raise Error(f"its padding, number {padding}, is not supported")
    if not len(extents) == len(sizes) == len(strides) or not all(isinstance(size, int) for size in sizes):
        raise Error(f"a window of {format_shape(sizes)} can't slide over {format_shape(extents)}")
    slides = map(Slide, map(typical, sizes), strides, dilations or [1] * len(sizes))
    return tuple(s.padded_to_same(n) if padding == _SAME else s for s, n in zip(slides, extents, strict=True))


def transposed_window(
    x: Value, w: Value, shape: Sequence[Dim], strides: Sequence[int], padding: int
) -> tuple[Slide, ...]:
    """That of the convolution from a result of this shape back to `x`, with whatever it would leave over."""
    slides = zip(window(shape[1:3], w.shape[1:3], strides, padding), x.shape[1:3], shape[1:3], strict=True)
    return tuple(replace(s, after=as_dim((n - 1) * s.stride + s.size - s.before - size)) for s, n, size in slides)


def filters_and_groups(x: Value, w: Value, kind: str) -> tuple[Value, int]:
    """An open number of channels must turn out to be that of the filters."""
    channels = x.shape[-1]
    if kind == "DEPTHWISE_CONV_2D":
        return ops.transpose(w, axes=(3, 0, 1, 2)), channels if isinstance(channels, int) else typical(w.shape[-1])
    return channels_first(w), max(channels // typical(w.shape[-1]), 1) if isinstance(channels, int) else 1


def _finished(total: Value, bias: Value | None, activation: int) -> Value:
    biased = total if bias is None else ops.add(total, ops.along_axis(_vector(bias), 1, total.ndim))
    return channels_last(activated(biased, activation))


def _vector(x: Value) -> Value:
    return x if x.ndim == 1 else ops.reshape(x, shape=(-1,))


def _like(w: Value, x: Value) -> Value:
    """Weights may be narrower than what they multiply."""
    return ops.cast(w, dtype=x.dtype) if w.dtype.is_float and w.dtype is not x.dtype else w


@REAL.converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kind: str,
    padding: int = _SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    activation: int = 0,
) -> Value:
    slides = window(x.shape[1:-1], w.shape[1:-1], (stride_h, stride_w), padding, (dilation_h, dilation_w))
    filters, groups = filters_and_groups(x, _like(w, x), kind)
    return _finished(ops.conv(channels_first(x), filters, window=slides, groups=groups), bias, activation)


@REAL.converts("CONV_3D")
def _conv_3d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    padding: int = _SAME,
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d: int = 1,
    dilation_h: int = 1,
    dilation_w: int = 1,
    activation: int = 0,
) -> Value:
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    slides = window(x.shape[1:-1], w.shape[:3], strides, padding, dilations)
    total = ops.conv(channels_first(x), ops.transpose(w, axes=(4, 3, 0, 1, 2)), window=slides)
    return _finished(total, bias, activation)


def _spread(x: Value, w: Value, shape: Sequence[Dim], strides: Sequence[int], padding: int) -> Value:
    slides = transposed_window(x, w, shape, strides, padding)
    return ops.conv_transpose(channels_first(x), ops.transpose(_like(w, x), axes=(3, 0, 1, 2)), window=slides)


@REAL.converts("TRANSPOSE_CONV")
def _transpose_conv(
    shape: Value,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int = _SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    activation: int = 0,
) -> Value:
    sizes = list(map(named, integers(shape)))
    return _finished(_spread(x, w, sizes, (stride_h, stride_w), padding), bias, activation)


@REAL.converts("CUSTOM Convolution2DTransposeBias")
def _mediapipe_transpose_conv(x: Value, w: Value, bias: Value, *, custom: bytes, results: Sequence[Tensor]) -> Value:
    """Its options are a C struct, in which SAME is 1 and VALID is 2."""
    if len(custom) != 12:
        raise Error("its options are not a padding and two strides")
    padding, stride_w, stride_h = struct.unpack("<3i", custom)
    shape, strides = results[0].shape, (stride_h, stride_w)
    slides = zip(window(shape[1:3], w.shape[1:3], strides, padding - 1), shape[1:3], strict=True)
    if not same_shape(x.shape[1:3], [slide.positions(size) for slide, size in slides]):
        raise Error(f"its input {format_shape(x.shape)} doesn't fit its output {format_shape(shape)}")
    return _finished(_spread(x, w, shape, strides, padding - 1), bias, 0)


def rows_of(x: Value, w: Value, keep_num_dims: int) -> Value:
    """What a fully connected layer multiplies."""
    if w.ndim != 2:
        raise Error(f"its weights must be a matrix, not {format_shape(w.shape)}")
    is_ready = keep_num_dims or (x.ndim == 2 and same_size(x.shape[1], w.shape[1]))
    return x if is_ready else ops.reshape(x, shape=(-1, w.shape[1]))


@REAL.converts("FULLY_CONNECTED")
def _fully_connected(
    x: Value, w: Value, bias: Value | None = None, *, activation: int = 0, keep_num_dims: int = 0
) -> Value:
    total = ops.dot(rows_of(x, w, keep_num_dims), ops.swap_last_axes(_like(w, x)))
    return activated(total if bias is None else ops.add(total, _vector(bias)), activation)


def factors(a: Value, b: Value, adj_x: int, adj_y: int) -> list[Value]:
    return stretched([ops.swap_last_axes(a) if adj_x else a, ops.swap_last_axes(b) if adj_y else b], kept=2)


@REAL.converts("BATCH_MATMUL")
def _batch_matmul(a: Value, b: Value, *, adj_x: int = 0, adj_y: int = 0) -> Value:
    return ops.matmul(*factors(a, b, adj_x, adj_y))


def _root_mean_square(x: Value, *, window: Sequence[Slide]) -> Value:
    return ops.sqrt(ops.average_pool(ops.multiply(x, x), window=window))


def _add_pooling(kind: str, pool: Callable[..., Value]) -> None:
    @REAL.converts(kind)
    def convert(
        x: Value,
        *,
        padding: int = _SAME,
        stride_h: int = 0,
        stride_w: int = 0,
        filter_h: int = 0,
        filter_w: int = 0,
        activation: int = 0,
    ) -> Value:
        slides = window(x.shape[1:-1], (filter_h, filter_w), (stride_h, stride_w), padding)
        return _finished(pool(channels_first(x), window=slides), None, activation)


_add_pooling("AVERAGE_POOL_2D", ops.average_pool)
_add_pooling("MAX_POOL_2D", ops.max_pool)
_add_pooling("L2_POOL_2D", _root_mean_square)


def new_size(size: Value) -> tuple[Dim, Dim]:
    height, width = map(named, integers(size))
    return height, width


@REAL.converts("RESIZE_BILINEAR")
def resize_bilinear(x: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    if align_corners and half_pixel_centers:
        raise Error("it can't both align corners and use half-pixel centres")
    coordinates = "half_pixel" if half_pixel_centers else "align_corners" if align_corners else "asymmetric"
    x = channels_first(x)
    return channels_last(ops.resize(x, shape=(*x.shape[:2], *new_size(size)), method="linear", coordinates=coordinates))


def _real(size: Dim) -> Value:
    return ops.cast(apply(ops.sizes, values=(as_dim(size),)), dtype="float32")


@MOVING.converts("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(x: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    """LiteRT finds the neighbour in float32, which at a tie may be another one than exact arithmetic finds."""
    x = channels_first(x)
    for axis, new in zip((2, 3), new_size(size), strict=True):
        old = x.shape[axis]
        if not align_corners and any(same_size(new, old * factor) for factor in (1, 2, 4, 8)):
            shape = (*x.shape[:axis], new, *x.shape[axis + 1 :])
            x = ops.resize(x, shape=shape, coordinates="asymmetric", rounding="floor")
            continue
        scale = ops.divide(_real(old), _real(new))
        if align_corners:
            between = ops.divide(_real(old - 1), _real(larger(as_dim(new - 1), 1)))
            scale = ops.where(ops.greater(_real(new), 1), between, scale)
        centres = ops.add(ops.cast(apply(ops.arange, size=new), dtype="float32"), 0.5 if half_pixel_centers else 0)
        source = (ops.round_away if align_corners else ops.floor)(ops.multiply(centres, scale))
        x = ops.take(x, ops.cast(ops.minimum(source, _real(old - 1)), dtype="int32"), axis=axis)
    return channels_last(x)
