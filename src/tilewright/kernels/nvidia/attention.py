"""Attention on tensor cores: scores never leave the registers, as the softmax is updated for each block of keys.

A warp has 16 queries. When there are few, several warps share them and divide the keys, and their results are merged.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import FLOAT16, FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import (
    Attributes,
    Buffer,
    Builder,
    Dim,
    Expr,
    Loop,
    Scope,
    as_index,
    cast,
    const,
    gpu,
    maximum,
    minimum,
    select,
)
from tilewright.ir.expr import address, pack
from tilewright.ir.gpu import multiply_fragments, run_of
from tilewright.ir.intrinsics import barrier, multiply_add
from tilewright.ir.shapes import ceil_div, is_static, product, round_up, same_size, unravel
from tilewright.ir.summation import Blocks
from tilewright.kernels.attention import FLOAT16_DOUBLINGS, halvings
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu.grid import only_if
from tilewright.kernels.gpu.online import RunningSums, filled, weigh_by_zero
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.nvidia.instructions import CHUNK, WARP, WORD
from tilewright.kernels.nvidia.operands import Strided, with_runs
from tilewright.kernels.nvidia.splits import Grouped, Splits
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.rules import broadcast_indices
from tilewright.target import GpuTarget

_QUERIES = 16
_LANES = 8
_WIDEST_HEAD = 160
SUM_BLOCKS = Blocks(4096, 8192)
"""In keys. An instruction adds 16 of them at once, and the result is narrow."""


@dataclass(frozen=True)
class Blocking:
    query_warps: int
    key_warps: int
    keys: int
    """For each warp, in each step."""

    @property
    def warps(self) -> int:
        return self.query_warps * self.key_warps


_DECODING = (Blocking(1, 4, 32), Blocking(1, 4, 16), Blocking(1, 2, 16))
_DECODING_BYTES = 112 << 10


def _shared_bytes(fused: Fused, blocking: Blocking) -> int:
    queries, _, values = fused.operands[:3]
    depth, width = (int(round_up(x.shape[-1], 16)) + _LANES for x in (queries, values))
    keys = blocking.keys * blocking.key_warps
    stages = 1 if same_size(ceil_div(values.shape[-2], keys), 1) else 2
    inputs = blocking.query_warps * _QUERIES * depth + stages * keys * (depth + width)
    return 2 * inputs + 4 * blocking.warps * _QUERIES * (width + 2)


def candidates(fused: Fused, target: GpuTarget) -> list[Blocking]:
    """The quickest first; none if this family can't do the job."""
    queries, _, values = fused.operands[:3]
    heads = (queries.shape[-1], values.shape[-1])
    if not is_static(heads) or any(size % _LANES or size > _WIDEST_HEAD for size in heads):
        return []
    problem = Grouped(fused)
    batch, rows, columns = typical(product(problem.heads)), typical(problem.rows), typical(problem.key_count)
    depth, width = (round_up(size, 16) + _LANES for size in heads)
    shared_bytes = functools.partial(_shared_bytes, fused)

    def cycles(blocking: Blocking) -> float:
        steps = ceil_div(columns, blocking.keys * blocking.key_warps)
        turns = ceil_div(batch * ceil_div(rows, blocking.query_warps * _QUERIES), target.multiprocessors)
        resident = max(1, min(turns, 16 // blocking.warps, target.max_shared_bytes // shared_bytes(blocking)))
        issue = steps * (blocking.keys * (depth + width) / 20 + 130) + 150
        fetch, alone = columns * (depth + width) / 25, 2 * issue + 1200
        return turns * (issue * blocking.warps / 4 + fetch + alone / resident)

    every = itertools.starmap(Blocking, itertools.product(range(1, 9), (1, 2, 4, 8), (32, 48, 64)))
    fitting = (each for each in every if 4 <= each.warps <= 8 and shared_bytes(each) <= target.max_shared_bytes)
    return sorted(fitting, key=cycles)


def applies(fused: Fused, target: GpuTarget) -> bool:
    if fused.op is not ops.attention or fused.has_empty_tensor:
        return False
    has_instruction = ptx.find_multiply(target, fused.dtype, WARP) is not None
    return fused.dtype.bits == 16 and has_instruction and bool(candidates(fused, target))


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    """A decoder gets a kernel for few rows beside the other. In a run, one of their grids is empty."""
    problem, instruction = Grouped(fused), ptx.find_multiply(target, fused.dtype, WARP)
    assert instruction is not None
    queries, keys, values = fused.operands[:3]
    sources = [with_runs(recorder, target, x, transposed=x is keys) for x in (queries, keys, values)]

    def launch(blocking: Blocking, splits: Splits | None, launches: Dim) -> None:
        row_tiles = 1 if splits else ceil_div(problem.rows, blocking.query_warps * _QUERIES)
        b, tiles = Builder(), (splits.count if splits else 1, *problem.heads, row_tiles)
        count, threads = product([*tiles, launches]), blocking.warps * WARP
        with b.threads(count, "blockIdx.x") as block, b.threads(threads, "threadIdx.x") as thread:
            (overlap.wait_briefly if splits else overlap.wait)(b, target)
            _Block(b, fused, instruction, blocking, splits, tiles, block, thread).run(recorder, *sources)
        attributes = Attributes(shared_alignment=8 * CHUNK, starts_early=overlap.is_available(target))
        recorder.launch(b, "attention", attributes)

    few = _for_few_rows(fused, target)
    decodes = problem.decodes if few else 0
    if few and not same_size(decodes, 0):
        splits = Splits(problem, ceil_div(problem.key_count, few.keys * few.key_warps), recorder, target)
        launch(few, splits, decodes)
        splits.join()
    if not same_size(decodes, 1):
        others = only_if(as_index(decodes).equal(0))
        launch(recorder.choose(candidates(fused, target)), None, others)


def _for_few_rows(fused: Fused, target: GpuTarget) -> Blocking | None:
    """It leaves room in shared memory for the weights of the next kernel, if it can."""
    most = min(_DECODING_BYTES, target.max_shared_bytes)
    fitting = (each for each in _DECODING if _shared_bytes(fused, each) <= most)
    return next(fitting, None)


class _Block(Grouped):
    """A thread holds a pair of columns of every 8, in two rows that are 8 apart."""

    def __init__(
        self,
        b: Builder,
        fused: Fused,
        instruction: MatrixInstruction,
        blocking: Blocking,
        splits: Splits | None,
        tiles: Sequence[Dim],
        block: Expr,
        thread: Expr,
    ) -> None:
        super().__init__(fused)
        self.b, self.splits, self.blocking, self.block, self.thread = b, splits, blocking, block, thread
        self.instruction = instruction
        self.split, *self.batch, tile = unravel(block, tiles)
        self.grid = (product(tiles), blocking.warps * WARP)
        self.dtype, self.first_query = self.queries.dtype, tile * blocking.query_warps * _QUERIES
        self.depth, self.width = round_up(self.queries.shape[-1], 16), round_up(self.values.shape[-1], 16)
        self.lane, self.key_warp = thread % WARP, thread // WARP // blocking.query_warps
        self.own_query = thread // WARP % blocking.query_warps * _QUERIES
        self.own_key = self.key_warp * blocking.keys
        doublings = const(FLOAT16_DOUBLINGS) if self.dtype is FLOAT16 else -halvings(self.key_count)
        self.doublings = b.let(cast(doublings, FLOAT32), "doublings")

    def copy(self, tiles: Buffer, stage: Dim, number: int, source: Strided, first: Dim, count: Dim) -> None:
        """Rows of an operand, from `first` on, with zeros past its `count` rows and its last column."""
        b, threads, shape = self.b, self.blocking.warps * WARP, self.fused.operands[number].shape
        rows, chunks = typical(tiles.shape[1]), typical(tiles.shape[2]) // _LANES - 1
        with b.unroll(ceil_div(rows * chunks, threads)) as turn:
            row, chunk = unravel(turn * threads + self.thread, (rows, chunks))
            exists = (first + row < count) & (chunk * _LANES < shape[-2 if number == 1 else -1])
            *head, line = self.query(self.batch, first + row) if number == 0 else (*self.batch, first + row)
            offset = source.offset([*broadcast_indices(shape[:-2], head), line, chunk * _LANES])
            with b.if_(row < rows):
                destination = tiles.address(stage, row, chunk * _LANES)
                ptx.copy_chunk(b, destination, address(source.buffer, offset), select(exists, CHUNK, 0))

    def run(self, recorder: Recorder, queries: Strided, keys: Strided, values: Strided) -> None:
        b, blocking = self.b, self.blocking
        stride = blocking.keys * blocking.key_warps
        steps = ceil_div(ceil_div(self.key_count, stride), self.splits.count if self.splits else 1)
        start = b.let(self.split * steps, "start") * stride
        stages = 1 if same_size(steps, 1) else 2

        def shared(name: str, count: int, rows: int, columns: int) -> Buffer:
            # With a spare chunk in each row, the rows of a matrix fall into different banks.
            return b.allocate(name, self.dtype, (count, rows, columns + _LANES), Scope.SHARED)

        query_tile = shared("queries", 1, blocking.query_warps * _QUERIES, self.depth)
        key_tiles, value_tiles = (
            shared("keys", stages, stride, self.depth),
            shared("values", stages, stride, self.width),
        )

        def copy_step(step: Dim) -> None:
            self.copy(key_tiles, step % stages, 1, keys, start + step * stride, self.key_count)
            self.copy(value_tiles, step % stages, 2, values, start + step * stride, self.key_count)
            ptx.commit_copies(b)

        self.copy(query_tile, 0, 0, queries, self.first_query, self.rows)
        copy_step(0)
        running = RunningSums(b, (self.width // 8, 4), 2, lambda at: at[1] // 2)
        with b.loop(steps, "step", Loop.ROLLED) as step:
            first_key = start + step * stride + self.own_key
            masks = [None if x is None else self.fetch_mask(x, first_key) for x in (self.seen, self.bias)]
            ptx.wait_for_copies(b, 0)
            b.evaluate(barrier())
            with b.if_(step + 1 < steps):
                copy_step(step + 1)
            has_work = (self.first_query + self.own_query < self.rows) & (first_key < self.key_count)
            with b.if_(has_work):
                scores = filled(b, "scores", (blocking.keys // 8, 4), 0.0)
                self.multiply(scores, query_tile, key_tiles, step % stages)
                self.adjust(scores, masks, first_key)
                self.soften(scores, running.sums, running.peaks, running.totals)
                self.weigh(running.sums, scores, value_tiles, step % stages)
            blocks = SUM_BLOCKS.in_steps_of(blocking.keys)
            running.carry(recorder, (self.block, self.thread), self.grid, step, steps, blocks, self.weight)
        self.merge(running.sums, running.peaks, running.totals)

    def multiply(self, scores: Buffer, queries: Buffer, keys: Buffer, stage: Expr) -> None:
        b, lane = self.b, self.lane
        with b.unroll(self.depth // 16) as part:
            rows = b.let(ptx.load_matrices(queries.address(0, self.own_query + lane % 16, part * 16 + lane // 16 * 8)))
            with b.unroll(self.blocking.keys // 16) as pair:
                row = self.own_key + pair * 16 + lane // 16 * 8 + lane % 8
                chunk = keys.address(stage, row, part * 16 + lane // 8 % 2 * 8)
                self.multiply_pair(scores, pair, rows, ptx.load_matrices(chunk))

    def fragment(self, weights: Buffer, part: Expr) -> Expr:
        """The weights of 16 keys, as a left operand."""
        pairs = [[weights[part * 2 + n // 2, n % 2 * 2 + side] for side in range(2)] for n in range(4)]
        return pack([ptx.pack_pair(self.dtype, *both) for both in pairs])

    def weigh(self, sums: Buffer, weights: Buffer, values: Buffer, stage: Expr) -> None:
        b, lane = self.b, self.lane
        with b.unroll(self.blocking.keys // 16) as part:
            rows = b.let(self.fragment(weights, part))
            with b.unroll(self.width // 16) as pair:
                chunk = values.address(stage, self.own_key + part * 16 + lane % 16, pair * 16 + lane // 16 * 8)
                self.multiply_pair(sums, pair, rows, ptx.load_matrices(chunk, transposed=True))

    def multiply_pair(self, sums: Buffer, pair: Expr, rows: Expr, matrices: Expr) -> None:
        columns = self.b.allocate("columns", WORD, (4,))
        self.b.store(run_of(columns, 0, count=4), matrices)
        with self.b.unroll(2) as n:
            multiply_fragments(
                self.b, self.instruction, run_of(sums, pair * 2 + n, 0, count=4), rows, run_of(columns, n * 2, count=2)
            )

    def key(self, first: Expr, matrix: Expr, n: Expr) -> Expr:
        return first + matrix * 8 + self.lane % 4 * 2 + n % 2

    def fetch_mask(self, mask: Operand, first_key: Expr) -> Buffer:
        held = self.b.allocate("mask", mask.dtype, (self.blocking.keys // 8, 4))
        with self.b.loops(held.shape, kind=Loop.UNROLLED) as (matrix, n):
            row = minimum(self.first_query + self.own_query + n // 2 * 8 + self.lane // 4, self.rows - 1)
            key = minimum(self.key(first_key, matrix, n), self.key_count - 1)
            self.b.store(held[matrix, n], mask[broadcast_indices(mask.shape, [*self.query(self.batch, row), key])])
        return held

    def adjust(self, scores: Buffer, masks: Sequence[Buffer | None], first_key: Expr) -> None:
        b = self.b
        with b.loops(scores.shape, kind=Loop.UNROLLED) as at:
            seen, bias = (None if mask is None else mask[at] for mask in masks)
            b.store(scores[at], self.score(scores[at], self.early_scale, seen, bias))
        with b.if_(first_key + self.blocking.keys > self.key_count), b.loops(scores.shape, kind=Loop.UNROLLED) as at:
            b.store(scores[at], select(self.key(first_key, *at) < self.key_count, scores[at], -math.inf))

    def across_row(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> None:
        for mask in (1, 2):
            self.b.store(value, combine(value, gpu.shuffle_xor(value, mask)))

    def soften(self, scores: Buffer, sums: Buffer, peaks: Buffer, totals: Buffer) -> None:
        """Turns scores into weights relative to the highest so far, and scales what was summed before to match."""
        b = self.b
        with b.unroll(2) as half:
            before = b.let(peaks[half], "before")
            with b.loops((scores.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                b.store(peaks[half], maximum(peaks[half], scores[matrix, half * 2 + side]))
            self.across_row(peaks[half], maximum)
            shrink = b.let(self.weight(before, peaks[half]), "shrink")
            b.store(totals[half], totals[half] * shrink)
            with b.loops((scores.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                score = scores[matrix, half * 2 + side]
                b.store(score, self.weight(score, peaks[half], self.doublings))
                b.store(totals[half], totals[half] + score)
            with b.loops((sums.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                b.store(sums[matrix, half * 2 + side], sums[matrix, half * 2 + side] * shrink)

    def merge(self, sums: Buffer, peaks: Buffer, totals: Buffer) -> None:
        """Through shared memory, from which each thread takes whole chunks of the result."""
        b, fused, shares = self.b, self.fused, range(self.blocking.key_warps)
        rows, chunks = self.blocking.query_warps * _QUERIES, typical(fused.shape[-1]) // _LANES
        parts = b.allocate("parts", FLOAT32, (len(shares), rows, self.width + _LANES), Scope.SHARED)
        with b.unroll(2) as half:
            self.across_row(totals[half], operator.add)
            row = self.own_query + half * 8 + self.lane // 4
            with b.unroll(self.width // 8) as matrix, b.vectorize(2) as side:
                b.store(parts[self.key_warp, row, matrix * 8 + self.lane % 4 * 2 + side], sums[matrix, half * 2 + side])
            with b.if_((self.lane % 4).equal(0)):
                b.store(parts[self.key_warp, row, self.width], peaks[half])
                b.store(parts[self.key_warp, row, self.width + 1], totals[half])
        b.evaluate(barrier())
        with b.unroll(ceil_div(rows * chunks, self.blocking.warps * WARP)) as turn:
            row, chunk = unravel(turn * self.blocking.warps * WARP + self.thread, (rows, chunks))
            with b.if_((row < rows) & (self.first_query + row < self.rows)):
                peak = b.let(functools.reduce(maximum, [parts[n, row, self.width] for n in shares]))
                weights = [const(1.0)]
                if len(shares) > 1:
                    weights = [b.let(self.weight(parts[n, row, self.width], peak)) for n in shares]

                def merged(column: Dim) -> Expr:
                    total = parts[0, row, column] * weights[0]
                    for n in shares[1:]:
                        total = multiply_add(parts[n, row, column], weights[n], total)
                    return total

                total, results = b.let(merged(self.width + 1), "total"), b.allocate("results", FLOAT32, [_LANES])
                with b.vectorize(_LANES) as lane:
                    b.store(results[lane], merged(chunk * _LANES + lane))
                if self.splits:
                    self.splits.store(b, self.block, row, chunk * _LANES, results, peak, total)
                with b.if_(as_index(self.splits.count if self.splits else 1).equal(1)):
                    self.finish(self.first_query + row, chunk * _LANES, results, total)

    def finish(self, row: Expr, first: Expr, results: Buffer, total: Expr) -> None:
        b, (*head, query) = self.b, self.query(self.batch, row)
        inverse = b.let(1.0 / self.divisor(total), "inverse")
        with b.vectorize(_LANES) as lane:
            b.store(results[lane], results[lane] * inverse)
        weigh_by_zero(b, self, head, total, results, first)
        with b.vectorize(_LANES) as lane:
            self.fused.store(b, [*head, query, first + lane], results[lane])
