"""The Plan's dataclasses as JSON, with their byte strings kept beside it."""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.errors import Error
from tilewright.parsing import parse_json
from tilewright.runtime import plan

_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in vars(plan).values()
    if isinstance(record, type) and dataclasses.is_dataclass(record) and record is not plan.Plan
}
_RECORDS |= {"Repeat": plan.Loop, "Slot": plan.Port, "Block": dict, "Instruction": dict}
"""With those of earlier formats, which `migration.py` takes from here."""
_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<8sII")  # the magic bytes, the version, and the CRC-32 of what follows
_Restored = TypeVar("_Restored")
_MOST_NESTING = 400
"""A symbolic size nests once for each of its operators."""


def encode(value: Any) -> bytes:
    """The length of the JSON text, the text, and then the byte strings."""
    blobs = bytearray()
    starts: dict[bytes, int] = {}  # kernels that were compiled together share their code

    def expand(thing: Any) -> Any:
        if isinstance(thing, bytes):
            if thing not in starts:
                starts[thing] = len(blobs)
                blobs.extend(thing)
            return {"type": "bytes", "start": starts[thing], "end": starts[thing] + len(thing)}
        return {"type": type(thing).__name__, **vars(thing)}

    text = json.dumps(value, default=expand, separators=(",", ":")).encode()
    return _LENGTH.pack(len(text)) + text + blobs


def fields_of(compiled: plan.Plan) -> dict[str, object]:
    return {field.name: getattr(compiled, field.name) for field in dataclasses.fields(compiled)}


def decode(data: bytes) -> Any:
    """The reverse of `encode`, with tuples for lists. Raises ValueError if `data` is anything else."""

    @functools.cache
    def blob(start: int, stop: int) -> bytes:
        return data[end + start : end + stop]

    def restore(thing: Any) -> Any:
        if isinstance(thing, list):
            return tuple(map(restore, thing))
        if not isinstance(thing, dict):
            return thing
        fields = {name: restore(field) for name, field in thing.items() if name != "type"}
        if thing.get("type") == "bytes":
            return blob(fields["start"], fields["end"])
        return _RECORDS[thing["type"]](**fields) if "type" in thing else fields

    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        return restore(parse_json(data[_LENGTH.size : end], _MOST_NESTING))
    except (KeyError, TypeError, RecursionError, struct.error) as error:
        raise ValueError(f"malformed record: {error}") from None


@dataclasses.dataclass(frozen=True)
class Envelope:
    """A record as bytes that a user may keep, with a version and a checksum. `noun` is what errors call it."""

    magic: bytes
    version: int
    noun: str

    def seal(self, record: object) -> bytes:
        content = encode(record)
        return _HEADER.pack(self.magic, self.version, zlib.crc32(content)) + content

    def open(self, data: bytes | bytearray, restore: Callable[[Any], _Restored]) -> _Restored:
        if len(data) < _HEADER.size or data[: len(self.magic)] != self.magic:
            raise Error(f"this is not a saved Tilewright {self.noun}")
        (_, version, checksum), content = _HEADER.unpack_from(data), bytes(data[_HEADER.size :])
        if not 1 <= version <= self.version:
            raise Error(f"the {self.noun} has format version {version}, and this release reads 1 to {self.version}")
        if zlib.crc32(content) != checksum:
            raise Error(f"the saved {self.noun} is cut short or damaged: its checksum doesn't match")
        try:
            return restore(decode(content))
        except (KeyError, TypeError, ValueError):
            raise Error(f"the saved {self.noun} is damaged: its description can't be read") from None
