"""Attention for a few queries at a time, so that the matrix of scores never exists.

The lanes run over queries. The softmax is then elementwise, and keys and values are read where they lie, at any length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Expr, cast, const, minimum, select
from tilewright.ir.intrinsics import isnan
from tilewright.ir.passes.approximate import exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, is_one
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import Machine, Spans, parallel_loops
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused, Operand
from tilewright.ops.rules import accumulator, broadcast_indices

_QUERY_VECTORS = 2


def applies(fused: Fused) -> bool:
    return accumulator(fused.dtype) is FLOAT32 and isinstance(fused.shape[-1], int)


def build(fused: Fused, machine: Machine) -> None:
    queries, keys, values, mask = fused.operands
    if keys.strides() is None:
        keys = nest.stored(
            fused, machine, keys, (*range(len(keys.shape) - 2), len(keys.shape) - 1, len(keys.shape) - 2)
        )
    if not is_one((values.strides() or [0])[-1]):
        values = nest.stored(fused, machine, values, tuple(range(len(values.shape))))
    *batch_shape, query_count, width = fused.shape
    depth, key_count = keys.shape[-2:]
    lanes = machine.lanes(FLOAT32)
    query_vectors = _QUERY_VECTORS if typical(query_count) > lanes else 1
    score_tile = _best_tile(machine, typical(key_count), query_vectors, lanes, lambda t: t.vectors == query_vectors)
    block, columns = score_tile.columns, Spans.of(width, lanes)
    value_tile = _best_tile(machine, block, typical(columns.count), columns.width, lambda t: block % t.rows == 0)

    b = Builder()
    cycles = key_count * (depth + width) * query_vectors // 2
    with parallel_loops(b, [*batch_shape, ceil_div(query_count, block)], machine, cycles) as (*batch, number):

        def read(operand: Operand, *indices: Any) -> Expr:
            return cast(operand[broadcast_indices(operand.shape, [*batch, *indices])], FLOAT32)

        def query(position: Expr) -> Expr:
            return minimum(number * block + position, query_count - 1)

        transposed = b.allocate("queries", FLOAT32, [depth, block])
        with b.loops([block, depth]) as (column, k):
            b.store(transposed[k, column], read(queries, query(column), k) * fused.attrs["scale"])

        weights = b.allocate("weights", FLOAT32, [key_count, block])
        largest = _filled(b, "largest", block, -math.inf)
        with b.loop(ceil_div(key_count, score_tile.rows), "tile") as tile:

            def key(row: Expr) -> Expr:
                return minimum(tile * score_tile.rows + row, key_count - 1)

            sums = micro.multiply(
                b,
                score_tile,
                Arithmetic.plain(FLOAT32),
                [depth],
                lambda row, k: read(keys, k[0], key(row)),
                lambda k, vector, lane: transposed[k[0], vector * lanes + lane],
            )
            with micro.each_sum(b, score_tile) as (row, vector, lane):
                position = vector * lanes + lane
                score = sums[row, vector, lane]
                score = b.let(score + read(mask, query(position), key(row)) if mask else score)
                b.store(weights[key(row), position], score)
                # A NaN need not win here: it makes its own weight NaN, and so the total.
                b.store(largest[position], select(score > largest[position], score, largest[position]))

        total = _filled(b, "total", block, 0.0)
        with b.loop(key_count, "key") as each, b.vectorize(block) as position:
            weight = b.let(exp_of_nonpositive(weights[each, position] - largest[position]))
            b.store(weights[each, position], weight)
            b.store(total[position], total[position] + weight)
        inverse = b.allocate("inverse", FLOAT32, [block])
        with b.vectorize(block) as position:
            b.store(inverse[position], select(key_count > 0, 1.0 / total[position], 0.0))

        panels = ceil_div(columns.count, value_tile.vectors)
        rows_left = minimum(query_count - number * block, block)
        with b.loop(panels, "panel") as panel, b.loop(ceil_div(rows_left, value_tile.rows), "tile") as tile:

            def finish(b: Builder, row: Expr, vector: Expr, weighted: Callable[[Any], Expr]) -> None:
                position = tile * value_tile.rows + row
                with columns.vector(b, panel * value_tile.vectors + vector) as (column, lane):
                    result = weighted(lane) * inverse[position]
                    if fused.attrs.get("zero_nans"):
                        result = select(isnan(inverse[position]), 0.0, result)
                    fused.store(b, [*batch, query(position), column], result)

            def value(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
                return read(values, k[0], columns.start(panel * value_tile.vectors + vector) + lane)

            sums = micro.multiply(
                b,
                value_tile,
                Arithmetic.plain(FLOAT32),
                [key_count],
                lambda row, k: weights[k[0], tile * value_tile.rows + row],
                value,
            )
            micro.finish(b, value_tile, sums, finish)
    fused.launch(b, "attention", tiled=True)


def _best_tile(machine: Machine, rows: int, vectors: int, lanes: int, suits: Callable[[Tile], bool]) -> Tile:
    def cycles(tile: Tile) -> float:
        return math.ceil(rows / tile.rows) * math.ceil(vectors / tile.vectors) * tile.cycles(machine.target)

    return min(filter(suits, micro.tiles(machine.target, max(rows, 1), vectors, lanes, most_rows=8)), key=cycles)


def _filled(b: Builder, name: str, size: int, value: float) -> Buffer:
    buffer = b.allocate(name, FLOAT32, [size])
    with b.vectorize(size) as lane:
        b.store(buffer[lane], const(value, FLOAT32))
    return buffer
