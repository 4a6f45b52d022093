"""Matrices that TMA copies a box at a time, from sm_90 on.

A tensor map holds only what is known when the model is compiled. Where a matrix lies and how many rows it has are given
with each copy, so they may depend on symbolic sizes, even on those that only the device knows.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import Analyzer, Buffer, Builder, Dim, Expr, Var, as_dim, as_index, clamp, substitute
from tilewright.ir.expr import address
from tilewright.ir.shapes import is_one, round_up
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.instructions import CHUNK
from tilewright.kernels.operand import linear_steps
from tilewright.runtime.plan import TensorMap

_WIDEST = 1 << 30
"""Coordinates have 32 bits."""


@dataclass(frozen=True)
class Pitched:
    """The matrices in a buffer. Each row is `width` neighbouring elements, and starts a chunk."""

    buffer: Buffer
    width: int
    stride: int

    @staticmethod
    def of(buffer: Buffer, rows: Dim, width: Dim, stride: Dim) -> Pitched | None:
        lanes = CHUNK // buffer.dtype.bytes
        stride = round_up(width, lanes) if is_one(rows) else stride
        if isinstance(width, int) and isinstance(stride, int) and 0 < width <= stride < _WIDEST and not stride % lanes:
            return Pitched(buffer, width, stride)
        return None

    @staticmethod
    def at(buffer: Buffer, index: Expr, row: Var, rows: Dim, column: Var, width: Dim) -> Pitched | None:
        """If that is where the elements at an index lie, for any value of its other variables."""
        analyzer = Analyzer()
        analyzer.bind(row, rows)
        analyzer.bind(column, width)
        index = analyzer.simplify(index)
        steps, first = linear_steps(index, [row, column], analyzer), substitute(index, {row: 0, column: 0})
        if steps is None or index.is_data or not is_one(steps[1]):
            return None
        is_aligned = analyzer.prove((first % (CHUNK // buffer.dtype.bytes)).equal(0))
        return Pitched.of(buffer, rows, width, steps[0]) if is_aligned else None

    def boxes(self, rows: int, columns: int) -> Boxes:
        return Boxes(self.buffer, TensorMap(self.buffer.dtype.bytes, self.width, self.stride, rows, columns))


@dataclass(frozen=True)
class Corner:
    """Where a box begins."""

    row_offset: Dim
    """Of the first element of its first row in the buffer."""
    column: Dim
    rows_left: Dim
    """From there to the end of the matrix. Further rows are read as zero, and aren't written."""


@dataclass(frozen=True)
class Boxes:
    buffer: Buffer
    layout: TensorMap

    def load(self, b: Builder, shared: Expr, corner: Corner, signal: Expr, blocks: int = 1) -> None:
        ptx.load_box(b, self.layout, shared, *self._coordinates(corner), signal, blocks)

    def store(self, b: Builder, shared: Expr, corner: Corner) -> None:
        ptx.store_box(b, self.layout, shared, *self._coordinates(corner))

    def _coordinates(self, corner: Corner) -> tuple[Expr, Dim, Dim]:
        """A box that passes the end of its matrix starts so far down the map that it passes the end of that too."""
        missing = as_dim(clamp(as_index(self.layout.box_rows - corner.rows_left), 0, self.layout.box_rows))
        return address(self.buffer, corner.row_offset - missing * self.layout.stride), corner.column, missing
