"""The `.tw` file: a header, the records of a Plan, and the constants."""

from __future__ import annotations

import io
import mmap
import os
import struct
import zlib

import numpy as np

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.parsing import impostor
from tilewright.runtime import memory, records
from tilewright.runtime.migration import migrated
from tilewright.runtime.plan import Plan
from tilewright.runtime.validate import validate

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 3
# The magic bytes, the version, the CRC-32 of all that follows it, and the lengths of the records and the constants.
_HEADER = struct.Struct("<8sIIQQ")
_CHECKED_FROM = 16
_CONSTANTS_ALIGNMENT = 4096
_CHUNK_BYTES = 256 << 10


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    description, end = records.encode(records.fields_of(plan) | {"constants": None}), plan.constants.nbytes
    chunks: list[bytes | memoryview] = [
        description.ljust(_constants_start(len(description)) - _HEADER.size, b"\0"),
        plan.constants.data,
    ]
    checksum = zlib.crc32(_HEADER.pack(MAGIC, VERSION, 0, len(description), end)[_CHECKED_FROM:])
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    with atomic_write(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION, checksum, len(description), end))
        file.writelines(chunks)


def load_plan(path: str | os.PathLike[str], mapped: bool = False) -> Plan:
    """Constants that are `mapped` stay the file's own bytes, and change with it."""
    try:
        with open(path, "rb") as file:
            return _read(file, mapped)
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except Error as error:
        raise Error(f"can't load '{path}': {error}") from None


def _constants_start(description_bytes: int) -> int:
    return memory.align(_HEADER.size + description_bytes, _CONSTANTS_ALIGNMENT)


def _read(file: io.BufferedReader, mapped: bool) -> Plan:
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        reason = impostor(header) or "a model in another format must be compiled first"
        raise Error(f"it is not a saved Tilewright model ({reason})")
    if len(header) < _HEADER.size:
        raise Error("the file is cut short")
    _, version, checksum, description_bytes, constant_bytes = _HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        remedy = "upgrade Tilewright" if version > VERSION else "compile the model again"
        raise Error(f"it has format version {version}, and this release reads 1 to {VERSION}; {remedy}")
    start, size = _constants_start(description_bytes), os.fstat(file.fileno()).st_size
    if size != start + constant_bytes:
        raise Error(f"the file is cut short or damaged: it has {size:,} bytes, not {start + constant_bytes:,}")
    description = file.read(start - _HEADER.size)
    found = zlib.crc32(description, zlib.crc32(header[_CHECKED_FROM:]))
    if mapped:
        constants = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)[start:]
        found = zlib.crc32(constants.data, found)
    else:
        constants, found = _read_constants(file, constant_bytes, found)
    if found != checksum:
        raise Error("the file is damaged: its checksum doesn't match")
    try:
        fields = records.decode(description[:description_bytes])
        plan = Plan(**fields | {"constants": constants}) if version == VERSION else migrated(fields, constants)
        validate(plan)
        return plan
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Error("the file is damaged: its description can't be read") from None


def _read_constants(file: io.BufferedReader, nbytes: int, checksum: int) -> tuple[np.ndarray, int]:
    """Also continues the checksum, over each chunk while that is still in the processor's cache."""
    constants = memory.allocate(nbytes)
    for first in range(0, nbytes, _CHUNK_BYTES):
        chunk = constants.data[first : first + _CHUNK_BYTES]
        if file.readinto(chunk) != len(chunk):
            raise Error("the file was cut short while it was being read")
        checksum = zlib.crc32(chunk, checksum)
    return constants, checksum
