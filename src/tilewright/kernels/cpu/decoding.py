"""Attention for one query at a time, as when a decoder adds a token. Keys and values are read once, where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.dtype import FLOAT32
from tilewright.ir import Buffer, Builder, Expr, Load, as_index, const, ramp, select, simplify
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import across_lanes, isnan, prefetch
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, is_one
from tilewright.ir.summation import CONTRACTION, blocked
from tilewright.kernels.attention import Attention, element, shift
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Spans
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.ops.rules import broadcast_indices

MOST_QUERIES = 4
"""With more, it pays to fill the lanes with queries."""
_MOST_VECTORS = 8
_KEYS_AHEAD = 32
_SMALLEST_NORMAL = 2.0**-126
"""Smaller weights would be slow to multiply."""


def applies(keys: Operand, lanes: int) -> bool:
    """The lanes run along each key."""
    depth, strides = keys.shape[-2], keys.strides()
    fits = isinstance(depth, int) and depth % lanes == 0 and depth <= CONTRACTION.plain
    return fits and strides is not None and is_one(strides[-2])


def attend(b: Builder, fused: Fused, attention: Attention, head: Sequence[Expr], query: Expr, lanes: int) -> None:
    weights, largest = _scores(b, attention, head, query, lanes)
    _softmax(b, attention, weights, largest, lanes)
    columns = Spans.of(fused.shape[-1], lanes)
    panels = ceil_div(columns.count, _MOST_VECTORS)
    tile = Tile(1, ceil_div(columns.count, panels), columns.width)
    with b.loop(panels, "panel") as panel:

        def value(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
            return element(attention.values, head, k[0], columns.start(panel * tile.vectors + vector) + lane)

        def finish(b: Builder, row: Expr, vector: Expr, weighted: Callable[[Any], Expr]) -> None:
            with columns.vector(b, panel * tile.vectors + vector) as (column, lane):
                fused.store(b, [*head, query, column], weighted(lane))

        depth = [attention.key_count]
        sums = micro.multiply(b, tile, Arithmetic.plain(FLOAT32), depth, lambda _, k: weights[k[0]], value)
        micro.finish(b, tile, sums, finish)


def _softmax(b: Builder, attention: Attention, scores: Buffer, largest: Expr, lanes: int) -> None:
    """In place."""
    spans, totals = ceil_div(attention.key_count, lanes), b.allocate("totals", FLOAT32, [lanes])
    with b.vectorize(lanes) as lane:
        b.store(totals[lane], 0)
    with blocked(b, totals, spans, vectorized=True) as end_step, b.loop(spans, "span") as span:
        with b.vectorize(lanes) as lane:
            weight = b.let(exp_of_nonpositive(scores[span * lanes + lane] - shift(largest)))
            b.store(scores[span * lanes + lane], weight)
            b.store(totals[lane], totals[lane] + weight)
        end_step(span)
    total = b.let(across_lanes("add", totals[ramp(0, 1, lanes)]))
    inverse = b.let(1.0 / attention.divisor(total))
    with b.loop(spans, "span") as span, b.vectorize(lanes) as lane:
        weight = b.let(scores[span * lanes + lane] * inverse)
        is_zero = weight < _SMALLEST_NORMAL
        if attention.zeroes_nan_rows:
            is_zero |= isnan(weight)
        b.store(scores[span * lanes + lane], select(is_zero, 0.0, weight))


def _scores(b: Builder, attention: Attention, head: Sequence[Expr], query: Expr, lanes: int) -> tuple[Buffer, Expr]:
    """Padded to whole vectors with scores that weigh nothing, and the largest."""
    depth, key_count = attention.keys.shape[-2:]
    scaled, scores = b.allocate("query", FLOAT32, [depth]), b.allocate("scores", FLOAT32, [key_count + lanes])
    with b.loop(depth // lanes) as span, b.vectorize(lanes) as lane:
        k = span * lanes + lane
        b.store(scaled[k], element(attention.queries, head, query, k) * attention.query_scale)
    largest = b.variable("largest", const(-math.inf, FLOAT32))
    with b.loop(key_count, "key") as key:
        _fetch(b, attention.keys, head, [0, key + _KEYS_AHEAD], -2)
        _fetch(b, attention.values, head, [key, 0], -1)
        partial = b.allocate("partial", FLOAT32, [lanes])
        with b.vectorize(lanes) as lane:
            b.store(partial[lane], 0)
        with b.loop(depth // lanes) as span, b.vectorize(lanes) as lane:
            k = span * lanes + lane
            b.store(partial[lane], partial[lane] + scaled[k] * element(attention.keys, head, k, key))
        product = b.let(across_lanes("add", partial[ramp(0, 1, lanes)]))
        score = b.let(attention.score(product, attention.product_scale, *attention.masks(head, query, key)))
        b.store(scores[key], score)
        # A NaN need not win here: it makes its own weight NaN, and so the total.
        b.store(largest, select(score > largest, score, largest))
    with b.vectorize(lanes) as lane:
        b.store(scores[key_count + lane], -math.inf)
    return scores, b.let(largest)


def _fetch(b: Builder, operand: Operand, head: Sequence[Expr], start: Sequence[Expr | int], axis: int) -> None:
    """Asks for one key or value, if it is a run of memory. The hardware would start anew at each page of a cache."""
    strides, size = operand.strides(), operand.shape[axis]
    if strides is not None and is_one(strides[axis]) and isinstance(size, int):
        first = simplify(operand[broadcast_indices(operand.shape, [*head, *map(as_index, start)])])
        if isinstance(first, Load):
            with b.unroll(math.ceil(size * operand.dtype.bytes / micro.CACHE_LINE), "line") as line:
                offset = line * (micro.CACHE_LINE // operand.dtype.bytes)
                b.evaluate(prefetch(address(first.buffer, first.index + offset), 2))
