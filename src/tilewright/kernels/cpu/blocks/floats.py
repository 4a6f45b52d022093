"""Activations stay float32, and each weight becomes the float that it stands for."""

from __future__ import annotations

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir import Buffer, Builder, cast
from tilewright.ir.intrinsics import multiply_add, reinterpret
from tilewright.kernels.cpu.blocks.tile import Tile, parts
from tilewright.kernels.cpu.machine import Machine
from tilewright.ops.packed import QUADS, UNIT, PackedFormat


class FloatProducts:
    record, cycles = UNIT, UNIT

    def __init__(self, form: PackedFormat, machine: Machine) -> None:
        self._form, self.lanes = form, machine.lanes(FLOAT32)
        self.heights: tuple[int, ...] = (12, 4, 1) if machine.target.registers == 32 else (10, 2, 1)
        self._vectors = 2 if machine.target.registers == 32 else 1

    def vectors(self, height: int) -> int:
        return self._vectors if height == self.heights[0] else 2

    def stage(self, b: Builder, values: Buffer, record: Buffer) -> None:
        with b.vectorize(UNIT) as lane:
            b.store(record[lane], reinterpret(values[lane], INT32))

    def add(self, b: Builder, tile: Tile) -> None:
        form, count = self._form, QUADS // parts(self._form)
        for part in range(parts(form)):
            block = tile.block(part)
            scales = [b.let(weights.scale(block)) for weights in tile.weights]
            zeros = [b.let(weights.zero(block)) for weights in tile.weights]
            offsets = [b.let(weights.offset(block)) for weights in tile.weights if form.has_offsets]
            with b.loop(count, "quad") as number:
                quad = part * count + number
                words = [b.let(tile.levels(weights, quad)) for weights in tile.weights]
                with b.unroll(4, "byte") as byte:
                    values = []
                    for vector, word in enumerate(words):
                        centred = cast(word >> cast(byte * 8, INT32) & 255, FLOAT32) - zeros[vector]
                        scale = scales[vector]
                        values.append(
                            b.let(multiply_add(centred, scale, offsets[vector]) if offsets else centred * scale)
                        )
                    with b.unroll(tile.rows, "row") as row:
                        x = b.let(reinterpret(tile.records[row, quad * 4 + byte], FLOAT32))
                        for vector, value in enumerate(values):
                            total = tile.sums[row, vector, tile.lane]
                            b.store(total, multiply_add(x, value, total))
