"""Reads FlatBuffers with every offset checked, which that project's own Python package doesn't do."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO

import numpy as np

_READS_PER_BYTE = 32
"""Tables may share their parts, so a small file could otherwise take any time to read."""
_FLEX_NUMBERS = {1: "i", 2: "u", 3: "f", 26: "u"}
_FLEX_MAP = 9


class Damaged(Exception):
    pass


class Buffer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        self._allowance = _READS_PER_BYTE * self.size

    def require(self, start: int, length: int) -> None:
        if start < 0 or start + length > self.size:
            raise Damaged

    def read(self, start: int, length: int) -> bytes:
        self.require(start, length)
        self._allowance -= length
        self._file.seek(start)
        content = self._file.read(length)
        if self._allowance < 0 or len(content) != length:
            raise Damaged
        return content

    def integer(self, start: int, code: str) -> int:
        """`code` is a format character of `struct`."""
        return int(struct.unpack("<" + code, self.read(start, struct.calcsize("<" + code)))[0])

    def follow(self, start: int) -> int:
        return start + self.integer(start, "I")

    def root(self) -> Table:
        return Table(self, self.follow(0))


class Table:
    """Fields go by their numbers in the schema. One that is absent reads as zero, or as empty."""

    def __init__(self, buffer: Buffer, start: int) -> None:
        vtable = start - buffer.integer(start, "i")
        count = max(buffer.integer(vtable, "H") // 2 - 2, 0)
        offsets = struct.unpack(f"<{count}H", buffer.read(vtable + 4, 2 * count))
        self._buffer = buffer
        self.fields = {field: start + offset for field, offset in enumerate(offsets) if offset}
        """Where each that is present lies."""

    def integer(self, field: int, code: str) -> int:
        return self._buffer.integer(self.fields[field], code) if field in self.fields else 0

    def real(self, field: int) -> float:
        return float(struct.unpack("<f", self._buffer.read(self.fields[field], 4))[0]) if field in self.fields else 0.0

    def table(self, field: int) -> Table | None:
        return Table(self._buffer, self._buffer.follow(self.fields[field])) if field in self.fields else None

    def extent(self, field: int, item_bytes: int = 1) -> tuple[int, int]:
        """The start of a vector's items, and their bytes."""
        if field not in self.fields:
            return 0, 0
        vector = self._buffer.follow(self.fields[field])
        start, length = vector + 4, self._buffer.integer(vector, "I") * item_bytes
        self._buffer.require(start, length)
        return start, length

    def octets(self, field: int) -> bytes:
        return self._buffer.read(*self.extent(field))

    def text(self, field: int) -> str:
        return self.octets(field).decode(errors="replace")

    def array(self, field: int, dtype: str) -> np.ndarray:
        return np.frombuffer(self._buffer.read(*self.extent(field, np.dtype(dtype).itemsize)), dtype)

    def integers(self, field: int) -> tuple[int, ...]:
        return tuple(self.array(field, "<i4").tolist())

    def tables(self, field: int) -> list[Table]:
        start, length = self.extent(field, 4)
        return [Table(self._buffer, self._buffer.follow(place)) for place in range(start, start + length, 4)]


def flexible_map(content: bytes) -> dict[str, float]:
    """A FlexBuffer that maps names to numbers."""

    def number(start: int, width: int, kind: str = "u") -> np.generic:
        return np.frombuffer(content, f"<{kind}{width}", 1, start)[0]

    def follow(start: int, width: int) -> int:
        return start - int(number(start, width))

    try:
        packed, root_width = content[-2:]
        if packed >> 2 != _FLEX_MAP:
            raise Damaged
        values, width = follow(len(content) - 2 - root_width, root_width), 1 << (packed & 3)
        keys, key_width = follow(values - 3 * width, width), int(number(values - 2 * width, width))
        count, found = int(number(values - width, width)), {}
        for n in range(count):
            key, kind = follow(keys + n * key_width, key_width), content[values + count * width + n] >> 2
            name = content[key : content.index(0, key, key + 256)].decode()
            found[name] = float(number(values + n * width, width, _FLEX_NUMBERS[kind]).item())
    except (LookupError, OverflowError, TypeError, ValueError):
        raise Damaged from None
    return found
