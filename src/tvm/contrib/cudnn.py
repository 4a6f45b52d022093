"""Convolution and softmax by NVIDIA's cuDNN."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from tvm import te, topi
from tvm._views import sizes
from tvm.contrib._dnn import CHANNEL_MODE, softmaxes
from tvm.contrib._vendor import Session, Vendor, real, workspace
from tvm.error import InvalidValue
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import register_func
from tvm.topi._adapt import per_axis

_CUDNN = Vendor("cuDNN", "cuda", ["cudnn"], "cudnnCreate")
_TYPES = {"float32": 0, "float64": 1, "float16": 2}
_LAYOUTS = [("NCHW", "OIHW"), ("NHWC", "OHWI")]
_TENSOR_CORES, _FMA_ONLY = 1, 3  # the default would round float32 to TF32


class _Performance(ctypes.Structure):
    _fields_ = (
        *(("algorithm", ctypes.c_int), ("status", ctypes.c_int), ("time", ctypes.c_float)),
        *(("memory", ctypes.c_size_t), ("others", ctypes.c_int * 5)),
    )


def _channels_first(shape: Any, channels_last: int) -> Any:
    return (shape[0], shape[3], *shape[1:3]) if channels_last else shape


def _tensor(session: Session, shape: Any, dtype: str, channels_last: int = 0) -> Any:
    description = (channels_last, _TYPES[dtype], *_channels_first(shape, channels_last))
    return session.descriptor("cudnnCreateTensorDescriptor", "cudnnSetTensor4dDescriptor", *description)


def _factors(dtype: str) -> list[Any]:
    return [ctypes.byref(real(value, dtype)) for value in (1, 0)]


def _softmax(session: Session, algorithm: int, shape: Any, x: NDArray, y: NDArray) -> None:
    one, zero = _factors(x.dtype)
    with _tensor(session, shape, x.dtype) as both:
        session.call("cudnnSoftmaxForward", session.handle, algorithm, CHANNEL_MODE, one, both, x, zero, both, y)


softmax, log_softmax = softmaxes(_CUDNN, _softmax, tuple(_TYPES))


def _definition(x: Any, w: Any, channels_last: int, correlates: int, groups: int, *geometry: int) -> Any:
    layout, kernel_layout = _LAYOUTS[channels_last]
    for axis in () if correlates else "HW":
        w = topi.flip(w, kernel_layout.index(axis))
    return topi.nn.conv(x, w, geometry[2:4], geometry[:2], geometry[4:], groups, layout, kernel_layout)


def _convolve(session: Session, x: NDArray, w: NDArray, y: NDArray, *options: int) -> None:
    (channels_last, mode, groups, *geometry), dtype = options, x.dtype
    with contextlib.ExitStack() as stack:
        xd, yd = (stack.enter_context(_tensor(session, array.shape, dtype, channels_last)) for array in (x, y))
        filters = (_TYPES[dtype], channels_last, *_channels_first(w.shape, channels_last))
        wd = stack.enter_context(
            session.descriptor("cudnnCreateFilterDescriptor", "cudnnSetFilter4dDescriptor", *filters)
        )
        functions = "cudnnCreateConvolutionDescriptor", "cudnnSetConvolution2dDescriptor"
        conv = stack.enter_context(session.descriptor(*functions, *geometry, mode, int(dtype == "float64")))
        session.call("cudnnSetConvolutionGroupCount", conv, groups)
        session.call("cudnnSetConvolutionMathType", conv, _TENSOR_CORES if dtype == "float16" else _FMA_ONLY)
        problem, key = (session.handle, xd, wd, conv, yd), (x.shape, w.shape, dtype, options)
        if key not in session.plans:
            ranked, count = (_Performance * 8)(), ctypes.c_int()
            session.call("cudnnGetConvolutionForwardAlgorithm_v7", *problem, len(ranked), ctypes.byref(count), ranked)
            best = next((each.algorithm for each in ranked[: count.value] if each.status == 0), None)
            if best is None:
                raise InvalidValue(f"cuDNN has no algorithm to convolve {x.shape} with {w.shape}")
            needed = session.result("cudnnGetConvolutionForwardWorkspaceSize", *problem, best, kind=ctypes.c_size_t)
            session.plans[key] = best, workspace(x, needed.value), needed
        one, zero = _factors(dtype)
        session.call(
            "cudnnConvolutionForward", session.handle, one, xd, x, wd, w, conv, *session.plans[key], zero, yd, y
        )


_convolution = _CUDNN.operator("conv2d.forward", _definition, _convolve, tuple(_TYPES))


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
) -> te.Tensor:
    """`conv_mode` 0 flips the weights, and 1 doesn't. `tensor_format` is 0 for NCHW and OIHW, or 1 for NHWC and OHWI.

    cuDNN chooses the algorithm, and sums in float32 at least, whatever `algo` and `conv_dtype` say.
    """
    if conv_mode not in (0, 1) or tensor_format not in (0, 1) or x.ndim != 4:
        raise InvalidValue("conv_forward takes 4-D tensors, with a conv_mode and a tensor_format of 0 or 1")
    geometry = [n for given in (pad, stride, dilation) for n in per_axis(given, 2, "pad, stride and dilation each")]
    return _convolution([x, w], tensor_format, conv_mode, groups, *geometry)


@register_func("tvm.contrib.cudnn.conv.output_shape")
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


def exists() -> bool:
    """True: Tilewright's own kernels stand in where cuDNN is absent."""
    return True
