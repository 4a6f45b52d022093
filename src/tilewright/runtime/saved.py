"""The `.tw` file: a header, the records of a Plan or a Flow, and the constants, which are mapped rather than read."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.parsing import impostor
from tilewright.runtime import memory, records
from tilewright.runtime.flow import Flow
from tilewright.runtime.plan import Plan
from tilewright.runtime.validate import validate

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 1
# The magic bytes, the version, the CRC-32 of all that follows it, and the lengths of the records and the constants.
_HEADER = struct.Struct("<8sIIQQ")
_CHECKED_FROM = 16
_CONSTANTS_ALIGNMENT = 4096


def save_plan(compiled: Plan | Flow, path: str | os.PathLike[str]) -> None:
    """Each Plan is described with the span of its constants, which follow one another."""
    plans, described, end = compiled.plans if isinstance(compiled, Flow) else (compiled,), [], 0
    chunks: list[Any] = []
    for plan in plans:
        start = memory.align(end)
        chunks += [bytes(start - end), plan.constants.data]
        end = start + plan.constants.nbytes
        described.append({**vars(plan), "constants": (start, end)})
    flow = {name: value for name, value in vars(compiled).items() if name != "plans"}
    description = records.encode({"plans": described, "flow": flow if isinstance(compiled, Flow) else None})
    chunks.insert(0, description.ljust(_constants_start(len(description)) - _HEADER.size, b"\0"))
    checksum = zlib.crc32(_HEADER.pack(MAGIC, VERSION, 0, len(description), end)[_CHECKED_FROM:])
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    with atomic_write(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION, checksum, len(description), end))
        file.writelines(chunks)


def load_plan(path: str | os.PathLike[str]) -> Plan | Flow:
    try:
        with open(path, "rb") as file:
            return _read(file)
    except OSError as error:
        raise Error(f"can't read '{path}': {error.strerror or error}") from None
    except Error as error:
        raise Error(f"can't load '{path}': {error}") from None


def _constants_start(description_bytes: int) -> int:
    return memory.align(_HEADER.size + description_bytes, _CONSTANTS_ALIGNMENT)


def _read(file: BinaryIO) -> Plan | Flow:
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        reason = impostor(header) or "a model in another format must be compiled first"
        raise Error(f"it is not a saved Tilewright model ({reason})")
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
        constants = np.frombuffer(content, np.uint8)[start:]
        plans = [Plan(**each | {"constants": constants[slice(*each["constants"])]}) for each in fields["plans"]]
        compiled = plans[0] if fields["flow"] is None else Flow(**fields["flow"], plans=tuple(plans))
        validate(compiled)
        return compiled
    except (LookupError, TypeError, ValueError):
        raise Error("the file is damaged: its description can't be read") from None
