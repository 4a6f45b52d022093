"""Attention for a block of queries, over a block of keys at a time, so that the matrix of scores never exists.

Each query keeps the largest score so far, and rescales its sums whenever that grows.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright import ops
from tilewright.dtype import FLOAT16, FLOAT32, DType
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Expr, Loop, Scope, cast, const, maximum, minimum, select
from tilewright.ir.intrinsics import barrier, exp
from tilewright.ir.shapes import ceil_div, is_static, product, round_up, unravel
from tilewright.ir.summation import CONTRACTION
from tilewright.kernels.attention import FLOAT16_DOUBLINGS, Attention, headroom, shift
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.gpu.matrix_cores import MatrixCores, choose_multiplier
from tilewright.kernels.gpu.online import RunningSums, weigh_by_zero
from tilewright.kernels.gpu.staging import LANES, Multiplier, Patch, Transfer, Window, matrix_of, padded, storing_vector
from tilewright.kernels.gpu.tiles import core_of
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget


@dataclass(frozen=True)
class Blocking:
    """`down` by `across` threads each take `thread_rows` queries, and some `vectors` of keys at a time."""

    down: int
    across: int
    thread_rows: int
    depth: int
    width: int
    vectors: int = 1

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def queries(self) -> int:
        return self.down * self.thread_rows

    @property
    def keys(self) -> int:
        return self.across * self.vectors * LANES

    def shapes(self, multiplier: Multiplier) -> dict[str, tuple[int, int]]:
        """Of what lies in shared memory."""
        depth = round_up(self.depth, multiplier.depth)
        return {
            "queries": (self.queries, depth),
            "keys": (depth, self.keys),
            "values": (self.keys, round_up(self.width, self.keys)),
            "weights": (self.queries, self.keys),
            "parts": (self.queries, self.across),
        }


class _Layout(NamedTuple):
    dtype: DType
    lines: int
    stride: int
    by_columns: bool


def _layouts(blocking: Blocking, multiplier: Multiplier) -> dict[str, _Layout]:
    layouts = {}
    for name, shape in blocking.shapes(multiplier).items():
        reader = Multiplier(FLOAT32) if name == "parts" else multiplier
        by_columns = reader.right_by_columns and name in ("keys", "values")
        lines, length = reversed(shape) if by_columns else shape
        layouts[name] = _Layout(reader.dtype, lines, padded(length, reader.vector), by_columns)
    return layouts


def _multiplier(fused: Fused, target: GpuTarget) -> Multiplier:
    factors = fused.operands[:3]
    sizes = [typical(size) for size in (*fused.shape[-2:], *factors[1].shape[-2:])]
    best = choose_multiplier(target, [factor.dtype for factor in factors], fused.dtype, sizes)
    return best if _fitting(fused, target, best) else Multiplier(FLOAT32)


def _fitting(fused: Fused, target: GpuTarget, multiplier: Multiplier) -> list[Blocking]:
    depth, width, core = typical(fused.operands[0].shape[-1]), typical(fused.shape[-1]), core_of(target)

    def fits(blocking: Blocking) -> bool:
        nbytes = sum(each.lines * each.stride * each.dtype.bytes for each in _layouts(blocking, multiplier).values())
        held = blocking.keys * (blocking.depth + blocking.width) / blocking.threads
        registers = held + blocking.thread_rows * (blocking.width / blocking.across + 3 * LANES * blocking.vectors) + 32
        small = blocking.threads <= core.most_threads and registers <= core.most_registers
        return small and nbytes <= core.most_shared_bytes

    shapes = [(16, 8, 4), (16, 8, 2), (16, 8, 1), (16, 4, 1), (8, 4, 1)]
    _, across, vectors = multiplier.least
    if isinstance(multiplier, MatrixCores):
        shapes = [(down, warps * across, rows) for warps in (2, 1) for down, rows in ((32, 2), (32, 1), (16, 1))]
    fitting = list(filter(fits, (Blocking(*shape, depth, width, vectors) for shape in shapes)))
    return [blocking for blocking in fitting if blocking.across == fitting[0].across]


def candidates(fused: Fused, target: GpuTarget) -> list[Blocking]:
    """First the largest blocks that fit the device and still keep it busy; none if the kernel doesn't apply."""
    if accumulator(fused.dtype) is not FLOAT32 or not is_static([fused.operands[0].shape[-1], fused.shape[-1]]):
        return []
    fitting = _fitting(fused, target, _multiplier(fused, target))
    heads, queries = typical(product(fused.shape[:-2])), typical(fused.shape[-2])
    busy = [each for each in fitting if heads * ceil_div(queries, each.queries) >= 2 * target.multiprocessors]
    return busy + [each for each in reversed(fitting) if each not in busy]


