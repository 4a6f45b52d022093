"""Convolution and softmax by NVIDIA's cuDNN."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.vendors.library import Library, Session, real
from tilewright.runtime.vendors.softmax import CHANNEL_MODE, softmaxes

_TYPES = {"float32": 0, "float64": 1, "float16": 2}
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


def _softmax(session: Session, algorithm: int, shape: Any, x: Array, y: Array) -> None:
    one, zero = _factors(x.dtype)
    with _tensor(session, shape, x.dtype) as both:
        session.call("cudnnSoftmaxForward", session.handle, algorithm, CHANNEL_MODE, one, both, x, zero, both, y)


def _convolve(session: Session, x: Array, w: Array, y: Array, *options: int) -> None:
    """The geometry is the padding, the stride and the dilation, each for both axes. Mode 0 flips the weights."""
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
        if key not in session.algorithms:
            ranked, count = (_Performance * 8)(), ctypes.c_int()
            session.call("cudnnGetConvolutionForwardAlgorithm_v7", *problem, len(ranked), ctypes.byref(count), ranked)
            best = next((each.algorithm for each in ranked[: count.value] if each.status == 0), None)
            if best is None:
                raise Error(f"cuDNN has no algorithm to convolve {x.shape} with {w.shape}")
            needed = session.result("cudnnGetConvolutionForwardWorkspaceSize", *problem, best, kind=ctypes.c_size_t)
            session.algorithms[key] = best, needed.value
        (one, zero), (algorithm, nbytes) = _factors(dtype), session.algorithms[key]
        method = (conv, algorithm, *session.workspace(nbytes))
        session.call("cudnnConvolutionForward", session.handle, one, xd, x, wd, w, *method, zero, yd, y)


CUDNN = Library("cuDNN", "cuda", {"conv2d": _convolve, **softmaxes(_softmax)}, tuple(_TYPES), ["cudnn"], "cudnnCreate")
