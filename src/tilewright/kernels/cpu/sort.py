"""Sorting, and the first k of an order, in time linear in a row's length.

A row's keys pass through a list of candidates. Whenever that is full, it is sorted and cut back to k, and from then on
only keys that beat the last are let in. Few do, so most of a long row is only compared, a vector at a time.
"""

from __future__ import annotations

from tilewright.dtype import INT32, as_dtype
from tilewright.ir import Builder, Dim, Expr, as_dim, as_index, cast, const, maximum, minimum, prove, ramp, select
from tilewright.ir.intrinsics import across_lanes, reinterpret
from tilewright.ir.shapes import ceil_div, round_up, same_size, smaller
from tilewright.kernels.along import Sort, position_type, search
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder

_MOST_RANKED = 96
"""Up to this many keys, counting each one's predecessors beats a radix sort."""
_DIGIT_BITS = 8


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, sort = Builder(), Sort(fused)
    lanes = machine.lanes(sort.dtype)
    cycles = as_dim(sort.length + 40 * sort.kept + 50)
    with parallel_loops(b, [sort.count], machine, cycles) as (row,):
        if same_size(sort.kept, sort.length) or prove(sort.length <= 2 * lanes):
            found, spans = _Candidates(b, sort, sort.length, lanes), Spans.of(sort.length, lanes)
            with b.loop(spans.count, "span") as span, spans.vector(b, span) as (along, _):
                found.put(0, along, sort.key(row, along), along)
            found.sort(as_index(sort.length))
        else:
            found = _select(b, sort, row, lanes)
        side = b.let(found.side)
        with b.loop(sort.kept, "rank") as rank:
            fused.store(b, sort.in_row(row, rank), found.positions[side, rank])
    recorder.launch(b, "sort", TILED)


def build_search(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    nest.launch(recorder, machine, search(fused))


def _select(b: Builder, sort: Sort, row: Expr, lanes: int) -> _Candidates:
    width, dtype = 2 * lanes, sort.dtype
    room = as_dim(2 * sort.kept + width)
    found = _Candidates(b, sort, smaller(room, sort.length), lanes)
    done, count = b.variable("done", as_index(0)), b.variable("count", as_index(0))
    bar, keys = b.variable("bar", const(dtype.highest, dtype)), b.allocate("next", dtype, [width])
    with b.while_((done < sort.length) & (sort.kept > 0)):
        side, limit = b.let(found.side), b.let(bar)

        def admit(key: Expr, along: Expr) -> None:
            found.put(side, count, key, along)
            b.store(count, count + as_index(key <= limit))

        with b.while_((done < sort.length) & (count + width <= room)):
            first = b.let(done)
            with b.if_(first + width <= sort.length):
                with b.vectorize(width) as lane:
                    b.store(keys[lane], sort.key(row, first + lane))
                with b.if_(across_lanes("min", keys[ramp(0, 1, width)]) <= limit), b.loop(width) as lane:
                    admit(b.let(keys[lane]), first + lane)
            with b.else_(), b.loop(sort.length - first) as rest:
                admit(b.let(sort.key(row, first + rest)), first + rest)
            b.store(done, first + width)
        found.sort(b.let(count))
        b.store(count, minimum(count, sort.kept))
        last = b.let(found.keys[found.side, count - 1])
        b.store(bar, select(last > dtype.lowest, last - 1, last))  # of equal keys, the later ones lose
    return found


class _Candidates:
    """Keys with their positions. A sort moves them from one `side` to the other, as often as it needs to."""

    def __init__(self, b: Builder, sort: Sort, most: Dim, lanes: int) -> None:
        self._b, self._most, self._lanes = b, most, lanes
        shape = [2, round_up(most + 1, lanes)]
        self.keys = b.allocate("keys", sort.dtype, shape)
        self.positions = b.allocate("positions", position_type(sort.length), shape)
        self.side = b.variable("side", as_index(0))

    def put(self, side: Expr | int, place: Expr, key: Expr, position: Expr) -> None:
        self._b.store(self.keys[side, place], key)
        self._b.store(self.positions[side, place], cast(position, self.positions.dtype))

    def sort(self, count: Expr) -> None:
        """Stable."""
        b = self._b
        with b.if_(prove(self._most <= _MOST_RANKED) or count <= _MOST_RANKED):
            self._by_ranks(count)
        with b.else_():
            self._by_digits(count)

    def _by_ranks(self, count: Expr) -> None:
        b, lanes, dtype = self._b, self._lanes, self.keys.dtype
        side, ranks = b.let(self.side), b.allocate("ranks", dtype, [lanes])
        with b.loop(-count % lanes) as spare:
            b.store(self.keys[side, count + spare], 0)
        with b.loop(ceil_div(count, lanes), "span") as span:
            first, own = span * lanes, minimum(count - span * lanes, lanes)
            with b.vectorize(lanes) as lane:
                key, rank = b.let(self.keys[side, first + lane]), b.variable("rank", const(0, dtype))
                with b.loop(first, "earlier") as other:
                    b.store(rank, rank + cast(self.keys[side, other] <= key, dtype))
                with b.loop(count - first, "later") as other:
                    b.store(rank, rank + cast(self.keys[side, first + other] < key, dtype))
                with b.loop(own, "beside") as other:
                    tied = self.keys[side, first + other].equal(key) & (cast(other, INT32) < cast(lane, INT32))
                    b.store(rank, rank + cast(tied, dtype))
                b.store(ranks[lane], rank)
            with b.loop(own) as lane:
                place = b.let(as_index(ranks[lane]))
                self.put(1 - side, place, self.keys[side, first + lane], self.positions[side, first + lane])
        b.store(self.side, 1 - side)

    def _by_digits(self, count: Expr) -> None:
        """Least digit first, of each key's distance from the least, so that a narrow range takes few passes."""
        b, dtype = self._b, self.keys.dtype
        unsigned, side = as_dtype(f"uint{dtype.bits}"), b.let(self.side)
        low, high = b.variable("low", self.keys[side, 0]), b.variable("high", self.keys[side, 0])
        with b.loop(count) as n:
            b.store(low, minimum(low, self.keys[side, n]))
            b.store(high, maximum(high, self.keys[side, n]))
        least = b.let(reinterpret(low, unsigned))
        spread, starts = b.let(reinterpret(high, unsigned) - least), b.allocate("starts", "int64", [1 << _DIGIT_BITS])
        with b.loop(dtype.bits // _DIGIT_BITS, "pass") as number:
            shift = b.let(cast(number * _DIGIT_BITS, unsigned))

            def start_for(key: Expr) -> Expr:
                return starts[b.let(as_index((reinterpret(key, unsigned) - least) >> shift & (1 << _DIGIT_BITS) - 1))]

            with b.if_(spread >> shift > 0):
                side, total = b.let(self.side), b.variable("total", as_index(0))
                with b.loop(starts.shape[0] // self._lanes) as span, b.vectorize(self._lanes) as lane:
                    b.store(starts[span * self._lanes + lane], 0)
                with b.loop(count) as n:
                    start = start_for(self.keys[side, n])
                    b.store(start, start + 1)
                with b.loop(starts.shape[0]) as digit:
                    size = b.let(starts[digit])
                    b.store(starts[digit], total)
                    b.store(total, total + size)
                with b.loop(count) as n:
                    key = b.let(self.keys[side, n])
                    start = start_for(key)
                    place = b.let(start)
                    b.store(start, place + 1)
                    self.put(1 - side, place, key, self.positions[side, n])
                b.store(self.side, 1 - side)
