"""Convolution and softmax by AMD's MIOpen."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from tvm import te, topi
from tvm.contrib._dnn import CHANNEL_MODE, softmaxes
from tvm.contrib._vendor import Session, Vendor, workspace
from tvm.error import InvalidValue
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import register_func

_MIOPEN = Vendor("MIOpen", "rocm", create_handle="miopenCreate")
_TYPES = {"float16": 0, "float32": 1}
_ONE, _ZERO = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(0))


class _Performance(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_int), ("time", ctypes.c_float), ("memory", ctypes.c_size_t))


def _tensor(session: Session, shape: Any, dtype: str) -> Any:
    return session.descriptor("miopenCreateTensorDescriptor", "miopenSet4dTensorDescriptor", _TYPES[dtype], *shape)


def _softmax(session: Session, algorithm: int, shape: Any, x: NDArray, y: NDArray) -> None:
    with _tensor(session, shape, x.dtype) as both:
        session.call("miopenSoftmaxForward_V2", session.handle, _ONE, both, x, _ZERO, both, y, algorithm, CHANNEL_MODE)


softmax, log_softmax = softmaxes(_MIOPEN, _softmax, tuple(_TYPES))


def _definition(x: Any, w: Any, transposed: int, groups: int, *geometry: int) -> Any:
    padding, stride, dilation = geometry[:2], geometry[2:4], geometry[4:]
    if transposed:
        return topi.nn.conv2d_transpose_nchw(x, w, stride, padding, groups=groups, dilation=dilation)
    return topi.nn.group_conv2d_nchw(x, w, stride, padding, dilation, groups)


def _convolve(session: Session, x: NDArray, w: NDArray, y: NDArray, mode: int, groups: int, *geometry: int) -> None:
    with contextlib.ExitStack() as stack:
        xd, wd, yd = (stack.enter_context(_tensor(session, array.shape, array.dtype)) for array in (x, w, y))
        functions = "miopenCreateConvolutionDescriptor", "miopenInitConvolutionDescriptor"
        conv = stack.enter_context(session.descriptor(*functions, mode, *geometry))
        session.call("miopenSetConvolutionGroupCount", conv, groups)
        handle, key = session.handle, (x.shape, w.shape, x.dtype, mode, groups, geometry)
        if key not in session.plans:
            # The search is not optional, and must come first.
            most = session.result(
                "miopenConvolutionForwardGetWorkSpaceSize", handle, wd, xd, conv, yd, kind=ctypes.c_size_t
            )
            best, count = _Performance(), ctypes.c_int()
            search = (1, ctypes.byref(count), ctypes.byref(best), workspace(x, most.value), most, False)
            session.call("miopenFindConvolutionForwardAlgorithm", handle, xd, x, wd, w, conv, yd, y, *search)
            if count.value < 1:
                raise InvalidValue(f"MIOpen has no algorithm to convolve {x.shape} with {w.shape}")
            session.plans[key] = best.algorithm, workspace(x, best.memory), ctypes.c_size_t(best.memory)
        algorithm, *scratch = session.plans[key]
        session.call("miopenConvolutionForward", handle, _ONE, xd, x, wd, w, conv, algorithm, _ZERO, yd, y, *scratch)


_convolution = _MIOPEN.operator("conv2d.forward", _definition, _convolve, tuple(_TYPES))


def conv2d_forward(
    x: te.Tensor,
    w: te.Tensor,
    stride_h: int = 1,
    stride_w: int = 1,
    pad_h: int = 0,
    pad_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    conv_mode: int = 0,
    data_type: int = 1,
    group_count: int = 1,
) -> te.Tensor:
    """NCHW and OIHW. `conv_mode` is 0, 1 for a transposed convolution, or 2 for a grouped one."""
    if conv_mode not in (0, 1, 2):
        raise InvalidValue(f"conv_mode must be 0, 1 or 2, not {conv_mode!r}")
    if _TYPES.get(x.dtype) != data_type:
        raise InvalidValue(f"data_type is {data_type}, but the input is {x.dtype}; 0 means float16, and 1 float32")
    return _convolution([x, w], conv_mode == 1, group_count, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w)


@register_func("tvm.contrib.miopen.conv2d.setup")
def _output_shape(x_shape: Any, w_shape: Any, *options: Any) -> tuple[int, ...]:
    """Programs probe for this name. The search for an algorithm waits for the first run."""
    return topi.get_const_tuple(conv2d_forward(te.placeholder(x_shape), te.placeholder(w_shape), *options).shape)
