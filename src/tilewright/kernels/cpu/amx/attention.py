"""Attention in bfloat16, with both products in tile registers. The lanes of the softmax run along the keys.

A task packs its head's keys and values once, padded to whole tiles, and takes 32 queries at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT32, INT32, DType
from tilewright.ir import (
    Buffer,
    Builder,
    Dim,
    Expr,
    as_dim,
    as_index,
    cast,
    const,
    if_then_else,
    maximum,
    minimum,
    ramp,
    select,
)
from tilewright.ir.expr import load
from tilewright.ir.intrinsics import across_lanes, isnan, reinterpret
from tilewright.ir.passes.approximate import rough_exp_of_nonpositive
from tilewright.ir.shapes import ceil_div, round_up
from tilewright.ir.summation import blocked
from tilewright.ir.tile_registers import ROWS, WORDS
from tilewright.kernels.attention import halvings, shift
from tilewright.kernels.cpu import attention, decoding
from tilewright.kernels.cpu.amx.tile import Factor, Multiplier, multiplier
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.attention import QueryBlocks
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.packing import LiveColumns
from tilewright.kernels.cpu.tile import Tile, uncrowded
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.rules import broadcast_indices

_TILE = Tile(2 * ROWS, 2, WORDS)
_PANEL = _TILE.columns
"""How many keys are a tile of the first product, and a step of the second."""
_EXPONENT = 0x7F80


def applies(fused: Fused, machine: Machine) -> bool:
    if fused.op is not ops.attention or fused.dtype is not BFLOAT16 or _instruction(machine) is None:
        return False
    (queries, width), depth = fused.shape[-2:], fused.operands[0].shape[-1]
    are_few = isinstance(queries, int) and queries <= decoding.MOST_QUERIES
    return isinstance(depth, int) and isinstance(width, int) and width >= WORDS and not are_few


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    attention.launch(_TileAttention(fused, recorder, machine), recorder, machine)


def _instruction(machine: Machine) -> MatrixInstruction | None:
    return next((each for each in machine.target.tile_products if each.left is BFLOAT16), None)


def _element(operand: Operand, head: Sequence[Expr], row: Expr, column: Expr, exists: Expr) -> Expr:
    return if_then_else(exists, operand[broadcast_indices(operand.shape, [*head, row, column])], const(0, BFLOAT16))


@dataclass(frozen=True)
class _Panels:
    """The keys that a block of queries attends to."""

    first: Dim
    count: Dim


class _TileAttention(QueryBlocks):
    block = _TILE.rows

    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine) -> None:
        super().__init__(fused, recorder, machine)
        instruction = _instruction(machine)
        assert instruction is not None
        self.instruction, self.arithmetic = instruction, Arithmetic.by(instruction)
        self.padded_depth = round_up(self.depth, instruction.depth)
        self.key_panels, self.value_panels = ceil_div(self.key_count, _PANEL), ceil_div(self.columns.count, 2)

    def attend(self, b: Builder, head: Sequence[Expr], first: Expr, count: Expr) -> None:
        keys, values = self._pack_keys(b, head), self._pack_values(b, head)
        are_finite = self._are_finite(b, values) if self.skips_keys else None
        with multiplier(b, self.instruction, _TILE, WORDS) as unit, b.loop(count, "block") as offset:
            block, panels = first + offset, _Panels(0, self.key_panels)
            if are_finite is not None:
                run = self.seen_run(b, head, block, are_finite)
                start = run.start // _PANEL
                panels = _Panels(
                    start, b.let(minimum(ceil_div(run.start + run.count, _PANEL), self.key_panels) - start)
                )
            rows = minimum(self.query_count - block * self.block, self.block)
            scores = self._products(unit, self._copy_queries(b, head, block, rows), keys, panels)
            weights, inverse = self._row_buffer(b, "weights", BFLOAT16), b.allocate("inverse", FLOAT32, [self.block])
            peaks = b.allocate("peaks", FLOAT32, [self.block])
            with b.loop(rows, "row") as row:
                b.store(peaks[row], shift(self._score_row(b, head, block * self.block + row, scores, row, panels)))
            with b.loop(rows, "row") as row:
                b.store(inverse[row], self._weigh_row(b, scores, weights, row, b.let(peaks[row]), panels))
            self._weigh_values(unit, head, block, rows, weights, inverse, values, panels)

    def _row_buffer(self, b: Builder, name: str, dtype: DType) -> Buffer:
        length = as_dim(self.key_panels * _PANEL)
        return b.allocate(name, dtype, [self.block, length], strides=[uncrowded(length, dtype), 1])

    def _pack_keys(self, b: Builder, head: Sequence[Expr]) -> Buffer:
        """Those past the last repeat it."""

        def element(at: Sequence[Expr]) -> Expr:
            return _element(self.keys, head, at[1], minimum(at[0], self.key_count - 1), at[1] < self.depth)

        source = self.arithmetic.in_words(Operand(BFLOAT16, (self.key_panels * _PANEL, self.padded_depth), element))
        packed = b.allocate("keys", INT32, [self.key_panels, source.shape[1], 2, WORDS])
        with b.loop(self.key_panels, "panel") as panel:
            LiveColumns(source, WORDS).copy(b, 2 * panel, 2, lambda k, vector, lane: packed[panel, k[0], vector, lane])
        return packed

    def _pack_values(self, b: Builder, head: Sequence[Expr]) -> Buffer:
        """Those past the last are zero, as their weights will be."""
        packed = b.allocate("values", INT32, [self.value_panels, self.key_panels * WORDS, 2, WORDS])
        with b.loops([packed.shape[1], self.value_panels]) as (pair, panel), b.unroll(2, "vector") as vector:
            with self.columns.vector(b, 2 * panel + vector) as (column, lane):
                parts = [
                    _element(self.values, head, key, column, key < self.key_count) for key in (2 * pair, 2 * pair + 1)
                ]
                b.store(packed[panel, pair, vector, lane], self.arithmetic.word(parts))
        return packed

    def _are_finite(self, b: Builder, values: Buffer) -> Expr:
        """A value that isn't makes a NaN even of a weight of zero, so then no key may be skipped."""
        largest = b.allocate("largest", INT32, [WORDS])
        with b.vectorize(WORDS) as lane:
            b.store(largest[lane], 0)
        with b.loops(values.shape[:-1]) as at, b.vectorize(WORDS) as lane:
            word = b.let(values[(*at, lane)])
            b.store(largest[lane], maximum(largest[lane], maximum(word & _EXPONENT, word >> 16 & _EXPONENT)))
        return b.let(across_lanes("max", _vector(largest)) < _EXPONENT)

    def _copy_queries(self, b: Builder, head: Sequence[Expr], block: Expr, rows: Expr) -> Buffer:
        queries = b.allocate("queries", BFLOAT16, [self.block, self.padded_depth])
        with b.loop(rows, "row") as row, b.loop(self.padded_depth // WORDS) as span, b.vectorize(WORDS) as lane:
            k = span * WORDS + lane
            b.store(queries[row, k], _element(self.queries, head, block * self.block + row, k, k < self.depth))
        return queries

    def _products(self, unit: Multiplier, queries: Buffer, keys: Buffer, panels: _Panels) -> Buffer:
        scores, terms = self._row_buffer(unit.b, "scores", FLOAT32), self.instruction.depth
        with unit.b.loop(panels.count, "panel") as panel:
            left = Factor(lambda at, row: queries[row, at[0] * terms], self.padded_depth)
            right = Factor(lambda at, vector: keys[panels.first + panel, at[0] * WORDS, vector, 0], _PANEL)
            with unit.summing([self.padded_depth // terms], scores, panel * _PANEL) as at:
                unit.step(at, left, right)
        return scores

    def _score_row(
        self, b: Builder, head: Sequence[Expr], query: Expr, scores: Buffer, row: Expr, panels: _Panels
    ) -> Expr:
        """Turns products into scores where they lie, and gives the largest."""
        largest, first = b.allocate("largest", FLOAT32, [WORDS]), panels.first * _PANEL
        with b.vectorize(WORDS) as lane:
            b.store(largest[lane], -math.inf)
        whole = as_dim(minimum(as_index(self.key_count) - first, panels.count * _PANEL) // WORDS)
        for begin, count, is_whole in ((0, whole, True), (whole, 2 * panels.count - whole, False)):
            with b.loop(count, "span") as span, b.vectorize(WORDS) as lane:
                place = (begin + span) * WORDS + lane
                score = self.score(scores[row, place], self.scale, *self.masks(head, query, first + place))
                score = b.let(score if is_whole else if_then_else(first + place < self.key_count, score, -math.inf))
                b.store(scores[row, place], score)
                # A NaN need not win here: it makes its own weight NaN, and so the total.
                b.store(largest[lane], select(score > largest[lane], score, largest[lane]))
        # Integers have the quicker maximum.
        peak = b.let(across_lanes("max", _in_order(reinterpret(_vector(largest), INT32))))
        return b.let(reinterpret(_in_order(peak), FLOAT32))

    def _weigh_row(self, b: Builder, scores: Buffer, weights: Buffer, row: Expr, peak: Expr, panels: _Panels) -> Expr:
        """Stores the weights, not yet divided, and gives the factor for their sums."""
        totals, spans = b.allocate("totals", FLOAT32, [WORDS]), as_dim(2 * panels.count)
        with b.vectorize(WORDS) as lane:
            b.store(totals[lane], 0)
        with blocked(b, totals, spans, vectorized=True) as end_step, b.loop(spans, "span") as span:
            with b.vectorize(WORDS) as lane:
                place = span * WORDS + lane
                weight = b.let(rough_exp_of_nonpositive(scores[row, place] - peak, halvings(self.key_count)))
                b.store(weights[row, place], cast(weight, BFLOAT16))
                b.store(totals[lane], totals[lane] + weight)
            end_step(span)
        inverse = b.variable("inverse", 1.0 / self.divisor(b.let(across_lanes("add", _vector(totals)))))
        if self.zeroes_nan_rows:
            with b.if_(isnan(inverse)):
                b.store(inverse, 1.0)
                with b.loop(spans, "span") as span, b.vectorize(WORDS) as lane:
                    b.store(weights[row, span * WORDS + lane], 0)
        return inverse

    def _weigh_values(
        self,
        unit: Multiplier,
        head: Sequence[Expr],
        block: Expr,
        rows: Expr,
        weights: Buffer,
        inverse: Buffer,
        values: Buffer,
        panels: _Panels,
    ) -> None:
        b = unit.b
        sums = b.allocate("sums", FLOAT32, [self.block, _PANEL])
        with b.loop(self.value_panels, "panel") as panel:
            left = Factor(lambda at, row: weights[row, at[0] * _PANEL], weights.strides[0])
            right = Factor(lambda at, vector: values[panel, (panels.first + at[0]) * WORDS, vector, 0], _PANEL)
            with unit.summing([panels.count], sums) as at:
                unit.step(at, left, right)
            with b.loop(rows, "row") as row, b.unroll(2, "vector") as vector:
                with self.columns.vector(b, 2 * panel + vector) as (column, lane):
                    result = sums[row, vector * WORDS + lane] * inverse[row]
                    self.fused.store(b, [*head, block * self.block + row, column], result)


def _vector(buffer: Buffer) -> Expr:
    return load(buffer, ramp(as_index(0), 1, WORDS))


def _in_order(bits: Expr) -> Expr:
    """From the bits of a float32 to an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
