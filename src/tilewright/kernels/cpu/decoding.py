"""Attention for one query at a time, as when a decoder adds a token. Keys and values are read once, where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.dtype import FLOAT32
from tilewright.ir import Buffer, Builder, Expr, const, ramp, select
from tilewright.ir.intrinsics import across_lanes, isnan
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, is_one
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Spans
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused, Operand

MOST_QUERIES = 4
"""With more, it pays to fill the lanes with queries."""
_MOST_VECTORS = 8

Read: TypeAlias = Callable[..., Expr]
"""An operand's element in float32, at two indices within one head."""


def applies(keys: Operand, lanes: int) -> bool:
    """The lanes run along each key."""
    depth, strides = keys.shape[-2], keys.strides()
    return isinstance(depth, int) and depth % lanes == 0 and strides is not None and is_one(strides[-2])


def attend(b: Builder, fused: Fused, keys: Operand, read: Read, head: Sequence[Expr], query: Expr, lanes: int) -> None:
    key_count, values = keys.shape[-1], fused.operands[2]
    weights, largest = _scores(b, fused, keys, read, query, lanes)
    totals = b.allocate("totals", FLOAT32, [lanes])
    with b.vectorize(lanes) as lane:
        b.store(totals[lane], 0)
    with b.loop(ceil_div(key_count, lanes), "span") as span, b.vectorize(lanes) as lane:
        weight = b.let(exp_of_nonpositive(weights[span * lanes + lane] - largest))
        b.store(weights[span * lanes + lane], weight)
        b.store(totals[lane], totals[lane] + weight)
    inverse = b.let(select(key_count > 0, 1.0 / across_lanes("add", totals[ramp(0, 1, lanes)]), 0.0))

    columns = Spans.of(fused.shape[-1], lanes)
    panels = ceil_div(columns.count, _MOST_VECTORS)
    tile = Tile(1, ceil_div(columns.count, panels), columns.width)
    with b.loop(panels, "panel") as panel:

        def value(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
            return read(values, k[0], columns.start(panel * tile.vectors + vector) + lane)

        def finish(b: Builder, row: Expr, vector: Expr, weighted: Callable[[Any], Expr]) -> None:
            with columns.vector(b, panel * tile.vectors + vector) as (column, lane):
                result = weighted(lane) * inverse
                result = select(isnan(inverse), 0.0, result) if fused.attrs.get("zero_nans") else result
                fused.store(b, [*head, query, column], result)

        sums = micro.multiply(b, tile, Arithmetic.plain(FLOAT32), [key_count], lambda _, k: weights[k[0]], value)
        micro.finish(b, tile, sums, finish)


def _scores(b: Builder, fused: Fused, keys: Operand, read: Read, query: Expr, lanes: int) -> tuple[Buffer, Expr]:
    """Padded to whole vectors with scores that weigh nothing, and the largest."""
    queries, mask, (depth, key_count) = fused.operands[0], fused.operands[3], keys.shape[-2:]
    scaled, scores = b.allocate("query", FLOAT32, [depth]), b.allocate("scores", FLOAT32, [key_count + lanes])
    with b.loop(depth // lanes) as span, b.vectorize(lanes) as lane:
        b.store(scaled[span * lanes + lane], read(queries, query, span * lanes + lane) * fused.attrs["scale"])
    largest = b.variable("largest", const(-math.inf, FLOAT32))
    with b.loop(key_count, "key") as key:
        partial = b.allocate("partial", FLOAT32, [lanes])
        with b.vectorize(lanes) as lane:
            b.store(partial[lane], 0)
        with b.loop(depth // lanes) as span, b.vectorize(lanes) as lane:
            k = span * lanes + lane
            b.store(partial[lane], partial[lane] + scaled[k] * read(keys, k, key))
        score = across_lanes("add", partial[ramp(0, 1, lanes)])
        score = b.let(score + read(mask, query, key) if mask else score)
        b.store(scores[key], score)
        # A NaN need not win here: it makes its own weight NaN, and so the total.
        b.store(largest, select(score > largest, score, largest))
    with b.vectorize(lanes) as lane:
        b.store(scores[key_count + lane], -math.inf)
    return scores, b.let(largest)
