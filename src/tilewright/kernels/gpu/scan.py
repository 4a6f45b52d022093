"""Cumulative sums and products. Long rows are cut into parts, whose totals an earlier launch finds."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr, Scope, as_dim, const, if_then_else, minimum
from tilewright.ir.intrinsics import barrier
from tilewright.ir.shapes import ceil_div, is_one, larger, product, smaller, unravel
from tilewright.ir.summation import REDUCTION
from tilewright.kernels.along import Scan
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

_TERMS = 8
"""How many neighbouring elements a member of a team takes at a time."""
_SHORTEST_PART = 8
"""In turns of its team."""
_MOST_PARTS = 256


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    """A team takes a part of a row. It is one thread if other rows are nearer in memory than the row's own elements."""
    scan, threads = Scan(fused), grid.block_threads(target)
    wanted = typical(scan.length) // _TERMS if isinstance(scan.length, int) else threads
    size = grid.power_of_two(min(wanted, threads)) if is_one(scan.inner) else 1
    idle = as_dim(grid.saturating_threads(target) // size // larger(scan.count, 1))
    parts = larger(smaller(smaller(as_dim(scan.length // (size * _TERMS * _SHORTEST_PART)), idle), _MOST_PARTS), 1)
    turns = ceil_div(scan.length, parts * size * _TERMS)
    totals = recorder.temporary("totals", scan.identity.dtype, [parts, scan.count])

    def launch(storing: bool) -> None:
        b, shape = Builder(), [parts if storing else as_dim(parts - 1), scan.count]
        with grid.blocks(b, target, ceil_div(product(shape), threads // size), threads) as (block, thread):
            team = grid.Team(target, thread, size, threads // size)
            # A spare team repeats the last one's work, since all threads must reach each barrier.
            number = block * team.count + team.number
            part, row = (b.let(index) for index in unravel(minimum(number, product(shape) - 1), shape))
            total, running = (b.variable(name, scan.identity) for name in ("total", "running"))
            count = b.let(turns)
            if storing and not is_one(parts):
                with b.loop(part, "earlier") as earlier:
                    b.store(running, scan.combine(running, totals[earlier, row]))
                    scan.carry(b, total, running, const(True))
            with b.loop(count, "turn") as turn:
                first = ((part * count + turn) * size + team.member) * _TERMS
                own = running
                if size > 1 or not storing:
                    own = b.variable("own", scan.identity) if storing else running
                    with b.loop(minimum(scan.length - first, _TERMS), "step") as step:
                        b.store(own, scan.combine(own, scan.term(b, scan.in_row(row, first + step))))
                if size > 1 and storing:
                    before, whole = _prefix(b, team, scan, b.let(own))
                    b.store(own, scan.combine(running, before))
                    b.store(running, scan.combine(running, whole))
                if storing:
                    with b.if_(number < product(shape)), b.loop(minimum(scan.length - first, _TERMS), "step") as step:
                        scan.advance(b, total, own, scan.in_row(row, first + step))
                scan.carry(b, total, running, REDUCTION.in_steps_of(_TERMS).end_at(turn))
            if not storing:
                (whole,) = team.combine(b, scan.reducer, [b.let(scan.value(total, running))])
                with b.if_((number < product(shape)) & team.member.equal(0)):
                    b.store(totals[part, row], whole)
        recorder.launch(b, "scan")

    if not is_one(parts):
        launch(storing=False)
    launch(storing=True)


def _prefix(b: Builder, team: grid.Team, scan: Scan, value: Expr) -> Sequence[Expr]:
    """What the members before this one hold together, and what they all do."""
    pool = b.allocate("pool", value.dtype, [2, team.count, team.size], Scope.SHARED)
    side, member = 0, team.member
    for power in range(team.size.bit_length()):
        side, distance = power % 2, 1 << power
        b.store(pool[side, team.number, member], value)
        b.evaluate(barrier())
        if distance < team.size:
            earlier = if_then_else(member >= distance, pool[side, team.number, member - distance], scan.identity)
            value = b.let(scan.combine(earlier, value))
    before = b.let(if_then_else(member > 0, pool[side, team.number, member - 1], scan.identity))
    whole = b.let(pool[side, team.number, team.size - 1])
    b.evaluate(barrier())
    return before, whole
