"""Winograd convolution: patches of the image are spread out, multiplied point by point, and interpolated back.

F(4, 3) needs a quarter of a direct convolution's products, but four times its weights. The cost model decides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright import ops, te
from tilewright.dtype import FLOAT32
from tilewright.graph import Value, constant
from tilewright.graph.layout import channels_last
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, cast, if_then_else, minimum
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.kernels.cpu import blocking, nest, toom_cook
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.toom_cook import Filtering
from tilewright.kernels.fused import Fused, Operand
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import inside
from tilewright.te import Tensor

# Cycles for one vector of channels at one point of a patch.
_SPREAD_CYCLES = 3.5
_INTERPOLATE_CYCLES = 3.0


@dataclass(frozen=True)
class Choice:
    """The patches are the rows of a matrix product at each point."""

    filtering: Filtering
    tile: Tile
    block_tiles: int
    column_splits: int
    group_panels: int
    """How many panels of output channels go through all points together."""
    shares_patches: bool
    """Whether a launch of its own spreads the patches, rather than each task that needs them."""
    cycles: float = 0


def candidates(fused: Fused, machine: Machine) -> list[Choice]:
    """Best first; none if the method doesn't apply."""
    w, window = fused.operands[1], fused.attrs["window"]
    plain = all(slide.stride == 1 and slide.dilation == 1 and slide.size == window[0].size for slide in window)
    dense = len(window) == 2 and fused.attrs.get("groups", 1) == 1 and w.is_constant
    if not (plain and dense and accumulator(fused.dtype) is FLOAT32 and min(w.shape[:2]) >= machine.lanes(FLOAT32)):
        return []
    filterings = [Filtering(n, window[0].size) for n in (2, 4) if toom_cook.supported(n, window[0].size)]
    return sorted((c for f in filterings for c in _choices(fused, machine, f)), key=lambda choice: choice.cycles)


def _patch_grid(fused: Fused, filtering: Filtering) -> list[Dim]:
    return [fused.shape[0], *(ceil_div(extent, filtering.outputs) for extent in fused.shape[2:])]


def _choices(fused: Fused, machine: Machine, filtering: Filtering) -> Iterator[Choice]:
    columns, channels = fused.operands[1].shape[:2]
    lanes, threads = machine.lanes(FLOAT32), machine.threads
    patches, vectors = max(1, typical(product(_patch_grid(fused, filtering)))), math.ceil(columns / lanes)

    def counts(tile: Tile) -> tuple[int, int]:
        return math.ceil(patches / tile.rows), math.ceil(vectors / tile.vectors)

    tiles = micro.tiles(machine.target, patches, vectors, lanes)
    tiles.sort(key=lambda tile: math.prod(counts(tile)) * blocking.tile_cycles(tile, channels, machine))
    for tile in tiles[:3]:
        row_tiles, panels = counts(tile)
        options = itertools.product(blocking.splits(row_tiles, threads), blocking.splits(panels, threads), (1, 2, 4, 8))
        for row_splits, column_splits, group in options:
            if panels % group == 0 and column_splits <= panels // group:
                choice = Choice(
                    filtering, tile, math.ceil(row_tiles / row_splits), column_splits, group, column_splits > 2
                )
                yield replace(choice, cycles=_cycles(choice, machine, channels, row_tiles, panels))


def _cycles(choice: Choice, machine: Machine, channels: int, row_tiles: int, panels: int) -> float:
    tile, points, group = choice.tile, choice.filtering.size**2, choice.group_panels
    row_splits, groups, room = math.ceil(row_tiles / choice.block_tiles), panels // group, machine.target.l2_bytes * 0.6
    spread = points * tile.rows * math.ceil(channels / tile.lanes) * _SPREAD_CYCLES
    each = points * (blocking.tile_cycles(tile, channels, machine) + tile.rows * tile.vectors * _INTERPOLATE_CYCLES)
    group_bytes = points * channels * group * tile.columns * 4

    def task(tiles: float, task_groups: float) -> float:
        spread_bytes, products_bytes = (points * tiles * tile.rows * n * 4 for n in (channels, group * tile.columns))
        passes = choice.shares_patches + (spread_bytes + products_bytes > room) * (1 + task_groups)
        spilled = 2 * products_bytes * task_groups * (products_bytes > (room if group == 1 else room / 2))
        compute = tiles * (task_groups * group * each + spread * (not choice.shares_patches))
        return blocking.task_cycles(compute, passes * spread_bytes + task_groups * group_bytes + spilled)

    mean = task(row_tiles / row_splits, groups / choice.column_splits)
    longest = task(choice.block_tiles, math.ceil(groups / choice.column_splits))
    cycles = blocking.parallel_cycles(row_splits * choice.column_splits, mean, longest, machine.threads)
    column_ways, image_bytes = (
        min(machine.threads, choice.column_splits),
        row_tiles * tile.rows * choice.filtering.outputs**2 * 4,
    )
    cycles = blocking.with_weights(cycles, groups * group_bytes, row_splits, column_ways, machine.threads)
    cycles += blocking.exchange_cycles(
        image_bytes * channels, image_bytes * panels * tile.columns, column_ways, machine.threads
    )
    return cycles + choice.shares_patches * (row_tiles * spread / machine.threads + blocking.CYCLES_PER_LAUNCH)


