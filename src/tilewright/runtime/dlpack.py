"""DLPack capsules for memory on any device.

NumPy makes and consumes the capsules, so that their deleters are native code. It is shown the tensor as unsigned
integers on the CPU, which it never touches, and the true device and type are written in around that.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.runtime.device import DEVICE_CODES, Device, Memory, as_bytes, get_device

# Pinned memory is the host's, and managed memory the device's.
_SHAREABLE = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 11: "cpu", 13: "cuda"}
TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
TYPE_CODES |= {f"float8_{name}": 10 + n for n, name in enumerate(["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])}
# The tensor's offset within each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET, _READ_ONLY = 24, 1
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorHead(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class _Foreign:
    """Keeps another library's tensor on a GPU until our work there has ended.

    DLPack doesn't say which stream its owner uses, so we can't hold it back from changing or freeing the tensor.
    """

    def __init__(self, device: Device, tensor: np.ndarray) -> None:
        self._device, self._tensor = device, tensor

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with contextlib.suppress(Error):
                self._device.synchronize()


def dlpack_device(device: Device) -> tuple[int, int]:
    """An emulated device's memory is the CPU's, and must not be taken for a real one's."""
    return (1, 0) if device.emulated else (DEVICE_CODES[device.kind], device.index)


@functools.cache
def element_type(code: int, bits: int) -> DType | None:
    family = next((name for name, number in TYPE_CODES.items() if number == code), None)
    if family is None or bits not in (8, 16, 32, 64):
        return None
    return as_dtype(family if family == "bool" or family.startswith("float8") else f"{family}{bits}")


def export_capsule(memory: Memory, shape: tuple[int, ...], dtype: DType, max_version: Any = None) -> Any:
    """A capsule for a row-major tensor of scalars."""
    if DEVICE_CODES.get(memory.device.kind) not in _SHAREABLE:
        raise BufferError(f"memory on {memory.device} can't be shared through DLPack; copy it to the CPU first")
    code = TYPE_CODES.get("bfloat" if dtype == "bfloat16" else dtype if dtype.coding else dtype.kind)
    if code is None:
        raise BufferError(f"{dtype} values can't be shared through DLPack; copy them with numpy()")
    disguised = as_bytes(memory).view(f"uint{dtype.bits}").reshape(shape)
    is_versioned = max_version is not None and _NUMPY_HAS_VERSIONS
    capsule = disguised.__dlpack__(max_version=max_version) if is_versioned else disguised.__dlpack__()
    memory.device.lend(memory)
    tensor = _tensor(capsule)
    tensor.device_type, tensor.device_id = dlpack_device(memory.device)
    tensor.code = code
    return capsule


def import_capsule(source: Any) -> tuple[Memory, tuple[int, ...], DType]:
    """The memory, shape and type of a capsule, or of an object with `__dlpack__`. It must be row-major."""
    if hasattr(source, "is_neg") and source.is_neg():  # DLPack would drop the sign
        raise Error("a tensor with PyTorch's negative bit can't be shared through DLPack; call its resolve_neg() first")
    try:
        capsule = _request(source) if hasattr(source, "__dlpack__") else source
        tensor = _tensor(capsule)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"a {type(source).__name__} can't be shared through DLPack: {error}") from None
    if _is_read_only(capsule):
        raise Error("a read-only array can't be shared through DLPack; copy it first")
    device_type, code = tensor.device_type, tensor.code
    dtype = element_type(code, tensor.bits)
    if device_type not in _SHAREABLE or dtype is None or tensor.lanes != 1:
        raise Error(f"a DLPack tensor of type code {code} on device type {device_type} is not supported")
    kind = _SHAREABLE[device_type]
    device = get_device(kind, 0 if kind == "cpu" else tensor.device_id).require()
    if device.emulated:
        raise Error(f"a tensor on a real GPU can't be used on the emulated {device}")
    tensor.device_type, tensor.code = 1, TYPE_CODES["uint"]
    disguised = np.from_dlpack(_Capsule(capsule))
    tensor.device_type, tensor.code = device_type, code
    if not disguised.flags.c_contiguous or not disguised.flags.aligned:
        raise Error("a tensor that is shared through DLPack must be contiguous in row-major order; copy it first")
    handle = disguised if kind == "cpu" else _Foreign(device, disguised)
    return Memory(device, handle, disguised.ctypes.data, disguised.nbytes), disguised.shape, dtype


def _request(source: Any) -> Any:
    # Naming our stream, the default one, has the producer order its pending work before ours.
    stream = {2: 1, 13: 1, 10: 0}.get(int(source.__dlpack_device__()[0]))
    return source.__dlpack__() if stream is None else source.__dlpack__(stream=stream)


def _tensor(capsule: Any) -> TensorHead:
    name = _capsule_name(capsule)
    if name not in _OFFSETS:
        raise ValueError("its capsule has been used already")
    return TensorHead.from_address(_OFFSETS[name] + capsule_pointer(capsule, name))


def _is_read_only(capsule: Any) -> bool:
    name = b"dltensor_versioned"
    if _capsule_name(capsule) != name:
        return False
    return bool(ctypes.c_uint64.from_address(capsule_pointer(capsule, name) + _FLAGS_OFFSET).value & _READ_ONLY)
