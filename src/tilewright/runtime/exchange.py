"""Borrows a CUDA tensor for one call through DLPack's table of C functions, which is quick and names its stream."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

from tilewright.runtime.array import Array
from tilewright.runtime.device import Memory, get_device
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
def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size <= 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def borrow(value: Any) -> Array | None:
    """A row-major CUDA tensor, with our work put after its stream's. None for anything else."""
    table, tensor, stream = _table(value.__class__), _Tensor(), ctypes.c_void_p()
    try:
        if table is None or table.describe(value, tensor) or tensor.device_type != _CUDA or tensor.lanes != 1:
            return None
        table.stream(_CUDA, tensor.device_id, stream)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), element_type(tensor.code, tensor.bits)
    if tensor.strides and not _is_row_major(shape, tuple(tensor.strides[: tensor.ndim])):
        return None
    device = get_device("cuda", tensor.device_id)
    if dtype is None or device.emulated or not device.exists:
        return None
    if stream.value:
        device.follow(stream.value)
    address, nbytes = (tensor.data or 0) + tensor.byte_offset, math.prod(shape) * dtype.bytes
    return Array(Memory(device, Loan(value, stream.value), address, nbytes), shape, dtype)


def give_back(array: Any) -> None:
    """Puts the lender's stream after our work, so that it can read our results and change its tensor."""
    if isinstance(array, Array) and isinstance(loan := array.memory.handle, Loan) and loan.stream:
        array.device.precede(loan.stream)
