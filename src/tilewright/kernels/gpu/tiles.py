"""The tiles that a contraction may be cut into, and a model of the time that each takes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilewright.dtype import FLOAT32
from tilewright.kernels.gpu.matrix_cores import MatrixCores
from tilewright.kernels.gpu.staging import LANES, Multiplier
from tilewright.target import GpuTarget

_SPILLING = 10
"""How many times slower a kernel is taken to be if its registers may not suffice."""
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_FLOATS = Multiplier(FLOAT32)


@dataclass(frozen=True)
class Problem:
    """The typical sizes of a contraction."""

    batch: int
    rows: int
    columns: int
    depth: int
    multiplier: Multiplier = _FLOATS
    left_width: int = LANES
    """How many elements of the left operand one load brings."""
    right_width: int = LANES
    may_split: bool = True
    """Whether blocks may share a tile. Their partial sums would be dear if the result turned out much larger."""


@dataclass(frozen=True)
class Tile:
    """A block has `slices` groups of `down` by `across` threads. At each step, each group takes `slice_depth` terms.

    A thread holds `thread_rows` by `thread_vectors` vectors of sums. `splits` blocks share the depth of one tile.
    The fields may also be arrays, to weigh many tiles at once.
    """

    thread_rows: Any
    thread_vectors: Any
    down: Any
    across: Any
    slices: Any
    slice_depth: Any
    splits: Any = 1

    @property
    def threads(self) -> Any:
        return self.down * self.across * self.slices

    @property
    def rows(self) -> Any:
        return self.down * self.thread_rows

    @property
    def columns(self) -> Any:
        return self.across * self.thread_vectors * LANES

    @property
    def depth(self) -> Any:
        return self.slices * self.slice_depth

    @property
    def sums(self) -> Any:
        return self.thread_rows * self.thread_vectors * LANES

    def shared_elements(self, multiplier: Multiplier) -> Any:
        """The slices' sums meet in the memory that held the operands."""
        lines, length = (self.columns, self.depth) if multiplier.right_by_columns else (self.depth, self.columns)
        operands = self.rows * (self.depth + multiplier.vector) + lines * (length + multiplier.vector)
        return np.maximum(operands, (self.slices > 1) * self.threads * self.sums)

    @property
    def held(self) -> Any:
        """Elements that a thread holds on their way to shared memory."""
        return (self.rows + self.columns) * self.depth / self.threads

    @property
    def registers(self) -> Any:
        return self.sums + (self.thread_rows + 2 * self.thread_vectors) * LANES + 1.5 * self.held + 24


@dataclass(frozen=True)
class Core:
    """One multiprocessor, and the limits within which its kernels should stay."""

    most_threads: int = 256
    most_registers: int = 200
    most_shared_bytes: int = 48 << 10
    register_file: int = 64 << 10
    shared_bytes: int = 192 << 10
    warp: int = 32
    most_loads: int = 32
    """Of one thread at each step. Each keeps an address and a condition in registers."""


_FAMILIES = {
    # Past 64 registers a Mali core runs half the threads, and its "shared" memory is only its cache.
    "mali": Core(64, 64, 8 << 10, 32 << 10, 32 << 10, 16),
    "adreno": Core(128, 80, 16 << 10, 32 << 10, 32 << 10, 64),
    # 128 registers of 8 lanes, of which a kernel 16 lanes wide gets half.
    "intel_graphics": Core(128, 80, 16 << 10, 56 << 10, 64 << 10, 16),
}


def core_of(target: GpuTarget) -> Core:
    amd = Core(most_registers=168, most_shared_bytes=32 << 10, shared_bytes=64 << 10, warp=64, most_loads=8)
    core = _FAMILIES.get(target.family, amd if target.kind == "rocm" else Core())
    return replace(
        core,
        most_threads=min(core.most_threads, target.max_threads),
        most_shared_bytes=min(core.most_shared_bytes, target.max_shared_bytes),
    )


