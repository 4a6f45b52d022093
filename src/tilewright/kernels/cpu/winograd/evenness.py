"""Whether Winograd's method may take a patch.

The method mixes all of a patch's pixels into each of its outputs, and they cancel only up to rounding. That is harmless
while every window holds a value not far below the patch's largest. A NaN, an outlier or a hole of zeros would show in
outputs whose windows don't hold it, so such a patch is convolved directly.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32
from tilewright.graph import Value
from tilewright.ir import Builder, Expr, maximum, minimum, ramp
from tilewright.ir.intrinsics import across_lanes, reinterpret
from tilewright.kernels.cpu.winograd.toom_cook import Filtering

_WIDEST_RATIO = 256.0
_LARGEST_PRODUCT = 2.0**90
"""Leaves room for the sum over the channels, and for what the transforms multiply by."""


def witnesses(filtering: Filtering, rank: int) -> Iterator[tuple[int, ...]]:
    """The middle of a patch. Every output's window holds one of these places, and no lone outlier fills them all."""
    return itertools.product([filtering.size // 2 - 1, filtering.size // 2], repeat=rank)


def energy(weights: Value) -> Value:
    """The sum of their squares, which is not finite if one of them is huge or isn't."""
    row = ops.reshape(ops.cast(weights, dtype=FLOAT32), shape=(1, -1))
    return ops.matmul(row, ops.reshape(row, shape=(-1, 1)))


class Gauge:
    """The largest magnitudes over the channels, in a patch and at each witness. As integers, NaN is largest of all."""

    def __init__(self, b: Builder, witness_count: int, lanes: int) -> None:
        self._b, self._largest = b, b.allocate("largest", INT32, [1 + witness_count, lanes])
        with b.unroll(1 + witness_count) as number, b.vectorize(lanes) as lane:
            b.store(self._largest[number, lane], 0)

    def take(self, lane: Expr, values: Sequence[Expr]) -> None:
        self._raise(self._largest[0, lane], values)

    def take_witness(self, number: int, lane: Expr, value: Expr) -> None:
        self._raise(self._largest[1 + number, lane], [value])

    def is_even(self, weight_energy: Expr) -> Expr:
        count, lanes = self._largest.shape
        assert isinstance(count, int) and isinstance(lanes, int)
        peak, *others = (self._b.let(across_lanes("max", self._largest[n, ramp(0, 1, lanes)])) for n in range(count))
        peak, weakest = reinterpret(peak, FLOAT32), reinterpret(functools.reduce(minimum, others), FLOAT32)
        in_range = maximum(peak, 1.0) * maximum(weight_energy, 1.0) < _LARGEST_PRODUCT
        return in_range & (peak <= weakest * _WIDEST_RATIO)

    def _raise(self, largest: Expr, values: Sequence[Expr]) -> None:
        magnitudes = [reinterpret(value, INT32) & INT32.highest for value in values]
        self._b.store(largest, maximum(largest, functools.reduce(maximum, magnitudes)))