@ops.operator(ops.Kind.HEAVY)
def _transform_filters(w: Tensor, matrix: Tensor, *, tile: Tile, group_panels: int) -> Tensor:
    """matrix @ w @ matrix.T for each filter, as (groups, *point, panels, channels, vectors, lanes)."""
    size, taps = matrix.shape
    spans = Spans(w.shape[0], tile.lanes)
    groups = ceil_div(spans.count, tile.vectors * group_panels)
    rest = (group_panels, w.shape[1], tile.vectors, tile.lanes)

    def packed(g: Expr, r: Expr, s: Expr, p: Expr, c: Expr, v: Expr, lane: Expr) -> Expr:
        return cast(w[spans.start((g * group_panels + p) * tile.vectors + v) + lane, c, r, s], FLOAT32)

    r, s = te.reduce_axis(taps), te.reduce_axis(taps)
    filters = te.compute((groups, taps, taps, *rest), packed)
    half = te.compute(
        (groups, size, taps, *rest), lambda g, i, s, *at: te.sum(matrix[i, r] * filters[(g, r, s, *at)], r)
    )
    return te.compute((groups, size, size, *rest), lambda g, i, j, *at: te.sum(matrix[j, s] * half[(g, i, s, *at)], s))


def build(fused: Fused, machine: Machine, choice: Choice) -> None:
    x, w = fused.operands
    if not is_one((x.strides() or (0, 0))[1]):
        x = nest.stored(fused, machine, x, channels_last(4))
    filtering, tile, group_panels = choice.filtering, choice.tile, choice.group_panels
    points, channels, grid = filtering.size**2, w.shape[1], _patch_grid(fused, filtering)
    patches, columns = product(grid), Spans(w.shape[0], tile.lanes)
    row_tiles, groups = ceil_div(patches, tile.rows), ceil_div(columns.count, tile.vectors * group_panels)
    row_splits, most_rows = ceil_div(row_tiles, choice.block_tiles), choice.block_tiles * tile.rows

    def transform(weights: Value) -> Value:
        matrix = constant(filtering.filter_matrix, FLOAT32)
        return ops.reshape(_transform_filters(weights, matrix, tile=tile, group_panels=group_panels), shape=(-1,))

    weights = fused.prepared(w, transform)

    def spread_tiles(b: Builder, spread: Buffer, at: Expr, number: Expr) -> None:
        """Fills the rows of tile `number`. Those past the last patch get zeros, which no denormal slows."""
        with b.loop(tile.rows, "row") as row:
            patch = number * tile.rows + row
            with b.if_(patch < patches):
                _spread_patch(
                    b,
                    machine,
                    x,
                    fused,
                    filtering,
                    unravel(patch, grid),
                    lambda p, c: spread[p, at * tile.rows + row, c],
                )
            with b.else_(), b.loop(points) as point, b.loop(Spans.of(channels, tile.lanes).count) as span:
                with Spans.of(channels, tile.lanes).vector(b, span) as (channel, _):
                    b.store(spread[point, at * tile.rows + row, channel], 0)

    if choice.shares_patches:
        b, shared = Builder(), fused.temporary("spread", FLOAT32, [points, as_dim(row_tiles * tile.rows), channels])
        shared.strides = _strides(shared.shape)
        with parallel_loops(b, [row_tiles], machine, points * tile.rows * channels // 2) as (number,):
            spread_tiles(b, shared, number, number)
        fused.launch(b, "spread", tiled=True)

    b = Builder()
    with b.parallel(row_splits * choice.column_splits) as task:
        column_split, row_split = unravel(task, [choice.column_splits, row_splits])
        first_group, group_count = share(groups, choice.column_splits, column_split)
        first_tile, tile_count = share(row_tiles, row_splits, row_split)
        if choice.shares_patches:
            spread, origin = shared, first_tile
        else:
            shape = [points, most_rows, channels]
            spread, origin = b.allocate("spread", FLOAT32, shape, strides=_strides(shape)), as_index(0)
            with b.loop(tile_count, "tile") as number:
                spread_tiles(b, spread, number, first_tile + number)
        shape = [points, most_rows, group_panels * tile.columns]
        products = b.allocate("products", FLOAT32, shape, strides=_strides(shape))
        with b.loop(group_count, "group") as offset:
            group = first_group + offset
            with b.loops([points, group_panels], "point") as (point, panel), b.loop(tile_count, "tile") as number:
                start = ((group * points + point) * group_panels + panel) * channels * tile.columns
                sums = micro.multiply(
                    b,
                    tile,
                    Arithmetic.plain(FLOAT32),
                    [channels],
                    lambda row, k: spread[point, (origin + number) * tile.rows + row, k[0]],
                    lambda k, vector, lane: weights[start + k[0] * tile.columns + vector * tile.lanes + lane],
                    micro.stream(weights, start, channels, tile, number, choice.block_tiles),
                )
                with micro.each_sum(b, tile) as (row, vector, lane):
                    column = panel * tile.columns + vector * tile.lanes + lane
                    b.store(products[point, number * tile.rows + row, column], sums[row, vector, lane])
            rows = minimum(tile_count * tile.rows, patches - first_tile * tile.rows)
            with b.loop(rows, "row") as row, b.loop(group_panels * tile.vectors, "vector") as vector:
                with columns.vector(b, group * group_panels * tile.vectors + vector) as (column, lane):
                    patch = unravel(first_tile * tile.rows + row, grid)
                    _interpolate_patch(
                        b, fused, filtering, patch, column, lambda p: products[p, row, vector * tile.lanes + lane]
                    )
    fused.launch(b, "winograd", tiled=True)


def _strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """For (points, rows, channels). The points of a patch are touched together, so they get different cache sets."""
    row = micro.uncrowded(shape[2], FLOAT32)
    return as_dim((shape[1] * row + 15) // 32 * 32 + 16), row, 1


def _spread_patch(
    b: Builder,
    machine: Machine,
    x: Operand,
    fused: Fused,
    filtering: Filtering,
    patch: Sequence[Expr],
    place: Callable[[Expr, Expr], Expr],
) -> None:
    image, size = patch[0], filtering.size
    top, left = (
        slide.source(at * filtering.outputs, 0) for slide, at in zip(fused.attrs["window"], patch[1:], strict=True)
    )
    spans = Spans.of(fused.operands[1].shape[1], machine.lanes(FLOAT32))
    with b.loop(spans.count, "span") as span, spans.vector(b, span) as (channel, _):
        half = b.allocate("half", FLOAT32, [size, size])

        def across(row: Expr, valid: Callable[[Any], Any]) -> None:
            at = [(top + row, left + column) for column in range(size)]
            values = [b.let(if_then_else(valid(each), cast(x[(image, channel, *each)], FLOAT32), 0)) for each in at]
            for column, value in enumerate(filtering.spread(values)):
                b.store(half[row, column], value)

        corners = [top, left, top + size - 1, left + size - 1]
        with b.if_(inside(corners, x.shape[2:] * 2)), b.loop(size, "row") as row:
            across(row, lambda _: True)
        with b.else_(), b.loop(size, "row") as row:
            across(row, lambda each: inside(each, x.shape[2:]))
        with b.loop(size, "column") as column:
            for row_number, value in enumerate(filtering.spread([b.let(half[n, column]) for n in range(size)])):
                b.store(place(row_number * size + column, channel), value)


def _interpolate_patch(
    b: Builder,
    fused: Fused,
    filtering: Filtering,
    patch: Sequence[Expr],
    channel: Expr,
    product_at: Callable[[Expr], Expr],
) -> None:
    size, outputs = filtering.size, filtering.outputs
    top, left = patch[1] * outputs, patch[2] * outputs
    half = b.allocate("half", FLOAT32, [outputs, size])
    with b.loop(size, "column") as column:
        for row_number, value in enumerate(
            filtering.interpolate([b.let(product_at(n * size + column)) for n in range(size)])
        ):
            b.store(half[row_number, column], value)
    with b.loop(minimum(fused.shape[2] - top, outputs), "row") as row:
        results = [b.let(value) for value in filtering.interpolate([b.let(half[row, n]) for n in range(size)])]
        for offset, value in enumerate(results):
            with b.if_(left + offset < fused.shape[3]):
                fused.store(b, [patch[0], channel, top + row, left + offset], value)
