"""Convolution and softmax by AMD's MIOpen."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.vendors.library import Library, Session
from tilewright.runtime.vendors.softmax import CHANNEL_MODE, softmaxes

_TYPES = {"float16": 0, "float32": 1}
_ONE, _ZERO = ctypes.pointer(ctypes.c_float(1)), ctypes.pointer(ctypes.c_float(0))


class _Performance(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_int), ("time", ctypes.c_float), ("memory", ctypes.c_size_t))


def _tensor(session: Session, shape: Any, dtype: str) -> Any:
    return session.descriptor("miopenCreateTensorDescriptor", "miopenSet4dTensorDescriptor", _TYPES[dtype], *shape)


def _softmax(session: Session, algorithm: int, shape: Any, x: Array, y: Array) -> None:
    with _tensor(session, shape, x.dtype) as both:
        session.call("miopenSoftmaxForward_V2", session.handle, _ONE, both, x, _ZERO, both, y, algorithm, CHANNEL_MODE)


def _convolve(session: Session, x: Array, w: Array, y: Array, mode: int, groups: int, *geometry: int) -> None:
    """NCHW and OIHW, with the geometry as cuDNN takes it. Mode 1 is a transposed convolution."""
    with contextlib.ExitStack() as stack:
        xd, wd, yd = (stack.enter_context(_tensor(session, array.shape, array.dtype)) for array in (x, w, y))
        functions = "miopenCreateConvolutionDescriptor", "miopenInitConvolutionDescriptor"
        conv = stack.enter_context(session.descriptor(*functions, mode, *geometry))
        session.call("miopenSetConvolutionGroupCount", conv, groups)
        handle, key = session.handle, (x.shape, w.shape, x.dtype, mode, groups, geometry)
        if key not in session.algorithms:
            # The search is not optional, and must come first.
            most = session.result(
                "miopenConvolutionForwardGetWorkSpaceSize", handle, wd, xd, conv, yd, kind=ctypes.c_size_t
            )
            best, count = _Performance(), ctypes.c_int()
            search = (1, ctypes.byref(count), ctypes.byref(best), *session.workspace(most.value), False)
            session.call("miopenFindConvolutionForwardAlgorithm", handle, xd, x, wd, w, conv, yd, y, *search)
            if count.value < 1:
                raise Error(f"MIOpen has no algorithm to convolve {x.shape} with {w.shape}")
            session.algorithms[key] = best.algorithm, best.memory
        algorithm, nbytes = session.algorithms[key]
        scratch = session.workspace(nbytes)
        session.call("miopenConvolutionForward", handle, _ONE, xd, x, wd, w, conv, algorithm, _ZERO, yd, y, *scratch)


MIOPEN = Library(
    "MIOpen", "rocm", {"conv2d": _convolve, **softmaxes(_softmax)}, tuple(_TYPES), ["MIOpen"], "miopenCreate"
)
