"""Convolution and softmax by NVIDIA's cuDNN."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.vendors.cudnn import CUDNN
from tvm import te, topi
from tvm._views import sizes
from tvm.contrib._vendor import operator, softmaxes
from tvm.error import InvalidValue
from tvm.runtime.registry import register_func
from tvm.topi._adapt import per_axis

_LAYOUTS = [("NCHW", "OIHW"), ("NHWC", "OHWI")]

softmax, log_softmax = softmaxes(CUDNN)


def _definition(x: Any, w: Any, channels_last: int, correlates: int, groups: int, *geometry: int) -> Any:
    layout, kernel_layout = _LAYOUTS[channels_last]
    for axis in () if correlates else "HW":
        w = topi.flip(w, kernel_layout.index(axis))
    return topi.nn.conv(x, w, geometry[2:4], geometry[:2], geometry[4:], groups, layout, kernel_layout)


_convolution = operator(CUDNN, "conv2d", "conv2d.forward", _definition)


def conv_forward(
    x: te.Tensor,
    w: te.Tensor,
    pad: Any,
    stride: Any,
    dilation: Any,
    conv_mode: int,
    tensor_format: int,
    algo: int = -1,
    conv_dtype: str | None = None,
    groups: int = 1,
    verbose: bool = True,
) -> te.Tensor:
    """`conv_mode` 0 flips the weights, and 1 doesn't. `tensor_format` is 0 for NCHW and OIHW, or 1 for NHWC and OHWI.

    cuDNN chooses the algorithm, whatever `algo` says, without a word however `verbose`, and sums in float32 at least.
    """
    _check_sums(x.dtype, conv_dtype)
    if conv_mode not in (0, 1) or tensor_format not in (0, 1) or x.ndim != 4:
        raise InvalidValue("conv_forward takes 4-D tensors, with a conv_mode and a tensor_format of 0 or 1")
    return _convolution([x, w], tensor_format, conv_mode, groups, *_pairs(pad, stride, dilation))


def conv_output_shape(
    tensor_format: int,
    pad: Any,
    stride: Any,
    dilation: Any,
    x_shape: Any,
    w_shape: Any,
    data_dtype: str,
    conv_dtype: str,
    groups: int = 1,
) -> list[int]:
    x, w = (te.placeholder(sizes(shape), data_dtype) for shape in (x_shape, w_shape))
    return list(topi.get_const_tuple(conv_forward(x, w, pad, stride, dilation, 1, tensor_format, groups=groups).shape))


register_func("tvm.contrib.cudnn.conv.output_shape", conv_output_shape)


def _channels_first(tensors: list[Any], channels_last: int) -> list[Any]:
    return [topi.transpose(x, (0, 3, 1, 2)) for x in tensors] if channels_last else tensors


def _data_gradient(dy: Any, w: Any, channels_last: int, correlates: int, groups: int, *geometry: int) -> Any:
    dy, w = _channels_first([dy, w], channels_last)
    w = w if correlates else topi.flip(topi.flip(w, 2), 3)
    pad, stride, dilation, extra = (geometry[n : n + 2] for n in range(0, 8, 2))
    dx = topi.nn.conv2d_transpose_nchw(dy, w, stride, pad, dy.dtype, extra, groups=groups, dilation=dilation)
    return topi.transpose(dx, (0, 2, 3, 1)) if channels_last else dx


def _filter_gradient(dy: Any, x: Any, channels_last: int, correlates: int, groups: int, *geometry: int) -> Any:
    dy, x = _channels_first([dy, x], channels_last)
    pad, stride, dilation, window = (geometry[n : n + 2] for n in range(0, 8, 2))
    padded = topi.nn.pad(x, (0, 0, *pad))
    n, row, column = (te.reduce_axis((0, dy.shape[axis])) for axis in (0, 2, 3))
    outputs, inputs = dy.shape[1] // groups, x.shape[1] // groups
    wide = "float32" if x.dtype == "float16" else x.dtype

    def element(o: Any, i: Any, *taps: Any) -> Any:
        taps = taps if correlates else tuple(size - 1 - tap for size, tap in zip(window, taps, strict=True))
        place = [at * s + tap * d for at, s, tap, d in zip((row, column), stride, taps, dilation, strict=True)]
        seen = padded[(n, o // outputs * inputs + i, *place)]
        return te.sum(dy[n, o, row, column].astype(wide) * seen.astype(wide), [n, row, column])

    dw = te.compute((dy.shape[1], inputs, *window), element).astype(x.dtype)
    return topi.transpose(dw, (0, 2, 3, 1)) if channels_last else dw


_backward_data = operator(CUDNN, None, "conv2d.backward_data", _data_gradient)
_backward_filter = operator(CUDNN, None, "conv2d.backward_filter", _filter_gradient)


def _pairs(*given: Any) -> list[int]:
    return [n for each in given for n in per_axis(each, 2, "each of a convolution's sizes")]


def _check_sums(dtype: str, conv_dtype: str | None) -> None:
    if conv_dtype == "float64" and dtype != conv_dtype:
        raise InvalidValue(f"a convolution can't sum {dtype} in float64; cast the tensors first")


def conv_backward_data(
    dy: te.Tensor,
    w: te.Tensor,
    pad: Any,
    stride: Any,
    dilation: Any,
    conv_mode: int,
    tensor_format: int,
    conv_dtype: str | None,
    groups: int = 1,
    output_padding: Any = (0, 0),
) -> te.Tensor:
    _check_sums(dy.dtype, conv_dtype)
    return _backward_data([dy, w], tensor_format, conv_mode, groups, *_pairs(pad, stride, dilation, output_padding))


def conv_backward_filter(
    dy: te.Tensor,
    x: te.Tensor,
    kernel_size: Any,
    pad: Any,
    stride: Any,
    dilation: Any,
    conv_mode: int,
    tensor_format: int,
    conv_dtype: str | None,
    groups: int = 1,
) -> te.Tensor:
    _check_sums(dy.dtype, conv_dtype)
    return _backward_filter([dy, x], tensor_format, conv_mode, groups, *_pairs(pad, stride, dilation, kernel_size))


def conv_dgrad_shape(
    tensor_format: int,
    pad: Any,
    stride: Any,
    dilation: Any,
    dy_shape: Any,
    w_shape: Any,
    output_padding: Any = (0, 0),
    groups: int = 1,
) -> list[int]:
    dy, w = (te.placeholder(sizes(shape)) for shape in (dy_shape, w_shape))
    dx = conv_backward_data(dy, w, pad, stride, dilation, 1, tensor_format, None, groups, output_padding)
    return list(topi.get_const_tuple(dx.shape))


# As cuDNN's header numbers them.
_ALGORITHMS = {
    "fwd": "IMPLICIT_GEMM IMPLICIT_PRECOMP_GEMM GEMM DIRECT FFT FFT_TILING WINOGRAD WINOGRAD_NONFUSED COUNT",
    "bwd_filter": "0 1 FFT 3 WINOGRAD WINOGRAD_NONFUSED FFT_TILING COUNT",
    "bwd_data": "0 1 FFT FFT_TILING WINOGRAD WINOGRAD_NONFUSED COUNT",
}


def algo_to_index(algo_type: str, algo_name: str) -> int:
    names = [f"CUDNN_CONVOLUTION_{algo_type.upper()}_ALGO_{name}" for name in _ALGORITHMS.get(algo_type, "").split()]
    if algo_name not in names:
        raise InvalidValue(f"cuDNN has no algorithm {algo_name!r} of the type {algo_type!r}")
    return names.index(algo_name)


def exists() -> bool:
    """True: Tilewright's own kernels stand in where cuDNN is absent."""
    return True
