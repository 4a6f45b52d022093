"""A radix search with one launch for each digit. Blocks weigh parts of a row, and the next launch adds those up."""

from __future__ import annotations

import functools

from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Expr, Scope, const, maximum, select
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, product
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.gpu.grid import Team
from tilewright.kernels.gpu.online import filled
from tilewright.kernels.recorder import Recorder
from tilewright.ops.quantiles import DIGITS, SHIFTS, among_first, trial
from tilewright.target import GpuTarget

_SHORTEST_PART, _MOST_PARTS = 1024, 128
_LONGEST_ROW = 1 << 20
"""A thread's sums are not blocked."""


def applies(fused: Fused, target: GpuTarget) -> bool:
    if fused.op is not among_first or grid.block_threads(target) < DIGITS:
        return False
    return isinstance(fused.shape[1], int) and fused.shape[1] <= _LONGEST_ROW


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    (keys, limit), weights, threads = fused.operands[:2], fused.inputs[2], grid.block_threads(target)
    rows, size = fused.shape[0], typical(fused.shape[1])
    length = _SHORTEST_PART * ceil_div(size, _SHORTEST_PART * _MOST_PARTS)
    parts, passes = ceil_div(size, length), len(SHIFTS)
    # A pass reads what the one before it wrote: the bound that it began with, and its parts' weights.
    bounds = recorder.temporary("bounds", keys.dtype, (passes, rows))
    before = recorder.temporary("before", FLOAT32, (passes, rows, parts, DIGITS))

    def bound_after(b: Builder, number: int, row: Expr, team: Team) -> Expr:
        total = b.variable("total", const(0, FLOAT32))
        with b.unroll(ceil_div(parts, team.size)) as turn, b.if_(turn * team.size + team.member < parts):
            b.store(total, total + before[number, row, turn * team.size + team.member, team.number])
        start = b.let(bounds[number, row], "start")
        digit = select(team.sum(b, total) < limit[[row]], team.number, 0)
        return _largest(b, team, trial(start, digit, SHIFTS[number]))

    for number in range(passes + 1):
        b = Builder()
        with grid.blocks(b, target, product([rows, parts]), threads) as (block, thread):
            row, part = block // parts, block % parts
            for_digit, everyone = Team(target, thread, threads // DIGITS, DIGITS, False), Team(target, thread, threads)
            bound = bound_after(b, number - 1, row, for_digit) if number else const(0, keys.dtype)
            if number == passes:
                with everyone.share(b, length) as item, b.if_(part * length + item < size):
                    at = [row, part * length + item]
                    fused.store(b, at, keys[at] <= bound)
            else:
                sums = filled(b, "sums", [DIGITS], 0.0)
                with everyone.share(b, length) as item, b.if_(part * length + item < size):
                    at = [row, part * length + item]
                    key, weight = b.let(keys[at]), b.let(const(1, FLOAT32) if weights is None else weights[at])
                    with b.unroll(DIGITS) as digit:
                        b.store(
                            sums[digit], sums[digit] + select(key < trial(bound, digit, SHIFTS[number]), weight, 0.0)
                        )
                total = _transposed_sum(b, sums, thread, for_digit)
                with b.if_(for_digit.member.equal(0)):
                    b.store(before[number, row, part, for_digit.number], total)
                with b.if_(part.equal(0) & thread.equal(0)):
                    b.store(bounds[number, row], bound)
        recorder.launch(b, "quantile")


def _largest(b: Builder, team: Team, value: Expr) -> Expr:
    """Of the values of all teams, for every thread."""
    pool = b.allocate("values", value.dtype, [team.count], Scope.SHARED)
    with b.if_(team.member.equal(0)):
        b.store(pool[team.number], value)
    b.evaluate(barrier())
    return b.let(functools.reduce(maximum, (pool[n] for n in range(team.count))), "bound")


def _transposed_sum(b: Builder, sums: Buffer, thread: Expr, team: Team) -> Expr:
    """Each team adds up all threads' sums for its digit."""
    pool = b.allocate("pool", FLOAT32, [team.size * DIGITS, DIGITS + 1], Scope.SHARED)
    with b.unroll(DIGITS) as digit:
        b.store(pool[thread, digit], sums[digit])
    b.evaluate(barrier())
    terms = [pool[n * team.size + team.member, team.number] for n in range(DIGITS)]
    return team.sum(b, sum(terms[1:], terms[0]))
