"""Reads the two files of an MXNet checkpoint: the symbol's JSON, and the parameters."""

from __future__ import annotations

import ast
import functools
import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile, read_array
from tilewright.graph import Value, lazy_constant
from tilewright.parsing import MOST_ARRAYS, impostor, parse_json

_TYPE_FLAGS = "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64 bfloat16".split()  # noqa: SIM905
_LIST_MAGIC = 0x112
_RECORD_VERSIONS = {0xF993FAC8: 1, 0xF993FAC9: 2, 0xF993FACA: 3}
_MOST_AXES = 32
_LONGEST_LITERAL = 4096


@dataclass(frozen=True)
class SymbolNode:
    """A variable's `op` is "null". An input is the number of a node, and that of one of its outputs."""

    op: str
    name: str
    inputs: tuple[tuple[int, int], ...]
    attrs: dict[str, Any]


def parse_symbol(text: str | bytes) -> tuple[list[SymbolNode], list[tuple[int, int]]]:
    """The nodes, producers first, and the outputs."""
    try:
        document = parse_json(text)
        nodes = [_node(entry) for entry in document["nodes"]]
        heads = [(int(head[0]), int(head[1])) for head in document["heads"]]
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"this is not an MXNet symbol, or is cut short ({type(error).__name__}: {error})") from None
    for number, inputs in enumerate([*(node.inputs for node in nodes), heads]):
        if not all(0 <= source < number and output >= 0 for source, output in inputs):
            raise Error("the symbol is damaged: it refers to a node that is not there")
    if not heads:
        raise Error("the symbol has no outputs")
    return nodes, heads


def _node(entry: Any) -> SymbolNode:
    attrs = {**entry.get("param", {}), **entry.get("attr", {}), **entry.get("attrs", {})}
    inputs = tuple((int(source[0]), int(source[1])) for source in entry["inputs"])
    return SymbolNode(str(entry["op"]), str(entry["name"]), inputs, {key: _value(x) for key, x in attrs.items()})


def _value(text: str) -> Any:
    """Every attribute is stored as text."""
    if len(text) > _LONGEST_LITERAL:
        return text
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text.replace("L", "")))
    except (MemoryError, SyntaxError, ValueError):
        return float(text) if text in ("inf", "-inf", "nan") else text
    return tuple(value) if isinstance(value, list) else value


def flagged_type(flag: Any) -> DType:
    if flag not in range(len(_TYPE_FLAGS)):
        raise Error(f"unknown type flag {flag}")
    return as_dtype(_TYPE_FLAGS[flag])


def read_params(path: Path) -> dict[str, Value]:
    """By name, without the prefixes `arg:` and `aux:`. The arrays stay on disk until they are needed."""
    try:
        weights = WeightsFile.of(path.resolve(), path.stat())
        with open(path, "rb") as file:
            if mistake := impostor(file.peek(256)):
                raise Error(mistake)
            magic, _, count = _unpack(file, "QQQ")
            if magic != _LIST_MAGIC:
                raise Error("it is not a file of MXNet parameters")
            if count > MOST_ARRAYS:
                raise Error(f"it claims {count:,} arrays, and the limit is {MOST_ARRAYS:,}")
            arrays = [_record(file, weights) for _ in range(count)]
            if _unpack(file, "Q") != (count,):
                raise Error("its arrays have no names")
            names = [_take(file, *_unpack(file, "Q")).decode(errors="replace") for _ in range(count)]
    except (Error, OSError) as error:
        raise Error(f"can't read '{path}': {getattr(error, 'strerror', None) or error}") from None
    for name, array in zip(names, arrays, strict=True):
        array.name = name.removeprefix("arg:").removeprefix("aux:")
    return {array.name: array for array in arrays}


def _require_room(file: BinaryIO, nbytes: int) -> None:
    if file.tell() + nbytes > os.fstat(file.fileno()).st_size:
        raise Error("it is cut short")


def _take(file: BinaryIO, nbytes: int) -> bytes:
    _require_room(file, nbytes)
    return file.read(nbytes)


def _unpack(file: BinaryIO, fields: str) -> tuple[int, ...]:
    return struct.unpack(f"<{fields}", _take(file, struct.calcsize(f"<{fields}")))


def _record(file: BinaryIO, weights: WeightsFile) -> Value:
    (first,) = _unpack(file, "I")
    version = _RECORD_VERSIONS.get(first, 0)
    if version >= 2 and _unpack(file, "i") != (0,):
        raise Error("it holds a sparse array; convert that with tostype('default')")
    (rank,) = _unpack(file, "i") if version else (first,)
    if not (version < 3) <= rank <= _MOST_AXES:
        raise Error("it is damaged, or holds an array that was never given a value")
    shape = _unpack(file, f"{rank}{'q' if version else 'I'}")
    if min(shape, default=0) < 0:
        raise Error("it holds an array that was never given a value")
    dtype = flagged_type(_unpack(file, "iii")[2])
    _require_room(file, math.prod(shape) * dtype.bytes)
    load = functools.partial(read_array, weights, dtype, shape, file.tell())
    file.seek(math.prod(shape) * dtype.bytes, os.SEEK_CUR)
    return lazy_constant(dtype, shape, load)
