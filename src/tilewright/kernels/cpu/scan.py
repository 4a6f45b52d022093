"""Cumulative sums and products in one pass, and scatters in one pass over their updates."""

from __future__ import annotations

import functools

from tilewright.ir import Builder, as_dim, minimum
from tilewright.ir.shapes import ceil_div, is_one, larger, smaller
from tilewright.ir.summation import REDUCTION
from tilewright.kernels.along import Scan, Scatter
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder

_STRIP = 512
"""So many rows that lie side by side in memory are taken together."""


def build_scan(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, scan = Builder(), Scan(fused)
    if is_one(scan.inner):
        with parallel_loops(b, [scan.outer], machine, as_dim(3 * scan.length)) as (row,):
            total, running = (b.variable(name, scan.identity) for name in ("total", "running"))
            with b.loop(scan.length, "step") as step:
                scan.advance(b, total, running, scan.at(row, step, 0))
                scan.carry(b, total, running, REDUCTION.end_at(step))
    else:
        spans = Spans.of(scan.inner, machine.lanes(scan.identity.dtype))
        most = _STRIP * (4 if machine.threads == 1 else 1) // spans.width
        cycles = as_dim(2 * scan.length * smaller(spans.count, most))
        with parallel_loops(b, [scan.outer, ceil_div(spans.count, most)], machine, cycles) as (outer, strip):
            totals, sums = (b.allocate(name, scan.identity.dtype, [most, spans.width]) for name in ("totals", "sums"))
            count = minimum(spans.count - strip * most, most)
            with b.loop(count, "span") as span, b.vectorize(spans.width) as lane:
                b.store(totals[span, lane], scan.identity)
                b.store(sums[span, lane], scan.identity)
            with b.loop(scan.length, "step") as step, b.loop(count, "span") as span:
                with spans.vector(b, strip * most + span) as (inner, lane):
                    scan.advance(b, totals[span, lane], sums[span, lane], scan.at(outer, step, inner))
                    scan.carry(b, totals[span, lane], sums[span, lane], REDUCTION.end_at(step))
    recorder.launch(b, "scan", TILED)


def build_scatter(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, scatter = Builder(), Scatter(fused, recorder, functools.partial(nest.launch, recorder, machine))
    scatter.begin()
    lanes = machine.lanes(fused.dtype) if scatter.in_slices else 1
    cycles = as_dim(scatter.count * larger(as_dim(4 * smaller(scatter.inner, _STRIP) // lanes), 4))
    with parallel_loops(b, [scatter.outer, ceil_div(scatter.inner, _STRIP)], machine, cycles) as (outer, strip):
        first, width = strip * _STRIP, minimum(scatter.inner - strip * _STRIP, _STRIP)
        with b.loop(scatter.count, "update") as number:
            if scatter.in_slices:
                # No vector may overlap another, or an update would count twice.
                destination = [b.let(index) for index in scatter.destination(outer, number, 0)]
                with b.loop(width // lanes, "span") as span, b.vectorize(lanes) as lane:
                    scatter.apply(b, outer, number, first + span * lanes + lane, destination)
                with b.loop(width % lanes, "rest") as rest:
                    scatter.apply(b, outer, number, first + width // lanes * lanes + rest, destination)
            else:
                with b.loop(width, "inner") as inner:
                    destination = [b.let(index) for index in scatter.destination(outer, number, first + inner)]
                    scatter.apply(b, outer, number, first + inner, destination)
    recorder.launch(b, "scatter", TILED)
    scatter.end()
