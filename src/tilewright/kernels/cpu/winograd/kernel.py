"""Winograd convolution: patches are spread out, multiplied point by point, and interpolated back."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.dtype import BOOL, DType
from tilewright.graph.layout import channels_last
from tilewright.ir import Buffer, Builder, Dim, Expr, ExprLike, as_dim, as_index, minimum
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.winograd.choice import Choice, patch_grid
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder

Product: TypeAlias = Callable[[ExprLike, Expr], Expr]
"""That of a patch at a point, for a lane of output channels."""


@dataclass(frozen=True)
class Patches:
    """A row for each patch."""

    spread: Buffer
    is_even: Buffer | None
    """None for integers, which don't round."""


class Winograd(abc.ABC):
    """The launches and the products. A subclass has the three transforms."""

    def __init__(
        self, fused: Fused, recorder: Recorder, machine: Machine, choice: Choice, arithmetic: Arithmetic
    ) -> None:
        self.fused, self.recorder, self.machine, self.choice = fused, recorder, machine, choice
        self.filtering, self.tile, self.rank = choice.filtering, choice.tile, len(fused.shape) - 2
        self.points, self.arithmetic = self.filtering.size**self.rank, arithmetic
        self.x, w = fused.operands
        if not self.is_read_in_place(self.x):
            self.x = nest.stored(recorder, machine, self.x, channels_last(len(fused.shape)))
        self.columns = Spans(w.shape[0], self.tile.lanes)
        self.channels = Spans.of(w.shape[1], self.tile.lanes * arithmetic.terms)
        self.grid = patch_grid(fused, self.filtering)
        self.patches = product(self.grid)
        self.row_tiles = ceil_div(self.patches, self.tile.rows)

    def is_read_in_place(self, x: Operand) -> bool:
        return is_one((x.strides() or (0, 0))[1])

    @abc.abstractmethod
    def spread(self, b: Builder, patch: Expr, patches: Patches, row: Expr) -> None:
        """Fills one row at every point."""

    @abc.abstractmethod
    def filters_at(self, b: Builder, group: Expr, line: Expr) -> tuple[Buffer, Expr, bool]:
        """Where a group's transformed filters start for one line of points, and whether that is far from the core."""

    @abc.abstractmethod
    def finish(self, b: Builder, patches: Patches, row: Expr, patch: Expr, span: Expr, product_at: Product) -> None:
        """Stores a patch's outputs for one vector of channels."""

    def corner(self, patch: Expr) -> tuple[Expr, list[Expr]]:
        """A patch's image and first pixel. One past the last repeats it."""
        image, *position = unravel(minimum(patch, self.patches - 1), self.grid)
        slides = zip(self.fused.attrs["window"], position, strict=True)
        return image, [slide.source(at * self.filtering.outputs, 0) for slide, at in slides]

    def build(self) -> None:
        self._launch_products(self._launch_spreading() if self.choice.shares_patches else None)
        columns, channels, *taps = self.fused.operands[1].shape
        terms = product([self.fused.shape[0], *self.fused.shape[2:], *taps]) - self.points * self.patches
        self.recorder.spared_flops = as_dim(self.recorder.spared_flops + 2 * columns * channels * terms)

    def _patches(self, allocate: Callable[[str, DType, Sequence[Dim]], Buffer], rows: Dim) -> Patches:
        spread = allocate("spread", self.arithmetic.left, [self.points, rows, self.channels.extent])
        spread.strides = _strides(spread.shape, spread.dtype)
        return Patches(spread, allocate("is_even", BOOL, [rows]) if spread.dtype.is_float else None)

    def _launch_spreading(self) -> Patches:
        b, rows = Builder(), as_dim(self.row_tiles * self.tile.rows)
        patches, cycles = self._patches(self.recorder.temporary, rows), product([4, self.points, self.channels.count])
        with parallel_loops(b, [rows], self.machine, cycles) as (patch,):
            self.spread(b, patch, patches, patch)
        self.recorder.launch(b, "spread", TILED)
        return patches

    def _launch_products(self, shared: Patches | None) -> None:
        b, choice, tile = Builder(), self.choice, self.tile
        group_vectors, most_rows = choice.group_panels * tile.vectors, choice.block_tiles * tile.rows
        groups, row_splits = ceil_div(self.columns.count, group_vectors), ceil_div(self.row_tiles, choice.block_tiles)
        with b.parallel(row_splits * choice.column_splits) as task:
            column_split, row_split = unravel(task, [choice.column_splits, row_splits])
            first_group, group_count = share(groups, choice.column_splits, column_split)
            first_tile, tile_count = share(self.row_tiles, row_splits, row_split)
            first = first_tile * tile.rows
            patches, first_row = (shared, first) if shared else (self._patches(b.allocate, most_rows), as_index(0))
            if shared is None:
                with b.loop(tile_count * tile.rows, "row") as row:
                    self.spread(b, first + row, patches, row)
            shape, sums = [self.points, most_rows, group_vectors * tile.lanes], self.arithmetic.sums
            products = b.allocate("products", sums, shape, strides=_strides(shape, sums))
            with b.loop(group_count, "group") as offset:
                group = first_group + offset
                self._multiply(b, patches.spread, first_row, tile_count, group, products)
                with b.loop(minimum(tile_count * tile.rows, self.patches - first), "row") as row:
                    with b.loop(group_vectors, "vector") as vector:

                        def product_at(point: ExprLike, lane: Expr) -> Expr:
                            return products[point, row, vector * tile.lanes + lane]

                        self.finish(
                            b, patches, first_row + row, first + row, group * group_vectors + vector, product_at
                        )
        self.recorder.launch(b, "winograd", TILED)

    def _multiply(
        self, b: Builder, spread: Buffer, first: Dim, tile_count: Expr, group: Expr, products: Buffer
    ) -> None:
        tile, panels, size, terms = self.tile, self.choice.group_panels, self.filtering.size, self.arithmetic.terms
        depth = as_dim(self.channels.extent // terms)
        with b.loop(self.points // size, "line") as line:
            weights, line_start, is_far = self.filters_at(b, group, line)
            with b.loops([size, panels], "point") as (along, panel), b.loop(tile_count, "tile") as number:
                point, start = line * size + along, line_start + (along * panels + panel) * depth * tile.columns
                sums = micro.multiply(
                    b,
                    tile,
                    self.arithmetic,
                    [depth],
                    lambda row, k: spread[point, first + number * tile.rows + row, k[0] * terms],
                    lambda k, vector, lane: weights[start + k[0] * tile.columns + vector * tile.lanes + lane],
                    micro.stream(weights, start, depth, tile, number, self.choice.block_tiles) if is_far else None,
                )
                with micro.each_sum(b, tile) as (row, vector, lane):
                    column = panel * tile.columns + vector * tile.lanes + lane
                    b.store(products[point, number * tile.rows + row, column], sums[row, vector, lane])


def _strides(shape: Sequence[Dim], dtype: DType) -> tuple[Dim, ...]:
    """For (points, rows, channels). The points of a patch are touched together, so they get different cache sets."""
    row, line = micro.uncrowded(shape[2], dtype), micro.CACHE_LINE // dtype.bytes
    return as_dim((shape[1] * row + line - 1) // (2 * line) * (2 * line) + line), row, 1
