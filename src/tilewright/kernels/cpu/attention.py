"""Attention for a few queries at a time, so that the matrix of scores never exists.

The lanes run over queries. The softmax is then elementwise, and the keys are read where they lie, at any length.
Keys before the first and after the last that a block of queries sees are skipped.
"""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dtype import FLOAT32, INT32
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, as_index, cast, const, maximum, minimum, prove, select, simplify
from tilewright.ir.intrinsics import isnan
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, is_one, product, smaller, unravel
from tilewright.ir.summation import blocked
from tilewright.kernels.attention import Attention, element, headroom, shift
from tilewright.kernels.cpu import decoding, nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, share
from tilewright.kernels.cpu.packing import LiveColumns
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator

_FLOATS = Arithmetic.plain(FLOAT32)
_SOFTMAX_CYCLES = 10
"""For one vector of scores."""


@dataclass(frozen=True)
class Tiles:
    """Of keys by queries, and of queries by the columns of the values."""

    scores: Tile
    values: Tile


@dataclass(frozen=True)
class _Run:
    """The keys that a block of queries attends to."""

    start: Dim
    count: Dim
    viewers: Buffer | None = None
    """How many of the queries see each of the head's keys, if that was counted."""


def applies(fused: Fused) -> bool:
    return accumulator(fused.dtype) is FLOAT32 and isinstance(fused.shape[-1], int)


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    launch(_Attention(fused, recorder, machine), recorder, machine)


def launch(kernel: QueryBlocks, recorder: Recorder, machine: Machine) -> None:
    b, fused = Builder(), kernel.fused
    heads, blocks = fused.shape[:-2], ceil_div(fused.shape[-2], kernel.block)
    parts = smaller(blocks, _parts(typical(product(heads)), typical(blocks), machine.threads))
    with b.parallel(product([*heads, parts])) as task:
        *head, part = unravel(task, [*heads, parts])
        few = as_index(kernel.query_count) <= decoding.MOST_QUERIES
        few = simplify(few & decoding.applies(kernel.keys, kernel.lanes))
        if not prove(~few):
            with b.if_(few), b.loop(kernel.query_count, "query") as query:
                decoding.attend(b, fused, kernel, head, query, kernel.lanes)
        if not prove(few):
            with contextlib.nullcontext() if prove(~few) else b.if_(~few):
                kernel.attend(b, head, *share(blocks, parts, part))
    recorder.launch(b, "attention", TILED)


def _parts(heads: int, blocks: int, threads: int) -> int:
    """How many tasks share a head's blocks of queries. Each copies the values, which costs a fifth of a block."""

    def longest(parts: int) -> float:
        return math.ceil(heads * parts / threads) * (math.ceil(blocks / parts) + 0.2)

    return min(range(1, max(1, min(blocks, 4 * threads)) + 1), key=longest)


