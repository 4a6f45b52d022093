"""Borrows a CUDA tensor for one call through DLPack's table of C functions, which is quick and names its stream."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from typing import Any

from tilewright.dtype import DType
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, Memory, get_device
from tilewright.runtime.dlpack import TensorHead, capsule_pointer, element_type

_CUDA = 2
_MAJOR_VERSION = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        *TensorHead._fields_,
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_FIELDS = struct.Struct("PiiiBBHPPQ")
"""Those of a `_Tensor`. To read them all at once is quicker."""


class _Table(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        ("stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))),
    )


class Loan:
    """Keeps a tensor alive. `stream` is the one that its library is using, or None for the default one."""

    __slots__ = ("stream", "tensor")

    def __init__(self, tensor: Any, stream: int | None) -> None:
        self.tensor, self.stream = tensor, stream


@functools.lru_cache(maxsize=64)
def _table(kind: Any) -> _Table | None:
    try:
        table = _Table.from_address(capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
    except (AttributeError, ValueError):
        return None
    return table if table.major == _MAJOR_VERSION and table.describe else None


@functools.lru_cache(maxsize=256)
def _element_and_bytes(code: int, bits: int, shape: tuple[int, ...], *strides: int) -> tuple[DType, int] | None:
    """Of a row-major tensor."""
    dtype = element_type(code, bits)
    if dtype is None or any(shape[axis] > 1 and x != math.prod(shape[axis + 1 :]) for axis, x in enumerate(strides)):
        return None
    return dtype, math.prod(shape) * dtype.bytes


def borrow(value: Any, likely: Device | None = None) -> Array | None:
    """A row-major CUDA tensor, with our work put after its stream's. None for anything else.

    It is quicker if the tensor is on the `likely` device.
    """
    table, tensor, stream = _table(value.__class__), _Tensor(), ctypes.c_void_p()
    try:
        if table is None or table.describe(value, tensor):
            return None
        data, kind, index, rank, code, bits, lanes, _, has_strides, offset = _FIELDS.unpack(tensor)
        if kind != _CUDA or lanes != 1:
            return None
        table.stream(_CUDA, index, stream)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    shape = tuple(tensor.shape[:rank])
    found = _element_and_bytes(code, bits, shape, *(tensor.strides[:rank] if has_strides else ()))
    if found is None:
        return None
    device = likely if likely and likely.is_local_cuda and likely.index == index else get_device("cuda", index)
    lender = stream.value
    if device.emulated or not device.exists:
        return None
    if lender:
        device.follow(lender)
    return Array(Memory(device, Loan(value, lender), data + offset, found[1]), shape, found[0])


def give_back(array: Any) -> None:
    """Puts the lender's stream after our work, so that it can read our results and change its tensor."""
    if isinstance(array, Array) and isinstance(loan := array.memory.handle, Loan) and loan.stream:
        array.device.precede(loan.stream)
