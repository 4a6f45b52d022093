"""A recurrent layer's whole sequence in one launch.

Directions and blocks of the batch never meet. If the weights are large, each block has a team of tasks, whose members
keep to their own units, and so to weights in their own core's cache, and meet after each phase.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from tilewright import ops
from tilewright.dtype import INT32, VOID
from tilewright.ir import Buffer, Builder, Dim, Expr, as_dim, as_index, minimum, select
from tilewright.ir.expr import address, call
from tilewright.ir.intrinsics import SPIN_HINT, atomic_add, atomic_load, atomic_swap_if, call_extern
from tilewright.ir.shapes import ceil_div, larger, product, round_up, smaller, unravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu import tile as micro
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, share
from tilewright.kernels.cpu.tile import CACHE_LINE, Tile
from tilewright.kernels.fused import Fused, Piece, store_into
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.recurrent import Recurrence
from tilewright.te import Tensor, compute

_TALLEST = 6
_WIDEST = 8
"""In vectors: enough sums to keep the multipliers busy on one row."""
_BLOCK_TILES = 8
_LEAST_PART_BYTES = 96 << 10
"""Fewer weights than this take a member less time than it takes to meet the others."""
_SPINS = 2000


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    launch = functools.partial(nest.launch, recorder, machine)
    layer = Recurrence(fused, recorder, launch)
    layer.begin()
    b, products = Builder(), _Products(recorder, machine, layer)
    members, tiles = ceil_div(layer.units, products.parts.width), ceil_div(layer.batch, _TALLEST)
    wanted = smaller(as_dim(tiles // min(members, 2)), ceil_div(machine.threads, layer.directions))
    blocks = larger(ceil_div(tiles, _BLOCK_TILES), wanted)
    # For each team, the ticks at which each part has been taken, and the parts done. Each has a cache line to itself.
    counts = recorder.temporary("counts", "int64", [layer.directions, blocks, members + 1, CACHE_LINE // 8])
    if members > 1:
        launch(Piece(counts.shape, (0, 1, 2, 3), lambda at: as_index(0), functools.partial(store_into, counts)))
    with b.parallel(product([layer.directions, blocks, members])) as task:
        direction, block, member = unravel(task, [layer.directions, blocks, members])
        first, count = (number * _TALLEST for number in share(tiles, blocks, block))
        rows = minimum(count, layer.batch - first)
        with b.loop(layer.steps, "step") as step:
            for gates in layer.cell.phases:
                with _my_parts(b, counts, (direction, block), member, members, layer.tick(step, gates)) as part:
                    products.emit(b, step, gates, direction, part, first, rows)
    recorder.launch(b, layer.cell.kind, TILED)
    layer.end()


@contextlib.contextmanager
def _my_parts(
    b: Builder, counts: Buffer, team: tuple[Expr, Expr], member: Expr, members: int, tick: Expr
) -> Iterator[Expr]:
    """A member takes its own part, then any that nobody has begun, and so never waits for a task that isn't running."""
    if members == 1:
        yield as_index(0)
        return

    def word(number: Dim) -> Expr:
        return address(counts, counts.offset([*team, as_index(number), as_index(0)]))

    tries = b.variable("tries", as_index(0))
    with b.while_(atomic_load(word(members), "int64") < (tick + 1) * members):
        tried = b.let(tries)
        b.store(tries, tried + 1)
        with b.if_(tried < members):
            part = b.let((member + tried) % members)
            with b.if_(atomic_load(word(part), "int64").equal(tick)), b.if_(atomic_swap_if(word(part), tick, tick + 1)):
                yield part
                b.let(atomic_add(word(members), as_index(1)))
        with b.else_():
            with b.if_(tried < _SPINS):
                b.evaluate(call(SPIN_HINT, VOID))
            with b.else_():
                b.evaluate(call_extern("sched_yield", INT32))


