"""Where a standalone library's weights lie.

Code reaches its data with 32-bit offsets. So huge weights get an object file of their own and go last, where only
their start need be within reach.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

from tilewright.deploy.unit import Unit
from tilewright.files import atomic_write
from tilewright.ir import Expr
from tilewright.runtime.memory import align
from tilewright.runtime.plan import Plan

_SYMBOL = "model.weights"
_MOST_BYTES_BESIDE_CODE = 1 << 30
_SCRIPT = "SECTIONS { .weights ALIGN(65536) : { */weights.o(.rodata) } } INSERT AFTER .bss;\n"
# Of a 64-bit ELF file: where its section headers are and how many, and a section's flags, offset and size.
_FILE_HEADER, _SECTION_HEADER = struct.Struct("<40xQ12xH"), struct.Struct("<8xQ8xQQ24x")
_READ_ONLY_DATA, _EXTENT_AT = 2, 24


def lie_apart(plan: Plan) -> bool:
    return plan.constants.nbytes > _MOST_BYTES_BESIDE_CODE


def address(unit: Unit, plan: Plan) -> Expr:
    return unit.external(_SYMBOL) if lie_apart(plan) else unit.data(_SYMBOL, plan.constants.data)


def write_apart(folder: str, triple: str, weights: memoryview) -> list[str]:
    """Writes the object file and a script that places it, and gives the linker's arguments for the two."""
    unit = Unit(triple)
    unit.data(_SYMBOL, b"\1", exported=True)
    head = unit.emit()
    head += bytes(align(len(head)) - len(head))
    # The section of that one byte is pointed at the weights, so that they are never copied in memory.
    first, count = _FILE_HEADER.unpack_from(head)
    for position in range(first, first + count * _SECTION_HEADER.size, _SECTION_HEADER.size):
        flags, _, size = _SECTION_HEADER.unpack_from(head, position)
        if (flags, size) == (_READ_ONLY_DATA, 1):
            struct.pack_into("<QQ", head, position + _EXTENT_AT, len(head), len(weights))
    files: dict[str, list[Any]] = {"weights.o": [head, weights], "weights.ld": [_SCRIPT.encode()]}
    for name, parts in files.items():
        with atomic_write(Path(folder, name), durable=False) as file:
            file.writelines(parts)
    return [str(Path(folder, "weights.o")), "-T", str(Path(folder, "weights.ld"))]
