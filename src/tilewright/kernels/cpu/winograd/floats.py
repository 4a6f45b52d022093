"""Winograd's method in float32. Patches whose rounding it would spoil are convolved directly."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.dtype import FLOAT32, INT32
from tilewright.graph.nodes import typical
from tilewright.ir import (
    Buffer,
    Builder,
    Expr,
    ExprLike,
    all_of,
    cast,
    clamp,
    const,
    if_then_else,
    maximum,
    minimum,
    prove,
)
from tilewright.ir.shapes import ravel, unravel
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.winograd import evenness
from tilewright.kernels.cpu.winograd.choice import Choice
from tilewright.kernels.cpu.winograd.filters import Filters
from tilewright.kernels.cpu.winograd.kernel import Patches, Product, Winograd
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder
from tilewright.ops.windows import inside

_DIRECT_ROWS = 8
"""Outputs that a direct convolution sums at once: enough to hide the latency of the sums."""


class FloatWinograd(Winograd):
    """For one or two spatial axes. A patch that isn't even holds its pixels as they are."""

    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine, choice: Choice) -> None:
        super().__init__(fused, recorder, machine, choice, Arithmetic.plain(FLOAT32))
        self.filters = Filters(fused.operands[1], recorder, machine, choice, typical(self.row_tiles))

    def filters_at(self, b: Builder, group: Expr, line: Expr) -> tuple[Buffer, Expr, bool]:
        weights, start = self.filters.line(b, group, line)
        return weights, start, weights is self.filters.transformed

    def finish(self, b: Builder, patches: Patches, row: Expr, patch: Expr, span: Expr, product_at: Product) -> None:
        assert patches.is_even is not None
        is_even = b.let(patches.is_even[row], "is_even")
        with b.if_(~is_even):
            self._convolve(b, patches.spread, row, span, product_at)
        with self.columns.vector(b, span) as (column, lane):
            self._interpolate(b, lambda point: product_at(point, lane), is_even, patch, column)

    def spread(self, b: Builder, patch: Expr, patches: Patches, row: Expr) -> None:
        assert patches.is_even is not None
        size, limits, window = self.filtering.size, self.x.shape[2:], self.fused.attrs["window"]
        image, corner = self.corner(patch)
        witnesses = list(evenness.witnesses(self.filtering, self.rank))
        gauge = evenness.Gauge(b, len(witnesses), self.channels.width)

        def pixel(channel: Expr, offsets: Sequence[ExprLike], *, checked: bool = True) -> Expr:
            at = [start + offset for start, offset in zip(corner, offsets, strict=True)]
            value = cast(self.x[(image, channel, *at)], FLOAT32)
            return b.let(if_then_else(inside(at, limits), value, 0) if checked else value)

        def witness(channel: Expr, offsets: Sequence[int]) -> Expr:
            """A window that holds a place in the padding also holds the nearest pixel, unless it holds none at all."""
            if not all(prove(maximum(slide.before, slide.after) < slide.size) for slide in window):
                return pixel(channel, offsets)
            nearest = [clamp(start + n, 0, limit - 1) for start, n, limit in zip(corner, offsets, limits, strict=True)]
            exists = all_of(*(limit > 0 for limit in limits))
            return if_then_else(exists, cast(self.x[(image, channel, *nearest)], FLOAT32), 0)

        with b.loop(self.channels.count, "span") as span, self.channels.vector(b, span) as (channel, lane):
            half = b.allocate("half", FLOAT32, [size ** (self.rank - 1), size])
            peak = b.variable("peak", const(0, INT32))

            def across(*, checked: bool) -> None:
                with b.loop(half.shape[0], "line") as line:
                    values = [pixel(channel, (line, n)[-self.rank :], checked=checked) for n in range(size)]
                    b.store(peak, maximum(peak, evenness.magnitude(values)))
                    for n, value in enumerate(self.filtering.spread(values)):
                        b.store(half[line, n] if self.rank == 2 else patches.spread[n, row, channel], value)

            with b.if_(inside([*corner, *(start + size - 1 for start in corner)], limits * 2)):
                across(checked=False)
            with b.else_():
                across(checked=True)
            gauge.take(lane, b.let(self.filters.gains[channel,]), peak, [witness(channel, at) for at in witnesses])
            with b.loop(size if self.rank == 2 else 0, "column") as column:
                for n, value in enumerate(self.filtering.spread([b.let(half[n, column]) for n in range(size)])):
                    b.store(patches.spread[n * size + column, row, channel], value)
        is_even = b.let(gauge.is_even(self.filters.is_selective[()]), "is_even")
        b.store(patches.is_even[row], is_even)
        with b.if_(~is_even), b.loops([self.points, self.channels.count], "point") as (point, span):
            with self.channels.vector(b, span) as (channel, _):
                b.store(patches.spread[point, row, channel], pixel(channel, unravel(point, [size] * self.rank)))

    def _convolve(
        self, b: Builder, pixels: Buffer, row: Expr, span: Expr, output_at: Callable[[Expr, Expr], Expr]
    ) -> None:
        """One vector of channels of a patch's outputs, directly."""
        filtering, count = self.filtering, self.filtering.outputs**self.rank
        tile, panel = Tile(min(count, _DIRECT_ROWS), 1, self.tile.lanes), minimum(span, self.columns.count - 1)
        with b.loop(count // tile.rows, "part") as part:

            def left(output: Expr, k: Sequence[Expr]) -> Expr:
                position = unravel(part * tile.rows + output, [filtering.outputs] * self.rank)
                point = ravel([at + tap for at, tap in zip(position, k, strict=False)], [filtering.size] * self.rank)
                return pixels[point, row, k[-1]]

            def right(k: Sequence[Expr], _: Expr, lane: Expr) -> Expr:
                return cast(self.filters.plain[(panel, *k, 0, lane, 0)], FLOAT32)

            depth = [*[filtering.taps] * self.rank, self.channels.extent]
            sums = micro.multiply(b, tile, Arithmetic.plain(FLOAT32), depth, left, right)
            with micro.each_sum(b, tile) as (output, vector, lane):
                b.store(output_at(part * tile.rows + output, lane), sums[output, vector, lane])

    def _interpolate(
        self, b: Builder, product_at: Callable[[ExprLike], Expr], is_even: Expr, patch: Expr, channel: Expr
    ) -> None:
        """From a patch's products to its outputs, for a channel. Those of an uneven one are its outputs already."""
        filtering, size, outputs = self.filtering, self.filtering.size, self.filtering.outputs
        image, *position = unravel(patch, self.grid)
        top, left = position[0] * outputs, position[-1] * outputs
        half, results = b.allocate("half", FLOAT32, [outputs, size]), b.allocate("results", FLOAT32, [outputs])
        with b.loop(size if self.rank == 2 else 0, "column") as column:
            values = [b.let(product_at(n * size + column)) for n in range(size)]
            for n, value in enumerate(filtering.interpolate(values)):
                b.store(half[n, column], value)
        with b.loop(minimum(self.fused.shape[2] - top, outputs) if self.rank == 2 else 1, "line") as line:
            with b.if_(is_even):
                values = [b.let(half[line, n] if self.rank == 2 else product_at(n)) for n in range(size)]
                for n, value in enumerate(filtering.interpolate(values)):
                    b.store(results[n], value)
            with b.else_(), b.unroll(outputs) as output:
                b.store(results[output], product_at(line * outputs + output))
            for n in range(outputs):
                with b.if_(left + n < self.fused.shape[-1]):
                    self.fused.store(b, [image, channel, *(top + line, left + n)[-self.rank :]], results[n])
