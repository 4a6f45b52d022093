"""Whether Winograd's method applies to a convolution, and what each way of running it would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import Node, typical
from tilewright.ir import Dim
from tilewright.ir.shapes import ceil_div, is_static, product
from tilewright.kernels.cpu import blocking
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.packing import LiveColumns
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.cpu.winograd import toom_cook
from tilewright.kernels.cpu.winograd.toom_cook import Filtering
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Rearranged
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.rules import accumulator

_OUTPUTS = (2, 4)
# Cycles for one vector of channels at one point of a patch.
_SPREAD_CYCLES = 3.5
_INTERPOLATE_CYCLES = 3.0
_TRANSFORM_CYCLES = 4.0
"""For one vector of live filters, at one point."""
_COPY_CYCLES = 1.5
"""For each element of a folded input."""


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


def arithmetic_of(conv: Node, machine: Machine) -> Arithmetic:
    if conv.op is ops.bounded_conv and machine.target.short_product:
        return Arithmetic.by(machine.target.short_product)
    return Arithmetic.plain(accumulator(conv.output.dtype))


def applies(conv: Node, machine: Machine) -> bool:
    arithmetic = arithmetic_of(conv, machine)
    w, window = conv.operands[1], conv.attrs["window"]
    plain = all(slide.stride == 1 and slide.dilation == 1 and slide.size == window[0].size for slide in window)
    dense = len(window) <= 2 and conv.attrs.get("groups", 1) == 1 and is_static(w.shape)
    has_types = arithmetic.sums is FLOAT32 or arithmetic.terms == 2
    wide = min(map(typical, w.shape[:2])) >= machine.lanes(FLOAT32)
    return plain and dense and has_types and wide and any(toom_cook.supported(n, window[0].size) for n in _OUTPUTS)


def candidates(fused: Fused, machine: Machine) -> list[Choice]:
    """Best first; none if the method doesn't apply."""
    if not applies(fused.anchor, machine):
        return []
    window = fused.attrs["window"]
    filterings = [Filtering(n, window[0].size) for n in _OUTPUTS if toom_cook.supported(n, window[0].size)]
    return sorted((c for f in filterings for c in _choices(fused, machine, f)), key=lambda choice: choice.cycles)


def transforms_first(choice: Choice, row_tiles: int) -> bool:
    """Whether a launch of its own transforms live filters, since many tasks would each transform the same."""
    return math.ceil(row_tiles / choice.block_tiles) > blocking.MOST_REPEATS


def patch_grid(fused: Fused, filtering: Filtering) -> list[Dim]:
    return [fused.shape[0], *(ceil_div(extent, filtering.outputs) for extent in fused.shape[2:])]


def _choices(fused: Fused, machine: Machine, filtering: Filtering) -> Iterator[Choice]:
    arithmetic, (columns, channels) = arithmetic_of(fused.anchor, machine), map(typical, fused.operands[1].shape[:2])
    channels, dot = channels // arithmetic.terms, arithmetic.instruction  # from here on, a channel is a word
    lanes, threads = machine.lanes(FLOAT32), machine.threads
    patches, vectors = max(1, typical(product(patch_grid(fused, filtering)))), math.ceil(columns / lanes)

    x, w = fused.operands
    copying = typical(product(x.shape)) * _COPY_CYCLES / threads if isinstance(x, Rearranged) else 0
    if not w.is_constant:
        count = typical(product(w.shape))
        packing = count / lanes * LiveColumns(w, lanes).cycles
        copying += blocking.with_weights(
            blocking.launch_cycles(packing, count * 4, threads), count * 4, 1, threads, threads
        )

    def counts(tile: Tile) -> tuple[int, int]:
        return math.ceil(patches / tile.rows), math.ceil(vectors / tile.vectors)

    tiles = micro.tiles(machine.target, patches, vectors, lanes, dot=dot)
    tiles.sort(key=lambda tile: math.prod(counts(tile)) * blocking.tile_cycles(tile, channels, machine, dot))
    for tile in tiles[:3]:
        row_tiles, panels = counts(tile)
        options = itertools.product(blocking.splits(row_tiles, threads), blocking.splits(panels, threads), (1, 2, 4, 8))
        for row_splits, column_splits, group in options:
            if panels % group == 0 and column_splits <= panels // group:
                choice = Choice(
                    filtering, tile, math.ceil(row_tiles / row_splits), column_splits, group, column_splits > 2
                )
                cycles = _cycles(
                    choice, machine, len(fused.shape) - 2, channels, row_tiles, panels, dot, is_live=not w.is_constant
                )
                yield replace(choice, cycles=cycles + copying)


def _cycles(
    choice: Choice,
    machine: Machine,
    rank: int,
    channels: int,
    row_tiles: int,
    panels: int,
    dot: MatrixInstruction | None,
    *,
    is_live: bool,
) -> float:
    tile, points, group = choice.tile, choice.filtering.size**rank, choice.group_panels
    row_splits, groups, room = math.ceil(row_tiles / choice.block_tiles), panels // group, machine.target.l2_bytes * 0.6
    spread = points * tile.rows * math.ceil(channels / tile.lanes) * _SPREAD_CYCLES
    each = points * (
        blocking.tile_cycles(tile, channels, machine, dot) + tile.rows * tile.vectors * _INTERPOLATE_CYCLES
    )
    group_bytes = points * channels * group * tile.columns * 4
    transform = points * channels * group * tile.vectors * _TRANSFORM_CYCLES
    tasks_transform = is_live and not transforms_first(choice, row_tiles)

    def task(tiles: float, task_groups: float) -> float:
        spread_bytes, products_bytes = (points * tiles * tile.rows * n * 4 for n in (channels, group * tile.columns))
        products_bytes += 2 * group_bytes / choice.filtering.size * tasks_transform
        passes = choice.shares_patches + (spread_bytes + products_bytes > room) * (1 + task_groups)
        spilled = 2 * products_bytes * task_groups * (products_bytes > (room if group == 1 else room / 2))
        compute = tiles * (task_groups * group * each + spread * (not choice.shares_patches))
        compute += task_groups * transform * tasks_transform
        return blocking.task_cycles(compute, passes * spread_bytes + task_groups * group_bytes + spilled)

    mean = task(row_tiles / row_splits, groups / choice.column_splits)
    longest = task(choice.block_tiles, math.ceil(groups / choice.column_splits))
    cycles = blocking.parallel_cycles(row_splits * choice.column_splits, mean, longest, machine.threads)
    column_ways, image_bytes = (
        min(machine.threads, choice.column_splits),
        row_tiles * tile.rows * choice.filtering.outputs**rank * 4,
    )
    if not is_live:
        cycles = blocking.with_weights(cycles, groups * group_bytes, row_splits, column_ways, machine.threads)
    elif not tasks_transform:
        cycles += blocking.launch_cycles(groups * transform, groups * group_bytes, machine.threads)
    cycles += blocking.exchange_cycles(
        image_bytes * channels, image_bytes * panels * tile.columns, column_ways, machine.threads
    )
    return cycles + choice.shares_patches * (row_tiles * spread / machine.threads + blocking.CYCLES_PER_LAUNCH)
