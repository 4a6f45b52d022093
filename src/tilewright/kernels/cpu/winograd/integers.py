"""Winograd's method on `ops.bounded_conv`, exactly, at the points 0, ±1, ±2 and infinity.

Spread patches and transformed filters fit in 16 bits. The filters' fractions are multiplied out, so sums wrap around
to a multiple of the result. An odd factor is undone by its inverse modulo 2³², and a power of two by a shift.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.dtype import INT32
from tilewright.graph import Value, constant
from tilewright.ir import Buffer, Builder, Expr, Load, Var, if_then_else, minimum
from tilewright.ir.shapes import product, unravel
from tilewright.ir.traverse import nodes
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.winograd.choice import Choice, arithmetic_of
from tilewright.kernels.cpu.winograd.filters import transform_filters
from tilewright.kernels.cpu.winograd.kernel import Patches, Product, Winograd
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import load_steps
from tilewright.ops.windows import inside

_FILTER_MATRICES = {
    2: ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    4: ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
}
"""By the number of outputs. They are 2 and 24 times too large, but for a last factor of 4 that would not fit."""
_INVERSE_OF_NINE = pow(9, -1, 1 << 32)
_MOST_NODES = 8
"""Of data, in an operand that is computed again for each patch that holds it."""


def _spread(x: Sequence[Expr]) -> list[Expr]:
    if len(x) == 4:
        return [x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]]
    even, odd = x[4] - x[2], x[3] - x[1]
    inner_even, inner_odd = x[4] - (x[2] << 2), x[3] - (x[1] << 2)
    first, last = (x[0] - x[2] << 2) + even, x[5] - x[3] - (odd << 2)
    return [first, inner_even + inner_odd, inner_even - inner_odd, even + (odd << 1), even - (odd << 1), last]


def _interpolate(m: Sequence[Expr]) -> list[Expr]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd + m[3]]
    outer_even, outer_odd = m[3] + m[4], m[3] - m[4] << 1
    return [m[0] + even + outer_even, odd + outer_odd, even + (outer_even << 2), odd + (outer_odd + m[5] << 2)]


def _divided(multiple: Expr, outputs: int) -> Expr:
    """By 2² or 24²."""
    return multiple >> 2 if outputs == 2 else multiple * _INVERSE_OF_NINE >> 6


class IntegerWinograd(Winograd):
    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine, choice: Choice) -> None:
        super().__init__(fused, recorder, machine, choice, arithmetic_of(fused.anchor, machine))

        def transform(w: Value) -> Value:
            matrix = constant(_FILTER_MATRICES[self.filtering.outputs], w.dtype)
            filters = transform_filters(w, matrix, tile=self.tile, group_panels=choice.group_panels, terms=2)
            return ops.reshape(filters, shape=(-1,))

        self._filters = words = recorder.prepared(fused.operands[1], transform)
        words.dtype, words.shape = INT32, (words.shape[0] // 2,)

    def is_read_in_place(self, x: Operand) -> bool:
        """Bytes are widened where they are read."""
        axes = [Var(f"i{n}") for n in range(len(x.shape))]
        data = [node for node in nodes(x[axes]) if node.is_data]
        is_cheap = len(data) <= _MOST_NODES and sum(isinstance(node, Load) for node in data) == 1
        return is_cheap and load_steps([x[axes]], dict(zip(axes, x.shape, strict=True)))[axes[1]] == 1

    def filters_at(self, b: Builder, group: Expr, line: Expr) -> tuple[Buffer, Expr, bool]:
        size = self.filtering.size
        words = product([size, self.choice.group_panels, self.channels.extent // 2, self.tile.columns])
        return self._filters, (group * size + line) * words, True

    def spread(self, b: Builder, patch: Expr, patches: Patches, row: Expr) -> None:
        size, limits, (image, corner) = self.filtering.size, self.x.shape[2:], self.corner(patch)
        with b.loop(self.channels.count, "span") as span, self.channels.vector(b, span) as (channel, _):
            half = b.allocate("half", self.x.dtype, [size, size])

            def across(*, checked: bool) -> None:
                with b.loop(size, "line") as line:
                    places = [(corner[0] + line, corner[1] + n) for n in range(size)]
                    pixels = [self.x[(image, channel, *at)] for at in places]
                    if checked:
                        pixels = [if_then_else(inside(at, limits), x, 0) for at, x in zip(places, pixels, strict=True)]
                    for n, value in enumerate(_spread(list(map(b.let, pixels)))):
                        b.store(half[line, n], value)

            with b.if_(inside([*corner, *(start + size - 1 for start in corner)], limits * 2)):
                across(checked=False)
            with b.else_():
                across(checked=True)
            with b.loop(size, "column") as column:
                for n, value in enumerate(_spread([b.let(half[n, column]) for n in range(size)])):
                    b.store(patches.spread[n * size + column, row, channel], value)

    def finish(self, b: Builder, patches: Patches, row: Expr, patch: Expr, span: Expr, product_at: Product) -> None:
        size, outputs, (height, width) = self.filtering.size, self.filtering.outputs, self.fused.shape[2:]
        image, down, along = unravel(patch, self.grid)
        top, left = down * outputs, along * outputs
        with self.columns.vector(b, span) as (channel, lane):
            half = b.allocate("half", INT32, [outputs, size])
            with b.loop(size, "column") as column:
                for n, value in enumerate(
                    _interpolate([b.let(product_at(n * size + column, lane)) for n in range(size)])
                ):
                    b.store(half[n, column], value)
            with b.loop(minimum(height - top, outputs), "line") as line:
                for n, value in enumerate(map(b.let, _interpolate([b.let(half[line, n]) for n in range(size)]))):
                    with b.if_(left + n < width):
                        self.fused.store(b, [image, channel, top + line, left + n], _divided(value, outputs))
