"""The micro-kernel: up to two by two tile registers of sums, fed by two registers of each factor."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir import Buffer, Builder, Dim, Expr, as_index
from tilewright.ir.shapes import ceil_div, product, ravel
from tilewright.ir.summation import CONTRACTION, Blocks, carry
from tilewright.ir.tile_registers import ROWS, TileRegisters, TileShape, tile_registers
from tilewright.kernels.cpu.tile import Tile
from tilewright.matrix_instructions import MatrixInstruction

_LEFT, _RIGHT = 4, 6
"""The first registers of the factors. The sums come before them."""
_BLOCK_STEPS = 64
"""Of a long sum. Carrying it costs as much as several steps."""

Step: TypeAlias = Sequence[Expr]


@dataclass(frozen=True)
class Factor:
    """`first(step, n)` is the first element of a step's left register at the row n, or right one at the vector n."""

    first: Callable[[Step, int], Expr]
    stride: Dim
    is_streamed: bool = False


def tile_height(rows: Dim) -> int:
    """The rows are shared evenly among as few tiles as will hold them. A tile is one register high, or two alike."""
    if not isinstance(rows, int):
        return 2 * ROWS
    return max(rows, 1) if rows <= ROWS else 2 * -(-rows // (2 * -(-rows // (2 * ROWS))))


@contextlib.contextmanager
def multiplier(b: Builder, instruction: MatrixInstruction, tile: Tile, words: int) -> Iterator[Multiplier]:
    """Each step takes so many `words` of the depth."""
    height = tile.rows // ceil_div(tile.rows, ROWS)
    shapes = [TileShape(height, tile.lanes)] * 4 + [TileShape(height, words)] * 2 + [TileShape(words, tile.lanes)] * 2
    with tile_registers(b, shapes) as registers:
        yield Multiplier(b, registers, instruction, tile, height, words)


@dataclass(frozen=True)
class Multiplier:
    b: Builder
    registers: TileRegisters
    instruction: MatrixInstruction
    tile: Tile
    height: int
    """Of a register."""
    words: int

    def _sums(self) -> Iterator[tuple[int, int, int]]:
        """Each register of sums, with its half of the rows and its vector."""
        for half, vector in itertools.product(range(self.tile.rows // self.height), range(self.tile.vectors)):
            yield 2 * half + vector, half, vector

    def step(self, at: Step, left: Factor, right: Factor) -> None:
        """Each register is loaded just before its first use, since the last step's products may still be reading it."""
        for number, half, vector in self._sums():
            if vector == 0:
                self.registers.load(
                    _LEFT + half, left.first(at, half * self.height), left.stride, is_streamed=left.is_streamed
                )
            if half == 0:
                self.registers.load(
                    _RIGHT + vector, right.first(at, vector), right.stride, is_streamed=right.is_streamed
                )
            self.registers.multiply(self.instruction, number, _LEFT + half, _RIGHT + vector)

    def store(self, sums: Buffer, first_column: Dim = 0) -> None:
        """Into a matrix."""
        for number, half, vector in self._sums():
            self.registers.store(
                number, sums[half * self.height, first_column + vector * self.tile.lanes], sums.strides[0]
            )

    @contextlib.contextmanager
    def summing(self, steps: Sequence[Dim], sums: Buffer, first_column: Dim = 0) -> Iterator[Step]:
        """The loops over `steps`, from sums of zero to storing them. A long sum is carried into totals by blocks."""
        b, terms = self.b, self.words * 32 // self.instruction.left.bits
        for number, _, _ in self._sums():
            self.registers.zero(number)
        blocks = Blocks(_BLOCK_STEPS, CONTRACTION.plain // terms)
        if not blocks.are_needed(sums.dtype, product(steps)):
            with b.loops(steps, "step") as at:
                yield at
            self.store(sums, first_column)
            return

        is_long = as_index(product(steps)) > blocks.plain
        totals, running = (
            b.allocate(name, sums.dtype, [self.tile.rows, self.tile.columns]) for name in ("totals", "running")
        )
        with b.if_(is_long), self._each_sum() as (row, column):
            b.store(totals[row, column], 0)
        with b.loops(steps, "step") as at:
            yield at
            with b.if_(is_long & blocks.end_at(ravel(at, steps))):
                self.store(running)
                with self._each_sum() as (row, column):
                    carry(b, totals[row, column], running[row, column])
                for number, half, vector in self._sums():
                    self.registers.load(
                        number, running[half * self.height, vector * self.tile.lanes], self.tile.columns
                    )
        self.store(sums, first_column)
        with b.if_(is_long), self._each_sum() as (row, column):
            b.store(sums[row, first_column + column], totals[row, column] + sums[row, first_column + column])

    @contextlib.contextmanager
    def _each_sum(self) -> Iterator[tuple[Expr, Expr]]:
        with self.b.loop(self.tile.rows, "row") as row, self.b.vectorize(self.tile.columns) as column:
            yield row, column
