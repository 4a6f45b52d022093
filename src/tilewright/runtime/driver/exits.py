"""The instructions that may return to the caller: failures, and copies, which on a GPU only the caller can make."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtype import as_dtype
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.bytecode import Exit, Failure, Place, Transfer
from tilewright.runtime.driver.layout import Op

_LARGEST_INTEGER = 2**56
"""Larger ones mean "to the end". They are cut down so that kernels' arithmetic on them can't overflow."""


class ExitWriter:
    def __init__(self, asm: Assembler) -> None:
        self._asm = asm
        self.exits: list[Exit] = []

    def exit_if(self, condition: int, exit: Exit) -> None:
        if condition != self._asm.zero:
            self._asm.emit(Op.EXIT_IF, condition, layout.FIRST_EXIT + len(self.exits))
            self.exits.append(exit)

    def exit(self, exit: Exit) -> None:
        self.exit_if(self._asm.one, exit)

    def fail_if(self, condition: int, message: str, details: Sequence[str | int] = ()) -> None:
        self.exit_if(condition, Failure(message, tuple(details or [message])))

    def copy(self, destination: Place, source: Place | None, nbytes: int, step: int | None = None) -> None:
        """With no source, it writes zeros."""
        if destination.device != "cpu" or (source and source.device != "cpu"):
            self.exit(Transfer(step, destination, source, nbytes))
        elif source is None:
            self._asm.emit(Op.CLEAR, destination.address, nbytes)
        else:
            self._asm.emit(Op.COPY, destination.address, source.address, nbytes)

    def read_integers(self, source: Place, dtype: str, count: int) -> list[int]:
        asm, kind = self._asm, as_dtype(dtype)
        packed, values, largest = asm.reserve(count), [], asm.number(_LARGEST_INTEGER)
        self.copy(Place(asm.address_of(packed)), source, asm.number(count * kind.bytes))
        for position in range(count):
            value = asm.load(asm.zero)
            start = asm.address_of(packed, position * kind.bytes)
            asm.emit(Op.COPY, asm.address_of(value), start, asm.number(kind.bytes))
            if kind.lowest == 0:
                value = asm.select(asm.apply(Op.LT, value, asm.zero), largest, value)
            elif kind.bytes < 8:  # extends the sign
                sign, mask = asm.number(-int(kind.lowest)), asm.number(int(kind.highest - kind.lowest))
                value = asm.apply(Op.SUB, asm.apply(Op.XOR, asm.apply(Op.AND, value, mask), sign), sign)
            values.append(asm.apply(Op.MAX, asm.apply(Op.MIN, value, largest), asm.number(-_LARGEST_INTEGER)))
        return values

    def write_integers(self, destination: Place, dtype: str, values: Sequence[int]) -> None:
        asm, width = self._asm, as_dtype(dtype).bytes
        packed = asm.reserve(len(values))
        for position, value in enumerate(values):
            asm.emit(Op.COPY, asm.address_of(packed, position * width), asm.address_of(value), asm.number(width))
        self.copy(destination, Place(asm.address_of(packed)), asm.number(len(values) * width))


def shown(shape: Sequence[int]) -> list[str | int]:
    """For a failure's details, as Python writes a tuple."""
    sizes: list[str | int] = [part for size in shape for part in (", ", size)]
    return ["(", *sizes[1:], ",)" if len(shape) == 1 else ")"]
