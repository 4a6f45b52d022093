"""Each unit of activations is rounded to int8, and meets the weights' levels in integer dot products.

A record has the unit's eight quads, its scale, and for each of its parts a word that stands for the sum of the codes.
With that sum, the zero and the offset of a block cost at most one operation, rather than one for each weight.
"""

from __future__ import annotations

import math

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir import Buffer, Builder, cast, const, maximum, ramp, select
from tilewright.ir.dot_products import add_pairs, dot_product
from tilewright.ir.expr import load
from tilewright.ir.intrinsics import across_lanes, multiply_add, reinterpret, round_even
from tilewright.kernels.cpu.blocks.tile import Tile, parts
from tilewright.kernels.cpu.machine import Machine
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.packed import EACH_BYTE, PANEL, QUADS, UNIT, PackedFormat

_LARGEST = 127
_SCALE, _SUMS = QUADS, QUADS + 1
"""Places in a record."""
_INFINITY = 0x7F800000


def integer_products(form: PackedFormat, machine: Machine) -> IntegerProducts | None:
    """None if the target multiplies no bytes."""
    target = machine.target
    usable = (8, 16) if "ssse3" in target.features else (8,)
    instruction = next((x for x in target.dot_products if x.sums is INT32 and x.left.bits in usable), None)
    return IntegerProducts(form, machine, instruction) if instruction else None


class IntegerProducts:
    """If the `instruction` takes 16 bits, bytes are first multiplied and summed in pairs."""

    cycles = 10

    def __init__(self, form: PackedFormat, machine: Machine, instruction: MatrixInstruction) -> None:
        self._form, self._instruction = form, instruction
        self._bits = 8 if form.table else form.bits
        self._bias = 128 if self._bits == 8 and instruction.left == "int8" else 0
        """What is taken from each level, for an instruction whose bytes are signed."""
        self._is_uniform = not (form.has_offsets or form.zero_points)
        """Whether a block's zero is all that its sum of activations is needed for, and is the same for all blocks."""
        self._vectors = 2 if machine.target.registers == 32 else 1
        # With two parts to a unit, the taller tile runs out of registers.
        self.heights: tuple[int, ...] = (6 if parts(form) == 1 else 4, 2, 1)
        self.record = _SUMS + parts(form)
        self.lanes = max(instruction.vector_bits) // 32

    def vectors(self, height: int) -> int:
        return self._vectors if height == self.heights[0] else PANEL // self.lanes

    def stage(self, b: Builder, values: Buffer, record: Buffer) -> None:
        x = b.let(load(values, ramp(const(0, "int64"), 1, UNIT)))
        # As integers, magnitudes keep their order, and NaN is the largest.
        peak = b.let(across_lanes("max", reinterpret(x, INT32) & 0x7FFFFFFF))
        scale = b.let(select(peak < _INFINITY, reinterpret(peak, FLOAT32) / _LARGEST, math.nan))
        codes = b.allocate("codes", INT32, [UNIT])
        octets = b.alias("octets", "int8", [UNIT], record.address())
        with b.vectorize(UNIT) as lane:
            fraction = values[lane] / reinterpret(maximum(peak, 1), FLOAT32)
            b.store(codes[lane], cast(round_even(fraction * _LARGEST), INT32))
            b.store(octets[lane], cast(codes[lane], "int8"))
        b.store(record[_SCALE], reinterpret(scale, INT32))
        length = UNIT // parts(self._form)
        for part in range(parts(self._form)):
            total = across_lanes("add", load(codes, ramp(const(part * length, "int64"), 1, length)))
            if self._is_uniform:
                b.store(record[_SUMS + part], total * (self._bias - self._form.zero))
            else:
                b.store(record[_SUMS + part], reinterpret(cast(total, FLOAT32) * scale, INT32))

    def add(self, b: Builder, tile: Tile) -> None:
        count, vectors = QUADS // parts(self._form), len(tile.weights)
        for part in range(parts(self._form)):
            totals = b.allocate("totals", INT32, [tile.rows, vectors])
            with b.unroll(tile.rows, "row") as row, b.unroll(vectors, "vector") as vector:
                b.store(totals[row, vector], tile.records[row, _SUMS + part] if self._is_uniform else 0)
            quads = range(part * count, (part + 1) * count)
            if self._instruction.left.bits == 8:
                self._by_fours(b, tile, totals, quads)
            else:
                self._by_pairs(b, tile, totals, quads)
            self._scale(b, tile, totals, part)

    def _by_fours(self, b: Builder, tile: Tile, totals: Buffer, quads: range) -> None:
        for quad in quads:
            words = [tile.levels(weights, quad) for weights in tile.weights]
            words = [b.let(word ^ -0x7F7F7F80 if self._bias else word) for word in words]
            with b.unroll(tile.rows, "row") as row:
                x = b.let(tile.records[row, quad])
                for vector, word in enumerate(words):
                    b.store(totals[row, vector], dot_product(self._instruction, totals[row, vector], word, x))

    def _by_pairs(self, b: Builder, tile: Tile, totals: Buffer, quads: range) -> None:
        """Sums stay in 16 bits for as long as they can't overflow. Wide levels go in two halves, so that they can."""
        bits = 4 if self._bits > 6 else self._bits
        run = 0x7FFF // (2 * _LARGEST * ((1 << bits) - 1))
        for shift in range(0, self._bits, bits):
            for first in range(0, len(quads), run):
                pairs = b.allocate("pairs", INT32, totals.shape)
                for quad in quads[first : first + run]:
                    words = [tile.levels(weights, quad) for weights in tile.weights]
                    words = [b.let(word >> shift & 15 * EACH_BYTE if bits < self._bits else word) for word in words]
                    with b.unroll(tile.rows, "row") as row:
                        x = b.let(tile.records[row, quad])
                        for vector, word in enumerate(words):
                            earlier = const(0, INT32) if quad == quads[first] else pairs[row, vector]
                            b.store(pairs[row, vector], add_pairs(earlier, word, x))
                with b.unroll(tile.rows, "row") as row, b.unroll(len(tile.weights), "vector") as each:
                    weight = const(0x00010001 << shift, INT32)
                    b.store(
                        totals[row, each], dot_product(self._instruction, totals[row, each], pairs[row, each], weight)
                    )

    def _scale(self, b: Builder, tile: Tile, totals: Buffer, part: int) -> None:
        block = tile.block(part)
        for vector, weights in enumerate(tile.weights):
            scale = b.let(weights.scale(block))
            offset = scale * (self._bias - weights.zero(block))
            if self._form.has_offsets:
                is_shifted = self._form.zero_points or self._form.zero != self._bias
                offset = weights.offset(block) + offset if is_shifted else weights.offset(block)
            offset = offset if self._is_uniform else b.let(offset)
            with b.unroll(tile.rows, "row") as row:
                total = tile.sums[row, vector, tile.lane]
                both = scale * reinterpret(tile.records[row, _SCALE], FLOAT32)
                b.store(total, multiply_add(cast(totals[row, vector], FLOAT32), both, total))
                if not self._is_uniform:
                    b.store(total, multiply_add(reinterpret(tile.records[row, _SUMS + part], FLOAT32), offset, total))
