"""The `.tw` file: a header, the Plan's records, and its constants, which are mapped rather than read."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from typing import BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.runtime import memory, records
from tilewright.runtime.plan import Plan

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 1
# The magic bytes, the version, the CRC-32 of all that follows it, and the lengths of the records and the constants.
_HEADER = struct.Struct("<8sIIQQ")
_CHECKED_FROM = 16
_CONSTANTS_ALIGNMENT = 4096


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    description = records.encode({name: value for name, value in vars(plan).items() if name != "constants"})
    padded = description.ljust(_constants_start(len(description)) - _HEADER.size, b"\0")
    lengths = len(description), plan.constants.nbytes
    checked = _HEADER.pack(MAGIC, VERSION, 0, *lengths)[_CHECKED_FROM:] + padded
    checksum = zlib.crc32(plan.constants.data, zlib.crc32(checked))
    with atomic_write(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION, checksum, *lengths))
        file.write(padded)
        file.write(plan.constants.data)


def load_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        with open(path, "rb") as file:
            return _read(file)
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except Error as error:
        raise Error(f"can't load '{path}': {error}") from None


def _constants_start(description_bytes: int) -> int:
    return memory.align(_HEADER.size + description_bytes, _CONSTANTS_ALIGNMENT)


def _read(file: BinaryIO) -> Plan:
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        raise Error("it is not a saved Tilewright model (a model in another format must be compiled first)")
    if len(header) < _HEADER.size:
        raise Error("the file is cut short")
    _, version, checksum, description_bytes, constant_bytes = _HEADER.unpack(header)
    if version != VERSION:
        remedy = "upgrade Tilewright" if version > VERSION else "compile the model again"
        raise Error(f"it has format version {version}, and this release reads version {VERSION}; {remedy}")
    start, size = _constants_start(description_bytes), os.fstat(file.fileno()).st_size
    if size != start + constant_bytes:
        raise Error(f"the file is cut short or damaged: it has {size:,} bytes, not {start + constant_bytes:,}")
    content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if zlib.crc32(content[_CHECKED_FROM:]) != checksum:
        raise Error("the file is damaged: its checksum doesn't match")
    try:
        fields = records.decode(bytes(content[_HEADER.size : _HEADER.size + description_bytes]))
        return Plan(**fields, constants=np.frombuffer(content, np.uint8)[start:])
    except (TypeError, ValueError):
        raise Error("the file is damaged: its description can't be read") from None
