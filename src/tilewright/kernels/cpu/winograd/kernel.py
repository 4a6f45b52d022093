"""Winograd convolution: patches are spread out, multiplied point by point, and interpolated back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tilewright import ops, te
from tilewright.dtype import FLOAT32
from tilewright.graph import constant
from tilewright.graph.layout import channels_last
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, cast, if_then_else, minimum
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.winograd.choice import Choice, patch_grid
from tilewright.kernels.fused import Fused
from tilewright.ops.rules import replaced
from tilewright.ops.windows import inside
from tilewright.te import Tensor


@ops.operator(ops.Kind.HEAVY)
def _transform_filters(w: Tensor, matrix: Tensor, *, tile: Tile, group_panels: int) -> Tensor:
    """Each filter times `matrix` along each of its axes, as (groups, *point, panels, channels, vectors, lanes)."""
    size, taps = matrix.shape
    spans = Spans(w.shape[0], tile.lanes)
    groups = ceil_div(spans.count, tile.vectors * group_panels)
    rest = (group_panels, w.shape[1], tile.vectors, tile.lanes)

    def packed(*i: Expr) -> Expr:
        g, *tap, p, c, v, lane = i
        return cast(w[(spans.start((g * group_panels + p) * tile.vectors + v) + lane, c, *tap)], FLOAT32)

    def along(filters: Tensor, axis: int) -> Tensor:
        r, shape = te.reduce_axis(taps), replaced(filters.shape, axis, size)
        return te.compute(shape, lambda *i: te.sum(matrix[i[axis], r] * filters[replaced(i, axis, r)], r))

    return functools.reduce(along, range(1, w.ndim - 1), te.compute((groups, *w.shape[2:], *rest), packed))


def build(fused: Fused, machine: Machine, choice: Choice) -> None:
    kernel = (_Winograd if len(fused.shape) == 4 else _AlongLines)(fused, machine, choice)
    shared = kernel.launch_spreading() if choice.shares_patches else None
    kernel.launch_products(shared)


class _Winograd:
    def __init__(self, fused: Fused, machine: Machine, choice: Choice) -> None:
        self.fused, self.machine, self.choice = fused, machine, choice
        self.filtering, self.tile, self.points = (
            choice.filtering,
            choice.tile,
            choice.filtering.size ** len(fused.shape[2:]),
        )
        self.x, w = fused.operands
        if not is_one((self.x.strides() or (0, 0))[1]):
            self.x = nest.stored(fused, machine, self.x, channels_last(len(fused.shape)))
        self.columns, self.channels = Spans(w.shape[0], self.tile.lanes), Spans.of(w.shape[1], self.tile.lanes)
        self.grid = patch_grid(fused, self.filtering)
        self.patches = product(self.grid)
        self.row_tiles = ceil_div(self.patches, self.tile.rows)
        matrix = constant(self.filtering.filter_matrix, FLOAT32)
        attrs = {"tile": self.tile, "group_panels": choice.group_panels}
        self.weights = fused.prepared(w, lambda x: ops.reshape(_transform_filters(x, matrix, **attrs), shape=(-1,)))

    def launch_spreading(self) -> Buffer:
        b, shape = Builder(), [self.points, as_dim(self.row_tiles * self.tile.rows), self.channels.extent]
        spread = self.fused.temporary("spread", FLOAT32, shape)
        spread.strides = _strides(shape)
        cycles = product([4, self.points, self.channels.count])
        with parallel_loops(b, shape[1:2], self.machine, cycles) as (patch,):
            self._spread(b, patch, spread, patch)
        self.fused.launch(b, "spread", tiled=True)
        return spread

    def launch_products(self, shared: Buffer | None) -> None:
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
            spread = shared or allocate("spread", self.channels.extent)
            if shared is None:
                with b.loop(tile_count * tile.rows, "row") as row:
                    self._spread(b, first + row, spread, row)
            products = allocate("products", group_vectors * tile.lanes)
            with b.loop(group_count, "group") as offset:
                group = first_group + offset
                self._multiply(b, spread, first if shared else 0, tile_count, group, products)
                rows = minimum(tile_count * tile.rows, self.patches - first)
                with b.loop(rows, "row") as row, b.loop(group_vectors, "vector") as vector:
                    with self.columns.vector(b, group * group_vectors + vector) as (column, lane):
                        self._interpolate(b, products, row, vector * tile.lanes + lane, first + row, column)
        self.fused.launch(b, "winograd", tiled=True)

    def _spread(self, b: Builder, patch: Expr, spread: Buffer, row: Expr) -> None:
        """Fills one row at every point. A row past the last patch repeats it."""
        size, limits = self.filtering.size, self.x.shape[2:]
        image, *position = unravel(minimum(patch, self.patches - 1), self.grid)
        slides = zip(self.fused.attrs["window"], position, strict=True)
        top, left = (slide.source(at * self.filtering.outputs, 0) for slide, at in slides)
        with b.loop(self.channels.count, "span") as span, self.channels.vector(b, span) as (channel, _):
            half = b.allocate("half", FLOAT32, [size, size])

            def across(*, checked: bool) -> None:
                with b.loop(size, "line") as line:
                    values = []
                    for at in ((top + line, left + n) for n in range(size)):
                        value = cast(self.x[(image, channel, *at)], FLOAT32)
                        values.append(b.let(if_then_else(inside(at, limits), value, 0) if checked else value))
                    for n, value in enumerate(self.filtering.spread(values)):
                        b.store(half[line, n], value)

            with b.if_(inside([top, left, top + size - 1, left + size - 1], limits * 2)):
                across(checked=False)
            with b.else_():
                across(checked=True)
            with b.loop(size, "column") as column:
                for n, value in enumerate(self.filtering.spread([b.let(half[n, column]) for n in range(size)])):
                    b.store(spread[n * size + column, row, channel], value)

    def _multiply(
        self, b: Builder, spread: Buffer, first: Any, tile_count: Expr, group: Expr, products: Buffer
    ) -> None:
        tile, depth, panels = self.tile, self.channels.extent, self.choice.group_panels
        with b.loops([self.points, panels], "point") as (point, panel), b.loop(tile_count, "tile") as number:
            start = ((group * self.points + point) * panels + panel) * depth * tile.columns
            sums = micro.multiply(
                b,
                tile,
                Arithmetic.plain(FLOAT32),
                [depth],
                lambda row, k: spread[point, first + number * tile.rows + row, k[0]],
                lambda k, vector, lane: self.weights[start + k[0] * tile.columns + vector * tile.lanes + lane],
                micro.stream(self.weights, start, depth, tile, number, self.choice.block_tiles),
            )
            with micro.each_sum(b, tile) as (row, vector, lane):
                column = panel * tile.columns + vector * tile.lanes + lane
                b.store(products[point, number * tile.rows + row, column], sums[row, vector, lane])

    def _interpolate(self, b: Builder, products: Buffer, row: Expr, place: Expr, patch: Expr, channel: Expr) -> None:
        """From the products in a row and a place of `products` to the outputs of a patch for a channel."""
        filtering, size, (height, width) = self.filtering, self.filtering.size, self.fused.shape[2:]
        image, down, along = unravel(patch, self.grid)
        top, left = down * filtering.outputs, along * filtering.outputs
        half = b.allocate("half", FLOAT32, [filtering.outputs, size])
        with b.loop(size, "column") as column:
            values = [b.let(products[n * size + column, row, place]) for n in range(size)]
            for n, value in enumerate(filtering.interpolate(values)):
                b.store(half[n, column], value)
        with b.loop(minimum(height - top, filtering.outputs), "line") as line:
            values = [b.let(value) for value in filtering.interpolate([b.let(half[line, n]) for n in range(size)])]
            for n, value in enumerate(values):
                with b.if_(left + n < width):
                    self.fused.store(b, [image, channel, top + line, left + n], value)


class _AlongLines(_Winograd):
    """For one spatial axis."""

    def _spread(self, b: Builder, patch: Expr, spread: Buffer, row: Expr) -> None:
        image, along = unravel(minimum(patch, self.patches - 1), self.grid)
        left = self.fused.attrs["window"][0].source(along * self.filtering.outputs, 0)
        with b.loop(self.channels.count, "span") as span, self.channels.vector(b, span) as (channel, _):
            values = [
                b.let(if_then_else(inside([at], self.x.shape[2:]), cast(self.x[image, channel, at], FLOAT32), 0))
                for at in (left + n for n in range(self.filtering.size))
            ]
            for n, value in enumerate(self.filtering.spread(values)):
                b.store(spread[n, row, channel], value)

    def _interpolate(self, b: Builder, products: Buffer, row: Expr, place: Expr, patch: Expr, channel: Expr) -> None:
        image, along = unravel(patch, self.grid)
        left, values = along * self.filtering.outputs, [b.let(products[n, row, place]) for n in range(self.points)]
        for n, value in enumerate(self.filtering.interpolate(values)):
            with b.if_(left + n < self.fused.shape[2]):
                self.fused.store(b, [image, channel, left + n], value)


def _strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """For (points, rows, channels). The points of a patch are touched together, so they get different cache sets."""
    row = micro.uncrowded(shape[2], FLOAT32)
    return as_dim((shape[1] * row + 15) // 32 * 32 + 16), row, 1
