"""How much of a layer a block takes, and how much of that is on its way at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir.shapes import ceil_div
from tilewright.kernels.nvidia.instructions import CHUNK, WARP
from tilewright.kernels.nvidia.streamed.layer import Layer
from tilewright.ops.packed import PANEL, UNIT
from tilewright.target import GpuTarget

ROWS = (1, 16, 64)
"""Of a tile. Each has a kernel, and a run launches the first that holds its rows, or else the last."""
FRAGMENT_ROWS = 8
_TYPICAL_PROMPT = 256
_MOST_STAGES, _REGISTERS = 8, 1 << 16
_MOST_PANELS = {1: (7, 8), 16: (4, 8), 64: (2, 4)}
"""By the rows of a tile: for a warp, and times its units. More would not fit the registers."""
_SYSTEM_BYTES = 1024
"""Of shared memory, which the GPU takes for each block."""
_SHORTEST_RUN = 512
"""Bytes of one row of 16-bit weights in a step. Shorter runs waste the pages of the memory."""
_BYTES_UNDER_WAY = 36 << 10
"""Enough for a block to keep the memory busy. More would only queue up ahead of the loads of the kernel before."""
_SMALL_SHARE = 96 << 10
"""A layer with fewer bytes for each multiprocessor is bound by latency."""

# An H100's bytes in a cycle for each multiprocessor, and its latencies in cycles.
_MEMORY_RATE, _CACHE_RATE = 13, 26
_MEMORY_LATENCY, _STEP_LATENCY, _BLOCK_LATENCY = 1200, 100, 2000
_SPREAD = 0.15
"""Some multiprocessors read so much more slowly than others. The last wave of blocks waits for them."""
_MULTIPLY_CYCLES = 7


@dataclass(frozen=True)
class Budget:
    """What a layer's kernels may take of a multiprocessor."""

    shared_kib: int
    warps: int


def budgets(layer: Layer) -> list[Budget]:
    """The best first. Packed weights take long to decode, and leave room for the next ones to load meanwhile."""
    kibibytes = (140, 226, 113) if layer.form else (226, 140, 113)
    return [Budget(kib, warps) for kib in kibibytes for warps in (16, 32)]


