"""Attention for a few queries at a time, so that the matrix of scores never exists.

The lanes run over queries. The softmax is then elementwise, and the keys are read where they lie, at any length.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Expr, as_index, const, minimum, prove, select, simplify
from tilewright.ir.intrinsics import isnan
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, product, smaller, unravel
from tilewright.ir.summation import blocked
from tilewright.kernels.attention import Attention, element, headroom, shift
from tilewright.kernels.cpu import decoding, nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, share
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused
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


def applies(fused: Fused) -> bool:
    return accumulator(fused.dtype) is FLOAT32 and isinstance(fused.shape[-1], int)


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, kernel = Builder(), _Attention(fused, recorder, machine)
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


class _Attention(Attention):
    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine) -> None:
        super().__init__(fused)
        self.fused, self.lanes = fused, machine.lanes(FLOAT32)
        if self.keys.strides() is None:
            rank = len(self.keys.shape)
            self.keys = nest.stored(recorder, machine, self.keys, (*range(rank - 2), rank - 1, rank - 2))
        self.depth, self.columns = self.keys.shape[-2], Spans.of(fused.shape[-1], self.lanes)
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
        """For `count` blocks of queries."""
        values = self.pack_values(b, head)
        with b.loop(count, "block") as offset:
            weights, inverse = self.softmax(b, *self.scores(b, head, first + offset))
            self.weigh_values(b, head, first + offset, weights, inverse, values)

    def _query(self, block: Expr, position: Expr) -> Expr:
        """Positions past the last query repeat it."""
        return minimum(block * self.block + position, self.query_count - 1)

    def pack_values(self, b: Builder, head: Sequence[Expr]) -> Buffer:
        """One head's rows lie far apart, where they would crowd a few sets of the cache."""
        tile, factor = self.value_tile, b.let(headroom(self.key_count))
        packed = b.allocate("values", FLOAT32, [self.panels, self.key_count, tile.vectors, tile.lanes])
        with b.loops([self.key_count, self.panels]) as (key, panel), b.unroll(tile.vectors) as vector:
            with self.columns.vector(b, panel * tile.vectors + vector) as (column, lane):
                b.store(packed[panel, key, vector, lane], element(self.values, head, key, column) * factor)
        return packed

    def scores(self, b: Builder, head: Sequence[Expr], block: Expr) -> tuple[Buffer, Buffer]:
        """By key and query, and the largest for each query."""
        tile, queries = self.score_tile, b.allocate("queries", FLOAT32, [self.depth, self.block])
        with b.loops([self.block, self.depth]) as (column, k):
            b.store(queries[k, column], element(self.queries, head, self._query(block, column), k) * self.query_scale)
        scores, largest = b.allocate("scores", FLOAT32, [self.key_count, self.block]), self._filled(b, -math.inf)
        with b.loop(ceil_div(self.key_count, tile.rows), "tile") as number:

            def key(row: Expr) -> Expr:
                if isinstance(self.key_count, int):
                    return Spans(self.key_count, tile.rows).start(number) + row
                return minimum(number * tile.rows + row, self.key_count - 1)

            sums = micro.multiply(
                b,
                tile,
                _FLOATS,
                [self.depth],
                lambda row, k: element(self.keys, head, k[0], key(row)),
                lambda k, vector, lane: queries[k[0], vector * self.lanes + lane],
            )
            with micro.each_sum(b, tile) as (row, vector, lane):
                position = vector * self.lanes + lane
                masks = self.masks(head, self._query(block, position), key(row))
                score = b.let(self.score(sums[row, vector, lane], self.product_scale, *masks))
                b.store(scores[key(row), position], score)
                # A NaN need not win here: it makes its own weight NaN, and so the total.
                b.store(largest[position], select(score > largest[position], score, largest[position]))
        return scores, largest

    def softmax(self, b: Builder, scores: Buffer, largest: Buffer) -> tuple[Buffer, Buffer]:
        """The weights, in place of the scores and not yet divided, and the factor for each query's sums."""
        total, inverse = self._filled(b, 0.0), b.allocate("inverse", FLOAT32, [self.block])
        with b.vectorize(self.block) as position:
            b.store(largest[position], shift(largest[position]))
        with blocked(b, total, self.key_count, vectorized=True) as end_step, b.loop(self.key_count, "key") as key:
            with b.vectorize(self.block) as position:
                weight = b.let(exp_of_nonpositive(scores[key, position] - largest[position]))
                b.store(scores[key, position], weight)
                b.store(total[position], total[position] + weight)
            end_step(key)
        with b.vectorize(self.block) as position:
            b.store(inverse[position], 1.0 / (self.divisor(total[position]) * headroom(self.key_count)))
        if self.zeroes_nan_rows:
            with b.loop(self.block, "position") as position, b.if_(isnan(inverse[position])):
                b.store(inverse[position], 1.0)
                with b.loop(self.key_count, "key") as key:
                    b.store(scores[key, position], 0)
        return scores, inverse

    def weigh_values(
        self, b: Builder, head: Sequence[Expr], block: Expr, weights: Buffer, inverse: Buffer, values: Buffer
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
                [self.key_count],
                lambda row, k: weights[k[0], number * tile.rows + row],
                lambda k, vector, lane: values[panel, k[0], vector, lane],
            )
            micro.finish(b, tile, sums, finish)

    def _filled(self, b: Builder, value: float) -> Buffer:
        buffer = b.allocate("each_query", FLOAT32, [self.block])
        with b.vectorize(self.block) as lane:
            b.store(buffer[lane], const(value, FLOAT32))
        return buffer
