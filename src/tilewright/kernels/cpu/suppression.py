"""Non-maximum suppression. Boxes are drawn best first, and each meets only those that were kept before it.

Nothing is sorted, since a class usually has all its boxes after a few draws.
"""

from __future__ import annotations

from tilewright.dtype import INT32
from tilewright.ir import Buffer, Builder, Expr, as_dim, as_index, cast, const, minimum, ramp, select
from tilewright.ir.intrinsics import across_lanes, popcount
from tilewright.ir.shapes import ceil_div, round_up
from tilewright.kernels.cpu.machine import TILED, Machine, parallel_loops
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.suppression import Suppression

_FAN = 32
_TASK_COARSENESS = 8
"""Tasks are so much larger than other families' are. Suppression is often called alone, when the other threads sleep,
and to wake one takes longer than a few classes do."""


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, problem = Builder(), Suppression(fused)
    cycles = problem.length // 2 + 100 * problem.most
    with parallel_loops(b, [problem.count], machine, as_dim(cycles // _TASK_COARSENESS)) as (row,):
        kept = _pick(b, problem, row, machine.lanes(problem.corner_type))
        with b.loop(problem.most - kept, "rest") as rest:
            problem.store_pick(b, row, kept + rest, as_index(-1))
        problem.store_count(b, row, kept)
    recorder.launch(b, "suppress", TILED)


def _pick(b: Builder, problem: Suppression, row: Expr, lanes: int) -> Expr:
    """Gives the number of boxes that it kept."""
    queue = _Queue(b, problem, row)
    held = b.allocate("held", problem.corner_type, [problem.most // lanes + 1, 4, lanes])
    clashes, kept = b.allocate("clashes", INT32, [lanes]), b.variable("kept", as_index(0))
    with b.while_(queue.has_more & (kept < problem.most)):
        box, rank = queue.draw(), b.let(kept)
        own = problem.corners(b, row, box)
        spans, is_clear = b.variable("spans", as_index(0)), b.variable("is_clear", const(True))
        with b.while_(is_clear & (spans * lanes < rank)):
            span = b.let(spans)
            with b.vectorize(lanes) as lane:
                b.store(clashes[lane], cast(problem.clash(own, [held[span, n, lane] for n in range(4)]), INT32))
            b.store(is_clear, across_lanes("or", clashes[ramp(0, 1, lanes)]).equal(0))
            b.store(spans, span + 1)
        with b.if_(is_clear):
            # Copies fill the rest of the vector, so that no lane needs a mask.
            with b.loop(lanes - rank % lanes, "copy") as copy:
                for n, corner in enumerate(own):
                    b.store(held[rank // lanes, n, rank % lanes + copy], corner)
            problem.store_pick(b, row, rank, box)
            b.store(kept, rank + 1)
    return b.let(kept)


class _Queue:
    """A row's keys, under two levels in which each entry is the least of `_FAN` below it.

    The highest key stands for no box. What lies below such an entry is never read, and may not have been written.
    """

    def __init__(self, b: Builder, problem: Suppression, row: Expr) -> None:
        self._b, self._none = b, const(problem.key_type.highest, problem.key_type)
        spans, self._groups = ceil_div(problem.length, _FAN), ceil_div(problem.length, _FAN**2)
        sizes = round_up(problem.length + 1, _FAN), round_up(spans + 1, _FAN), as_dim(self._groups + 1)
        self._levels = [b.allocate(f"level{n}", problem.key_type, [size]) for n, size in enumerate(sizes)]
        self._flags = b.allocate("flags", "uint32", [_FAN])
        self._least = b.variable("least", self._none)
        self.has_more = self._least < self._none
        self._fill(problem, row)
        with b.loop(-spans % _FAN, "spare") as spare:
            b.store(self._levels[1][spans + spare], self._none)
        with b.loop(self._groups, "group") as group:
            self._refresh(2, group)
        self._find_least()

    def draw(self) -> Expr:
        """Takes out the first of the boxes with the least key."""
        b, (keys, spans, groups) = self._b, self._levels
        least, first = b.let(self._least), b.variable("first", as_index(0))
        with b.while_(groups[first] > least):
            b.store(first, first + 1)
        group = b.let(first)
        span = self._first_below(spans, group, least)
        box = self._first_below(keys, span, least)
        b.store(keys[box], self._none)
        self._refresh(1, span)
        self._refresh(2, group)
        self._find_least()
        return box

    def _fill(self, problem: Suppression, row: Expr) -> None:
        b, (keys, spans, _), whole = self._b, self._levels, problem.length // _FAN

        def enter(box: Expr) -> None:
            b.store(keys[box], select(problem.is_eligible(row, box), problem.key(row, box), self._none))

        with b.loop(whole, "span") as span:
            with b.vectorize(_FAN) as lane:
                b.store(self._flags[lane], cast(problem.is_eligible(row, span * _FAN + lane), "uint32"))
            b.store(spans[span], self._none)
            with b.if_(self._all_flags() > 0):
                with b.vectorize(_FAN) as lane:
                    enter(span * _FAN + lane)
                self._refresh(1, span)
        with b.vectorize(_FAN) as lane:
            b.store(keys[whole * _FAN + lane], self._none)
        with b.loop(problem.length % _FAN, "rest") as rest:
            enter(whole * _FAN + rest)
        self._refresh(1, as_index(whole))

    def _first_below(self, level: Buffer, parent: Expr, key: Expr) -> Expr:
        with self._b.vectorize(_FAN) as lane:
            found = cast(level[parent * _FAN + lane].equal(key), "uint32")
            self._b.store(self._flags[lane], found << cast(lane, "uint32"))
        bits = self._all_flags()
        return self._b.let(parent * _FAN + as_index(popcount(~bits & (bits - 1))))

    def _all_flags(self) -> Expr:
        return self._b.let(across_lanes("or", self._flags[ramp(0, 1, _FAN)]))

    def _refresh(self, level: int, entry: Expr) -> None:
        below = self._levels[level - 1][ramp(entry * _FAN, 1, _FAN)]
        self._b.store(self._levels[level][entry], across_lanes("min", below))

    def _find_least(self) -> None:
        self._b.store(self._least, self._none)
        with self._b.loop(self._groups, "group") as group:
            self._b.store(self._least, minimum(self._least, self._levels[2][group]))