@dataclass(frozen=True)
class Tile:
    """A warp takes so many `panels` of 16 columns, and in each step so many `units` of the depth."""

    rows: int
    panels: int
    units: int
    column_warps: int
    depth_warps: int
    stages: int = 2
    resident: int = 1
    """Blocks that share a multiprocessor."""
    least_bytes: int = 0
    """Of shared memory, even if they are not needed."""

    @property
    def threads(self) -> int:
        return self.column_warps * self.depth_warps * WARP

    @property
    def columns(self) -> int:
        return self.column_warps * self.panels * PANEL

    @property
    def depth(self) -> int:
        """Of a step."""
        return self.depth_warps * self.units * UNIT

    @property
    def fragments(self) -> int:
        return ceil_div(self.rows, FRAGMENT_ROWS)

    @property
    def blocks_by_registers(self) -> int:
        """How many must fit on a multiprocessor: as many again for the next kernel, unless registers would spill."""
        needed = 255 if self.rows == ROWS[-1] else 64 if self.rows == 1 and self.panels <= 2 else 128
        return max(1, min(2 * self.resident, _REGISTERS // (needed * self.threads)))

    @property
    def sum_pitch(self) -> int:
        return self.columns + 4

    def weight_bytes(self, layer: Layer) -> int:
        """Of a stage. A spare chunk in each row of 16-bit weights puts the rows into different banks."""
        return self.columns // PANEL * layer.panel_bytes(self.depth) + (0 if layer.form else self.columns * CHUNK)

    def activation_pitch(self, layer: Layer) -> int:
        """In elements. Against packed weights, four lanes read two chunks of a row."""
        return self.depth + (2 if layer.form else 1) * CHUNK // layer.dtype.bytes

    def stage_bytes(self, layer: Layer) -> int:
        return self.weight_bytes(layer) + self.rows * self.activation_pitch(layer) * layer.dtype.bytes

    def stages_under_way(self, layer: Layer) -> int:
        """While the kernel before still runs. Weights that fit are best fetched at once."""
        fits = ceil_div(layer.depth, self.depth) < self.stages
        return self.stages if fits else max(1, _BYTES_UNDER_WAY // self.weight_bytes(layer))

    @property
    def sum_bytes(self) -> int:
        """The warps' sums, and their totals. They take the place of the stages."""
        return (self.depth_warps + 1) * self.rows * self.sum_pitch * 4


def choose_tile(layer: Layer, rows: int, target: GpuTarget, budget: Budget, *, is_paired: bool, reserved: int) -> Tile:
    """`reserved` bytes of a block's shared memory are taken."""
    shared_bytes = min(budget.shared_kib << 10, target.max_shared_bytes)
    if rows == ROWS[-1]:  # bound by arithmetic, so the next kernel has no need to start early
        shared_bytes = min(2 * shared_bytes, target.max_shared_bytes)
    tiles = list(_tiles(layer, rows, target, is_paired))
    if rows == 1 and _share(layer, target) < _SMALL_SHARE:
        tiles = [tile for tile in tiles if tile.columns == (2 if is_paired else 1) * PANEL]
    ranked = []
    for tile in tiles:
        row_tiles = ceil_div(_TYPICAL_PROMPT, rows) if rows == ROWS[-1] else 1
        turns = ceil_div(row_tiles * ceil_div(layer.columns, tile.columns), target.multiprocessors)
        # A kernel that starts early would put two blocks where there is room, and none on other multiprocessors.
        least_bytes = target.max_shared_bytes // 2 + _SYSTEM_BYTES - reserved if turns == 1 else 0
        for resident in range(1, min(turns, budget.warps * WARP // tile.threads) + 1):
            room = shared_bytes // resident - reserved - _SYSTEM_BYTES
            stages = min(room // tile.stage_bytes(layer), ceil_div(layer.depth, tile.depth) + 1, _MOST_STAGES)
            if stages >= 2 and tile.sum_bytes <= room:
                staged = replace(tile, stages=stages, resident=resident, least_bytes=least_bytes)
                ranked.append((_cycles(layer, staged, turns, target), staged))
    return min(ranked, key=lambda pair: pair[0])[1]


def _share(layer: Layer, target: GpuTarget) -> float:
    """The bytes of weights for each multiprocessor."""
    return ceil_div(layer.columns, PANEL) * layer.panel_bytes(layer.depth) / target.multiprocessors


def _tiles(layer: Layer, rows: int, target: GpuTarget, is_paired: bool) -> Iterator[Tile]:
    most_panels, most_units = _MOST_PANELS[rows]
    shortest = _SHORTEST_RUN if rows == 1 else _SHORTEST_RUN // 2
    for sizes in itertools.product((1, 2, 3, 4, 7), (1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8, 16)):
        tile = Tile(rows, *sizes)
        most_threads = min(target.max_threads, 256 if rows == ROWS[-1] else 512)
        if not 4 * WARP <= tile.threads <= most_threads or (is_paired and tile.columns % (2 * PANEL)):
            continue
        if tile.panels > most_panels or tile.panels * tile.units > most_units:
            continue
        if tile.depth % layer.form.group == 0 if layer.form else tile.depth * layer.dtype.bytes >= shortest:
            yield tile


def _cycles(layer: Layer, tile: Tile, turns: int, target: GpuTarget) -> float:
    """Each multiprocessor runs `turns` blocks."""
    steps, waves = ceil_div(layer.depth, tile.depth), ceil_div(turns, tile.resident)
    warps = tile.resident * tile.threads // WARP
    decoding = (36 if layer.form.factors else 18) if layer.form else 2
    for_a_fragment = tile.panels * (2 * _MULTIPLY_CYCLES if tile.rows > 1 else 4) + 6
    copying = tile.stage_bytes(layer) / CHUNK / tile.threads * 4
    issued = tile.units * (tile.panels * decoding + tile.fragments * for_a_fragment) + copying + 16
    limits = (
        _share(layer, target) * (1 if layer.form else 1 + _SPREAD / waves) / _MEMORY_RATE,
        turns * steps * tile.stage_bytes(layer) / _CACHE_RATE,
        waves * steps * (_MEMORY_LATENCY + tile.stage_bytes(layer) / _CACHE_RATE) / (tile.stages - 1),
        waves * steps * (issued * max(warps / 4, 2) + _STEP_LATENCY),
    )
    # While only the memory is busy, one block's start hides behind the loads of the others.
    starts = turns if layer.form else waves / tile.resident
    return float(max(limits) + sum(limits) / 4 + starts * _BLOCK_LATENCY)
