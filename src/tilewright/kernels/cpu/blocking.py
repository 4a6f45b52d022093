"""Chooses a contraction's tile, and how its rows and columns are cut into tasks, from a model of the machine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.tile import Tile, tiles
from tilewright.matrix_instructions import MatrixInstruction

CYCLES_PER_LAUNCH = 2000
MOST_REPEATS = 2
"""How many tasks may each pack the same live weights."""
_MEMORY_BYTES_PER_CYCLE = 5
"""What one core can stream from main memory."""
_MOST_STREAMING_CORES = 6
_EXCHANGE_BYTES_PER_CYCLE = 8
_FAR_BYTES_PER_CYCLE = 32
"""From beyond a core's own caches, counting only the part of the wait that arithmetic doesn't hide."""
_CYCLES_PER_TILE = 25
_CYCLES_PER_RESULT = 1.5
_CYCLES_PER_TASK = 300
_TILES_CONSIDERED = 4
_MOST_WIDENINGS = 2
"""How many tiles may each widen the same 16-bit weights."""


@dataclass(frozen=True)
class LeftCosts:
    row_bytes: float
    """How much of the left operand each further row of a block reads."""
    halo_bytes: float = 0
    """What a block reads on top of that."""
    staging_cycles: float = 0
    """For each byte, if a task copies its block first."""


@dataclass(frozen=True)
class Problem:
    """`batch` products of `rows` by `depth` by `vectors` vectors, at typical sizes."""

    batch: int
    rows: int
    depth: int
    vectors: int
    lanes: int
    element_bytes: int
    left: LeftCosts
    packing_cycles: float = 0
    """For each vector of a right operand that must be packed at each run."""
    matrices: int = 0
    """How many right operands the batch has, if a launch of its own may pack them."""
    most_rows: int = 14
    rows_vary: bool = False
    dot: MatrixInstruction | None = None
    """The instruction of each step, unless that is the target's multiply-add."""
    narrow_bytes: int = 0
    """Of each weight, if they are stored in a narrower type than they are multiplied in."""


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    block_tiles: int
    """The most tiles of rows that one task takes."""
    column_splits: int
    rows_inside: bool
    """Whether a task takes each panel of columns through all its rows, or each tile of rows through all its panels."""
    columns_first: bool
    """Whether neighbouring tasks, and so each thread's, share columns rather than rows."""
    cycles: float


def candidates(problem: Problem, machine: Machine) -> list[Blocking]:
    """Best first."""
    options = tiles(machine.target, problem.rows, problem.vectors, problem.lanes, problem.most_rows, problem.dot)
    best = sorted(options, key=lambda tile: _arithmetic(problem, tile, machine))[:_TILES_CONSIDERED]
    return ranked(problem, best, machine)


def ranked(problem: Problem, options: Iterable[Tile], machine: Machine) -> list[Blocking]:
    """The blockings of these tiles, best first."""
    return sorted((found for tile in options for found in _blockings(problem, tile, machine)), key=lambda b: b.cycles)


def packs_first(problem: Problem, tile: Tile, block_tiles: int) -> bool:
    """Whether a launch of its own packs a live right operand, since many tasks would each pack the same panels."""
    row_splits = math.ceil(math.ceil(problem.rows / tile.rows) / block_tiles)
    return problem.matrices > 0 and problem.batch * row_splits > MOST_REPEATS * problem.matrices


def widens_once(problem: Problem, block_tiles: int) -> bool:
    """Whether a task keeps a widened copy of each panel, since widening takes the units that multiply."""
    return problem.narrow_bytes > 0 and block_tiles > _MOST_WIDENINGS


def tile_cycles(tile: Tile, depth: int, machine: Machine, dot: MatrixInstruction | None = None) -> float:
    summing = depth * tile.cycles(machine.target, dot)
    return summing + tile.rows * tile.vectors * _CYCLES_PER_RESULT + _CYCLES_PER_TILE


def _arithmetic(problem: Problem, tile: Tile, machine: Machine) -> float:
    count = math.ceil(problem.rows / tile.rows) * math.ceil(problem.vectors / tile.vectors)
    return count * tile_cycles(tile, problem.depth, machine, problem.dot)


def splits(count: int, threads: int) -> list[int]:
    """Numbers of parts that are worth trying for `count` pieces."""
    wanted = {n * m for n in (1, 3, threads) for m in (2**power for power in range(count.bit_length()))}
    return sorted(n for n in wanted | {count} if n <= count)


def parallel_cycles(tasks: int, mean: float, longest: float, threads: int) -> float:
    """How long tasks take on all threads. The fewer each has, the more one slow thread costs."""
    if threads == 1:
        return tasks * mean
    return (math.ceil(tasks / threads) - 1) * mean + longest * 1.04


