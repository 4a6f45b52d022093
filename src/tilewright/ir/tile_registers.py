"""The eight tile registers of Intel's AMX, each of up to 16 rows of 16 words.

To the interpreter they are a buffer, in which a register has an address. The back end takes its number from that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.dtype import INT32, VOID
from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.builder import Builder
from tilewright.ir.expr import Address, Dim, Expr, Intrinsic, Load, address, as_index, call
from tilewright.matrix_instructions import MatrixInstruction

ROWS = WORDS = 16
_REGISTERS = 8
_PALETTE = 1


class TileShape(NamedTuple):
    rows: int
    words: int


@dataclass(frozen=True)
class TileInstruction(Intrinsic):
    """It is named as in LLVM. Its first operands are so many `registers`."""

    registers: int = 0
    moves: tuple[int, ...] = ()
    """The rows and the words that it loads or stores, at the address and with the stride in bytes that follow."""


def register_number(operand: Expr) -> Expr:
    assert isinstance(operand, Address)
    return operand.index // (ROWS * WORDS)


def _instruction(
    name: str, meaning: Callable[..., None], registers: int = 0, moves: tuple[int, ...] = ()
) -> TileInstruction:
    return TileInstruction(name, meaning, lanewise=False, has_effects=True, registers=registers, moves=moves)


def _words(register: np.ndarray) -> np.ndarray:
    return register[: ROWS * WORDS]


def _places(memory: np.ndarray, stride: int, shape: TileShape) -> np.ndarray:
    """Of each byte of each row."""
    places = np.arange(shape.rows)[:, None] * int(stride) + np.arange(4 * shape.words)
    if places.min() < 0 or places.max() >= memory.nbytes:
        raise Error(f"a tile of {shape.rows} rows, {stride} bytes apart, reaches outside its buffer")
    return places


@functools.cache
def _load(shape: TileShape, spelling: str) -> TileInstruction:
    def meaning(register: np.ndarray, memory: np.ndarray, stride: int) -> None:
        rows = _words(register).reshape(ROWS, WORDS)
        rows[:] = 0
        rows[: shape.rows, : shape.words] = memory.view(np.uint8)[_places(memory, stride, shape)].view(np.int32)

    return _instruction(spelling, meaning, 1, tuple(shape))


@functools.cache
def _store(shape: TileShape) -> TileInstruction:
    def meaning(register: np.ndarray, memory: np.ndarray, stride: int) -> None:
        rows = _words(register).reshape(ROWS, WORDS)[: shape.rows, : shape.words].copy()
        memory.view(np.uint8)[_places(memory, stride, shape)] = rows.view(np.uint8)

    return _instruction("llvm.x86.tilestored64", meaning, 1, tuple(shape))


@functools.cache
def _multiply(instruction: MatrixInstruction) -> TileInstruction:
    def meaning(*registers: np.ndarray) -> None:
        sums, left, right = (_words(register)[None] for register in registers)
        totals = sums.view(instruction.sums.numpy)
        totals[:] = instruction.apply(totals, left, right)

    return _instruction(instruction.spelling, meaning, 3)


_ZERO = _instruction("llvm.x86.tilezero", lambda register: _words(register).fill(0), 1)
_CONFIGURE = _instruction("llvm.x86.ldtilecfg", lambda _: None)
_RELEASE = _instruction("llvm.x86.tilerelease", lambda: None)


class TileRegisters:
    """They go by their numbers. A row in memory begins `stride` elements after the one before."""

    def __init__(self, b: Builder, file: Buffer, shapes: Sequence[TileShape]) -> None:
        self._b, self._file, self._shapes = b, file, shapes

    def zero(self, number: int) -> None:
        self._b.evaluate(call(_ZERO, VOID, self._file.address(number, 0)))

    def load(self, number: int, first: Expr, stride: Dim, *, is_streamed: bool = False) -> None:
        """What `is_streamed` doesn't push other data out of the first cache."""
        spelling = "llvm.x86.tileloaddt164" if is_streamed else "llvm.x86.tileloadd64"
        self._move(_load(self._shapes[number], spelling), number, first, stride)

    def store(self, number: int, first: Expr, stride: Dim) -> None:
        self._move(_store(self._shapes[number]), number, first, stride)

    def multiply(self, instruction: MatrixInstruction, sums: int, left: int, right: int) -> None:
        (rows, columns), depth = self._shapes[sums], self._shapes[left].words
        assert (self._shapes[left].rows, self._shapes[right]) == (rows, (depth, columns)), "the processor would trap"
        self._b.evaluate(call(_multiply(instruction), VOID, *(self._file.address(n, 0) for n in (sums, left, right))))

    def _move(self, instruction: TileInstruction, number: int, first: Expr, stride: Dim) -> None:
        assert isinstance(first, Load)
        place, step = address(first.buffer, first.index), as_index(stride) * first.dtype.bytes
        self._b.evaluate(call(instruction, VOID, self._file.address(number, 0), place, step))


@contextlib.contextmanager
def tile_registers(b: Builder, shapes: Sequence[TileShape]) -> Iterator[TileRegisters]:
    """Configures the thread's registers, and releases them afterwards, so that other code finds them as it expects."""
    layout = np.zeros(64, np.uint8)
    layout[0] = _PALETTE
    layout[16:].view("<u2")[: len(shapes)] = [4 * shape.words for shape in shapes]
    layout[48:][: len(shapes)] = [shape.rows for shape in shapes]
    configuration = b.allocate("configuration", "int64", [8])
    for n, word in enumerate(layout.view("<i8").tolist()):
        b.store(configuration[n], word)
    b.evaluate(call(_CONFIGURE, VOID, configuration.address()))
    yield TileRegisters(b, b.allocate("tiles", INT32, [_REGISTERS, ROWS * WORDS]), shapes)
    b.evaluate(call(_RELEASE, VOID))
