"""The micro-kernel under every contraction: a tile of sums that stays in registers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.dtype import DType
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, as_dim, as_index, maximum, minimum, select
from tilewright.ir.expr import Call, address
from tilewright.ir.intrinsics import prefetch
from tilewright.ir.shapes import ceil_div, product, ravel
from tilewright.ir.summation import CONTRACTION, carry
from tilewright.ir.traverse import block_nodes
from tilewright.kernels.cpu.arithmetic import Arithmetic, vector_at
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.target import CpuTarget

CACHE_LINE = 64
_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
_L2_BYTES_PER_CYCLE = 24
_L2_TILE_BYTES_PER_CYCLE = 40


@dataclass(frozen=True)
class Tile:
    """`rows` values of the left operand are each broadcast against `vectors` vectors of the right."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, target: CpuTarget, dot: MatrixInstruction | None = None) -> float:
        """For one step of the sum, with the right operand coming from the second cache."""
        if dot is not None and dot.has_tile_registers:  # both operands come from there, and that is the limit
            return (self.rows + self.columns) * 4 / _L2_TILE_BYTES_PER_CYCLE
        arithmetic = self.rows * self.vectors / (dot or target.multiply_add).rate
        loads = (self.rows + self.vectors) / _LOADS_PER_CYCLE
        stream = self.vectors * target.vector_bits / 8 / _L2_BYTES_PER_CYCLE
        # The limits are not sharp: a loop that is near two of them is slower than either says.
        return sum(limit**6 for limit in (arithmetic, loads, stream, _FMA_LATENCY)) ** (1 / 6)


def tiles(
    target: CpuTarget, rows: int, vectors: int, lanes: int, most_rows: int = 14, dot: MatrixInstruction | None = None
) -> list[Tile]:
    """The tiles that fit both the registers and a problem of `rows` by `vectors`."""
    spare = 1 if (dot or target.multiply_add).accumulates else 2
    step = dot.rows if dot else 1
    return [
        Tile(height, width, lanes)
        for height in range(step, max(min(rows, most_rows), step) + 1, step)
        for width in range(1, min(vectors, 12) + 1)
        if height * width + (step * width if height > 1 else 1) + spare <= target.registers
    ]


@dataclass(frozen=True)
class Stream:
    """Memory to fetch while a tile is summed: `stride` elements of `buffer` for each step, from `start` on."""

    buffer: Buffer
    start: Expr
    stride: Dim
    lines: int
    """How many lines of the cache that takes."""


def stream(weights: Buffer, start: Expr, depth: Dim, tile: Tile, number: Expr, count: int) -> Stream | None:
    """Of the `count` tiles that use the panel of weights at `start`, each fetches a part of the next panel."""
    if count == 1:
        return None  # the weights are then one steady stream, which the hardware fetches best by itself
    stride = math.ceil(tile.columns / count)
    lines = math.ceil(stride * weights.dtype.bytes / CACHE_LINE)
    return Stream(weights, start + depth * tile.columns + number * depth * stride, stride, lines)


