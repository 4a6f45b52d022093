"""Activations stay float32, and each weight becomes the float that it stands for."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir import Buffer, Builder, Expr, const
from tilewright.ir.intrinsics import multiply_add, reinterpret
from tilewright.ir.stmt import Loop
from tilewright.kernels.cpu.blocks.tile import Tile, parts
from tilewright.kernels.cpu.machine import Machine
from tilewright.ops.packed import PANEL, QUADS, UNIT, Decoder, PackedFormat

_SUMS_IN_FLIGHT = 4


class FloatProducts:
    record, cycles = UNIT, UNIT

    def __init__(self, form: PackedFormat, machine: Machine) -> None:
        self._form, self.lanes = form, machine.lanes(FLOAT32)
        self.heights: tuple[int, ...] = (8, 4, 2, 1) if machine.target.registers == 32 else (6, 2, 1)
        self.expands = machine.target.registers < 32
        """Whether the tallest tiles share a band of floats, since they have no registers left to decode in."""
        self._vectors = 2 if machine.target.registers == 32 else 1

    def vectors(self, height: int) -> int:
        return min(PANEL // self.lanes, 2) if height == 1 else self._vectors

    def stage(self, b: Builder, values: Buffer, record: Buffer) -> None:
        with b.vectorize(UNIT) as lane:
            b.store(record[lane], reinterpret(values[lane], INT32))

    def add(self, b: Builder, tile: Tile) -> None:
        count, vectors = QUADS // parts(self._form), len(tile.weights)
        # A small tile has too few sums to hide the latency of additions, so each byte of a quad gets its own.
        is_small = tile.rows * vectors < _SUMS_IN_FLIGHT
        partial = b.allocate("partial", FLOAT32, [tile.rows, vectors, 4])
        if is_small:
            with b.loops(partial.shape, kind=Loop.UNROLLED) as at:
                b.store(partial[at], -0.0)
        for part in range(parts(self._form)):
            decoders = [self._decoder(b, weights, tile.block(part)) for weights in tile.weights]
            with b.loop(count, "quad", Loop.UNROLLED if is_small else Loop.SERIAL) as number:
                quad = part * count + number
                words = [b.let(tile.levels(weights, quad)) for weights in tile.weights]
                for byte in range(4):
                    values = [b.let(decode(word, byte)) for decode, word in zip(decoders, words, strict=True)]
                    with b.unroll(tile.rows, "row") as row:
                        x = b.let(reinterpret(tile.records[row, quad * 4 + byte], FLOAT32))
                        for vector, value in enumerate(values):
                            total = partial[row, vector, byte] if is_small else tile.sums[row, vector, tile.lane]
                            b.store(total, multiply_add(x, value, total))
        if is_small:
            with b.loops([tile.rows, vectors], kind=Loop.UNROLLED) as at:
                first, second, third, fourth = (partial[(*at, byte)] for byte in range(4))
                total = tile.sums[(*at, tile.lane)]
                b.store(total, total + ((first + second) + (third + fourth)))

    def expand(self, b: Builder, tile: Tile, place: Callable[[Expr, int], Expr]) -> None:
        """Stores the unit's weights as floats, each at the `place` for its depth and its vector."""
        count = QUADS // parts(self._form)
        for part in range(parts(self._form)):
            for vector, weights in enumerate(tile.weights):
                decode = self._decoder(b, weights, tile.block(part))
                with b.loop(count, "quad") as number:
                    word = b.let(tile.levels(weights, part * count + number))
                    for byte in range(4):
                        b.store(place((part * count + number) * 4 + byte, vector), decode(word, byte))

    def _decoder(self, b: Builder, weights: Decoder, block: Expr) -> Callable[[Expr, int], Expr]:
        """Gives the weight for a byte of a quad of this block."""
        form = self._form
        scale, zero = b.let(weights.scale(block)), b.let(weights.zero(block))
        offset = b.let(weights.offset(block)) if form.has_offsets else None

        def decode(word: Expr, byte: int) -> Expr:
            # Set into the fraction of the right power of two, a level is added to it, with no conversion.
            shift = byte % 2 * 8
            power = const(2.0 ** (23 - shift), FLOAT32)
            raised = reinterpret(word >> byte // 2 * 16 & 255 << shift | (150 - shift) << 23, FLOAT32)
            is_whole = form.zero_points is None or form.zero_points.is_integer
            centred = raised - (power + zero) if is_whole else raised - power - zero
            return centred * scale if offset is None else multiply_add(centred, scale, offset)

        return decode
