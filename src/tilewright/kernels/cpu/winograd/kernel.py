"""Winograd convolution: patches are spread out, multiplied point by point, and interpolated back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.dtype import BOOL, FLOAT32, INT32
from tilewright.graph.layout import channels_last
from tilewright.graph.nodes import typical
from tilewright.ir import (
    Buffer,
    Builder,
    Dim,
    Expr,
    ExprLike,
    all_of,
    as_dim,
    as_index,
    cast,
    clamp,
    const,
    if_then_else,
    maximum,
    minimum,
    prove,
)
from tilewright.ir.shapes import ceil_div, is_one, product, ravel, unravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.winograd import evenness
from tilewright.kernels.cpu.winograd.choice import Choice, patch_grid
from tilewright.kernels.cpu.winograd.filters import Filters
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder
from tilewright.ops.windows import inside

_DIRECT_ROWS = 8
"""Outputs that a direct convolution sums at once: enough to hide the latency of the sums."""


def build(fused: Fused, recorder: Recorder, machine: Machine, choice: Choice) -> None:
    kernel = _Winograd(fused, recorder, machine, choice)
    shared = kernel.launch_spreading() if choice.shares_patches else None
    kernel.launch_products(shared)
    columns, channels, *taps = fused.operands[1].shape
    terms = product([fused.shape[0], *fused.shape[2:], *taps]) - kernel.points * kernel.patches
    recorder.spared_flops = as_dim(recorder.spared_flops + 2 * columns * channels * terms)


@dataclass(frozen=True)
class _Patches:
    """A row for each patch. One that isn't even holds its pixels as they are."""

    spread: Buffer
    is_even: Buffer


class _Winograd:
    """For one or two spatial axes."""

    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine, choice: Choice) -> None:
        self.fused, self.recorder, self.machine, self.choice = fused, recorder, machine, choice
        self.filtering, self.tile, self.rank = choice.filtering, choice.tile, len(fused.shape) - 2
        self.points = self.filtering.size**self.rank
        self.x, w = fused.operands
        if not is_one((self.x.strides() or (0, 0))[1]):
            self.x = nest.stored(recorder, machine, self.x, channels_last(len(fused.shape)))
        self.columns, self.channels = Spans(w.shape[0], self.tile.lanes), Spans.of(w.shape[1], self.tile.lanes)
        self.grid = patch_grid(fused, self.filtering)
        self.patches = product(self.grid)
        self.row_tiles = ceil_div(self.patches, self.tile.rows)
        self.filters = Filters(w, recorder, machine, choice, typical(self.row_tiles))

    def launch_spreading(self) -> _Patches:
        b, shape = Builder(), [self.points, as_dim(self.row_tiles * self.tile.rows), self.channels.extent]
        spread = self.recorder.temporary("spread", FLOAT32, shape)
        spread.strides = _strides(shape)
        patches = _Patches(spread, self.recorder.temporary("is_even", BOOL, shape[1:2]))
        cycles = product([4, self.points, self.channels.count])
        with parallel_loops(b, shape[1:2], self.machine, cycles) as (patch,):
            self._spread(b, patch, patches, patch)
        self.recorder.launch(b, "spread", TILED)
        return patches

    def launch_products(self, shared: _Patches | None) -> None:
        b, choice, tile = Builder(), self.choice, self.tile
        group_vectors, most_rows = choice.group_panels * tile.vectors, choice.block_tiles * tile.rows
        groups, row_splits = ceil_div(self.columns.count, group_vectors), ceil_div(self.row_tiles, choice.block_tiles)

        def allocate(name: str, width: Dim) -> Buffer:
            shape = [self.points, most_rows, width]
            return b.allocate(name, FLOAT32, shape, strides=_strides(shape))

        with b.parallel(row_splits * choice.column_splits) as task:
            column_split, row_split = unravel(task, [choice.column_splits, row_splits])
            first_group, group_count = share(groups, choice.column_splits, column_split)
            first_tile, tile_count = share(self.row_tiles, row_splits, row_split)
            first = first_tile * tile.rows
            if shared is None:
                patches = _Patches(allocate("spread", self.channels.extent), b.allocate("is_even", BOOL, [most_rows]))
                with b.loop(tile_count * tile.rows, "row") as row:
                    self._spread(b, first + row, patches, row)
            patches, first_row = (shared, first) if shared else (patches, as_index(0))
            products = allocate("products", group_vectors * tile.lanes)
            with b.loop(group_count, "group") as offset:
                group = first_group + offset
                self._multiply(b, patches.spread, first_row, tile_count, group, products)
                with b.loop(minimum(tile_count * tile.rows, self.patches - first), "row") as row:
                    is_even = b.let(patches.is_even[first_row + row], "is_even")
                    with b.loop(group_vectors, "vector") as vector:
                        span = group * group_vectors + vector

                        def product_at(point: ExprLike, lane: Expr) -> Expr:
                            return products[point, row, vector * tile.lanes + lane]

                        with b.if_(~is_even):
                            self._convolve(b, patches.spread, first_row + row, span, product_at)
                        with self.columns.vector(b, span) as (column, lane):
                            self._interpolate(b, lambda point: product_at(point, lane), is_even, first + row, column)
        self.recorder.launch(b, "winograd", TILED)

    def _spread(self, b: Builder, patch: Expr, patches: _Patches, row: Expr) -> None:
        """Fills one row at every point. A row past the last patch repeats it."""
        size, limits, window = self.filtering.size, self.x.shape[2:], self.fused.attrs["window"]
        image, *position = unravel(minimum(patch, self.patches - 1), self.grid)
        corner = [slide.source(at * self.filtering.outputs, 0) for slide, at in zip(window, position, strict=True)]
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

    def _multiply(
        self, b: Builder, spread: Buffer, first: Dim, tile_count: Expr, group: Expr, products: Buffer
    ) -> None:
        tile, depth, panels, size = self.tile, self.channels.extent, self.choice.group_panels, self.filtering.size
        with b.loop(self.filters.lines, "line") as line:
            weights, line_start = self.filters.line(b, group, line)
            with b.loops([size, panels], "point") as (along, panel), b.loop(tile_count, "tile") as number:
                point, start = line * size + along, line_start + (along * panels + panel) * depth * tile.columns
                is_far = weights is self.filters.transformed
                sums = micro.multiply(
                    b,
                    tile,
                    Arithmetic.plain(FLOAT32),
                    [depth],
                    lambda row, k: spread[point, first + number * tile.rows + row, k[0]],
                    lambda k, vector, lane: weights[start + k[0] * tile.columns + vector * tile.lanes + lane],
                    micro.stream(weights, start, depth, tile, number, self.choice.block_tiles) if is_far else None,
                )
                with micro.each_sum(b, tile) as (row, vector, lane):
                    column = panel * tile.columns + vector * tile.lanes + lane
                    b.store(products[point, number * tile.rows + row, column], sums[row, vector, lane])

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


def _strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """For (points, rows, channels). The points of a patch are touched together, so they get different cache sets."""
    row = micro.uncrowded(shape[2], FLOAT32)
    return as_dim((shape[1] * row + 15) // 32 * 32 + 16), row, 1
