"""Convolutions and pooling. Every layout is a transpose around the one definition, which costs nothing when built."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.ir.shapes import format_shape, same_shape, same_size
from tvm import topi
from tvm.error import TVMError
from tvm.relay._operator import Numbers, define, operator
from tvm.relay.op import _dynamic
from tvm.topi._adapt import channels_first, in_layout, per_axis
from tvm.topi.nn.utils import window

_AXES = {1: "W", 2: "HW", 3: "DHW"}


def standard_shape(x: Value, layout: str, standard: str) -> tuple[Any, ...]:
    return ops.change_layout(x, layout, standard).shape


def window_in_full(rank: int) -> Callable[[Any], Any]:
    """A number for each axis, and for the padding two. Of four strides in two dimensions, TVM reads the first two."""
    counts = dict.fromkeys(("strides", "dilation", "kernel_size", "pool_size"), rank) | {"padding": 2 * rank}

    def in_full(name: str, value: Any) -> Any:
        given = (value,) if isinstance(value, int) else value
        if name == "strides" and rank == 2 and isinstance(given, tuple) and len(given) == 4:
            return given[:2]
        is_short = name in counts and isinstance(given, tuple) and len(given) in (1, rank)
        return given * (counts[name] // len(given)) if is_short else value

    return lambda attrs: {name: in_full(name, value) for name, value in attrs.items()}


def _weight_rule(transposed: bool) -> Callable[[Any], Any]:
    def rule(call: Any) -> list[Any]:
        if call.channels is None or call.kernel_size is None:
            return [[None]]
        standard = channels_first(call.data_layout)
        inputs, kernel = standard_shape(call.data, call.data_layout, standard)[1], standard[2:]
        shape = (inputs, call.channels // call.groups) if transposed else (call.channels, inputs // call.groups)
        weight = Value(call.data.dtype, (*shape, *per_axis(call.kernel_size, len(kernel), "kernel_size")))
        return [standard_shape(weight, ("IO" if transposed else "OI") + kernel, call.kernel_layout)]

    return rule


def standard_weight(
    data: Value, weight: Value, groups: int, channels: Any, data_layout: str, kernel_layout: str
) -> Any:
    """As (outputs, inputs of a group, *window). A depthwise weight may come as (inputs, multiplier, *window)."""
    standard = channels_first(data_layout)
    result = ops.change_layout(weight, kernel_layout, "OI" + standard[2:])
    inputs = standard_shape(data, data_layout, standard)[1]
    if _dynamic.is_open(inputs):  # then only the weight can tell, and the convolution checks that the data fits
        inputs = groups if channels is not None and not same_size(result.shape[0], channels) else inputs
    depthwise = same_size(inputs, groups) and same_size(result.shape[0], groups)
    return ops.reshape(result, shape=(-1, 1, *result.shape[2:])) if depthwise and groups > 1 else result


def declared_weight(weight: Value, channels: Any, kernel_size: Any, axis: int = 0, groups: int = 1) -> Value:
    """The weight with the sizes that the attributes give it. Along `axis` lie the outputs of one of `groups`."""
    kernel = weight.shape[2:] if kernel_size is None else per_axis(kernel_size, weight.ndim - 2, "kernel_size")
    for at, size in [*enumerate(kernel, 2), *([] if channels is None else [(axis, channels // groups)])]:
        weight = _dynamic.assume(weight, at, size)
    outputs = weight.shape[axis] * groups
    if not same_shape((outputs, *weight.shape[2:]), (outputs if channels is None else channels, *kernel)):
        raise TVMError(f"the weights don't have channels={channels} and kernel_size={format_shape(kernel)}")
    return weight


def _convolution(rank: int, name: str = "", blocks: str = "") -> Callable[..., Any]:
    def definition(
        data: Value,
        weight: Value,
        strides: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Any = (1,) * rank,
        groups: int = 1,
        channels: Any = None,
        kernel_size: Any = None,
        data_layout: str = "NC" + _AXES[rank] + blocks,
        kernel_layout: str = "OI" + _AXES[rank],
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Any:
        w = standard_weight(data, weight, groups, channels, data_layout, kernel_layout)
        w = declared_weight(w, channels, kernel_size)
        layouts = data_layout, "OI" + _AXES[rank]
        return topi.nn.conv(data, w, strides, padding, dilation, groups, *layouts, out_dtype, out_layout=out_layout)

    return define(
        name or f"nn.conv{rank}d", definition, weights=_weight_rule(transposed=False), in_full=window_in_full(rank)
    )


def transposed_weight(data: Value, weight: Value, data_layout: str, kernel_layout: str) -> Any:
    """As (inputs, outputs of a group, *window).

    Until 0.8, O stood for the inputs. With one or three spatial axes, TVM still reads a weight in "OI..." that way.
    A weight that fits only the other way is read the other way.
    """
    standard = channels_first(data_layout)
    inputs = standard_shape(data, data_layout, standard)[1]
    named, older = (ops.change_layout(weight, kernel_layout, order + standard[2:]) for order in ("IO", "OI"))
    is_read_as_of_old = kernel_layout in ("OIW", "OIDHW")
    usual, other = (older, named) if is_read_as_of_old else (named, older)
    return other if same_size(other.shape[0], inputs) and not same_size(usual.shape[0], inputs) else usual


def _transposed_convolution(rank: int) -> Callable[..., Any]:
    def definition(
        data: Value,
        weight: Value,
        strides: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        dilation: Any = (1,) * rank,
        groups: int = 1,
        channels: Any = None,
        kernel_size: Any = None,
        data_layout: str = "NC" + _AXES[rank],
        kernel_layout: str = "IO" + _AXES[rank],
        out_layout: str = "",
        output_padding: Any = (0,) * rank,
        out_dtype: str = "",
    ) -> Any:
        w = transposed_weight(data, weight, data_layout, kernel_layout)
        w = declared_weight(w, channels, kernel_size, 1, groups)
        y = topi.nn.conv_transpose(data, w, strides, padding, out_dtype, output_padding, groups, dilation, data_layout)
        return ops.change_layout(y, data_layout, out_layout or data_layout)

    return define(
        f"nn.conv{rank}d_transpose", definition, weights=_weight_rule(transposed=True), in_full=window_in_full(rank)
    )


conv1d, conv2d, conv3d = map(_convolution, _AXES)
_in_blocks = _convolution(2, "nn.contrib_conv2d_NCHWc", "8c")
_depthwise_in_blocks = _convolution(2, "nn.contrib_depthwise_conv2d_NCHWc", "8c")
conv1d_transpose, conv2d_transpose, conv3d_transpose = map(_transposed_convolution, _AXES)


def contrib_conv2d_nchwc(data: Any, kernel: Any, *args: Any, **named: Any) -> Any:
    return _in_blocks(data, kernel, *args, **named)


def contrib_depthwise_conv2d_nchwc(data: Any, kernel: Any, *args: Any, **named: Any) -> Any:
    return _depthwise_in_blocks(data, kernel, *args, **named)


@operator("nn")
def contrib_conv2d_winograd_weight_transform(weight: Value, tile_size: int) -> Any:
    return topi.nn.conv2d_winograd_weight_transform(weight, tile_size)


@operator("nn", in_full=window_in_full(2))
def contrib_conv2d_winograd_without_weight_transform(
    data: Value,
    weight: Value,
    tile_size: int,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: str = "",
) -> Any:
    """The weight is laid out as topi's operator for `data_layout` takes it, whatever `kernel_layout` it came from."""
    is_plain = (
        groups == 1 and per_axis(kernel_size or 3, 2, "kernel_size") == (3, 3) and data_layout in ("NCHW", "NHWC")
    )
    if not is_plain or not same_size(weight.shape[0], tile_size + 2):
        raise TVMError(f"it takes a 3 x 3 kernel in tiles of {tile_size + 2}, with no groups, on NCHW or NHWC")
    convolve = getattr(topi.nn, f"conv2d_winograd_{data_layout.lower()}_without_weight_transform")
    result = convolve(data, weight, strides, padding, dilation, out_dtype or data.dtype)
    if channels is not None and not same_size(result.shape[data_layout.index("C")], channels):
        raise TVMError(f"the weights don't have channels={channels}")
    return ops.change_layout(result, data_layout, out_layout or data_layout)


