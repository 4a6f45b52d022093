"""Whether Winograd's method may take a patch.

The method mixes all of a patch's pixels into each of its outputs, and they cancel only up to rounding. That is harmless
while every window holds a value not far below the patch's largest. A NaN, an outlier or a hole of zeros would show in
outputs whose windows don't hold it, so such a patch is convolved directly.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32
from tilewright.graph import Value
from tilewright.ir import Builder, Expr, maximum, minimum, ramp
from tilewright.ir.intrinsics import across_lanes, reinterpret
from tilewright.kernels.cpu.winograd.toom_cook import Filtering
from tilewright.te import Tensor

_WIDEST_RATIO = 256.0
_LARGEST_PRODUCT = 2.0**90
"""Leaves room for the sum over the channels, and for what the transforms multiply by."""
_LEAST_GAIN = 2.0**-24
"""A channel that no filter reads must still stay finite through the transform."""
_Weights = TypeVar("_Weights", Value, Tensor)


def witnesses(filtering: Filtering, rank: int) -> Iterator[tuple[int, ...]]:
    """The middle of a patch. Every output's window holds one of these places, and no lone outlier fills them all."""
    return itertools.product([filtering.size // 2 - 1, filtering.size // 2], repeat=rank)


def kernel_sizes(weights: _Weights) -> _Weights:
    """How much each filter takes of each channel."""
    return ops.reduce_sum(ops.absolute(ops.cast(weights, dtype=FLOAT32)), axes=tuple(range(2, weights.ndim)))


def is_selective(kernels: _Weights) -> _Weights:
    """Whether some filter reads only half of the channels in use, or fewer. The others can't witness for it."""
    reads = ops.cast(ops.greater(kernels, 0), dtype=INT32)
    counts, used = ops.reduce_sum(reads, axes=1), ops.reduce_sum(ops.reduce_max(reads, axes=0))
    return ops.reduce_max(ops.bitwise_and(ops.greater(counts, 0), ops.less_equal(ops.multiply(counts, 2), used)))


def gains(kernels: _Weights) -> _Weights:
    """What each channel's magnitudes count for. Huge ones are infinite, since their transform may be."""
    largest = ops.reduce_max(kernels, axes=0)
    return ops.where(ops.less(largest, _LARGEST_PRODUCT), ops.maximum(largest, _LEAST_GAIN), math.inf)


class Gauge:
    """The largest magnitudes over the channels, times their gains, in a patch and at each witness."""

    def __init__(self, b: Builder, witness_count: int, lanes: int) -> None:
        self._b, self._largest = b, b.allocate("largest", INT32, [1 + witness_count, lanes])
        with b.unroll(1 + witness_count) as number, b.vectorize(lanes) as lane:
            b.store(self._largest[number, lane], 0)

    def take(self, lane: Expr, gain: Expr, peak: Expr, at_witnesses: Sequence[Expr]) -> None:
        """For one channel. `peak` is the `magnitude` of all its pixels in the patch."""
        for number, value in enumerate([reinterpret(peak, FLOAT32), *at_witnesses]):
            largest = self._largest[number, lane]
            self._b.store(largest, maximum(largest, magnitude([value * gain])))

    def is_even(self, selective: Expr) -> Expr:
        count, lanes = self._largest.shape
        assert isinstance(count, int) and isinstance(lanes, int)
        peak, *others = (self._b.let(across_lanes("max", self._largest[n, ramp(0, 1, lanes)])) for n in range(count))
        peak, weakest = reinterpret(peak, FLOAT32), reinterpret(functools.reduce(minimum, others), FLOAT32)
        return ~selective & (peak < _LARGEST_PRODUCT) & (peak <= weakest * _WIDEST_RATIO)


def magnitude(values: Sequence[Expr]) -> Expr:
    """The largest, as the bits of a float. Those have the same order, and NaN is largest of all."""
    return functools.reduce(maximum, [reinterpret(value, INT32) & INT32.highest for value in values])