def varying_stream(
    b: Builder, weights: Buffer, start: Expr, depth: Dim, tile: Tile, number: Expr, count: Expr
) -> Stream:
    """The same for a `count` that is known only when the model runs. A tile fetches at most a line for each step."""
    stride = b.let(minimum((tile.columns + count - 1) // count, CACHE_LINE // weights.dtype.bytes), "stride")
    return Stream(weights, start + depth * tile.columns + number * depth * stride, stride, 1)


def uncrowded(length: Dim, dtype: DType) -> Dim:
    """A stride for rows of this length that keeps them from falling into a few sets of the cache."""
    crowded = isinstance(length, int) and length * dtype.bytes % 1024 == 0
    return as_dim(length + CACHE_LINE // dtype.bytes * crowded)


def multiply(
    b: Builder,
    tile: Tile,
    arithmetic: Arithmetic,
    depth: Sequence[Dim],
    left: Callable[[Expr, Sequence[Expr]], Expr],
    right: Callable[[Sequence[Expr], Expr, Expr], Expr],
    ahead: Stream | None = None,
    after_step: Callable[[Sequence[Expr]], None] | None = None,
) -> Buffer:
    """Sums `left(row, k) * right(k, vector, lane)` over the nest `depth`, into a buffer of the tile's shape."""
    sums = b.allocate("sums", arithmetic.sums, [tile.rows, tile.vectors, tile.lanes])
    with each_sum(b, tile) as at:
        b.store(sums[at], 0)
    # Unrolled, LLVM would keep the values that neighbouring steps share, and run out of registers.
    with _steps(b, tile, sums, depth) as k:
        if ahead is not None:
            for line in range(ahead.lines):
                offset = line * CACHE_LINE // ahead.buffer.dtype.bytes
                b.evaluate(prefetch(address(ahead.buffer, ahead.start + ravel(k, depth) * ahead.stride + offset), 2))
        if arithmetic.takes_blocks:
            with b.unroll(tile.rows // 2, "pair") as pair, b.unroll(tile.vectors) as vector, b.unroll(2) as half:
                block = vector_at(sums[2 * pair + half, vector, 0], tile.lanes)
                rows = [left(2 * pair + n, k) for n in range(2)]
                b.store(block, arithmetic.block_step(block, rows, right(k, vector, 2 * half)))
        else:
            with each_sum(b, tile) as (row, vector, lane):
                total = sums[row, vector, lane]
                b.store(total, arithmetic.step(total, left(row, k), right(k, vector, lane)))
        if after_step is not None:
            after_step(k)
    return _in_rows(b, tile, sums) if arithmetic.takes_blocks else sums


def _in_rows(b: Builder, tile: Tile, blocks: Buffer) -> Buffer:
    """In place of two rows, `blocks` has their first two columns, and then their last two."""
    sums = b.allocate("sums", blocks.dtype, blocks.shape)
    with each_sum(b, tile) as (row, vector, lane):
        halves = (blocks[row - row % 2 + half, vector, row % 2 * 2 + lane % 2] for half in range(2))
        b.store(sums[row, vector, lane], select(lane < 2, *halves))
    return sums


@contextlib.contextmanager
def _steps(b: Builder, tile: Tile, sums: Buffer, depth: Sequence[Dim]) -> Iterator[Sequence[Expr]]:
    """The loops over `depth`. A long sum is cut into blocks, and is carried into totals after each."""
    if not CONTRACTION.are_needed(sums.dtype, product(depth)):
        with b.loops(depth, "k") as k:
            yield k
        return

    # A block is some turns of one loop, with all of the loops inside that.
    axis, turns = len(depth) - 1, CONTRACTION.size
    while axis > 0 and isinstance(extent := depth[axis], int) and 0 < extent <= turns:
        axis, turns = axis - 1, turns // extent
    is_long = as_index(product(depth)) > CONTRACTION.plain
    length = b.let(select(is_long, turns, maximum(as_index(depth[axis]), 1)), "length")
    blocks = select(is_long, as_index(ceil_div(depth[axis], turns)), 1)

    totals = b.allocate("totals", sums.dtype, sums.shape)
    with b.if_(is_long), each_sum(b, tile) as at:
        b.store(totals[at], 0)
    with b.loops([*depth[:axis], blocks], "block") as (*outer, block):
        with b.loops([minimum(depth[axis] - block * length, length), *depth[axis + 1 :]], "k") as (turn, *inner):
            yield [*outer, block * length + turn, *inner]
        with b.if_(is_long), each_sum(b, tile) as at:
            carry(b, totals[at], sums[at])
    with b.if_(is_long), each_sum(b, tile) as at:
        b.store(sums[at], totals[at] + sums[at])


@contextlib.contextmanager
def each_sum(b: Builder, tile: Tile) -> Iterator[tuple[Expr, Expr, Expr]]:
    with b.unroll(tile.rows, "row") as row, b.unroll(tile.vectors, "vector") as vector, b.vectorize(tile.lanes) as lane:
        yield row, vector, lane


def finish(
    b: Builder, tile: Tile, sums: Buffer, body: Callable[[Builder, Expr, Expr, Callable[[Expr], Expr]], None]
) -> None:
    """Runs `body(b, row, vector, sum_of_lane)` for each vector of sums, unrolled unless it is long."""

    def emit(b: Builder, source: Buffer, kind: Loop) -> None:
        with b.loop(tile.rows, "row", kind) as row, b.unroll(tile.vectors, "vector") as vector:
            body(b, row, vector, lambda lane: source[row, vector, lane])

    short = Builder()
    emit(short, sums, Loop.UNROLLED)
    if not any(isinstance(node, Call) for node in block_nodes(short.block())):
        b.emit(*short.block())
        return
    emit(b, spill(b, tile, sums), Loop.SERIAL)


def spill(b: Builder, tile: Tile, sums: Buffer) -> Buffer:
    """A copy in memory, which a rolled loop can index while the sums themselves stay in registers."""
    spilled = b.allocate("spilled", sums.dtype, sums.shape)
    with each_sum(b, tile) as at:
        b.store(spilled[at], sums[at])
    return spilled
