"""Arrays on devices."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from tilewright.ir.shapes import format_shape
from tilewright.runtime import device as back_ends
from tilewright.runtime.array import Array
from tilewright.runtime.dlpack import TensorHead, capsule_pointer
from tvm._views import View, sizes
from tvm.error import InvalidValue
from tvm.runtime import devices
from tvm.runtime.devices import *  # noqa: F403
from tvm.runtime.devices import Device, either_device

context = devices.device


class NDArray(View, of=Array):
    native: Array
    is_view = False
    """TVM's word for an array that doesn't keep its memory alive."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.native.shape

    @property
    def dtype(self) -> str:
        return self.native.dtype

    @property
    def device(self) -> Device:
        return devices.classic_device(self.native.device)

    ctx = context = device

    def numpy(self) -> np.ndarray:
        """A copy. As in TVM, bfloat16 comes as its bits, in uint16; `np.asarray` gives its values."""
        values = self.native.numpy()
        return values.view(np.uint16) if self.native.dtype.scalar == "bfloat16" else values

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> NDArray:
        """Anything but another NDArray is converted to this one's type, but uint16 holds the bits of bfloat16."""
        if isinstance(source_array, NDArray):
            self.native.copy_from(source_array.native)
            return self
        source, dtype = as_numpy(source_array), self.native.dtype
        holds_bits = source.dtype == np.uint16 and dtype.scalar == "bfloat16"
        source = source.view(dtype.numpy) if holds_bits else source.astype(dtype.numpy, copy=False)
        if source.shape != self.native.numpy_shape:
            shapes = format_shape(source.shape), format_shape(self.native.numpy_shape)
            raise InvalidValue("can't copy an array of shape {} into one of shape {}".format(*shapes))
        self.native.copy_from(source)
        return self

    def copyto(self, target: NDArray | Device, mem_scope: str | None = None) -> NDArray:
        if isinstance(target, NDArray):
            return target.copyfrom(self)
        return NDArray(self.native.copy_to(either_device(target).native))

    def __setitem__(self, in_slice: Any, value: Any) -> None:
        if not (isinstance(in_slice, slice) and in_slice == slice(None)):
            raise InvalidValue("an NDArray can only be assigned to as a whole, with [:]")
        self.copyfrom(value)

    def _create_view(self, shape: Any, dtype: Any = None, relative_byte_offset: int = 0) -> NDArray:
        return NDArray(self.native.view(sizes(shape), dtype, relative_byte_offset))

    @functools.cached_property
    def handle(self) -> Any:
        """A pointer to a DLTensor, for as long as this object lives."""
        self._capsule = self.to_dlpack()
        return ctypes.cast(capsule_pointer(self._capsule, b"dltensor"), ctypes.POINTER(TensorHead))

    def to_dlpack(self) -> Any:
        return self.native.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.native.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.native.__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.native.__array__(dtype, copy)

    def __deepcopy__(self, memo: Any = None) -> NDArray:
        return self.copyto(self.device)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the values, not the address of these."""
        return _restored, (self.shape, self.dtype, self.device, self.numpy())

    def __repr__(self) -> str:
        return f"<tvm.nd.NDArray shape={self.shape}, {self.device}>\n{self.native.numpy()!r}"

    def __str__(self) -> str:
        return str(self.native.numpy())


def from_native(value: Any) -> Any:
    """Tilewright's arrays and devices become classic ones, and anything else stays as it is."""
    if isinstance(value, Array):
        return NDArray(value)
    return devices.classic_device(value) if isinstance(value, back_ends.Device) else value


def to_native(value: Any) -> Any:
    return value.native if isinstance(value, NDArray | Device) else value


def as_numpy(source: Any) -> np.ndarray:
    try:
        converted = np.asarray(source)
    except ValueError as error:
        raise InvalidValue(f"can't make an array of this {type(source).__name__}: {error}") from None
    if converted.dtype.kind in "OSU":
        raise InvalidValue(f"can't make an array of numbers of this {type(source).__name__}")
    return converted


def empty(
    shape: Any, dtype: Any = "float32", device: Device | None = None, mem_scope: str | None = None, *, ctx: Any = None
) -> NDArray:
    return NDArray(Array.empty(sizes(shape), dtype, either_device(device, ctx).native))


def array(arr: Any, device: Device | None = None, mem_scope: str | None = None, *, ctx: Any = None) -> NDArray:
    """A copy, of the same type."""
    source = arr if isinstance(arr, NDArray) else as_numpy(arr)
    return empty(source.shape, source.dtype, either_device(device, ctx)).copyfrom(source)


def _restored(shape: Any, dtype: str, device: Device, values: np.ndarray) -> NDArray:
    return empty(shape, dtype, device).copyfrom(values)


def from_dlpack(dltensor: Any) -> NDArray:
    """Shares the memory of a capsule, or of any object with `__dlpack__`."""
    if isinstance(dltensor, np.ndarray) and not dltensor.flags.writeable:
        raise InvalidValue("a read-only array can't be shared, since an NDArray can be written; use tvm.nd.array")
    return NDArray(Array.from_dlpack(dltensor.native if isinstance(dltensor, NDArray) else dltensor))