@operator("nn")
def contrib_conv3d_winograd_weight_transform(weight: Value, tile_size: int) -> Any:
    return topi.nn.conv3d_winograd_weight_transform(weight, tile_size)


@operator("nn")
def correlation(
    data1: Value,
    data2: Value,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    padding: Any,
    is_multiply: bool,
    layout: str,
) -> Any:
    other, options = (
        ops.change_layout(data2, layout, "NCHW"),
        (max_displacement, stride1, stride2, padding, is_multiply),
    )
    return in_layout(data1, layout, lambda x: topi.nn.correlation_nchw(x, other, kernel_size, *options))


def _offset_rule(call: Any) -> list[Any]:
    """Two numbers for each tap and group, at each place of the result."""
    weight = call.weight.shape if isinstance(call.weight, Value) else _weight_rule(transposed=False)(call)[0]
    if any(size is None for size in weight):
        return [weight, weight]
    kernel = standard_shape(Value(call.data.dtype, weight), call.kernel_layout, "OIHW")[2:]
    batch, _, *extents = standard_shape(call.data, call.data_layout, "NCHW")
    slides = window(kernel, call.strides, call.dilation, call.padding)
    places = [slide.positions(extent) for slide, extent in zip(slides, extents, strict=True)]
    offset = Value(call.data.dtype, (batch, 2 * call.deformable_groups * kernel[0] * kernel[1], *places))
    return [standard_shape(offset, "NCHW", call.data_layout), weight]


