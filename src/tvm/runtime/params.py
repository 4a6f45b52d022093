"""Named arrays in classic TVM's `.params` format."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.files import as_path, atomic_write
from tilewright.parsing import MOST_ARRAYS, impostor
from tilewright.rpc.wire import TYPE_CODES, TYPE_NAMES
from tvm.error import InvalidValue, TVMError
from tvm.runtime import ndarray
from tvm.runtime.ndarray import NDArray

_FILE_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_FILE = "<QQQ"  # the magic number, a reserved word, and the count of names
_TENSOR = "<QQiiiBBH"  # the magic number, a reserved word, a device, the rank, and a type's code, bits and lanes
_CPU = 1


def save_param_dict(params: Mapping[str, Any] | None) -> bytearray:
    content = bytearray()
    for piece in _pieces(params or {}):
        content += piece
    return content


def save_param_dict_to_file(params: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(_pieces(params))


def load_param_dict(param_bytes: bytes | bytearray) -> dict[str, NDArray]:
    return {name: ndarray.array(values) for name, values in read_params(param_bytes).items()}


def load_param_dict_from_file(path: str | os.PathLike[str]) -> dict[str, NDArray]:
    path = as_path(path)
    try:
        return load_param_dict(Path(path).read_bytes())
    except OSError as error:
        raise TVMError(f"can't read '{path}': {error.strerror or error}") from None
    except TVMError as error:
        raise InvalidValue(f"can't load '{path}': {error}") from None


def _pieces(params: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InvalidValue("parameters must be a dictionary from names to arrays")
    yield struct.pack(_FILE, _FILE_MAGIC, 0, len(params))
    for name in map(str.encode, params):
        yield struct.pack("<Q", len(name)) + name
    yield struct.pack("<Q", len(params))
    yield from _tensor_pieces(params)


def tensor_bytes(params: Mapping[str, Any]) -> bytes:
    """The end of what `save_param_dict` gives, after the names."""
    return b"".join(_tensor_pieces(params))


def _tensor_pieces(params: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    for label, value in params.items():
        array = np.asarray(value)
        if array.dtype.name not in TYPE_CODES:
            raise InvalidValue(f"parameter {label!r} holds {array.dtype.name} values, which the format has no code for")
        yield struct.pack(_TENSOR, _TENSOR_MAGIC, 0, _CPU, 0, array.ndim, *TYPE_CODES[array.dtype.name], 1)
        yield struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes)
        yield np.ascontiguousarray(array, as_dtype(array.dtype.name).numpy).reshape(-1).view(np.uint8).data


class _Reader:
    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        self.rest = memoryview(content).cast("B")
        self.place = "its header"

    def take(self, nbytes: int) -> memoryview:
        if not 0 <= nbytes <= len(self.rest):
            raise InvalidValue(f"the parameters are cut short or damaged: they end within {self.place}")
        taken, self.rest = self.rest[:nbytes], self.rest[nbytes:]
        return taken

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise InvalidValue(f"the parameters are damaged: {problem}")

    def name(self) -> str:
        try:
            return str(self.take(*self.numbers("<Q")), "utf-8")
        except UnicodeDecodeError:
            raise InvalidValue("the parameters are damaged: a name is not text") from None

    def tensor(self, name: str) -> np.ndarray:
        self.place = repr(name)
        magic, _, device, _, rank, code, bits, lanes = self.numbers(_TENSOR)
        self.require(magic == _TENSOR_MAGIC and device == _CPU and 0 <= rank <= 32, f"{name!r} has no valid header")
        if (code, bits) not in TYPE_NAMES or lanes != 1:
            raise InvalidValue(f"parameter {name!r} has a type that is not supported: code {code}, {bits}x{lanes} bits")
        dtype = as_dtype(TYPE_NAMES[code, bits])
        *shape, nbytes = self.numbers(f"<{rank + 1}q")
        fits = min(shape, default=0) >= 0 and math.prod(filter(None, shape)) * dtype.bytes < 2**63
        self.require(fits and nbytes == math.prod(shape) * dtype.bytes, f"{name!r} has {nbytes} bytes for {shape}")
        return np.frombuffer(self.take(nbytes), dtype.numpy).reshape(shape)


def read_params(content: bytes | bytearray | memoryview) -> dict[str, np.ndarray]:
    """Views of `content`, which need not be aligned."""
    if not isinstance(content, bytes | bytearray | memoryview):
        raise InvalidValue(f"expected the bytes of a parameter file, not a {type(content).__name__}")
    reader = _Reader(content)
    if not struct.pack("<Q", _FILE_MAGIC).startswith(reader.rest[:8]):
        reason = impostor(bytes(reader.rest[:256])) or "MXNet's .params are another format"
        raise InvalidValue(f"these are not parameters that save_param_dict wrote ({reason})")
    count = reader.numbers(_FILE)[2]
    reader.require(count <= MOST_ARRAYS, f"they claim {count:,} arrays, and the limit is {MOST_ARRAYS:,}")
    reader.place = "the names"
    names = [reader.name() for _ in range(count)]
    reader.require(reader.numbers("<Q") == (count,) and len(set(names)) == count, "the names and arrays don't match")
    tensors = {name: reader.tensor(name) for name in names}
    reader.require(not reader.rest, f"{len(reader.rest)} bytes follow the last array")
    return tensors
