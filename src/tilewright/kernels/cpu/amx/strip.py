"""A convolution whose rows lie at one stride, with no copy for each tap.

A task copies the input under its rows, with the padding, as a grid of cells. A cell holds the pixels that one step of
the window passes over, so a tap is always the same distance from its position's cell. Every cell is a row of the
product. Those at the end of a line, where the window doesn't fit, are computed and dropped.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tilewright.dtype import as_dtype
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, all_of, as_dim, as_index, cast, maximum, minimum, select
from tilewright.ir.expr import clamp, load
from tilewright.ir.intrinsics import reinterpret
from tilewright.ir.shapes import ravel, unravel
from tilewright.kernels.cpu.amx.operands import TileGemm
from tilewright.kernels.cpu.blocking import LeftCosts
from tilewright.kernels.cpu.contraction import Left, Rows
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.gemm import Gemm
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.windows import inside


class TileConvolution(TileGemm):
    """Along the last axis, a cell's pixels are neighbours. Along the others, each phase of the stride has a grid."""

    def __init__(self, gemm: Gemm, machine: Machine, instruction: MatrixInstruction) -> None:
        *self.outer, self.last = gemm.window
        self.merges_taps = self.last.dilation == 1
        super().__init__(gemm, machine, instruction, self.last.size if self.merges_taps else 1)
        self.outer_rows, self.positions = gemm.image_axes, gemm.rows[gemm.image_axes :]
        self.depth = (
            (*gemm.taps[:-1], self.last.size * self.channels) if self.merges_taps else (*gemm.taps, self.channels)
        )
        beyond = [(slide.reach - 1) // slide.stride for slide in gemm.window]
        self.grid = [as_dim(count + more) for count, more in zip(self.positions, beyond, strict=True)]
        self.halo = as_dim(ravel(beyond, self.grid))
        """How many cells after its own a position reads."""
        self.phases = [min(slide.stride, slide.reach) for slide in self.outer]
        self.rows = as_dim(ravel([count - 1 for count in self.positions], self.grid) + 1)
        self.row_stride = self.last.stride * self.channels
        cell_bytes = math.prod(self.phases) * typical(self.row_stride) * instruction.left.bytes
        self.left_costs = LeftCosts(cell_bytes, cell_bytes * typical(self.halo), 0.05)

    def locate(self, batch: Sequence[Expr], row: Expr) -> tuple[Sequence[Expr], list[Expr]]:
        return batch[self.outer_rows :], [*batch[: self.outer_rows], *unravel(row, self.grid)]

    def holds_result(self, row: Expr) -> Expr:
        return all_of(*(at < count for at, count in zip(unravel(row, self.grid)[1:], self.positions[1:], strict=True)))

    def left(self, b: Builder, rows: Rows) -> Left:
        stride, width = self.last.stride, self.grid[-1]
        strip = b.allocate(
            "strip", self.arithmetic.left, [*self.phases, as_dim((rows.most + self.halo) * self.row_stride)]
        )
        end = rows.first + rows.count + self.halo
        first_line = rows.first // width
        with b.loops(self.phases, "phase") as phase, b.loop((end - 1) // width + 1 - first_line, "line") as offset:
            line = first_line + offset
            lines = zip(self.outer, unravel(line, self.grid[:-1]), phase, strict=True)
            source = [slide.source(at, 0) + shift for slide, at, shift in lines]
            start = (line * width - rows.first) * stride
            pixels = maximum(-start, 0), minimum(end - line * width, width) * stride
            self._copy_line(b, rows.batch, source, strip, strip.offset([*phase, start * self.channels]), *pixels)

        def element(row: Expr, k: Sequence[Expr]) -> Expr:
            reaches = [tap * slide.dilation for slide, tap in zip(self.outer, k, strict=False)]
            phase = [reach % slide.stride for slide, reach in zip(self.outer, reaches, strict=True)]
            lines = [reach // slide.stride for slide, reach in zip(self.outer, reaches, strict=True)]
            within = k[-1] if self.merges_taps else k[-2] * self.last.dilation * self.channels + k[-1]
            return strip[(*phase, (row - rows.first + ravel([*lines, 0], self.grid)) * self.row_stride + within)]

        return element

    def _copy_line(
        self,
        b: Builder,
        batch: Sequence[Expr],
        source: Sequence[Expr],
        strip: Buffer,
        start: Expr,
        begin: Expr,
        end: Expr,
    ) -> None:
        """The pixels from `begin` to `end` of a padded line, whose pixel 0 would lie at `start`."""
        gemm, before = self.gemm, as_index(self.last.before)
        begin, end = b.let(begin, "begin"), b.let(end, "end")
        first = b.let(clamp(before, begin, end), "first")
        stop = b.let(select(inside(source, gemm.edges[:-1]), clamp(before + gemm.edges[-1], first, end), first), "stop")

        def element(pixel: Expr, channel: Dim) -> Expr:
            at = [*batch[: self.outer_rows], *source, pixel - before]
            return gemm.left_element(batch[self.outer_rows :], at, channel)

        def place(pixel: Expr, channel: Expr) -> Expr:
            return load(strip, start + pixel * self.channels + channel)

        for low, high in ((begin, first), (stop, end)):
            with b.loop(high - low, "pixel") as pixel:
                self.copy_channels(b, functools.partial(place, low + pixel), None)
        bits = self.arithmetic.left.bits
        if typical(self.channels) * bits > 64:
            with b.loop(stop - first, "pixel") as pixel:
                self.copy_channels(
                    b, functools.partial(place, first + pixel), functools.partial(element, first + pixel)
                )
            return
        # A pixel of few channels is one integer, so that the lanes can run along the line.
        whole = as_dtype(f"uint{typical(self.channels) * bits}")
        integers = b.alias("pixels", whole, [as_dim(strip.span // self.channels)], strip.address())
        spans = Spans(stop - first, self.machine.target.vector_bits // whole.bits)
        with b.loop(spans.count, "span") as span, spans.vector(b, span) as (along, _):
            parts = [cast(element(first + along, n), self.arithmetic.left) for n in range(typical(gemm.inner))]
            shifted = [cast(reinterpret(part, f"uint{bits}"), whole) << bits * n for n, part in enumerate(parts)]
            b.store(integers[start // self.channels + first + along], functools.reduce(operator.or_, shifted))
