"""Reads an ONNX file's structure, and leaves its large tensors on disk until they are needed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.frontends.arrays import WeightsFile, data_path
from tilewright.frontends.onnx.elements import element_type, packed_bytes, to_array, unpack
from tilewright.graph import Value, lazy_constant
from tilewright.parsing import impostor

_LARGE_BYTES = 4096
_MOST_FIELDS, _MOST_AXES, _MOST_ELEMENTS = 2_000_000, 32, 2**56
_LENGTH_DELIMITED = 2
_LONGEST_VARINT = 10
# Field numbers of onnx.proto.
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9


@dataclass(frozen=True)
class _Span:
    file: WeightsFile
    offset: int
    length: int


@dataclass
class ModelFile:
    model: onnx.ModelProto
    path: Path | None = None
    left_on_disk: dict[int, _Span] = field(default_factory=dict)
    """The data of the main graph's initializers, by their position."""
    files: dict[Path, WeightsFile] = field(default_factory=dict)
    """The model's own file, and those of its external data that have been looked at."""

    def initializers(self) -> dict[str, Value]:
        tensors = enumerate(self.model.graph.initializer)
        return {tensor.name: self.constant(tensor, self.left_on_disk.get(number)) for number, tensor in tensors}

    def constant(self, tensor: onnx.TensorProto, span: _Span | None = None) -> Value:
        dtype, shape = element_type(tensor.data_type, f"tensor {tensor.name!r}"), tuple(tensor.dims)
        if len(shape) > _MOST_AXES:
            raise Error(f"tensor {tensor.name!r} has {len(shape):,} axes, and the limit is {_MOST_AXES}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            raise Error(f"tensor {tensor.name!r} has the impossible shape {shape}")
        nbytes = packed_bytes(dtype, shape)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            span = self._external(tensor, nbytes)
        if span is None:
            return lazy_constant(dtype, shape, functools.partial(_decode, tensor, dtype), tensor.name)
        if span.length != nbytes:
            raise Error(f"tensor {tensor.name!r} of shape {shape} has {span.length:,} bytes of data, not {nbytes:,}")
        return lazy_constant(dtype, shape, functools.partial(_read, span, dtype, shape), tensor.name)

    def _external(self, tensor: onnx.TensorProto, nbytes: int) -> _Span:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, what = entries.get("location", ""), f"the external data of tensor {tensor.name!r}"
        if self.path is None:
            raise Error(
                f"{what} is in {location!r}, which can't be found from a ModelProto or bytes; pass the model's path"
            )
        path = data_path(self.path, location, what)
        offset, length = str(entries.get("offset", 0)), str(entries.get("length", nbytes))
        if not all(re.fullmatch(r"[0-9]{1,19}", number) for number in (offset, length)):
            raise Error(f"{what} has an offset or a length that is not a number")
        status = path.stat()
        if status.st_size < int(offset) + int(length):
            raise Error(f"{what} is missing: '{path}' is cut short{_why_short(path)}")
        return _Span(self.files.setdefault(path, WeightsFile.of(path, status)), int(offset), int(length))


def _why_short(path: Path) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if mistake := impostor(file.read(256)):
            return f" ({mistake})"
    return ""


def _decode(tensor: onnx.TensorProto, dtype: DType) -> np.ndarray:
    try:
        return to_array(tensor, dtype)
    except (TypeError, ValueError):
        raise Error(f"the data of tensor {tensor.name!r} doesn't fill its shape {tuple(tensor.dims)}") from None


def _read(span: _Span, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    return unpack(span.file.read(span.offset, span.length), dtype, shape)


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    location = Path(as_path(path)).absolute()
    try:
        source = WeightsFile.of(location, location.stat())
        with open(location, "rb") as file:
            start = file.read(256)
            if not start:
                raise Error(f"'{path}' is empty, not an ONNX model")
            spans: dict[int, _Span] = {}
            structure = _without_large_tensors(file, source, spans)
        source.require_unchanged()
        model = onnx.ModelProto.FromString(structure)
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except (DecodeError, IndexError, ValueError):
        raise Error(f"'{path}' is not an ONNX model: {_diagnose(start)}") from None
    if not model.HasField("graph"):
        raise Error(f"'{path}' is not an ONNX model: {_diagnose(start)}")
    return ModelFile(model, location, spans, {location: source})


def parse_model(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise Error(f"the data is not an ONNX or TFLite model: {_diagnose(content[:256])}")
    return model


def _diagnose(start: bytes) -> str:
    """What a file that isn't a model seems to be."""
    if mistake := impostor(start):
        return mistake
    if start.lstrip().startswith(b"{"):
        return "it is JSON; an MXNet symbol's name must end in -symbol.json"
    if start.startswith(b"\x89TWM"):
        return "it is a compiled model; open it with load()"
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        return "it is an archive, such as a PyTorch checkpoint; unpack it, or export the model to ONNX"
    return "it is cut short or damaged" if start.startswith(b"\x08") else "it is in some other format"


def _without_large_tensors(file: BinaryIO, source: WeightsFile, spans: dict[int, _Span]) -> bytes:
    """The serialised model without the data of its large initializers, whose places go into `spans`."""
    path, count, seen = source.path, 0, itertools.count(1)

    def part(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def fields(start: int, end: int) -> Iterator[tuple[int, int, int | None, int]]:
        for each in _fields(file, start, end):
            if next(seen) > _MOST_FIELDS:
                raise Error(f"'{path}' has more than the limit of {_MOST_FIELDS:,} nodes, tensors and other entries")
            yield each

    def tensor(start: int, end: int) -> Iterator[bytes]:
        for number, first, payload, last in fields(start, end):
            if number == _TENSOR_RAW_DATA and payload is not None and last - payload >= _LARGE_BYTES:
                spans[count] = _Span(source, payload, last - payload)
            else:
                yield part(first, last)

    def graph(start: int, end: int) -> Iterator[bytes]:
        nonlocal count
        for number, first, payload, last in fields(start, end):
            if number == _GRAPH_INITIALIZER and payload is not None:
                is_small = last - payload < _LARGE_BYTES
                yield part(first, last) if is_small else _message(number, b"".join(tensor(payload, last)))
                count += 1
            else:
                yield part(first, last)

    return b"".join(
        _message(number, b"".join(graph(payload, last))) if number == _MODEL_GRAPH and payload else part(first, last)
        for number, first, payload, last in fields(0, file.seek(0, os.SEEK_END))
    )


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each field of a protobuf message: its number, its start, the start of its payload if it has one, and its end."""
    while position < end:
        start, payload = position, None
        tag, position = _varint(file, position)
        if tag & 7 == 0:
            position = _varint(file, position)[1]
        elif tag & 7 == _LENGTH_DELIMITED:
            length, payload = _varint(file, position)
            position = payload + length
        elif tag & 7 in (1, 5):
            position += 8 if tag & 7 == 1 else 4
        if position > end or tag >> 3 == 0 or tag & 7 not in (0, 1, 2, 5):
            raise ValueError("not a protobuf field")
        yield tag >> 3, start, payload, position


def _varint(file: BinaryIO, position: int) -> tuple[int, int]:
    file.seek(position)
    value = 0
    for count, byte in enumerate(file.read(_LONGEST_VARINT)):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("not a protobuf integer")


def _message(number: int, payload: bytes) -> bytes:
    length, header = len(payload), bytearray([number << 3 | _LENGTH_DELIMITED])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(header) + bytes([length]) + payload
