"""An online softmax that seldom looks for the largest score.

Weights are relative to a peak that was found earlier. Only if they grow too large for 16 bits does a warp find its
peaks anew, shrink its sums and do the step again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilewright.dtype import FLOAT16, FLOAT32
from tilewright.ir import Builder, Expr, Loop, cast, const, gpu, maximum, select
from tilewright.ir.intrinsics import absolute, multiply_add
from tilewright.kernels.attention import halvings, headroom, shift
from tilewright.kernels.gpu.online import RunningSums
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia.instructions import WORD
from tilewright.kernels.nvidia.splits import Grouped

_FLOAT16_CEILING = 15
_SLACK = 8
"""A thread's weights in one row and step may add up to so many doublings of the peak's."""
_MODERATE = 256.0
"""Below it, rounding a scaled peak changes the weights far less than rounding them to 16 bits does."""


def across_row(b: Builder, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    for mask in (1, 2):
        value = b.let(value)
        value = combine(value, gpu.shuffle_xor(value, mask))
    return b.let(value)


class Softmax:
    """Turns a step's `scores` into `weights`. A thread holds a pair of columns of every 8, in two rows."""

    def __init__(self, b: Builder, problem: Grouped, running: RunningSums, keys: int) -> None:
        self._b, self._problem, self._running = b, problem, running
        self.scores = b.allocate("scores", FLOAT32, (keys // 8, 4))
        self.weights = b.allocate("weights", WORD, (keys // 16, 4))
        self._offsets, self._parts = b.allocate("offsets", FLOAT32, [2]), b.allocate("parts", FLOAT32, [4])
        if problem.queries.dtype is FLOAT16:
            ceiling, self._limit = const(_FLOAT16_CEILING), const(2.0**_FLOAT16_CEILING, FLOAT32)
        else:
            ceiling, self._limit = -halvings(problem.key_count), b.let(headroom(problem.key_count), "limit")
        self._doublings = b.let(cast(ceiling - _SLACK, FLOAT32), "doublings")

    def first_step(self) -> None:
        self._rebase(has_sums=False)
        self._end_step()

    def next_step(self) -> None:
        self._exponentiate(self._offsets.__getitem__)
        fits = maximum(self._part(0), self._part(1)) <= self._limit
        with self._b.if_(ptx.any_in_warp(~fits)):
            self._rebase(has_sums=True)
        self._end_step()

    def _part(self, half: Expr | int) -> Expr:
        return self._parts[half * 2] + self._parts[half * 2 + 1]

    def _end_step(self) -> None:
        with self._b.unroll(2) as half:
            self._b.store(self._running.totals[half], self._running.totals[half] + self._part(half))
        ptx.pin(self._b, self.weights)

    def _exponentiate(self, offset: Callable[[Expr], Expr]) -> None:
        b, problem = self._b, self._problem
        with b.loops((self.scores.shape[0], 2), kind=Loop.UNROLLED) as (matrix, half):
            pair = []
            for n in (half * 2, half * 2 + 1):
                weight = b.let(
                    ptx.quick_exp2(multiply_add(self.scores[matrix, n], problem.exponent_scale, offset(half)))
                )
                b.store(self._parts[n], select(matrix.equal(0), weight, self._parts[n] + weight))
                pair.append(weight)
            b.store(self.weights[matrix // 2, matrix % 2 * 2 + half], ptx.pack_pair(problem.queries.dtype, *pair))

    def _rebase(self, *, has_sums: bool) -> None:
        b, problem, scores, running = self._b, self._problem, self.scores, self._running
        with b.unroll(2) as half:
            before, sides = b.let(running.peaks[half], "before"), b.allocate("sides", FLOAT32, [2])
            with b.loops((scores.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                score = scores[matrix, half * 2 + side]
                b.store(sides[side], select(matrix.equal(0), score, maximum(sides[side], score)))
            peak = across_row(b, functools.reduce(maximum, (before, sides[0], sides[1])), maximum)
            b.store(running.peaks[half], peak)
            with b.loops((scores.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                b.store(scores[matrix, half * 2 + side], scores[matrix, half * 2 + side] - shift(peak))
            # With a huge peak, or none so far, every step comes here.
            offset = b.let(multiply_add(peak, -problem.exponent_scale, self._doublings), "offset")
            b.store(self._offsets[half], select(absolute(offset) < _MODERATE, offset, math.inf))
            if has_sums:
                shrink = b.let(problem.weight(before, peak), "shrink")
                b.store(running.totals[half], running.totals[half] * shrink)
                with b.loops((running.sums.shape[0], 2), kind=Loop.UNROLLED) as (matrix, side):
                    b.store(running.sums[matrix, half * 2 + side], running.sums[matrix, half * 2 + side] * shrink)
        self._exponentiate(lambda _: self._doublings)
