"""The factors as tile registers load them: rows at a fixed stride, whose depth is a whole number of steps.

Both factors are padded with zeros to that depth. Nothing else is ever multiplied by a zero, since it could be a NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright import ops
from tilewright.graph import Value
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, cast, const
from tilewright.ir.shapes import Shape, round_up, same_size
from tilewright.ir.tile_registers import WORDS
from tilewright.kernels.cpu import blocking
from tilewright.kernels.cpu.amx.tile import tile_height
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.blocking import Blocking, LeftCosts
from tilewright.kernels.cpu.contraction import Left, Rows, TiledGemm
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.cpu.tile import Tile, uncrowded
from tilewright.kernels.gemm import Gemm, reshaped
from tilewright.kernels.operand import Operand
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.products import IndexMap

_COPY_STEPS = 1.25
"""Padding is worth it if it saves more steps than this factor."""


def is_pointwise(gemm: Gemm) -> bool:
    """Whether each row of the result takes one row of the left factor."""
    is_padded = not all(same_size(side, 0) for slide in gemm.window for side in (slide.before, slide.after))
    return math.prod(gemm.taps) == 1 and not is_padded


def padded_depth(inner: Dim, pixels: int, terms: int) -> tuple[Dim, int]:
    """What to pad `inner` to, and the words of a step, so that few equal steps cover some `pixels` side by side."""
    if not isinstance(inner, int):
        return round_up(inner, WORDS * terms), WORDS

    def step(words: int) -> int:
        return max(n for n in range(1, WORDS + 1) if words * pixels % n == 0)

    def cost(words: int) -> float:
        return words * pixels / step(words) * (1 if words * terms == inner else _COPY_STEPS)

    least = math.ceil(inner / terms)
    words = min(range(least, least + WORDS), key=cost)
    return words * terms, step(words)


class TileGemm(TiledGemm):
    """The last loop of the depth is the channels of some `pixels` that lie side by side, each padded."""

    row_stride: Dim
    """In elements of what `left` gives."""
    in_place = False
    linear_rows = True

    def __init__(self, gemm: Gemm, machine: Machine, instruction: MatrixInstruction, pixels: int = 1) -> None:
        super().__init__(gemm, machine, Arithmetic.by(instruction))
        self.instruction = instruction
        self.channels, self.step_words = padded_depth(gemm.inner, pixels, self.arithmetic.terms)
        self.matrices = None if gemm.batch and not gemm.window else gemm.matrices

    @property
    def tile_steps(self) -> Shape:
        return (*self.steps[:-1], as_dim(self.steps[-1] // self.step_words))

    def holds_result(self, row: Expr) -> Expr:
        """Whether a row is one of the GEMM's own."""
        return const(True)

    def candidates(self, machine: Machine | None = None) -> list[Blocking]:
        tile = Tile(tile_height(self.rows), min(2, self.sizes.vectors), self.sizes.lanes)
        return blocking.ranked(self.sizes, [tile], machine or self.machine)

    def arrange(self, weights: Value) -> Value:
        gemm = self.gemm
        ordered = gemm.right.arrange(
            weights, IndexMap(*gemm.matrix_loops, *gemm.loops.taps, gemm.loops.inner, gemm.loops.column)
        )
        if not same_size(self.channels, gemm.inner):
            ordered = ops.pad(ordered, widths=[*[(0, 0)] * (ordered.ndim - 2), (0, self.channels - gemm.inner), (0, 0)])
        return reshaped(ordered, [*gemm.matrices, *self.depth, self.columns])

    def copy_channels(self, b: Builder, place: Callable[[Expr], Expr], element: Callable[[Expr], Expr] | None) -> None:
        """One row or pixel, with its padding. Without an `element` it is all zeros."""
        copied = self.gemm.inner if element else 0
        lanes = self.machine.target.vector_bits // self.x.dtype.bits
        if element:
            spans = Spans.of(copied, lanes)
            with b.loop(spans.count) as span, spans.vector(b, span) as (k, _):
                b.store(place(k), cast(element(k), self.arithmetic.left))
        rest = Spans.of(as_dim(self.channels - copied), lanes)
        with b.loop(rest.count) as span, rest.vector(b, span) as (k, _):
            b.store(place(copied + k), 0)


class TileMatmul(TileGemm):
    """A matrix product, or a convolution of one tap."""

    def __init__(self, gemm: Gemm, machine: Machine, instruction: MatrixInstruction) -> None:
        super().__init__(gemm, machine, instruction)
        self.depth = (self.channels,)
        shape = (*self.batch, self.rows, gemm.inner)
        strides = Operand(self.x.dtype, shape, lambda i: self.element(i[:-2], i[-2], i[-1])).strides()
        is_dense = same_size(self.channels, gemm.inner) and self.x.dtype is instruction.left
        has_whole_tiles = isinstance(self.rows, int) and self.rows >= tile_height(self.rows)
        self.row_stride = uncrowded(self.channels, instruction.left)
        if strides is not None and same_size(strides[-1], 1) and is_dense and has_whole_tiles:
            self.in_place, self.row_stride = True, strides[-2]
        self.left_costs = LeftCosts(typical(self.channels) * instruction.left.bytes, 0, 0 if self.in_place else 0.05)

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self.element(rows.batch, row, k[0])
        block = b.allocate("block", self.arithmetic.left, [rows.most, self.channels], strides=[self.row_stride, 1])
        with b.loop(rows.count, "row") as row:
            self.copy_channels(b, lambda k: block[row, k], lambda k: self.element(rows.batch, rows.first + row, k))
        return lambda row, k: block[row - rows.first, k[0]]
