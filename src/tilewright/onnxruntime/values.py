"""OrtValue: a tensor on some device, a sequence of tensors, or nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from tilewright.dtype import DType, as_dtype
from tilewright.frontends.onnx.elements import element_type as onnx_element_type
from tilewright.onnxruntime.declarations import tensor_type_name
from tilewright.onnxruntime.errors import InvalidArgument
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, Memory, as_bytes, get_device

Content: TypeAlias = np.ndarray | Array | list[np.ndarray | Array] | None
ElementType: TypeAlias = DTypeLike | int
"""NumPy's, or a number of `onnx.TensorProto`."""


def named_device(device_type: str, device_id: int) -> Device:
    """As in ONNX Runtime, "cuda" also means an AMD GPU."""
    kinds = {"cpu": ["cpu"], "cuda": ["cuda", "rocm"], "gpu": ["cuda", "rocm"], "rocm": ["rocm"]}.get(device_type, [])
    for kind in kinds:
        if (device := get_device(kind, 0 if kind == "cpu" else device_id)).exists:
            return device
    raise InvalidArgument(f"there is no device {device_type}:{device_id} here")


def _dtype(element_type: ElementType) -> DType:
    return onnx_element_type(element_type, "the value") if isinstance(element_type, int) else as_dtype(element_type)


def _shared(array: Array) -> np.ndarray | Array:
    """On the CPU, a tensor is held as NumPy's."""
    return as_bytes(array.memory).view(array.dtype.numpy).reshape(array.shape) if array.device.kind == "cpu" else array


def at_address(device: Device, element_type: ElementType, shape: Sequence[int], address: int) -> OrtValue:
    """The caller owns the memory, and answers for its size."""
    dtype, sizes = _dtype(element_type), tuple(map(int, shape))
    nbytes = math.prod(sizes) * dtype.bytes
    if min(sizes, default=0) < 0 or (nbytes and not address):
        raise InvalidArgument(f"there can be no tensor of shape {sizes} at the address {address}")
    if not nbytes:
        return OrtValue(_shared(Array.empty(sizes, dtype, device)))
    if device.kind == "cpu":
        return OrtValue(
            np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address)).view(dtype.numpy).reshape(sizes)
        )
    return OrtValue(Array(Memory(device, None, address, nbytes), sizes, dtype))


def on_host(content: Content) -> Content:
    if isinstance(content, list):
        return [item.numpy() if isinstance(item, Array) else item for item in content]
    return content.numpy() if isinstance(content, Array) else content


def on_device(content: Content, device: Device) -> Content:
    if device.kind == "cpu" or content is None or isinstance(content, list):
        return on_host(content)
    if isinstance(content, np.ndarray):
        return Array.from_numpy(content, device)
    return content if content.device is device else content.copy_to(device)


class OrtValue:
    """On the CPU it shares the memory of the array that it is made from."""

    def __init__(self, content: Content) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        array = np.require(numpy_obj, numpy_obj.dtype.newbyteorder("="), ["C", "A"])
        return cls(on_device(array, named_device(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """The same bits as another type."""
        dtype = _dtype(onnx_element_type)
        if dtype.bits != 8 * data.itemsize:
            raise InvalidArgument(f"{data.dtype} values can't be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(_shared(Array.empty(shape, _dtype(element_type), named_device(device_type, device_id))))

    @classmethod
    def from_dlpack(cls, data: object, /) -> OrtValue:
        return cls(_shared(Array.from_dlpack(data)))

    @property
    def _array(self) -> Array:
        if isinstance(self._content, np.ndarray):
            return Array.wrap(self._content)
        if not isinstance(self._content, Array):
            raise InvalidArgument("this OrtValue is not a tensor")
        return self._content

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | Array)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._array.dtype.numpy)

    def data_type(self) -> str:
        if isinstance(self._content, list) and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return tensor_type_name(self.element_type())

    def device_name(self) -> str:
        return "cuda" if isinstance(self._content, Array) else "cpu"

    def data_ptr(self) -> int:
        return self._array.memory.address

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._array.dtype.bytes

    def numpy(self) -> np.ndarray:
        return self._content if isinstance(self._content, np.ndarray) else self._array.numpy()

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        self._array.copy_from(data._array if isinstance(data, OrtValue) else data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy().astype(dtype or self.numpy().dtype, copy=bool(copy))

    def __dlpack__(self, **options: object) -> object:
        return self._array.__dlpack__(**options)  # type: ignore[arg-type]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()
