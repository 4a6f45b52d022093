"""Layer and RMS norms. A warp holds a row in its registers, and asks for all that it reads before it uses any."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr, Loop, cast, gpu, maximum, minimum, select
from tilewright.ir.intrinsics import rsqrt
from tilewright.ir.shapes import ceil_div, is_empty, product, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.nvidia.epilogue import CELL, Cells, Results
from tilewright.kernels.nvidia.instructions import WARP
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator, normal_axes
from tilewright.target import GpuTarget

_LENGTHS = range(128, 2048 + 1, CELL)
_WARPS = 4


def applies(fused: Fused) -> bool:
    if fused.op is not ops.standardize or accumulator(fused.dtype) is not FLOAT32 or is_empty(fused.shape):
        return False
    rank, length = len(fused.shape), fused.shape[-1]
    along_rows = tuple(normal_axes(fused.attrs["axes"], rank)) == fused.order[-1:] == (rank - 1,)
    return along_rows and isinstance(length, int) and length in _LENGTHS


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    leading, length = fused.shape[:-1], typical(fused.shape[-1])
    rows, count = product(leading), ceil_div(length, WARP * CELL)
    few = typical(rows) <= _WARPS * target.multiprocessors
    b, warps = Builder(), ceil_div(max(1, typical(rows)), target.multiprocessors) if few else _WARPS
    with b.threads(ceil_div(rows, warps), "blockIdx.x") as block, b.threads(warps * WARP, "threadIdx.x") as thread:
        row, values = block * warps + thread // WARP, b.allocate("values", FLOAT32, (count, CELL))

        def first_column(cell: Expr) -> Expr:
            return (cell * WARP + thread % WARP) * CELL

        def mean(term: Callable[[Expr], Expr]) -> Expr:
            total = b.variable("total", cast(0, FLOAT32))
            with b.unroll(count) as cell:
                part = functools.reduce(operator.add, [term(values[cell, lane]) for lane in range(CELL)])
                b.store(total, total + select(first_column(cell) < length, part, 0.0))
            for distance in (16, 8, 4, 2, 1):
                b.store(total, total + gpu.shuffle_xor(total, distance))
            return b.let(total / length, "mean")

        with b.unroll(count) as cell, b.vectorize(CELL) as lane:
            at = [*unravel(minimum(row, rows - 1), leading), minimum(first_column(cell), length - CELL) + lane]
            b.store(values[cell, lane], cast(fused.operands[0][at], FLOAT32))
        results = Results(rows, length, lambda b, i, j, value: fused.store(b, [*unravel(i, leading), j], value))
        cells = Cells(b, results, count, 1, lambda cell, _: (row, first_column(cell)), 64 if few else 16)
        is_centered = fused.attrs.get("center", True)
        if is_centered:
            center = mean(lambda x: x)
            with b.loops(values.shape, kind=Loop.UNROLLED) as index:
                b.store(values[index], values[index] - center)
        # What is left of the mean is its rounding error. It is found beside the squares, so it costs no latency.
        error = mean(lambda x: x) if is_centered else cast(0, FLOAT32)
        variance = maximum(mean(lambda x: x * x) - error * error, 0.0)
        scale = b.let(rsqrt(variance + fused.attrs["epsilon"]), "scale")
        cells.finish(b, lambda cell, _: lambda lane: (values[cell, lane] - error) * scale)
    recorder.launch(b, "norm")
