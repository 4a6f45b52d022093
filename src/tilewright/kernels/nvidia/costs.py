"""Which tiles a product may use, and how long each would take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Load, Var
from tilewright.ir.expr import Call
from tilewright.ir.shapes import ceil_div
from tilewright.ir.traverse import block_nodes
from tilewright.kernels.nvidia.chunks import ChunkedGemm
from tilewright.kernels.nvidia.instructions import LINE, WARP_GROUP, find_multiply
from tilewright.kernels.nvidia.slabs import slab_bytes
from tilewright.kernels.nvidia.tile import Tile, blocks_of, has_clusters, right_in_place
from tilewright.target import GpuTarget

# Rows, columns, warps down the rows, warps along the columns, teams, and blocks on a multiprocessor.
_STAGED = (
    (16, 32, 1, 1, 0, 4),
    (32, 32, 2, 1, 0, 4),
    (32, 64, 2, 2, 0, 2),
    (64, 32, 4, 1, 0, 2),
    (64, 64, 2, 2, 0, 2),
)
_LARGE_STAGED = (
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
# These fill the multiprocessors where the others would leave many idle in the last turn, so they are never split.
_FILLING = (
    (128, 160, 8, 1, 1, 1),
    (192, 128, 12, 1, 1, 1),
    (192, 192, 12, 1, 1, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8)
_ENOUGH_STAGES, _MOST_STAGES = 4, 8
_FEWEST_SHARED_STEPS = 64
_SPARE_BYTES = 2048
LEAST_BYTES = 64 << 10
"""Of shared memory, for there to be candidates."""


@dataclass(frozen=True)
class Rates:
    """In cycles, or in bytes for each cycle of one multiprocessor.

    They were fitted to timings on an H100, to rank tiles: one rate may stand in for another.
    """

    shared_bytes: float = 109
    cache_bytes: float = 71
    memory_bytes: float = 11.2
    cache_latency: float = 686
    warp_step: float = 72
    group_step: float = 227
    chunk: float = 7.25
    """For a thread to start one copy."""
    tile: float = 989
    cell: float = 6.24
    """For a warp to finish one cell, and more for each tensor that it moves, and for a costly function."""
    cell_stream: float = 5.89
    cell_function: float = 57
    refetch: float = 1200
    launch: float = 1160
    group_launch: float = 77.9
    lone_launch: float = 535
    """A block that fills its multiprocessor can't start early."""
    split: float = 141
    each_split: float = 117
    sent_cell: float = 185


RATES = Rates()


@dataclass(frozen=True)
class Work:
    """What a product's time depends on, at its typical size."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    steps: int
    reads: float
    streams: int
    """The tensors of the result's size that the epilogue reads or writes."""
    has_function: bool
    has_totals: bool
    """Whether the sum is so long that it is taken in blocks."""

    @staticmethod
    def of(problem: ChunkedGemm) -> Work:
        draft, row = Builder(), Var("row")
        problem.store(draft, Var("batch"), row, Var("column"), Var("total", problem.sums_dtype, is_data=True))
        parts = list(block_nodes(draft.block()))
        streams = 1 + sum(isinstance(part, Load) and row in part.free_vars for part in parts)
        batch, rows, columns, steps = map(typical, (problem.batch, problem.rows, problem.columns, problem.steps))
        has_function = any(isinstance(part, Call) for part in parts)
        has_totals = blocks_of(problem.dtype).are_needed(problem.sums_dtype, problem.steps)
        rows, steps = max(rows, 1), max(steps, 1)
        return Work(problem.dtype, batch, rows, columns, steps, problem.left.reads, streams, has_function, has_totals)

    def tiles(self, rows: int, columns: int) -> int:
        return max(1, self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns))


def candidates(problem: ChunkedGemm, target: GpuTarget) -> list[Tile]:
    """The quickest first."""
    has_groups = find_multiply(target, problem.dtype, WARP_GROUP) is not None and isinstance(problem.steps, int)
    work, shapes = Work.of(problem), _STAGED + (_SPECIALISED + _FILLING if has_groups else _LARGE_STAGED)
    tiles = [tile for shape in shapes for tile in _variants(problem, work, target, shape)]

    def time(tile: Tile) -> float:
        is_packed = not problem.gemm.right.operand.is_constant and right_in_place(problem, tile) is None
        return cycles(work, target, tile) + (_packing_cycles(work, target) if is_packed else 0)

    return sorted(tiles, key=time)


def _packing_cycles(work: Work, target: GpuTarget, rates: Rates = RATES) -> float:
    moved = 2 * work.batch * work.columns * work.steps * LINE
    return 2 * rates.launch + moved / rates.memory_bytes / target.multiprocessors


