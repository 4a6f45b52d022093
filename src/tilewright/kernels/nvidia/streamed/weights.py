"""A warp's products for one unit of the depth. Weights are the instruction's 16 rows, and activations its 8 columns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.dtype import FLOAT16, FLOAT32, INT32, DType
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Dim, Expr, Loop, Scope, cast, const
from tilewright.ir.expr import pack
from tilewright.ir.gpu import multiply_fragments, run_of
from tilewright.ir.intrinsics import extract, multiply_add
from tilewright.kernels.gpu.online import filled
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.instructions import CHUNK, WARP, WORD
from tilewright.kernels.nvidia.streamed.layer import Layer
from tilewright.kernels.nvidia.streamed.tiles import FRAGMENT_ROWS, Tile
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.packed import EACH_BYTE, PANEL, UNIT, Decoder, Field, PackedFormat

_HALF = UNIT // 2
"""The depth of one instruction."""


class Unit(NamedTuple):
    """The `number` of a unit within a step, and which stage of the weights and of the activations holds that step."""

    number: Expr
    weight_stage: Expr
    activation_stage: Expr


class Weights:
    """16-bit ones. A line of their `stages` is part of one column's weights, of which a step takes `run` elements."""

    columns_of_a_line = 1

    def __init__(
        self, b: Builder, layer: Layer, tile: Tile, instruction: MatrixInstruction, memory: Expr, thread: Expr
    ) -> None:
        self.b, self.layer, self.tile, self.instruction = b, layer, tile, instruction
        self.lane, self.first_panel = thread % WARP, thread // WARP % tile.column_warps * tile.panels
        self.run, self.stages = self._stages(memory)

    def _stages(self, memory: Expr) -> tuple[int, Buffer]:
        tile, dtype = self.tile, self.layer.dtype
        shape = (tile.stages, tile.columns, tile.depth + CHUNK // dtype.bytes)
        return tile.depth, self.b.alias("weights", dtype, shape, memory, Scope.SHARED)

    def column(self, side: Dim) -> Expr:
        """Within a panel, of the first or the second pair of a lane's sums."""
        return self.lane // 4 + side * 8

    def _row(self, fragment: Expr, within: Expr) -> Dim:
        return fragment * FRAGMENT_ROWS + within if self.tile.rows > 1 else 0

    def multiply(self, sums: Buffer, activations: Buffer, unit: Unit) -> None:
        """Adds to `sums`, which are (panels, fragments, 4)."""
        b, lane, first = self.b, self.lane, unit.number * UNIT
        left = b.allocate("left", WORD, (self.tile.panels, 2, 4))
        with b.loops(left.shape[:2], kind=Loop.UNROLLED) as (panel, half):
            line, k = (self.first_panel + panel) * PANEL + lane % 16, first + half * _HALF + lane // 16 * 8
            b.store(
                run_of(left, panel, half, 0, count=4),
                ptx.load_matrices(self.stages.address(unit.weight_stage, line, k)),
            )
        with b.unroll(self.tile.fragments) as fragment:
            right = b.allocate("right", WORD, (2, 2))
            chunk = activations.address(unit.activation_stage, self._row(fragment, lane % 8), first + lane // 8 * 8)
            b.store(run_of(right, 0, 0, count=4), ptx.load_matrices(chunk))
            with b.unroll(2) as half, b.unroll(self.tile.panels) as panel:
                factors = run_of(left, panel, half, 0, count=4), run_of(right, half, 0, count=2)
                multiply_fragments(b, self.instruction, run_of(sums, panel, fragment, 0, count=4), *factors)


class PackedWeights(Weights):
    """A line is part of a panel. Tensor cores take the levels, which are exact in 16 bits. Scales follow in float32.

    A sum doesn't mind the order of its terms, so a lane takes a quad of neighbours from both factors.
    """

    columns_of_a_line = PANEL

    @property
    def form(self) -> PackedFormat:
        assert self.layer.form is not None
        return self.layer.form

    def _stages(self, memory: Expr) -> tuple[int, Buffer]:
        lines, nbytes = (self.tile.stages, self.tile.columns // PANEL), self.layer.panel_bytes(self.tile.depth)
        dtypes = dict.fromkeys(field.dtype for field in self.form.fields.values())
        self._views = {x: self.b.alias("weights", x, (*lines, nbytes // x.bytes), memory, Scope.SHARED) for x in dtypes}
        return nbytes // INT32.bytes, self._views[INT32]

    def column(self, side: Dim) -> Expr:
        return self.lane // 4 * 2 + side

    def multiply(self, sums: Buffer, activations: Buffer, unit: Unit) -> None:
        *lines, pitch = map(typical, activations.shape)
        words = self.b.alias("pairs", WORD, (*lines, pitch // 2), activations.address(0, 0, 0), Scope.SHARED)
        for halves in ([0], [1]) if self.form.block == _HALF else ([0, 1],):
            self._multiply_block(sums, words, unit, halves)

    def _multiply_block(self, sums: Buffer, activations: Buffer, unit: Unit, halves: Sequence[int]) -> None:
        """For those halves of the unit that share their scales."""
        b, form, panels, dtype = self.b, self.form, self.tile.panels, self.layer.dtype
        within = unit.number % (form.group // UNIT)
        block = (within * UNIT + halves[0] * _HALF) // form.block
        left = b.allocate("left", WORD, (panels, len(halves), 4))
        scales, offsets = (b.allocate(name, FLOAT32, (panels, 2)) for name in ("scales", "offsets"))
        with b.unroll(panels) as panel:
            for side in range(2):
                decoder = Decoder(form, functools.partial(self._read, unit, panel, side))
                b.store(scales[panel, side], decoder.scale(block))
                if form.has_offsets:
                    b.store(offsets[panel, side], decoder.offset(block))
                for number, half in enumerate(halves):
                    quad = b.let(cast(decoder.quad(within, self.lane % 4 + half * 4), WORD), "quad")
                    for pair, word in enumerate(_levels(b, form, dtype, quad, decoder.zero(block))):
                        b.store(left[panel, number, pair * 2 + side], word)

        with b.unroll(self.tile.fragments) as fragment:
            row, first = self._row(fragment, self.lane // 4), unit.number * UNIT // 2 + self.lane % 4 * 2
            right = [b.let(run_of(activations, unit.activation_stage, row, first + n * 8, count=2)) for n in halves]
            ones = pack([_both(dtype, 1)] * 4)
            totals = self._product([ones] * len(halves), right) if form.has_offsets else None
            with b.unroll(panels) as panel:
                part = self._product([run_of(left, panel, n, 0, count=4) for n in range(len(halves))], right)
                with b.unroll(4) as n:
                    total = multiply_add(scales[panel, n // 2], part[n], sums[panel, fragment, n])
                    if totals is not None:
                        total = multiply_add(offsets[panel, n // 2], totals[n], total)
                    b.store(sums[panel, fragment, n], total)

    def _product(self, left: Sequence[Expr], right: Sequence[Expr]) -> Buffer:
        part = filled(self.b, "part", (4,), 0.0)
        for factors in zip(left, right, strict=True):
            multiply_fragments(self.b, self.instruction, run_of(part, 0, count=4), *factors)
        return part

    def _read(self, unit: Unit, panel: Expr, side: int, field: Field, index: Dim) -> Expr:
        """One load serves both of a lane's columns."""
        form, size = self.form, field.dtype.bytes
        group = unit.number // (form.group // UNIT) * (self.layer.panel_bytes(form.group) // size)
        first = group + field.start // size + index * PANEL + self.column(0)
        both = run_of(self._views[field.dtype], unit.weight_stage, self.first_panel + panel, first, count=2)
        return extract(both, side)


def _both(dtype: DType, number: int) -> Expr:
    return const(int(np.array(number, dtype.numpy).view("uint16")) * 0x10001, WORD)


def _levels(b: Builder, form: PackedFormat, dtype: DType, quad: Expr, zero: Expr) -> list[Expr]:
    """A quad's levels less their zero, as two pairs of floats. Under a fixed upper byte, a byte counts from `base`."""
    base = 1024 if dtype is FLOAT16 else 128

    def pairs(four: Expr) -> list[Expr]:
        return [ptx.permute_bytes(four, _both(dtype, base), order) for order in (0x5150, 0x5352)]

    def less(values: Sequence[Expr], number: int) -> list[Expr]:
        """Takes away the zero, and this number."""
        both = (
            ptx.pack_pair(dtype, zero + number, zero + number) if form.zero_points else _both(dtype, form.zero + number)
        )
        return [ptx.subtract_pairs(dtype, value, both) for value in values]

    quad = _looked_up(b, form.table, quad) if form.table else quad
    has_own_zero, is_byte = form.zero_points is not None, form.bits == 8 or bool(form.table)
    if dtype is FLOAT16 or not (is_byte or has_own_zero or form.zero > base):
        return less(pairs(quad), base)
    # A byte's top bit would land in the exponent of a bfloat16. There it makes 256 of 128, which is then taken away.
    low, top = pairs(b.let(quad & 0x7F * EACH_BYTE)), pairs(b.let(~quad & 0x80 * EACH_BYTE))
    centred = [ptx.subtract_pairs(dtype, *both) for both in zip(low, top, strict=True)]
    return centred if form.zero == base and not has_own_zero else less(centred, -base)


def _looked_up(b: Builder, table: Sequence[int], quad: Expr) -> Expr:
    """The entries at four codes. A permutation picks from eight bytes, so the codes' top bits choose between two."""
    words = [const(int.from_bytes(bytes(table[n : n + 4]), "little"), WORD) for n in range(0, len(table), 4)]
    codes = b.let(ptx.permute_bytes(quad | quad >> 4, const(0, WORD), 0x4420))
    low, high = (ptx.permute_bytes(words[n], words[n + 1], codes & 0x7777) for n in (0, 2))
    return b.let(ptx.permute_bytes(low, high, codes >> 1 & 0x4444 | 0x3210))