def applies(fused: Fused, target: GpuTarget) -> bool:
    return fused.op is ops.attention and bool(candidates(fused, target))


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    blocking = recorder.choose(candidates(fused, target))
    *batch_shape, query_count, width = fused.shape
    attention, multiplier = Attention(fused), _multiplier(fused, target)
    shapes = blocking.shapes(multiplier)
    key_count, steps = attention.key_count, ceil_div(attention.key_count, blocking.keys)
    b, counts = Builder(), [*batch_shape, ceil_div(query_count, blocking.queries)]
    with grid.blocks(b, target, product(counts), blocking.threads) as (block, thread):
        *batch, tile = unravel(block, counts)
        first_query = tile * blocking.queries
        shared = {
            name: Window(b.allocate(name, dtype, [lines * stride], Scope.SHARED), 0, stride, by_columns)
            for name, (dtype, lines, stride, by_columns) in _layouts(blocking, multiplier).items()
        }
        queries, keys, values = (
            Transfer(b, thread, blocking.threads, matrix_of(operand, batch), shapes[name], shared[name])
            for name, operand in zip(("queries", "keys", "values"), fused.operands, strict=False)
        )
        scoring, summing = (
            multiplier.patch(thread, blocking.down, blocking.across, blocking.thread_rows, vectors)
            for vectors in (blocking.vectors, blocking.vectors * ceil_div(width, blocking.keys))
        )
        running = RunningSums(b, [summing.rows, summing.vectors, LANES], summing.rows, lambda at: at[0])
        factor = (
            const(2.0**FLOAT16_DOUBLINGS) if multiplier.dtype is FLOAT16 else b.let(headroom(key_count), "headroom")
        )
        query_scale, product_scale = attention.query_scale, attention.product_scale
        if multiplier.dtype is not FLOAT32:  # scaled queries would be rounded
            query_scale, product_scale = 1, attention.scale

        def score(product: Expr, query: Expr, key: Expr) -> Expr:
            masks = attention.masks(batch, minimum(query, query_count - 1), minimum(key, key_count - 1))
            return select(key < key_count, attention.score(product, product_scale, *masks), const(-math.inf))

        def fetch(first_key: Expr | int) -> None:
            keys.fetch([0, first_key])
            values.fetch([first_key, 0])

        # With one query for each thread, a turn has too little work to pay for a loop.
        kind = Loop.UNROLLED if blocking.thread_rows == 1 and target.kind == "cuda" else Loop.SERIAL
        queries.fetch([first_query, 0])
        fetch(0)
        queries.stash(query_scale)
        with b.loop(steps, "step") as step:
            keys.stash()
            values.stash()
            b.evaluate(barrier())
            fetch((step + 1) * blocking.keys)
            scores = scoring.zeros(b, "scores", FLOAT32)
            with b.loop(shapes["keys"][0] // multiplier.depth, "part", kind) as part:
                scoring.multiply(b, scores, shared["queries"], shared["keys"], part * multiplier.depth)
            with scoring.each(b) as (row, vector), b.unroll(LANES, "lane") as lane:
                key = step * blocking.keys + scoring.column(vector) + lane
                own = scores[row, vector, lane]
                b.store(own, score(own, first_query + scoring.row(row), key))
            _weigh(b, scoring, scores, running, factor, shared["parts"], shared["weights"])
            with b.loop(blocking.keys // multiplier.depth, "part", kind) as part:
                summing.multiply(b, running.sums, shared["weights"], shared["values"], part * multiplier.depth)
            b.evaluate(barrier())
            launch, blocks = (product(counts), blocking.threads), CONTRACTION.in_steps_of(blocking.keys)
            running.carry(recorder, (block, thread), launch, step, steps, blocks, _weight)

        with b.unroll(summing.rows, "row") as row:
            b.store(shared["parts"][summing.row(row), summing.position[1]], running.totals[row])
        b.evaluate(barrier())
        with summing.each(b) as (query, vector):
            total = b.let(functools.reduce(operator.add, _parts(summing, shared["parts"], query)))
            results, first = b.allocate("results", FLOAT32, [LANES]), summing.column(vector)
            with b.vectorize(LANES) as lane:
                b.store(results[lane], running.sums[query, vector, lane] / attention.divisor(total))
            weigh_by_zero(b, attention, batch, total, results, first)
            place = (first_query + summing.row(query), first)
            with storing_vector(b, place, (query_count, width)) as (inner, at, offset):
                fused.store(inner, [*batch, *at], results[offset])
    recorder.launch(b, "attention")


def _weight(score: Expr, peak: Expr) -> Expr:
    return exp(score - shift(peak))


def _parts(patch: Patch, parts: Window, row: Expr) -> Sequence[Expr]:
    """What each thread of a row has written."""
    return [parts[patch.row(row), column] for column in range(patch.across)]


def _weigh(
    b: Builder, patch: Patch, scores: Buffer, running: RunningSums, factor: Expr, parts: Window, out: Window
) -> None:
    """Turns scores into weights, times `factor`, in shared memory, and brings the sums so far to the same scale."""
    sums, largest, total = running.sums, running.peaks, running.totals
    output_vectors = sums.shape[1]
    assert isinstance(output_vectors, int)
    places = list(itertools.product(range(patch.vectors), range(LANES)))
    with b.unroll(patch.rows, "row") as row:
        own = functools.reduce(maximum, (scores[(row, *place)] for place in places))
        b.store(parts[patch.row(row), patch.position[1]], own)
    b.evaluate(barrier())
    with b.unroll(patch.rows, "row") as row:
        peak = b.let(functools.reduce(maximum, _parts(patch, parts, row), largest[row]))
        shrink = b.let(_weight(largest[row], peak))
        b.store(largest[row], peak)
        with b.unroll(patch.vectors, "vector") as vector, b.vectorize(LANES) as lane:
            # The total is of the weights as they are rounded, so that equal values give just that value.
            weight = b.let(cast(_weight(scores[row, vector, lane], peak) * factor, out.buffer.dtype))
            b.store(scores[row, vector, lane], cast(weight, FLOAT32))
            b.store(out[patch.row(row), patch.column(vector) + lane], weight)
        b.store(total[row], sum((scores[(row, *place)] for place in places), total[row] * shrink))
        with b.unroll(output_vectors, "vector") as vector, b.vectorize(LANES) as lane:
            b.store(sums[row, vector, lane], sums[row, vector, lane] * shrink)
    b.evaluate(barrier())
