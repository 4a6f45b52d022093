"""A row's cut-off by bisection, all in one kernel. The definition would compile to a kernel for each digit."""

from __future__ import annotations

from tilewright.dtype import FLOAT32
from tilewright.ir import Builder, as_dim, cast, const, ramp, select
from tilewright.ir.intrinsics import across_lanes
from tilewright.ir.shapes import ceil_div
from tilewright.ir.summation import blocked
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder

_INDEPENDENT_SUMS = 4


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    b, (keys, limit), weights, (rows, size) = Builder(), fused.operands[:2], fused.inputs[2], fused.shape
    width, bits = _INDEPENDENT_SUMS * machine.lanes(FLOAT32), keys.dtype.bits
    with parallel_loops(b, [rows], machine, as_dim(size * bits // machine.lanes(FLOAT32))) as (row,):
        bound = b.variable("bound", const(0, keys.dtype))
        with b.loop(bits, "bit") as bit:
            trial = b.let(bound | const(1 << bits - 1, keys.dtype) >> cast(bit, keys.dtype), "trial")
            sums, count = b.allocate("sums", FLOAT32, [width]), ceil_div(size, width)
            with b.vectorize(width) as lane:
                b.store(sums[lane], 0)
            with blocked(b, sums, count, vectorized=True) as end_step, b.loop(count, "span") as span:
                with b.vectorize(width) as lane, b.if_(span * width + lane < size):
                    at = [row, span * width + lane]
                    weight = const(1, FLOAT32) if weights is None else weights[at]
                    b.store(sums[lane], sums[lane] + select(keys[at] < trial, weight, 0.0))
                end_step(span)
            b.store(bound, select(across_lanes("add", sums[ramp(0, 1, width)]) < limit[[row]], trial, bound))
        spans, found = Spans.of(size, width), b.let(bound, "found")
        with b.loop(spans.count, "span") as span, spans.vector(b, span) as (column, _):
            fused.store(b, [row, column], keys[row, column] <= found)
    recorder.launch(b, "quantile", TILED)
