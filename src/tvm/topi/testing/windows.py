"""References for convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm.topi.nn.utils import get_pad_tuple
from tvm.topi.testing.arrays import Array, dilate_python


def reordered(array: Array, old: str, new: str) -> Array:
    return array.transpose([old.index(axis) for axis in new])


def standard_layout(layout: str) -> str:
    return "NC" + "".join(axis for axis in "DHW" if axis in layout)


def _each(value: Any, rank: int) -> list[int]:
    return np.broadcast_to(value, rank).tolist()


def _windows(x: Array, size: Sequence[int], stride: Any, pads: Sequence[int], fill: Any, dilation: Any = 1) -> Array:
    """(batch, channels, *positions, *window). A negative padding crops."""
    rank = len(size)
    padded = np.pad(x, [(0, 0), (0, 0), *np.maximum(np.reshape(pads, (2, rank)).T, 0)], constant_values=fill)
    kept = [slice(max(-pads[n], 0), min(pads[rank + n], 0) or None) for n in range(rank)]
    reaches = [(k - 1) * gap + 1 for k, gap in zip(size, _each(dilation, rank), strict=True)]
    view: Array = sliding_window_view(padded[(..., *kept)], reaches, tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return view[(..., *(slice(None, None, step) for step in [*_each(stride, rank), *_each(dilation, rank)]))]


def _conv(x: Array, w: Array, stride: Any, padding: Any, groups: int = 1) -> Array:
    rank = x.ndim - 2
    wide = "float64" if x.dtype.kind not in "iu" else "int64"
    windows = _windows(x.astype(wide), w.shape[2:], stride, get_pad_tuple(padding, w.shape[2:]), 0)
    axes = ([1, *range(2 + rank, 2 + 2 * rank)], list(range(1, w.ndim)))
    pairs = zip(np.split(windows, groups, 1), np.split(w.astype(wide), groups), strict=True)
    result = np.moveaxis(np.concatenate([np.tensordot(*pair, axes) for pair in pairs], -1), -1, 1)
    return np.ascontiguousarray(result, x.dtype if wide == "float64" else np.promote_types(x.dtype, "int32"))


def _conv_in(layout: str, kernel_layout: str) -> Callable[..., Array]:
    standard = standard_layout(layout)

    def reference(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Array:
        x, w = reordered(a_np, layout, standard), reordered(w_np, kernel_layout, "OI" + standard[2:])
        return reordered(_conv(x, w, stride, padding, groups), standard, layout)

    return reference


conv2d_nchw_python = _conv_in("NCHW", "OIHW")
conv2d_nhwc_python = _conv_in("NHWC", "HWIO")
conv2d_hwcn_python = _conv_in("HWCN", "HWIO")
conv3d_ncdhw_python = _conv_in("NCDHW", "OIDHW")
conv3d_ndhwc_python = _conv_in("NDHWC", "DHWIO")


def conv1d_ncw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, dilation: Any) -> Array:
    return _conv(a_np, dilate_python(w_np, (1, 1, *_each(dilation, 1))), stride, padding)


def group_conv1d_ncw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    return _conv(a_np, dilate_python(w_np, (1, 1, *_each(dilation, 1))), stride, padding, groups)


def depthwise_conv2d_python_nchwc(input_np: Array, filter_np: Array, stride: Any, padding: Any) -> Array:
    """The filter is (chunks of outputs, 1, height, width, 1, block)."""
    x = np.moveaxis(input_np, -1, 2).reshape(len(input_np), -1, *input_np.shape[2:4])
    w = np.moveaxis(filter_np[..., 0, :], -1, 1).reshape(-1, 1, *filter_np.shape[2:4])
    y = depthwise_conv2d_python_nchw(x, w, stride, padding)
    return np.moveaxis(y.reshape(len(y), -1, filter_np.shape[-1], *y.shape[2:]), 2, -1)


def conv2d_backward_weight_python(
    dy_np: Array,
    x_np: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    layout: str = "NCHW",
    groups: int = 1,
    channels: int | None = None,
) -> Array:
    """The weight lies as the data does, with its outputs first."""
    dy, x = reordered(dy_np, layout, "NCHW"), reordered(x_np, layout, "NCHW")
    if channels not in (None, dy.shape[1]):
        raise ValueError(f"the gradient has {dy.shape[1]} channels, not {channels}")
    windows = _windows(x, kernel_size, stride, get_pad_tuple(padding, kernel_size), 0)
    pairs = zip(np.split(dy, groups, 1), np.split(windows, groups, 1), strict=True)
    return reordered(np.concatenate([np.einsum("noyx,niyxhw->oihw", *pair) for pair in pairs]), "NCHW", layout)


def conv2d_backward_weight_nchw_python(
    dy_np: Array, x_np: Array, kernel_size: Any, stride: Any, padding: Any, groups: int = 1, channels: int | None = None
) -> Array:
    return conv2d_backward_weight_python(dy_np, x_np, kernel_size, stride, padding, "NCHW", groups, channels)


def correlation_nchw_python(
    data1: Array,
    data2: Array,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    padding: Any,
    is_multiply: bool,
) -> Array:
    size, reach = (kernel_size, kernel_size), max_displacement
    a, b = (_windows(x, size, 1, get_pad_tuple(padding, size), 0) for x in (data1, data2))

    def patches(x: Array, down: int, across: int) -> Array:
        height, width = x.shape[2:4]
        return x[
            :, :, reach + down : height - reach + down : stride1, reach + across : width - reach + across : stride1
        ]

    shifts = range(-(reach // stride2) * stride2, reach + 1, stride2)
    pairs = [(patches(a, 0, 0), patches(b, down, across)) for down in shifts for across in shifts]
    return np.stack([(x * y if is_multiply else np.abs(x - y)).mean((1, 4, 5)) for x, y in pairs], 1)


def depthwise_conv2d_python_nchw(input_np: Array, filter_np: Array, stride: Any, padding: Any) -> Array:
    return _conv(input_np, filter_np.reshape(-1, 1, *filter_np.shape[2:]), stride, padding, input_np.shape[1])


def depthwise_conv2d_python_nhwc(input_np: Array, filter_np: Array, stride: Any, padding: Any) -> Array:
    x, w = reordered(input_np, "NHWC", "NCHW"), reordered(filter_np, "HWCM", "CMHW")
    return reordered(depthwise_conv2d_python_nchw(x, w, stride, padding), "NCHW", "NHWC")


def conv2d_transpose_nchw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, output_padding: Any = 0, groups: int = 1
) -> Array:
    """The convolution of the spread input with the flipped weights."""
    window, rank = np.array(w_np.shape[2:]), w_np.ndim - 2
    pads = np.tile(window - 1, 2) - get_pad_tuple(padding, w_np.shape[2:]) + [*[0] * rank, *_each(output_padding, rank)]
    flipped = [part.swapaxes(0, 1) for part in np.split(np.flip(w_np, tuple(range(2, w_np.ndim))), groups)]
    return _conv(dilate_python(a_np, (1, 1, *_each(stride, rank))), np.concatenate(flipped), 1, pads, groups)


conv1d_transpose_ncw_python = group_conv1d_transpose_ncw_python = conv2d_transpose_nchw_python
conv3d_transpose_ncdhw_python = conv2d_transpose_nchw_python


def conv2d_transpose_nhwc_python(
    a_nhwc: Array, weight: Array, weight_format: str, stride: Any, padding: Any, output_padding: Any = (0, 0)
) -> Array:
    x, w = reordered(a_nhwc, "NHWC", "NCHW"), reordered(weight, weight_format, "IOHW")
    return reordered(conv2d_transpose_nchw_python(x, w, stride, padding, output_padding), "NCHW", "NHWC")


def _pool_windows(
    x: Array, kernel: Any, strides: Any, dilation: Any, pads: Sequence[int], ceil_mode: bool, fill: Any, overhang: Any
) -> Array:
    """The windows of `x`, with `fill` in the padding and `overhang` where `ceil_mode` lets the last one go beyond."""
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), (0, 0), *np.reshape(pads, (2, rank)).T], constant_values=fill)
    extra = [0] * rank
    for n, (k, step, gap) in enumerate(zip(*(_each(v, rank) for v in (kernel, strides, dilation)), strict=True)):
        room = padded.shape[2 + n] - (k - 1) * gap - 1
        extra[n] = -room % step if ceil_mode else 0
    return _windows(padded, _each(kernel, rank), strides, [0] * rank + extra, overhang, dilation)


def poolnd_python(
    np_data: Array,
    kernel: Any,
    strides: Any,
    dilation: Any,
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    pool_type: str,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
    dtype: str = "float32",
    layout: str | None = None,
) -> Array:
    x = (reordered(np_data, layout, standard_layout(layout)) if layout else np_data).astype("float64")
    geometry = (kernel, strides, dilation, [*padding_before, *padding_after], ceil_mode)
    taps = tuple(range(x.ndim, 2 * x.ndim - 2))
    if pool_type == "max":
        lowest = (np.iinfo if np.dtype(dtype).kind in "iu" else np.finfo)(dtype).min
        result = _pool_windows(x, *geometry, lowest, lowest).max(taps)
    else:
        counts = _pool_windows(np.ones_like(x), *geometry, count_include_pad, 0).sum(taps)
        result = _pool_windows(x, *geometry, 0, 0).sum(taps) / np.maximum(counts, 1)
    return (reordered(result, standard_layout(layout), layout) if layout else result).astype(dtype)


def pool_grad_nchw(
    a_np: Array,
    out_grad_np: Array,
    pool_size: Any,
    strides: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool,
    count_include_pad: bool = True,
) -> Array:
    geometry = (pool_size, strides, 1, get_pad_tuple(padding, pool_size), ceil_mode)

    def flat_windows(x: Array, fill: Any, overhang: Any) -> Array:
        return _pool_windows(x, *geometry, fill, overhang).reshape(*out_grad_np.shape, -1)

    if pool_type == "max":
        values = flat_windows(a_np, -np.inf, -np.inf)
        shares = values.argmax(-1)[..., None] == np.arange(values.shape[-1])
    else:
        shares = 1 / flat_windows(np.ones(a_np.shape), count_include_pad, 0).sum(-1, keepdims=True).clip(1)
    result = np.zeros(a_np.size + 1)  # the last element takes what falls into the padding
    np.add.at(result, flat_windows(np.arange(a_np.size).reshape(a_np.shape), -1, -1), out_grad_np[..., None] * shares)
    return result[:-1].reshape(a_np.shape).astype(a_np.dtype)


def adaptive_pool(np_data: Array, out_size: Any, pool_type: str, layout: str) -> Array:
    result, spatial = np_data, standard_layout(layout)[2:]
    for letter, count in zip(spatial, _each(out_size, len(spatial)), strict=True):
        axis = layout.index(letter)
        size, combine = np_data.shape[axis], np.max if pool_type == "max" else np.mean
        parts = [result.take(range(n * size // count, -(-(n + 1) * size // count)), axis) for n in range(count)]
        result = np.stack([combine(part, axis) for part in parts], axis)
    return result.astype(np_data.dtype)