class QueryBlocks(Attention, abc.ABC):
    """A kernel that takes a `block` of queries at a time."""

    block: int

    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine) -> None:
        super().__init__(fused)
        self.fused, self.lanes = fused, machine.lanes(FLOAT32)
        if self.keys.strides() is None:
            rank = len(self.keys.shape)
            self.keys = nest.stored(recorder, machine, self.keys, (*range(rank - 2), rank - 1, rank - 2))
        self.depth, self.columns = self.keys.shape[-2], Spans.of(fused.shape[-1], self.lanes)
        varies = self.seen is not None and len(self.seen.shape) > 1 and not any(map(is_one, self.seen.shape[-2:]))
        self.skips_keys = varies and self.bias is None and self.fill == -math.inf
        """Whether the mask differs between queries, as a causal one does, and what it hides weighs nothing."""

    @abc.abstractmethod
    def attend(self, b: Builder, head: Sequence[Expr], first: Expr, count: Expr) -> None:
        """For `count` blocks of queries."""

    def _query(self, block: Expr, position: Expr) -> Expr:
        """Positions past the last query repeat it."""
        return minimum(block * self.block + position, self.query_count - 1)

    def seen_run(self, b: Builder, head: Sequence[Expr], block: Expr, may_skip: Expr) -> _Run:
        """From the first key that any of the block's queries sees to the last."""
        assert self.seen is not None
        spans = Spans.of(self.key_count, self.lanes)
        viewers = b.allocate("viewers", INT32, [self.key_count])
        with b.loop(spans.count, "span") as span:
            counts = b.allocate("counts", INT32, [spans.width])
            with b.vectorize(spans.width) as lane:
                b.store(counts[lane], 0)
            with b.loop(self.block, "position") as position, spans.vector(b, span) as (key, lane):
                is_seen = element(self.seen, head, self._query(block, position), key)
                b.store(counts[lane], counts[lane] + cast(is_seen, INT32))
            with spans.vector(b, span) as (key, lane):
                b.store(viewers[key], counts[lane])
        start, stop = b.variable("start", as_index(self.key_count)), b.variable("stop", as_index(0))
        with b.loop(self.key_count, "key") as key, b.if_((viewers[key] > 0) | ~may_skip):
            b.store(start, minimum(start, key))
            b.store(stop, key + 1)
        return _Run(b.let(start), b.let(maximum(stop - start, 0)), viewers)