@functools.cache
def _fitting(core: Core, multiplier: Multiplier) -> Tile:
    twos, element_bytes = (1, 2, 4, 8, 16, 32), multiplier.dtype.bytes
    choices: tuple[ArrayLike, ...] = (range(1, 9), (1, 2), twos, twos, twos, (8, 16, 32))
    if isinstance(multiplier, MatrixCores):
        down, across, vectors = (np.array([1, 2, 4]) * least for least in multiplier.least)
        choices = (range(1, 9), vectors, down, across, (1,), (16, 32, 64))
    fields = np.stack(np.meshgrid(*choices, indexing="ij")).reshape(len(choices), -1)
    tile = Tile(*fields)
    fits = (
        (min(64, core.most_threads // 2) <= tile.threads)
        & (tile.threads <= core.most_threads)
        & (tile.registers * max(1, element_bytes // 4) <= core.most_registers)
        & (tile.shared_elements(multiplier) * element_bytes <= core.most_shared_bytes)
        & (tile.across >= 4)
    )
    return Tile(*fields[:, fits])


@dataclass(frozen=True)
class Costs:
    """In cycles of one multiprocessor, fitted to an H100's times through OpenCL."""

    product: float = 0.26
    """To issue one multiply-add for a warp."""
    load: float = 8.01
    """To issue one load from global memory, with its indices."""
    read: float = 2.2
    """For shared memory to serve one vector to each thread of a warp."""
    crowded_read: float = 1.27
    """More for that, if fewer than 16 threads side by side share their operands."""
    write: float = 5.74
    byte: float = 0.038
    """For the cache to deliver it."""
    alone: float = 1.32
    """For each instruction of a warp that has no other to cover its waits."""
    latency: float = 822.0
    barrier: float = 106.0
    overlap: float = 8.83
    """The order of the norm that combines the limits on a step: 1 would add them, and infinity take the worst."""
    start: float = 930.0
    store: float = 14.7
    meet: float = 6.18
    launch: float = 11600.0
    partial_byte: float = 0.0605


COSTS = Costs()


def cycles(problem: Problem, tile: Tile, core: Core, multiprocessors: int, costs: Costs = COSTS) -> Any:
    """A step takes as long as the slowest of issuing, shared memory, the cache and one warp's waits, or longer."""
    multiplier, element_bytes = problem.multiplier, problem.multiplier.dtype.bytes
    blocks = problem.batch * -(-problem.rows // tile.rows) * -(-problem.columns // tile.columns) * tile.splits
    steps = -(-problem.depth // (tile.depth * tile.splits))
    room = np.minimum(
        core.register_file // (tile.threads * tile.registers),
        core.shared_bytes // (tile.shared_elements(multiplier) * element_bytes),
    )
    queued = -(-blocks // multiprocessors)
    waves = np.ceil(queued / np.maximum(room, 1))
    together = queued / waves
    warps = together * np.ceil(tile.threads / core.warp)

    vectors = (tile.rows / problem.left_width + tile.columns / problem.right_width) * tile.depth
    loads, products = np.ceil(vectors / tile.threads), tile.slice_depth * tile.sums
    reads = tile.slice_depth * (tile.thread_rows / LANES + tile.thread_vectors)
    crowded = (tile.down == 1) | (tile.down * tile.across < 16)
    if isinstance(multiplier, MatrixCores):
        products = products * core.warp / multiplier.instruction.products_per_cycle / costs.product
        fragments = tile.thread_rows + tile.thread_vectors / multiplier.least[2]
        reads = tile.slice_depth / multiplier.depth * fragments * multiplier.run / multiplier.vector
    issue = (products + reads) * costs.product + loads * costs.load
    limits = (
        warps * issue,
        warps * (reads * (costs.read + crowded * costs.crowded_read) + loads * costs.write),
        together * tile.held * tile.threads * element_bytes * costs.byte,
        np.maximum(issue / costs.product * costs.alone, costs.latency),
    )
    step = sum(limit**costs.overlap for limit in limits) ** (1 / costs.overlap) + 2 * costs.barrier

    finish = warps * tile.sums / LANES * (costs.store / tile.slices + (tile.slices > 1) * costs.meet)
    partials = tile.splits * problem.batch * problem.rows * problem.columns * max(element_bytes, 4)
    second_launch = (tile.splits > 1) * (costs.launch + partials / multiprocessors * costs.partial_byte)
    total = waves * (costs.start + steps * step + finish) + second_launch
    return total * np.where(loads > core.most_loads, _SPILLING, 1)


def has_room(target: GpuTarget, multiplier: Multiplier) -> bool:
    """Whether any tile is within the target's limits."""
    return np.size(_fitting(core_of(target), multiplier).threads) > 0


def candidates(problem: Problem, target: GpuTarget, count: int = 1) -> list[Tile]:
    """The `count` tiles that should be fastest, best first."""
    core = core_of(target)
    splits = np.array(_SPLITS if problem.may_split else [1])
    every = replace(_fitting(core, problem.multiplier), splits=splits[:, None])
    times = cycles(problem, every, core, target.multiprocessors)
    best = np.argsort(times, axis=None, kind="stable")[:count]
    fields = [np.broadcast_to(field, times.shape).flat[best].tolist() for field in vars(every).values()]
    return [Tile(*each) for each in zip(*fields, strict=True)]
