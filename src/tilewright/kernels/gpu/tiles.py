"""The tiles that a contraction may be cut into, and a model of the time that each takes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.kernels.gpu.staging import LANES
from tilewright.target import GpuTarget


@dataclass(frozen=True)
class Problem:
    """The typical sizes of a contraction."""

    batch: int
    rows: int
    columns: int
    depth: int
    element_bytes: int = 4
    left_width: int = LANES
    """How many elements of the left operand one load brings."""
    right_width: int = LANES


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
    stages: Any
    """With two copies of the operands in shared memory, a step needs only one barrier."""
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

    @property
    def stage_elements(self) -> Any:
        return self.rows * (self.depth + LANES) + self.depth * (self.columns + LANES)

    @property
    def shared_elements(self) -> Any:
        """The slices' sums meet in the memory that held the operands."""
        return np.maximum(self.stages * self.stage_elements, (self.slices > 1) * self.threads * self.sums)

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
    most_registers: int = 168
    most_shared_bytes: int = 48 << 10
    register_file: int = 64 << 10
    shared_bytes: int = 192 << 10
    warp: int = 32


_FAMILIES = {
    # Past 64 registers a Mali core runs half the threads, and its "shared" memory is only its cache.
    "mali": Core(64, 64, 8 << 10, 32 << 10, 32 << 10, 16),
    "adreno": Core(128, 80, 16 << 10, 32 << 10, 32 << 10, 64),
    # 128 registers of 8 lanes, of which a kernel 16 lanes wide gets half.
    "intel_graphics": Core(128, 80, 16 << 10, 56 << 10, 64 << 10, 16),
}


def core_of(target: GpuTarget) -> Core:
    amd = Core(most_shared_bytes=32 << 10, shared_bytes=64 << 10, warp=64)
    core = _FAMILIES.get(target.family, amd if target.kind == "rocm" else Core())
    return replace(
        core,
        most_threads=min(core.most_threads, target.max_threads),
        most_shared_bytes=min(core.most_shared_bytes, target.max_shared_bytes),
    )


@functools.cache
def _fitting(core: Core, element_bytes: int) -> Tile:
    twos = (1, 2, 4, 8, 16, 32)
    choices = (range(1, 9), (1, 2), twos, twos, twos, (8, 16, 32), (1, 2))
    fields = np.stack(np.meshgrid(*choices, indexing="ij")).reshape(len(choices), -1)
    tile = Tile(*fields)
    fits = (
        (min(64, core.most_threads // 2) <= tile.threads)
        & (tile.threads <= core.most_threads)
        & (tile.registers * max(1, element_bytes // 4) <= core.most_registers)
        & (tile.shared_elements * element_bytes <= core.most_shared_bytes)
        & (tile.across >= min(4, core.most_threads))
    )
    return Tile(*fields[:, fits])


COST = dict(
    latency=700.0,
    barrier=60.0,
    load=14.0,
    lds=2.0,
    sts=8.0,
    l2=40.0,
    alone=1.6,
    blend=0.3,
    start=1500.0,
    store=30.0,
    launch=5000.0,
    partial=16.0,
    meet=1.0,
    dram=12.0,
    loop=20.0,
)


def cycles(problem: Problem, tile: Tile, core: Core, multiprocessors: int, c: Any = COST) -> Any:
    blocks = problem.batch * -(-problem.rows // tile.rows) * -(-problem.columns // tile.columns) * tile.splits
    steps = -(-problem.depth // (tile.depth * tile.splits))
    room = np.minimum(
        core.register_file // (tile.threads * tile.registers),
        core.shared_bytes // (tile.shared_elements * problem.element_bytes),
    )
    queue = -(-blocks // multiprocessors)
    waves = np.ceil(queue / np.maximum(room, 1))
    warps = queue / waves * np.ceil(tile.threads / core.warp)
    loads = (tile.rows / problem.left_width + tile.columns / problem.right_width) * tile.depth / tile.threads
    reads = tile.slice_depth * (tile.thread_rows / LANES + tile.thread_vectors)
    instructions = tile.slice_depth * tile.sums + reads + np.ceil(loads) * c["load"] + c["loop"]
    issue = warps / 4 * instructions
    shared = warps * (reads * c["lds"] + loads * c["sts"])
    memory = queue / waves * tile.held * tile.threads * problem.element_bytes / c["l2"]
    alone = np.maximum(instructions * c["alone"], c["latency"]) + c["barrier"] * (3 - tile.stages)
    p = 1 / c["blend"]
    step = (issue**p + shared**p + memory**p + alone**p) ** (1 / p)
    finish = (
        tile.sums / LANES * (c["store"] / tile.slices + (tile.slices > 1) * c["meet"] * 8) * np.maximum(warps / 4, 1)
    )
    partials = tile.splits * problem.batch * problem.rows * problem.columns * problem.element_bytes
    second = (tile.splits > 1) * (c["launch"] + partials / (multiprocessors * c["partial"]))
    return waves * (c["start"] + steps * step + finish) + second


def candidates(problem: Problem, target: GpuTarget, count: int = 1) -> list[Tile]:
    """The `count` tiles that should be fastest, best first."""
    core = core_of(target)
    fitting = _fitting(core, problem.element_bytes)
    splits = np.array([1, 2, 3, 4, 6, 8, 12, 16, 32, 64])
    times = cycles(problem, replace(fitting, splits=splits[:, None]), core, target.multiprocessors)
    best = np.unravel_index(np.argsort(times, axis=None, kind="stable")[:count], times.shape)
    fields = list(vars(fitting).values())[:-1]
    return [Tile(*(int(field[n]) for field in fields), int(splits[split])) for split, n in zip(*best, strict=True)]