def _variants(
    problem: ChunkedGemm, work: Work, target: GpuTarget, shape: tuple[int, int, int, int, int, int]
) -> Iterator[Tile]:
    """For each way to split the depth, with as many stages as fit and are of use."""
    tile = Tile(*shape[:4], 2, 1, *shape[4:], boxed=shape[4] > 0 and problem.left.pitched is not None)
    if work.has_totals and shape not in _STAGED and tile.spare_registers(has_totals=True) < 0:
        return
    count, stage_bytes = work.tiles(tile.rows, tile.columns), (tile.rows + tile.columns) * LINE
    for splits in (1,) if shape in _FILLING else _SPLITS:
        if splits > 1 and (tile.teams > 1 or splits > work.steps // 2 or count * splits > 2 * target.multiprocessors):
            continue
        inbox = 4 * tile.rows * tile.columns + splits * tile.warps * 1024 if splits > 1 and has_clusters(target) else 0
        room = target.max_shared_bytes // tile.resident - _SPARE_BYTES - inbox
        steps, turns = ceil_div(work.steps, splits), ceil_div(count * splits, target.multiprocessors)
        useful = steps * turns if tile.teams else steps + 1
        if room // stage_bytes >= 2:
            staged = replace(tile, stages=max(2, min(room // stage_bytes, useful, _MOST_STAGES)), splits=splits)
            if tile.teams and splits == 1:
                staged = _with_slabs(problem, staged, room, turns)
                if _can_share(work, target, staged):
                    yield replace(staged, sharing=2)
            yield staged


def _with_slabs(problem: ChunkedGemm, tile: Tile, room: int, turns: int) -> Tile:
    """They pay if the next tile can overlap the stores, or if a thread's columns aren't neighbours."""
    if problem.outlet is None or (turns == 1 and right_in_place(problem, tile) is None):
        return tile
    whole, each = tile.panels * tile.fragments, tile.warps * tile.teams * slab_bytes(problem.outlet)
    stage_bytes = (tile.rows + tile.columns) * LINE
    stages = min(tile.stages, max(_ENOUGH_STAGES, (room - whole * each) // stage_bytes))
    fitting = (room - stages * stage_bytes) // each
    if fitting < min(2, whole):
        return tile
    return replace(tile, stages=stages, slabs=ceil_div(whole, ceil_div(whole, fitting)))


def _can_share(work: Work, target: GpuTarget, tile: Tile) -> bool:
    """It saves little but power, so only a long product does it, and only if pairs of tiles need no further turn."""
    alone, paired = work.tiles(tile.rows, tile.columns), work.tiles(2 * tile.rows, tile.columns)
    turns = ceil_div(alone, target.multiprocessors)
    is_long = tile.boxed and tile.resident == 1 and turns * work.steps >= _FEWEST_SHARED_STEPS
    return is_long and ceil_div(paired, max(target.multiprocessors // 2, 1)) == turns and target.multiprocessors > 1


def _longest(*times: float, sharpness: float = 4) -> float:
    """Of work that overlaps, though never perfectly."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def cycles(work: Work, target: GpuTarget, tile: Tile, rates: Rates = RATES) -> float:
    steps = ceil_div(work.steps, tile.splits)
    # A cluster must fit within one part of the chip, which leaves some multiprocessors over.
    usable = target.multiprocessors - target.multiprocessors // 11 * (tile.splits > 2 and has_clusters(target))
    turns = ceil_div(work.tiles(tile.rows, tile.columns) * tile.splits, usable)
    together = min(turns, tile.resident)

    # One step of one tile: what the multiprocessor's units need for it, and what one block must wait.
    products = tile.rows * tile.columns * LINE // work.dtype.bytes
    multiply = products / tile.instruction(target, work.dtype).products_per_cycle
    if tile.teams:
        read = tile.rows // 64 * (64 * tile.column_warps + tile.columns)
        wait = rates.group_step + (0 if tile.boxed else tile.rows / 16 * rates.chunk)
    else:
        multiply *= max(1, 4 / (tile.warps * together))
        read = tile.rows * tile.column_warps + tile.columns * tile.row_warps
        wait = rates.warp_step + (tile.rows + tile.columns) * 8 / tile.threads * rates.chunk + multiply
    shared = (read + tile.rows + tile.columns) * LINE / rates.shared_bytes
    fetch = (min(tile.rows, work.rows) + tile.columns) * LINE / rates.cache_bytes
    refill = rates.cache_latency / (tile.stages - (1.5 if tile.teams else 1)) if steps * turns > tile.stages else 0
    summing = turns * steps * _longest(multiply, shared, fetch, wait / together, refill / together)

    cells = tile.sums / 8
    cell = rates.cell + work.streams * rates.cell_stream + work.has_function * rates.cell_function
    finish = rates.tile + cells * cell * max(1, tile.warps / 4) ** 0.5 / tile.splits
    overlapped = max(together, min(turns, tile.teams)) > 1
    busy = _longest(summing, (turns - 1) * finish, sharpness=3 if overlapped else 1) + finish

    # A residual that doesn't fit the spare registers is fetched in several goes, each of which waits for memory.
    goes = (work.streams - 1) * tile.sums / 2 / tile.splits / max(tile.spare_registers(work.has_totals), 8)
    stalls = turns * rates.refetch * max(0, goes - 1)
    results = work.rows * work.columns * work.streams * 2
    moved = work.batch * ((work.rows / work.reads + work.columns) * work.steps * LINE + results)
    launch = rates.launch + rates.group_launch * bool(tile.teams) + rates.lone_launch * (tile.resident == 1)
    if tile.splits > 1:
        launch += rates.split + tile.splits * rates.each_split + cells * rates.sent_cell
        launch += 0 if has_clusters(target) else rates.launch
    return launch + stalls + _longest(busy, moved / rates.memory_bytes / target.multiprocessors)