def task_cycles(compute: float, far_bytes: float) -> float:
    return compute + far_bytes / _FAR_BYTES_PER_CYCLE + _CYCLES_PER_TASK


def with_weights(cycles: float, weight_bytes: int, row_splits: int, column_ways: float, threads: int) -> float:
    """Adds the wait for weights from main memory, which only a thread's first pass over its share can overlap."""
    first_pass = cycles / max(1, row_splits * column_ways / threads)
    fetch = weight_bytes / _MEMORY_BYTES_PER_CYCLE / min(column_ways, _MOST_STREAMING_CORES)
    return cycles - first_pass + (first_pass**3 + fetch**3) ** (1 / 3)


def launch_cycles(compute: float, written_bytes: float, threads: int) -> float:
    """For a launch that prepares live weights, and writes them where other cores will read them."""
    return (compute + written_bytes / _EXCHANGE_BYTES_PER_CYCLE) / threads + CYCLES_PER_LAUNCH


def exchange_cycles(left_bytes: float, result_bytes: float, column_ways: float, threads: int) -> float:
    """Other layers share their work by rows. What threads that share it by columns read and write changes cores."""
    return (left_bytes * column_ways + result_bytes) * (1 - 1 / column_ways) / threads / _EXCHANGE_BYTES_PER_CYCLE


def _blockings(problem: Problem, tile: Tile, machine: Machine) -> Iterator[Blocking]:
    row_tiles, panels = math.ceil(problem.rows / tile.rows), math.ceil(problem.vectors / tile.vectors)
    panel_bytes = problem.depth * tile.columns * problem.element_bytes
    weight_bytes = panels * problem.depth * tile.columns * (problem.narrow_bytes or problem.element_bytes)
    each = tile_cycles(tile, problem.depth, machine, problem.dot)
    left_bytes = problem.batch * problem.rows * problem.left.row_bytes
    result_bytes = problem.batch * problem.rows * problem.vectors * problem.lanes * problem.element_bytes
    # If the result is far away, writing whole rows as one stream is worth reading the weights from the second cache.
    is_far = result_bytes > machine.target.l2_bytes * machine.threads / 2
    few_weights = machine.target.l2_bytes / 8 if is_far else machine.target.l1_bytes * 0.6
    room = machine.target.l2_bytes * 0.6

    packing = problem.depth * tile.vectors * problem.packing_cycles

    def task(block_tiles: float, block_panels: float, rows_inside: bool, packs: bool) -> float:
        left = block_tiles * tile.rows * problem.left.row_bytes + problem.left.halo_bytes
        right = block_panels * panel_bytes
        traffic = left * (block_panels if rows_inside and left + min(2 * panel_bytes, room / 2) > room else 1) + right
        # A panel, its source and the next one's should all stay in the core's own cache.
        traffic += 2 * right * (packs and 2 * panel_bytes > room)
        copies = left * problem.left.staging_cycles + block_panels * packing * packs
        return task_cycles(block_tiles * block_panels * each + copies, traffic)

    for column_splits in splits(panels, machine.threads):
        # There may be far fewer rows than are typical, so the columns alone must be able to keep the threads busy.
        if problem.rows_vary and problem.batch * column_splits < min(machine.threads, panels // 4):
            continue
        block_panels = math.ceil(panels / column_splits)
        for row_splits in splits(row_tiles, machine.threads):
            block_tiles = math.ceil(row_tiles / row_splits)
            is_packed_first = packs_first(problem, tile, block_tiles)
            packs = problem.packing_cycles > 0 and not is_packed_first
            rows_inside = packs or widens_once(problem, block_tiles) or block_panels * panel_bytes > few_weights
            cycles = parallel_cycles(
                problem.batch * row_splits * column_splits,
                task(row_tiles / row_splits, panels / column_splits, rows_inside, packs),
                task(block_tiles, block_panels, rows_inside, packs),
                machine.threads,
            )
            row_tasks, threads = problem.batch * row_splits, machine.threads
            orders = {False: max(1, min(threads / row_tasks, column_splits)), True: min(threads, column_splits)}
            if threads == 1 or column_splits == 1:
                del orders[True]  # it would make no difference
            for columns_first, column_ways in orders.items():
                total = with_weights(cycles, weight_bytes, row_tasks, column_ways, threads)
                total += exchange_cycles(left_bytes, result_bytes, column_ways, threads)
                if is_packed_first:
                    total += launch_cycles(
                        problem.matrices * panels * packing, problem.matrices * panels * panel_bytes, threads
                    )
                yield Blocking(tile, block_tiles, column_splits, rows_inside, columns_first, total)
