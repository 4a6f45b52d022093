"""How work is dealt to a GPU's blocks and threads, and how threads pool their results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, Loop, Scope, as_dim, as_index, prove, select
from tilewright.ir.gpu import shuffle_xor
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, smaller
from tilewright.target import GpuTarget
from tilewright.te.reduction import Reducer, operator_reducer

WIDEST_BYTES = 16
"""Of one load or store."""
_MOST_WEBGPU_BLOCKS = 65535
_MOST_UNROLLED_TURNS = 8
_FAN_IN = 8
"""How many partial results a thread reads from shared memory between two barriers."""


def power_of_two(limit: int) -> int:
    """The largest that doesn't exceed `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1


def block_threads(target: GpuTarget) -> int:
    """The size of a block, for a kernel that has no reason to prefer another."""
    return power_of_two(min(target.max_threads, 64 if target.family == "mali" else 128))


def saturating_threads(target: GpuTarget) -> int:
    """Roughly how many threads it takes to hide the latency of memory."""
    return target.multiprocessors * 512


def vector_width(extent: Dim, dtype: DType, most: int = 8) -> int:
    """The most elements that one access can move, of those that certainly divide `extent`."""
    return dividing_width(extent, min(most, WIDEST_BYTES // dtype.bytes))


def dividing_width(extent: Dim, most: int) -> int:
    width = power_of_two(most)
    while not prove(as_index(extent % width).equal(0)):
        width //= 2
    return width


def only_if(condition: Expr | bool) -> Dim:
    """A factor for a grid. A launch with no blocks is left out, so the sizes of a run can choose among kernels."""
    return as_dim(select(condition, as_index(1), 0))


@contextlib.contextmanager
def blocks(b: Builder, target: GpuTarget, count: Dim, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """A launch of `count` blocks. Gives the number of the block, and that of the thread within it."""
    if target.kind not in ("vulkan", "metal") or prove(count <= _MOST_WEBGPU_BLOCKS):
        with b.threads(count, "blockIdx.x") as block, b.threads(threads, "threadIdx.x") as thread:
            yield block, thread
        return
    with (
        b.threads(ceil_div(count, _MOST_WEBGPU_BLOCKS), "blockIdx.y") as high,
        b.threads(smaller(count, _MOST_WEBGPU_BLOCKS), "blockIdx.x") as low,
        b.threads(threads, "threadIdx.x") as thread,
        b.if_(high * _MOST_WEBGPU_BLOCKS + low < count),
    ):
        yield high * _MOST_WEBGPU_BLOCKS + low, thread


@contextlib.contextmanager
def each_thread(b: Builder, target: GpuTarget, count: Dim) -> Iterator[Expr]:
    """A launch of `count` threads that never meet. Gives the number of each."""
    threads = block_threads(target)
    with blocks(b, target, ceil_div(count, threads), threads) as (block, thread):
        with b.if_(block * threads + thread < count):
            yield block * threads + thread


@dataclass(frozen=True)
class Team:
    """One of a block's `count` teams of `size` threads, both powers of two.

    The members of an `adjacent` team are consecutive threads. Otherwise those of different teams alternate.
    """

    target: GpuTarget
    thread: Expr
    size: int
    count: int = 1
    adjacent: bool = True

    @property
    def member(self) -> Expr:
        return self.thread % self.size if self.adjacent else self.thread // self.count

    @property
    def number(self) -> Expr:
        return self.thread // self.size if self.adjacent else self.thread % self.count

    @contextlib.contextmanager
    def share(self, b: Builder, items: Dim) -> Iterator[Expr]:
        """A loop in which the members take turns over `items`."""
        turns = as_dim(ceil_div(items, self.size))
        few = isinstance(turns, int) and typical(turns) <= _MOST_UNROLLED_TURNS
        with b.loop(turns, "turn", Loop.UNROLLED if few else Loop.SERIAL) as turn:
            with b.if_(turn * self.size + self.member < items):
                yield turn * self.size + self.member

    def sum(self, b: Builder, value: Expr) -> Expr:
        """As `combine` does."""
        return self.combine(b, operator_reducer("add", value.dtype), [b.let(value)])[0]

    def combine(self, b: Builder, reducer: Reducer, values: Sequence[Expr]) -> Sequence[Expr]:
        """Gives every member the reduction of all their `values`. The whole block must come here together.

        In a loop, a barrier must come between one call and its repetition.
        """
        agreeing, warp = 1, self.target.warp_size
        if self.adjacent and self.size * self.count % warp == 0:
            while agreeing < min(self.size, warp):
                others = [b.let(shuffle_xor(value, agreeing)) for value in values]
                values, agreeing = [b.let(x) for x in reducer.combine(values, others)], agreeing * 2
        while agreeing < self.size:
            parts = self.size // agreeing
            fan = min(parts, _FAN_IN)
            strides = (parts, 1) if self.adjacent else (1, self.count)
            pools = [b.allocate("parts", x.dtype, [self.count, parts], Scope.SHARED, strides) for x in values]
            with b.if_((self.member % agreeing).equal(0)):
                for pool, value in zip(pools, values, strict=True):
                    b.store(pool[self.number, self.member // agreeing], value)
            b.evaluate(barrier())
            agreeing *= fan
            first = self.member // agreeing * fan
            values = [b.let(pool[self.number, first]) for pool in pools]
            for part in range(1, fan):
                others = [b.let(pool[self.number, first + part]) for pool in pools]
                values = [b.let(x) for x in reducer.combine(values, others)]
        return values
