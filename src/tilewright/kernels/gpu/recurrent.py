"""A recurrent layer, by a launch for each phase of each step. A team sums all gates of one unit, for a few rows."""

from __future__ import annotations

import functools

from tilewright.ir import Builder, Expr, const, minimum
from tilewright.ir.shapes import ceil_div, product, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid, nest
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.recurrent import Recurrence
from tilewright.ops.rules import widen
from tilewright.target import GpuTarget
from tilewright.te.reduction import make_reducer

_MOST_ROWS = 4
_LARGEST_TEAM = 32


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    layer = Recurrence(fused, recorder, functools.partial(nest.launch, recorder, target))
    layer.begin()
    with recorder.repeat(layer.steps) as step:
        for gates in layer.cell.phases:
            recorder.launch(_phase(target, layer, step, gates), layer.cell.kind)
    layer.end()


def _phase(target: GpuTarget, layer: Recurrence, step: Expr, gates: range) -> Builder:
    b, threads = Builder(), grid.block_threads(target)
    size = grid.power_of_two(min(layer.units // 4, _LARGEST_TEAM, threads))
    rows = max(1, min(layer.batch, _MOST_ROWS)) if isinstance(layer.batch, int) else _MOST_ROWS
    shape = [layer.directions, layer.units, ceil_div(layer.batch, rows)]
    with grid.blocks(b, target, ceil_div(product(shape), threads // size), threads) as (block, thread):
        team = grid.Team(target, thread, size, threads // size)
        # A spare team repeats the last one's work, since all threads must reach each barrier.
        number = block * team.count + team.number
        direction, unit, tile = unravel(minimum(number, product(shape) - 1), shape)
        sums = b.allocate("sums", layer.dtype, [rows, len(gates)])
        each = [sums[row, gate] for row in range(rows) for gate in range(len(gates))]
        for total in each:
            b.store(total, 0)
        with team.share(b, layer.units) as k:
            weights = [b.let(widen(layer.weights[direction, gate * layer.units + unit, k])) for gate in gates]
            with b.unroll(rows, "row") as row:
                state = b.let(layer.factor(step, gates, direction, minimum(tile * rows + row, layer.batch - 1), k))
                for gate, weight in enumerate(weights):
                    b.store(sums[row, gate], state * weight + sums[row, gate])
        adding = make_reducer("sums", lambda x, y: list(map(Expr.__add__, x, y)), [const(0, layer.dtype)] * len(each))
        for total, value in zip(each, team.combine(b, adding, [b.let(total) for total in each]), strict=True):
            b.store(total, value)
        with b.if_(number < product(shape)), team.share(b, rows) as own, b.if_(tile * rows + own < layer.batch):
            at = [direction, tile * rows + own, unit]
            layer.advance(b, step, gates, at, [sums[own, gate] for gate in range(len(gates))])
    return b