class _Attention(QueryBlocks):
    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine) -> None:
        super().__init__(fused, recorder, machine)
        chosen = recorder.choose(self._candidates(machine))
        self.score_tile, self.value_tile = chosen.scores, chosen.values
        self.block, self.panels = self.score_tile.columns, ceil_div(self.columns.count, self.value_tile.vectors)

    def _candidates(self, machine: Machine) -> list[Tiles]:
        """Best first."""
        target, queries, keys = machine.target, max(1, typical(self.query_count)), max(1, typical(self.key_count))
        vectors = typical(self.columns.count)

        def cycles(tiles: Tiles) -> float:
            scores, values = tiles.scores, tiles.values
            each = math.ceil(keys / scores.rows) * typical(self.depth) * scores.cycles(target)
            each += keys * scores.vectors * _SOFTMAX_CYCLES
            weighing = math.ceil(queries / values.rows) * math.ceil(vectors / values.vectors) * keys
            return math.ceil(queries / scores.columns) * each + weighing * values.cycles(target)

        pairs = (
            Tiles(scores, values)
            for scores in micro.tiles(target, keys, min(4, math.ceil(queries / self.lanes)), self.lanes, most_rows=8)
            for values in micro.tiles(target, scores.columns, vectors, self.columns.width)
            if scores.columns % values.rows == 0
        )
        return sorted(pairs, key=cycles)

    def attend(self, b: Builder, head: Sequence[Expr], first: Expr, count: Expr) -> None:
        values, key = self.pack_values(b, head), self.key_reader(b, head)
        are_finite = self._are_finite(b, values) if self.skips_keys else None
        with b.loop(count, "block") as offset:
            block = first + offset
            run = _Run(0, self.key_count) if are_finite is None else self.seen_run(b, head, block, are_finite)
            weights, inverse = self.softmax(b, run, *self.scores(b, head, block, run, key))
            self.weigh_values(b, head, block, run, weights, inverse, values)

    def pack_values(self, b: Builder, head: Sequence[Expr]) -> Buffer:
        """One head's rows lie far apart, where they would crowd a few sets of the cache."""
        tile, factor = self.value_tile, b.let(headroom(self.key_count))
        packed = b.allocate("values", FLOAT32, [self.panels, self.key_count, tile.vectors, tile.lanes])
        with b.loops([self.key_count, self.panels]) as (key, panel), b.unroll(tile.vectors) as vector:
            with self.columns.vector(b, panel * tile.vectors + vector) as (column, lane):
                b.store(packed[panel, key, vector, lane], element(self.values, head, key, column) * factor)
        return packed

    def key_reader(self, b: Builder, head: Sequence[Expr]) -> Callable[[Expr, Expr], Expr]:
        """Gives an element of a key. Narrow ones are widened first, by whole vectors."""
        if self.keys.dtype is FLOAT32 or not decoding.applies(self.keys, self.lanes):
            return lambda key, k: element(self.keys, head, k, key)
        wide = b.allocate("keys", FLOAT32, [self.key_count, self.depth])
        with b.loops([self.key_count, self.depth // self.lanes]) as (key, span), b.vectorize(self.lanes) as lane:
            b.store(wide[key, span * self.lanes + lane], element(self.keys, head, span * self.lanes + lane, key))
        return lambda key, k: wide[key, k]

    def _are_finite(self, b: Builder, values: Buffer) -> Expr:
        """A value that isn't makes a NaN even of a weight of zero, so then no key may be skipped."""
        tile = self.value_tile
        zeros = b.allocate("zeros", FLOAT32, [tile.vectors, tile.lanes])
        with b.unroll(tile.vectors) as vector, b.vectorize(tile.lanes) as lane:
            b.store(zeros[vector, lane], 0)
        with b.loops([self.panels, self.key_count]) as (panel, key), b.unroll(tile.vectors) as vector:
            with b.vectorize(tile.lanes) as lane:
                value = b.let(values[panel, key, vector, lane])
                b.store(zeros[vector, lane], zeros[vector, lane] + (value - value))
        are_finite = b.variable("are_finite", const(True))
        with b.loops(zeros.shape) as at:
            b.store(are_finite, are_finite & ~isnan(zeros[tuple(at)]))
        return are_finite

    def _pack_queries(self, b: Builder, head: Sequence[Expr], block: Expr) -> Buffer:
        """Transposed. They go through rows, so that those that are computed, as by rotary positions, fill vectors."""
        rows, spans = b.allocate("rows", FLOAT32, [self.block, self.depth]), Spans.of(self.depth, self.lanes)
        with b.loop(self.block, "position") as position, b.loop(spans.count) as span, spans.vector(b, span) as (k, _):
            b.store(rows[position, k], element(self.queries, head, self._query(block, position), k) * self.query_scale)
        packed, columns = (
            b.allocate("queries", FLOAT32, [self.depth, self.block]),
            LiveColumns(Operand.of(rows), self.lanes),
        )
        vectors = self.score_tile.vectors
        columns.copy(b, as_index(0), vectors, lambda k, n, lane: packed[k[0], n * self.lanes + lane], is_fetched=True)
        return packed

    def scores(
        self, b: Builder, head: Sequence[Expr], block: Expr, run: _Run, key_element: Callable[[Expr, Expr], Expr]
    ) -> tuple[Buffer, Buffer]:
        """By place in the run and query, and the largest for each query."""
        tile, queries = self.score_tile, self._pack_queries(b, head, block)
        scores, largest = b.allocate("scores", FLOAT32, [self.key_count, self.block]), self._filled(b, -math.inf)

        def masked(product: Expr, place: Expr, position: Expr) -> Expr:
            masks = self.masks(head, self._query(block, position), run.start + place)
            return self.score(product, self.product_scale, *masks)

        def keep(score: Expr, place: Expr, position: Expr) -> None:
            peak = largest[position // self.lanes, position % self.lanes]
            b.store(scores[place, position], score)
            # A NaN need not win here: it makes its own weight NaN, and so the total.
            b.store(peak, select(score > peak, score, peak))

        with b.loop(ceil_div(run.count, tile.rows), "tile") as number:

            def place(row: Expr) -> Expr:
                if isinstance(run.count, int):
                    return Spans(run.count, tile.rows).start(number) + row
                return minimum(number * tile.rows + row, run.count - 1)

            sums = micro.multiply(
                b,
                tile,
                _FLOATS,
                [self.depth],
                lambda row, k: key_element(run.start + place(row), k[0]),
                lambda k, vector, lane: queries[k[0], vector * self.lanes + lane],
            )
            with micro.each_sum(b, tile) as (row, vector, lane):
                position = vector * self.lanes + lane
                if run.viewers is None:
                    keep(b.let(masked(sums[row, vector, lane], place(row), position)), place(row), position)
                else:
                    b.store(scores[place(row), position], sums[row, vector, lane])
        if run.viewers is not None:  # a mask lies across the lanes, so it is read only for the keys that need it
            with b.loop(run.count, "key") as key:
                with b.if_(run.viewers[run.start + key] < self.block), self._each_query(b) as (_, position):
                    keep(b.let(masked(scores[key, position], key, position)), key, position)
                with b.else_(), self._each_query(b) as (_, position):
                    keep(b.let(self.score(scores[key, position], self.product_scale, None, None)), key, position)
        return scores, largest

    def softmax(self, b: Builder, run: _Run, scores: Buffer, largest: Buffer) -> tuple[Buffer, Buffer]:
        """The weights, in place of the scores and not yet divided, and the factor for each query's sums."""
        total, inverse = self._filled(b, 0.0), b.allocate("inverse", FLOAT32, [self.block])
        with self._each_query(b) as (at, _):
            b.store(largest[at], shift(largest[at]))
        with blocked(b, total, run.count, vectorized=True) as end_step, b.loop(run.count, "key") as key:
            with self._each_query(b) as (at, position):
                weight = b.let(exp_of_nonpositive(scores[key, position] - largest[at]))
                b.store(scores[key, position], weight)
                b.store(total[at], total[at] + weight)
            end_step(key)
        with self._each_query(b) as (at, position):
            b.store(inverse[position], 1.0 / (self.divisor(total[at]) * headroom(self.key_count)))
        if self.zeroes_nan_rows:
            with b.loop(self.block, "position") as position, b.if_(isnan(inverse[position])):
                b.store(inverse[position], 1.0)
                with b.loop(run.count, "key") as key:
                    b.store(scores[key, position], 0)
        return scores, inverse

    def weigh_values(
        self, b: Builder, head: Sequence[Expr], block: Expr, run: _Run, weights: Buffer, inverse: Buffer, values: Buffer
    ) -> None:
        tile, rows = self.value_tile, minimum(self.query_count - block * self.block, self.block)
        with b.loop(self.panels, "panel") as panel, b.loop(ceil_div(rows, tile.rows), "tile") as number:

            def finish(b: Builder, row: Expr, vector: Expr, weighted: Callable[[Any], Expr]) -> None:
                position = number * tile.rows + row
                with self.columns.vector(b, panel * tile.vectors + vector) as (column, lane):
                    result = weighted(lane) * inverse[position]
                    self.fused.store(b, [*head, self._query(block, position), column], result)

            sums = micro.multiply(
                b,
                tile,
                _FLOATS,
                [run.count],
                lambda row, k: weights[k[0], number * tile.rows + row],
                lambda k, vector, lane: values[panel, run.start + k[0], vector, lane],
            )
            micro.finish(b, tile, sums, finish)

    def _filled(self, b: Builder, value: float) -> Buffer:
        buffer = b.allocate("each_query", FLOAT32, [self.score_tile.vectors, self.lanes])
        with self._each_query(b) as (at, _):
            b.store(buffer[at], const(value, FLOAT32))
        return buffer

    @contextlib.contextmanager
    def _each_query(self, b: Builder) -> Iterator[tuple[tuple[Expr, Expr], Expr]]:
        """Gives the vector and the lane, and the position. LLVM would split a buffer that is read at two widths."""
        with b.unroll(self.score_tile.vectors, "vector") as vector, b.vectorize(self.lanes) as lane:
            yield (vector, lane), vector * self.lanes + lane