class _Products:
    """The weights are packed in the panels of the tallest tile. A lower tile takes several panels at once."""

    def __init__(self, recorder: Recorder, machine: Machine, layer: Recurrence) -> None:
        self._layer, self._lanes, self._registers = layer, machine.lanes(layer.dtype), machine.target.registers
        nbytes = product(layer.weights.shape[1:]) * layer.dtype.bytes // len(layer.cell.phases)
        parts = max(1, min(machine.threads // layer.directions, nbytes // _LEAST_PART_BYTES))
        self.parts = Spans.of(layer.units, round_up(ceil_div(layer.units, parts), 2 * self._lanes))
        tallest = min(layer.batch, _TALLEST) if isinstance(layer.batch, int) else _TALLEST
        self._panel = self._tile(max(tallest, 1)).vectors
        self._packed = {gates: self._pack(recorder, machine, gates) for gates in layer.cell.phases}

    def _tile(self, rows: int) -> Tile:
        fitting = (n for n in (_WIDEST, 4, 2) if rows * n + (n if rows > 1 else 1) < self._registers)
        return Tile(rows, next(fitting, 1), self._lanes)

    def _groups(self, gates: range) -> int:
        return ceil_div(len(gates) * self.parts.width, _WIDEST * self._lanes)

    def _pack(self, recorder: Recorder, machine: Machine, gates: range) -> Operand:
        panels, columns = self._groups(gates) * _WIDEST // self._panel, self._panel * self._lanes
        pack = functools.partial(_gate_panels, gates=gates, units=self.parts.width, panels=panels, columns=columns)
        weights, dtype = self._layer.weights, self._layer.dtype
        if weights.is_constant:
            return Operand.of(recorder.prepared(weights, lambda r: pack(ops.cast(r, dtype=dtype))))
        return nest.stored(
            recorder, machine, weights.through(lambda r: pack(ops.cast(r, dtype=dtype))), tuple(range(5))
        )

    def emit(self, b: Builder, step: Expr, gates: range, direction: Expr, part: Expr, first: Expr, rows: Expr) -> None:
        """One phase, for one part of the units of `rows` rows."""
        layer, lanes, units, groups = self._layer, self._lanes, self.parts.width, self._groups(gates)
        length = groups * _WIDEST * lanes
        most = min(layer.batch, _BLOCK_TILES * _TALLEST) if isinstance(layer.batch, int) else _BLOCK_TILES * _TALLEST
        sums = b.allocate("gates", layer.dtype, [most, length], strides=[micro.uncrowded(length, layer.dtype), 1])

        def multiply(height: int, top: Expr, group: Expr) -> None:
            tile = self._tile(height)
            with b.loop(_WIDEST // tile.vectors, "panel") as number:
                start = group * _WIDEST + number * tile.vectors

                def left(row: Expr, k: Sequence[Expr]) -> Expr:
                    return layer.factor(step, gates, direction, first + top + row, k[0])

                def right(k: Sequence[Expr], vector: Expr, lane: Expr) -> Expr:
                    panel, column = start // self._panel + vector // self._panel, vector % self._panel * lanes + lane
                    return self._packed[gates][direction, part, panel, k[0], column]

                found = micro.multiply(b, tile, Arithmetic.plain(layer.dtype), [layer.units], left, right)
                with micro.each_sum(b, tile) as (row, vector, lane):
                    b.store(sums[top + row, (start + vector) * lanes + lane], found[row, vector, lane])

        with b.loop(groups, "group") as number:
            # To and fro, so that each step begins with the weights that are still in the cache.
            group = b.let(select((step % 2).equal(0), number, groups - 1 - number))
            if most >= _TALLEST:
                with b.loop(rows // _TALLEST, "tile") as tile:
                    multiply(_TALLEST, tile * _TALLEST, group)
            for height in range(1, _TALLEST):
                if not isinstance(layer.batch, int) or layer.batch % _TALLEST == height:
                    with b.if_((rows % _TALLEST).equal(height)):
                        multiply(height, rows - height, group)
        spans = Spans.of(units, lanes)
        with b.loop(rows, "row") as row, b.loop(spans.count, "span") as span, spans.vector(b, span) as (unit, _):
            at = [direction, first + row, self.parts.start(part) + unit]
            layer.advance(b, step, gates, at, [sums[row, n * units + unit] for n in range(len(gates))])


@ops.operator(ops.Kind.MOVEMENT)
def _gate_panels(r: Tensor, *, gates: range, units: int, panels: int, columns: int) -> Tensor:
    """To (directions, parts, panels, depth, columns). A part's columns are its `units` of one gate after another."""
    directions, _, depth = r.shape
    parts = Spans(depth, units)

    def element(direction: Expr, part: Expr, panel: Expr, k: Expr, column: Expr) -> Expr:
        place = minimum(panel * columns + column, len(gates) * units - 1)
        return r[direction, (gates.start + place // units) * depth + parts.start(part) + place % units, k]

    return compute((directions, parts.count, panels, depth, columns), element, "gate_panels")
