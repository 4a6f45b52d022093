"""Non-maximum suppression. A block takes a row, and each thread keeps a list of its boxes that are still alive.

In each turn the threads agree on the best box, and drop from their lists those that it suppresses.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Builder, Expr, as_index, cast, const, select
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, larger
from tilewright.kernels.along import position_type
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.suppression import Suppression
from tilewright.target import GpuTarget
from tilewright.te.reduction import make_reducer


def _better(held: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
    """Of two pairs of a key and a box."""
    wins = (new[0] < held[0]) | (new[0].equal(held[0]) & (new[1] < held[1]))
    return [select(wins, x, y) for x, y in zip(new, held, strict=True)]


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    b, problem, threads = Builder(), Suppression(fused), grid.block_threads(target)
    position = position_type(problem.length)
    none = [const(problem.key_type.highest, problem.key_type), const(-1, position)]
    alive = recorder.temporary(
        "alive", position, [problem.count, larger(ceil_div(problem.length, threads), 1), threads]
    )
    with grid.blocks(b, target, problem.count, threads) as (row, thread):
        team, length = grid.Team(target, thread, threads), b.variable("length", as_index(0))
        best = [b.variable("best", each) for each in none]

        def keep(box: Expr) -> None:
            b.store(alive[row, length, thread], cast(box, position))
            b.store(length, length + 1)
            better = [b.let(x) for x in _better(best, [b.let(problem.key(row, box)), cast(box, position)])]
            for variable, value in zip(best, better, strict=True):
                b.store(variable, value)

        with team.share(b, problem.length) as box, b.if_(problem.is_eligible(row, box)):
            keep(box)
        kept, goes_on = b.variable("kept", as_index(0)), b.variable("goes_on", as_index(problem.most) > 0)
        with b.while_(goes_on):
            _, winner = team.combine(b, make_reducer("better", _better, none), [b.let(x) for x in best])
            b.evaluate(barrier())
            taken = b.let(as_index(winner))
            with b.if_(taken >= 0):
                with b.if_(thread.equal(0)):
                    problem.store_pick(b, row, b.let(kept), taken)
                corners, before = problem.corners(b, row, taken), b.let(length)
                for variable, value in zip([*best, length, kept], [*none, as_index(0), kept + 1], strict=True):
                    b.store(variable, value)
                with b.loop(before, "place") as place:
                    other = b.let(as_index(alive[row, place, thread]))
                    with b.if_(~other.equal(taken) & ~problem.clash(problem.corners(b, row, other), corners)):
                        keep(other)
            b.store(goes_on, (taken >= 0) & (kept < problem.most))
        count = b.let(kept)
        with team.share(b, problem.most) as rank, b.if_(rank >= count):
            problem.store_pick(b, row, rank, as_index(-1))
        with b.if_(thread.equal(0)):
            problem.store_count(b, row, count)
    recorder.launch(b, "suppress")
