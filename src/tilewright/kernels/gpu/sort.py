"""A stable merge sort of many rows, which drops whatever can't be among the first k; and scatters, which sort by it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, as_index, cast, clamp, if_then_else, maximum, minimum, select
from tilewright.ir.shapes import ceil_div, is_static, product, ravel, smaller, unravel
from tilewright.kernels.along import Scatter, Sort, bit_length, position_type, search
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid, nest
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

_RUN = 32
"""So many keys are sorted by counting each one's predecessors."""
_MERGED = 8
"""How many keys a thread merges, once it has searched for where they begin."""
_MOST_PASSES = 32


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    b, sort = Builder(), Sort(fused)
    ordered = _Sorted(recorder, target, sort.count, sort.length, sort.kept, sort.dtype, sort.key)
    with grid.each_thread(b, target, product([sort.count, sort.kept])) as number:
        row, rank = unravel(number, [sort.count, sort.kept])
        fused.store(b, sort.in_row(row, rank), ordered.positions[ordered.side, row, rank])
    recorder.launch(b, "sort")


def build_search(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    nest.launch(recorder, target, search(fused))


def build_scatter(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    """All updates to one element are applied by one thread in their order, so every run gives the same result."""
    b, scatter = Builder(), Scatter(fused, recorder, functools.partial(nest.launch, recorder, target))
    scatter.begin()
    apart = product([scatter.outer, scatter.inner])
    few = is_static([scatter.count]) and typical(scatter.count) <= _RUN
    if few or (is_static([apart]) and typical(apart) >= grid.saturating_threads(target)):
        with grid.each_thread(b, target, apart) as thread, b.loop(scatter.count, "update") as number:
            outer, inner = unravel(thread, [scatter.outer, scatter.inner])
            scatter.apply(b, outer, number, inner, [b.let(x) for x in scatter.destination(outer, number, inner)])
    else:
        _scatter_sorted(b, recorder, target, scatter)
    recorder.launch(b, "scatter")
    scatter.end()


def _scatter_sorted(b: Builder, recorder: Recorder, target: GpuTarget, scatter: Scatter) -> None:
    lists, count = [scatter.outer, 1 if scatter.in_slices else scatter.inner], scatter.count
    dtype = position_type(product(scatter.extents))

    def key(row: Expr, number: Expr) -> Expr:
        outer, inner = unravel(row, lists)
        return cast(ravel(scatter.destination(outer, number, inner), scatter.extents), dtype)

    ordered, shape = (
        _Sorted(recorder, target, product(lists), count, count, dtype, key),
        [lists[0], count, scatter.inner],
    )
    with grid.each_thread(b, target, product(shape)) as thread:
        outer, rank, inner = unravel(thread, shape)
        side, row = b.let(ordered.side), ravel([outer, 0 if scatter.in_slices else inner], lists)
        place = b.let(ordered.keys[side, row, rank])
        with b.if_(rank.equal(0) | ~ordered.keys[side, row, maximum(rank - 1, 0)].equal(place)):
            at = b.variable("at", rank)
            with b.while_((at < count) & ordered.keys[side, row, minimum(at, count - 1)].equal(place)):
                number = b.let(as_index(ordered.positions[side, row, at]))
                scatter.apply(b, outer, number, inner, unravel(as_index(place), scatter.extents))
                b.store(at, at + 1)


class _Sorted:
    """Adds the launches after which `keys[side]` and `positions[side]` begin each row with its `kept` least."""

    def __init__(
        self,
        recorder: Recorder,
        target: GpuTarget,
        rows: Dim,
        length: Dim,
        kept: Dim,
        dtype: DType,
        key: Callable[[Expr, Expr], Expr],
    ) -> None:
        self._recorder, self._target, self._rows, self._length, self._kept = recorder, target, rows, length, kept
        self.keys = recorder.temporary("keys", dtype, [2, rows, length])
        self.positions = recorder.temporary("positions", position_type(length), [2, rows, length])
        passes = bit_length(as_dim((length - 1) // _RUN))
        self.side = as_index(passes % 2)
        self._rank_runs(key)
        if not isinstance(passes, int) or passes:
            with recorder.repeat(passes) as turn:
                # A Plan's sizes can shift right, but not left.
                self._merge(turn % 2, as_index(_RUN << _MOST_PASSES) >> (_MOST_PASSES - turn))

    def _rank_runs(self, key: Callable[[Expr, Expr], Expr]) -> None:
        b, shape = Builder(), [self._rows, self._length]
        with grid.each_thread(b, self._target, product(shape)) as thread:
            row, along = unravel(thread, shape)
            first, own = along // _RUN * _RUN, b.let(key(row, along))
            rank = b.variable("rank", cast(0, "int32"))
            with b.loop(minimum(self._length - first, _RUN), "other") as offset:
                other = b.let(key(row, first + offset))
                b.store(rank, rank + cast(select(first + offset < along, other <= own, other < own), "int32"))
            place = first + b.let(as_index(rank))
            b.store(self.keys[0, row, place], own)
            b.store(self.positions[0, row, place], cast(along, self.positions.dtype))
        self._recorder.launch(b, "rank")

    def _merge(self, side: Expr, width: Expr) -> None:
        """Neighbouring runs, which start `width` apart, become one."""
        b, length, most = Builder(), self._length, minimum(width, self._kept)
        merged = smaller(as_dim(2 * width), self._kept)
        shape = [self._rows, ceil_div(length, 2 * width), ceil_div(merged, _MERGED)]
        with grid.each_thread(b, self._target, product(shape)) as thread:
            row, pair, part = (b.let(index) for index in unravel(thread, shape))
            start, done = b.let(pair * 2 * width), part * _MERGED
            middle = b.let(start + width)
            left, right = b.let(minimum(length - start, most)), b.let(clamp(length - middle, 0, most))

            def left_wins(taken: Expr, others: Expr) -> Expr:
                return self.keys[side, row, start + taken] <= self.keys[side, row, middle + others]

            # A binary search for how many of the keys before this part came from the left run.
            taken, high = b.variable("taken", maximum(done - right, 0)), b.variable("high", minimum(done, left))
            with b.while_(taken < high):
                guess = b.let((taken + high) >> 1)
                with b.if_(left_wins(guess, done - guess - 1)):
                    b.store(taken, guess + 1)
                with b.else_():
                    b.store(high, guess)
            with b.loop(clamp(minimum(left + right, merged) - done, 0, _MERGED), "step") as step:
                own = b.let(taken)
                others = done + step - own
                from_left = b.let(if_then_else((own < left) & (others < right), left_wins(own, others), own < left))
                source = b.let(select(from_left, start + own, middle + others))
                for buffer in (self.keys, self.positions):
                    b.store(buffer[1 - side, row, start + done + step], buffer[side, row, source])
                b.store(taken, own + as_index(from_left))
        self._recorder.launch(b, "merge")
