"""An array on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.runtime import dlpack
from tilewright.runtime.device import Device, Memory, get_device, host_memory, transfer

_Array = TypeVar("_Array", bound="Array")


class Array:
    """Row-major and contiguous. To NumPy and DLPack, the lanes of a vector type are one more axis."""

    __slots__ = ("device", "dtype", "memory", "shape")

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self.memory, self.shape, self.dtype, self.device = memory, shape, dtype, memory.device

    @classmethod
    def empty(cls: type[_Array], shape: Sequence[int], dtype: Any, device: Device) -> _Array:
        sizes, element = _checked_shape(shape), as_dtype(dtype)
        return cls(device.allocate(math.prod(sizes) * element.bytes), sizes, element)

    @classmethod
    def from_numpy(cls: type[_Array], source: np.ndarray, device: Device) -> _Array:
        """A copy."""
        return cls.empty(source.shape, source.dtype, device).copy_from(source)

    @classmethod
    def wrap(cls: type[_Array], source: np.ndarray) -> _Array:
        """An array on the CPU that shares the memory of `source`."""
        if not (source.flags.c_contiguous and source.flags.aligned and source.dtype.isnative):
            raise Error("only an array that is contiguous in row-major order can be shared; copy it first")
        return cls(host_memory(source), source.shape, as_dtype(source.dtype))

    @classmethod
    def from_dlpack(cls: type[_Array], source: Any) -> _Array:
        """An array that shares the memory of a capsule, or of any object with `__dlpack__`."""
        if isinstance(source, Array):
            return cls(source.memory, source.shape, source.dtype)
        return cls.wrap(source) if isinstance(source, np.ndarray) else cls(*dlpack.import_capsule(source))

    @property
    def numpy_shape(self) -> tuple[int, ...]:
        return self.shape if self.dtype.lanes == 1 else (*self.shape, self.dtype.lanes)

    def numpy(self) -> np.ndarray:
        """A copy."""
        try:
            result = np.empty(self.numpy_shape, self.dtype.numpy)
        except (MemoryError, ValueError) as error:
            raise Error(f"can't copy {self} to this machine's memory: {error}") from None
        if result.size:
            self.device.read(result, self.memory)
        return result

    def copy_from(self: _Array, source: Array | np.ndarray) -> _Array:
        """Takes the values of an array of the same shape and type, on any device."""
        if isinstance(source, np.ndarray):
            source = Array.wrap(np.require(source, source.dtype.newbyteorder("="), ["C", "A"]))
        if source.numpy_shape != self.numpy_shape or source.dtype.scalar != self.dtype.scalar:
            raise Error(f"can't copy {source.dtype}{list(source.shape)} into {self.dtype}{list(self.shape)}")
        transfer(self.memory, source.memory)
        return self

    def copy_to(self: _Array, device: Device) -> _Array:
        return self.empty(self.shape, self.dtype, device).copy_from(self)

    def view(self: _Array, shape: Sequence[int], dtype: Any = None, offset: int = 0) -> _Array:
        """The same memory, from `offset` bytes on, with another shape or type."""
        sizes, element = _checked_shape(shape), as_dtype(dtype or self.dtype)
        nbytes = math.prod(sizes) * element.bytes
        if offset < 0 or offset + nbytes > self.memory.nbytes or offset % element.scalar.bytes:
            raise Error(f"{element}{list(sizes)} at byte {offset} is no part of {self.dtype}{list(self.shape)}")
        return type(self)(self.memory.view(offset, nbytes), sizes, element)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("this conversion copies; numpy.from_dlpack shares memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on {self.device}, and can't be shared on another device")
        array = self.copy_to(self.device) if copy else self
        if stream is None:
            self.device.synchronize()
        elif stream not in (-1, 0, 1):  # these need no ordering, or are our own stream
            self.device.precede(stream)
        return dlpack.export_capsule(array.memory, self.numpy_shape, self.dtype.scalar, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.dlpack_device(self.device)

    def __deepcopy__(self: _Array, memo: Any = None) -> _Array:
        return self.copy_to(self.device)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the values, not the address of these."""
        return _restored, (self.shape, self.dtype, self.device.kind, self.device.index, self.numpy())

    def __repr__(self) -> str:
        return f"<Array {self.dtype}{list(self.shape)} on {self.device}>"


def _restored(shape: tuple[int, ...], dtype: DType, kind: str, index: int, values: np.ndarray) -> Array:
    return Array.empty(shape, dtype, get_device(kind, index)).copy_from(values)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise Error(f"a shape is a sequence of whole numbers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise Error(f"the shape {sizes} has a negative size")
    return sizes
