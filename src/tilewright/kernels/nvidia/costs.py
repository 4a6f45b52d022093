"""Which tiles a product may use, and how long each would take."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.graph.nodes import typical
from tilewright.ir.shapes import ceil_div
from tilewright.kernels.nvidia.instructions import LINE
from tilewright.kernels.nvidia.products import Product
from tilewright.kernels.nvidia.tile import Tile, has_clusters
from tilewright.target import GpuTarget

# Rows, columns, warps down the rows, warps along the columns, teams, and blocks on a multiprocessor.
_STAGED = (
    (16, 32, 1, 1, 0, 4),
    (32, 32, 2, 1, 0, 4),
    (32, 64, 2, 2, 0, 2),
    (64, 32, 4, 1, 0, 2),
    (64, 64, 2, 2, 0, 2),
    (128, 32, 4, 1, 0, 3),
    (128, 64, 4, 1, 0, 2),
    (128, 128, 2, 2, 0, 2),
    (128, 128, 2, 4, 0, 1),
)
_SPECIALISED = (
    (64, 32, 4, 1, 1, 2),
    (64, 64, 4, 1, 1, 2),
    (64, 96, 4, 1, 1, 2),
    (64, 128, 4, 1, 1, 2),
    (128, 64, 4, 1, 1, 2),
    (128, 64, 8, 1, 1, 1),
    (128, 64, 4, 1, 2, 1),
    (64, 128, 4, 1, 2, 1),
    (128, 128, 8, 1, 1, 1),
    (128, 128, 4, 1, 2, 1),
    (128, 192, 8, 1, 1, 1),
    (128, 256, 8, 1, 1, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 8
_SPARE_BYTES = 2048
LEAST_BYTES = 64 << 10
"""Of shared memory, for there to be candidates."""


def candidates(problem: Product, target: GpuTarget) -> list[Tile]:
    """The quickest first."""
    return sorted(_tiles(problem, target), key=lambda tile: microseconds(problem, target, tile))


def _tile_count(problem: Product, rows: int, columns: int) -> int:
    return typical(problem.batch) * ceil_div(typical(problem.rows), rows) * ceil_div(typical(problem.columns), columns)


def _tiles(problem: Product, target: GpuTarget) -> Iterator[Tile]:
    steps = typical(problem.steps)
    shapes = _STAGED + _SPECIALISED * (target.arch == "sm_90a" and problem.dtype.bits == 16)
    for rows, columns, row_warps, column_warps, teams, resident in shapes:
        count = _tile_count(problem, rows, columns)
        for splits in _SPLITS:
            if splits > 1 and (teams > 1 or splits > steps // 2 or count * splits > 2 * target.multiprocessors):
                continue
            inbox = 4 * rows * columns + splits * row_warps * column_warps * 1024
            room = target.max_shared_bytes // resident - _SPARE_BYTES - inbox * (splits > 1 and has_clusters(target))
            fitting = room // ((rows + columns) * LINE)
            work = ceil_div(steps, splits) * (ceil_div(count * splits, target.multiprocessors) if teams else 1)
            stages = max(2, min(fitting, _MOST_STAGES, work + (not teams)))
            if stages <= fitting:
                yield Tile(rows, columns, row_warps, column_warps, stages, splits, teams, resident)


def microseconds(problem: Product, target: GpuTarget, tile: Tile) -> float:
    blocks = _tile_count(problem, tile.rows, tile.columns) * tile.splits
    steps, turns = ceil_div(typical(problem.steps), tile.splits), ceil_div(blocks, target.multiprocessors)
    multiply = tile.rows * tile.columns * 64 / (2048 if tile.teams else 1100)
    step = max(multiply, (tile.rows + tile.columns) * LINE / 45) + (20 if tile.teams else 120)
    finish = tile.rows * tile.columns / tile.splits / 8 / max(tile.teams, tile.resident)
    latency = 1100 * (tile.splits > 1) + 100 * tile.splits + 1500 * (tile.resident == 1)
    return (turns * (steps * step + finish + 100) + latency) / 1750