@operator("nn", weights=_offset_rule, in_full=window_in_full(2))
def deformable_conv2d(
    data: Value,
    offset: Value,
    weight: Value,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    deformable_groups: int = 1,
    groups: int = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: str = "",
) -> Any:
    x, shifts = (ops.change_layout(tensor, data_layout, "NCHW") for tensor in (data, offset))
    w = ops.change_layout(weight, kernel_layout, "OIHW")
    w = declared_weight(w, channels, kernel_size)
    options = strides, padding, dilation, deformable_groups, groups, out_dtype
    return ops.change_layout(topi.nn.deformable_conv2d_nchw(x, shifts, w, *options), "NCHW", out_layout or data_layout)


def _pool(kind: str, rank: int) -> Callable[..., Any]:
    def definition(
        data: Value,
        pool_size: Any = (1,) * rank,
        strides: Any = (1,) * rank,
        dilation: Any = (1,) * rank,
        padding: Any = (0,) * rank,
        layout: str = "NC" + _AXES[rank],
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Any:
        y = topi.nn.pool2d(data, pool_size, strides, dilation, padding, kind, ceil_mode, layout, count_include_pad)
        return ops.change_layout(y, layout, out_layout or layout)

    if kind == "max":  # which counts nothing
        vars(definition)["__signature__"] = inspect.Signature(
            list(inspect.signature(definition).parameters.values())[:-1]
        )
    call = define(f"nn.{kind}_pool{rank}d", definition, in_full=window_in_full(rank))

    def pool(*args: Any, **named: Any) -> Any:
        """Also takes its arguments by position as in 0.6, which had neither `dilation` nor `out_layout`."""
        if len(args) > 4 and isinstance(args[4], str):
            older = ("padding", "layout", "ceil_mode", "count_include_pad")
            return call(*args[:3], **dict(zip(older, args[3:], strict=False)), **named)
        return call(*args, **named)

    return pool


max_pool1d, max_pool2d, max_pool3d = (_pool("max", rank) for rank in _AXES)
avg_pool1d, avg_pool2d, avg_pool3d = (_pool("avg", rank) for rank in _AXES)


def _adaptive_pool(kind: str, rank: int) -> Callable[..., Any]:
    def definition(data: Value, output_size: Any = None, layout: str = "NC" + _AXES[rank], out_layout: str = "") -> Any:
        y = data if output_size in (None, ()) else topi.nn.adaptive_pool(data, output_size, kind, layout)
        return ops.change_layout(y, layout, out_layout or layout)

    return define(f"nn.adaptive_{kind}_pool{rank}d", definition)


adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (_adaptive_pool("max", rank) for rank in _AXES)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (_adaptive_pool("avg", rank) for rank in _AXES)


def _global_pool(kind: str, rank: int) -> Callable[..., Any]:
    def definition(data: Value, layout: str = "NC" + _AXES[rank], out_layout: str = "") -> Any:
        return ops.change_layout(topi.nn.global_pool(data, kind, layout), layout, out_layout or layout)

    return define(f"nn.global_{kind}_pool{rank}d", definition)


global_max_pool1d, global_max_pool2d, global_max_pool3d = (_global_pool("max", rank) for rank in _AXES)
global_avg_pool1d, global_avg_pool2d, global_avg_pool3d = (_global_pool("avg", rank) for rank in _AXES)


def _upsample(
    data: Value,
    scale_h: Numbers = 1,
    scale_w: Numbers = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Any:
    scales = scale_h, scale_w
    if any(isinstance(each, Value) for each in scales):
        return _scaled_by_data(data, scales, layout, method, "align_corners" if align_corners else "asymmetric")
    return topi.nn.upsampling(data, *scales, layout, method, align_corners)


_upsampling = define("nn.upsampling", _upsample, dynamic="data scale_h scale_w")


def upsampling(data: Any, *args: Any, scale: Any = None, **named: Any) -> Any:
    """`scale` is the one factor of early releases."""
    return _upsampling(data, *args, **named, **({} if scale is None else {"scale_h": scale, "scale_w": scale}))


@operator("nn", dynamic="data scale_d scale_h scale_w")
def upsampling3d(
    data: Value,
    scale_d: Numbers = 1,
    scale_h: Numbers = 1,
    scale_w: Numbers = 1,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Any:
    scales = scale_d, scale_h, scale_w
    if any(isinstance(each, Value) for each in scales):
        return _scaled_by_data(data, scales, layout, method, coordinate_transformation_mode)
    return topi.nn.upsampling3d(data, *scales, layout, method, coordinate_transformation_mode)


def _scaled_by_data(data: Value, scales: Sequence[_dynamic.Number], layout: str, method: str, coordinates: str) -> Any:
    old = standard_shape(data, layout, channels_first(layout))[2:]
    size = [_dynamic.scaled_size(extent, scale) for extent, scale in zip(old, scales, strict=True)]
    return topi.image.resize_nd(data, None, size, layout, method, coordinates)
