"""Reads a TFLite file's structure, and leaves its weights where they are until they are needed."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np

from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.frontends.arrays import WeightsFile
from tilewright.frontends.formats import has_tflite_mark
from tilewright.frontends.tflite import schema
from tilewright.frontends.tflite.flatbuffer import Buffer, Damaged, Table
from tilewright.frontends.tflite.tensors import Holder, Level, Quantisation, Span, Sparsity, Tensor
from tilewright.parsing import impostor

Option: TypeAlias = int | float | str | bytes | tuple[int, ...]
_Item = TypeVar("_Item")
_VERSION = 3
_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Option]
    """Those that the file gives. A custom operator's are one string of bytes, `custom`."""

    @property
    def name(self) -> str:
        """Operators have none, so this is their first result's."""
        return self.outputs[0].name if self.outputs else self.kind


@dataclass(frozen=True)
class Subgraph:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class ModelFile:
    subgraphs: Sequence[Subgraph]
    holder: Holder


def read_model(source: str | os.PathLike[str] | bytes) -> ModelFile:
    if isinstance(source, bytes):
        return _model(Buffer(io.BytesIO(source)), source, "the data")
    path = Path(as_path(source)).absolute()
    try:
        holder = WeightsFile.of(path, path.stat())
        with open(path, "rb") as file:
            model = _model(Buffer(file), holder, f"'{source}'")
        holder.require_unchanged()
    except OSError as error:
        raise Error(f"can't read '{source}': {error.strerror or error}") from None
    return model


def _model(buffer: Buffer, holder: Holder, label: str) -> ModelFile:
    start = buffer.read(0, min(buffer.size, 256))
    if not has_tflite_mark(start):
        raise Error(f"{label} is not a TFLite model: {_diagnose(start)}")
    try:
        root = buffer.root()
        kinds = list(map(_kind, root.tables(1)))
        spans = [_span(table, buffer, holder) for table in root.tables(4)]
        subgraphs = [_subgraph(table, kinds, spans) for table in root.tables(2)]
        version = root.integer(0, "I")
    except Damaged:
        raise Error(f"{label} is not a whole TFLite model: it is cut short or damaged") from None
    if version != _VERSION:
        raise Error(f"{label} has version {version} of TFLite's schema, and only version {_VERSION} is supported")
    if not subgraphs:
        raise Error(f"{label} holds no graph")
    return ModelFile(subgraphs, holder)


def _diagnose(start: bytes) -> str:
    if mistake := impostor(start):
        return mistake
    if b"PK\x03\x04" in start[:8] or start.startswith(b"\x1f\x8b"):
        return "it is an archive, such as a MediaPipe task or a Keras file; unpack it, or convert the model to TFLite"
    return "it is in some other format"


def _at(items: Sequence[_Item], index: int) -> _Item:
    if not 0 <= index < len(items):
        raise Damaged
    return items[index]


def _kind(code: Table) -> str:
    """The number was once a byte, and then moved to a wider field."""
    number = max(code.integer(0, "b"), code.integer(3, "i"))
    kind = schema.OPERATORS.get(number, f"operator {number}")
    return f"CUSTOM {code.text(1)}" if kind == "CUSTOM" else kind


def _span(table: Table, buffer: Buffer, holder: Holder) -> Span | None:
    """A FlatBuffer can't pass 2 GB, so a larger model's weights come after it."""
    offset, length = table.integer(1, "Q"), table.integer(2, "Q")
    if offset <= 1:
        offset, length = table.extent(0)
    buffer.require(offset, length)
    return Span(holder, offset, length) if length else None


def _subgraph(table: Table, kinds: Sequence[str], spans: Sequence[Span | None]) -> Subgraph:
    tensors = [_tensor(each, number, spans) for number, each in enumerate(table.tables(0))]
    inputs, outputs = ([_at(tensors, index) for index in table.integers(field)] for field in (1, 2))
    return Subgraph(inputs, outputs, [_operator(each, kinds, tensors) for each in table.tables(3)])


def _tensor(table: Table, number: int, spans: Sequence[Span | None]) -> Tensor:
    name, code, shape = table.text(3) or f"tensor_{number}", table.integer(1, "b"), table.integers(0)
    if table.integer(10, "I"):
        raise Error(f"the data of tensor {name!r} is in another file, which is not supported")
    buffer, quantisation, sparsity = table.integer(2, "I"), table.table(4), table.table(6)
    return Tensor(
        name=name,
        type=schema.TYPES.get(code, f"number {code}"),
        shape=shape,
        signature=table.integers(7) or shape,
        span=_at(spans, buffer) if buffer else None,
        quantisation=_quantisation(quantisation, name) if quantisation else None,
        sparsity=_sparsity(sparsity) if sparsity else None,
        is_variable=bool(table.integer(5, "b")),
    )


def _quantisation(table: Table, name: str) -> Quantisation | None:
    if table.integer(4, "B"):
        raise Error(f"tensor {name!r} is quantised by block or in a custom way, which is not supported")
    scale, zero = table.array(2, "<f4"), table.array(3, "<i8")
    if not scale.any():
        return None
    if len(zero) not in (1, len(scale)):
        raise Error(f"tensor {name!r} has {len(scale)} scales, but {len(zero)} zero points")
    return Quantisation(scale, zero[:1] if (zero == zero[0]).all() else zero, table.integer(6, "i"))


def _sparsity(table: Table) -> Sparsity:
    def indices(level: Table, field: int) -> np.ndarray:
        vector, dtype = level.table(field + 1), _INDEX_TYPES.get(level.integer(field, "B"))
        if vector is None or dtype is None:
            raise Damaged
        return vector.array(0, dtype)

    def level(each: Table) -> Level:
        return (indices(each, 2), indices(each, 4)) if each.integer(0, "b") else each.integer(1, "i")

    return Sparsity(table.integers(0), table.integers(1), list(map(level, table.tables(2))))


def _operator(table: Table, kinds: Sequence[str], tensors: Sequence[Tensor]) -> Operator:
    kind = _at(kinds, table.integer(0, "I"))
    options = _options(table.table(4), schema.OPTIONS.get(table.integer(3, "B"), ""))
    options |= _options(table.table(12), schema.MORE_OPTIONS.get(table.integer(11, "B"), ""))
    if kind.startswith("CUSTOM"):
        options["custom"] = table.octets(5)
    inputs = [None if index == -1 else _at(tensors, index) for index in table.integers(1)]
    return Operator(kind, inputs, [_at(tensors, index) for index in table.integers(2)], options)


def _options(table: Table | None, layout: str) -> dict[str, Option]:
    """A field from a later schema than ours keeps its number as its name, and so no converter accepts it."""
    if table is None:
        return {}
    known, options = layout.split(), dict[str, Option]()
    for field in table.fields:
        name, code = known[field].split(":") if field < len(known) else (f"field {field}", "b")
        if code in "bi":
            options[name] = table.integer(field, code)
        elif code == "f":
            options[name] = table.real(field)
        elif code != "x":
            options[name] = table.integers(field) if code == "v" else table.text(field)
    return options
