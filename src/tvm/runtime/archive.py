"""A module as a file: a checked record that lies, as constant data, in an object file or a shared library.

Loading finds the record by its first bytes, so it neither runs the system's loader nor depends on the file's kind.
"""

from __future__ import annotations

import hashlib
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.parsing import impostor
from tilewright.runtime import records

MAGIC = b"\x89TWmodule\r\n\x1a\n\0\xfe\xff"
VERSION = 3
# The magic bytes, the version, and the CRC-32 and the length of what follows.
_HEADER = struct.Struct("<16sIIQ")
_ELSEWHERE = "\0elsewhere"
"""Starts a list that stands for bytes: their head, and the start, length and CRC-32 of a tail that lies outside."""
_MOST_LOOKALIKES = 8


def _without(value: Any, tail: bytes) -> Any:
    if isinstance(value, bytes) and value.endswith(tail):
        return [_ELSEWHERE, value[: -len(tail)], tail[:128], len(tail), zlib.crc32(tail)]
    return [_without(part, tail) for part in value] if isinstance(value, list) else value


def _completed(value: Any, content: bytes) -> Any:
    if not isinstance(value, tuple):
        return value
    if value[:1] != (_ELSEWHERE,):
        return tuple(_completed(part, content) for part in value)
    _, head, start, length, checksum = value
    position = -1
    for _ in range(_MOST_LOOKALIKES):
        position = content.index(start, position + 1)
        if zlib.crc32(tail := memoryview(content)[position : position + length]) == checksum:
            return head + tail
    raise ValueError


def object_file(description: Any, triple: str | None, elsewhere: bytes = b"") -> bytearray:
    """An object file for the processor of `triple` that holds `description`: strings, numbers, bytes and lists.

    The library will hold `elsewhere` anyway, for a classic runtime, so a model's weights need not be in it twice.
    """
    from tilewright.deploy.unit import Unit

    body, unit = records.encode(_without(description, elsewhere) if elsewhere else description), Unit(triple)
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(body), len(body))
    unit.data(f"tilewright_module_{hashlib.sha256(body).hexdigest()[:16]}", header + body, exported=True)
    return unit.emit()


def read_descriptions(path: str | os.PathLike[str]) -> list[Any]:
    """What each `object_file` that went into a file holds."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    found, position = [], content.find(MAGIC)
    if position < 0:
        reason = impostor(content[:256]) or "one that TVM built must be built again"
        raise Error(f"'{path}' holds no module that Tilewright exported; {reason}")
    while position >= 0:
        try:
            _, version, checksum, length = _HEADER.unpack_from(content, position)
            if not 1 <= version <= VERSION:
                raise Error(f"'{path}' has format version {version}, and this release reads up to {VERSION}")
            position += _HEADER.size + length
            body = content[position - length : position]
            if len(body) != length or zlib.crc32(body) != checksum:
                raise ValueError
            found.append(_completed(records.decode(body), content))
        except (TypeError, ValueError, struct.error):
            raise Error(f"can't load '{path}': the file is cut short or damaged") from None
        position = content.find(MAGIC, position)
    return found
