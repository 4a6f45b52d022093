"""Layer and RMS norms. A warp or a block holds a row in its registers, and asks for all that it reads at once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import Node, typical
from tilewright.ir import Builder, Expr, Loop, as_index, cast, maximum, minimum, select
from tilewright.ir.intrinsics import rsqrt
from tilewright.ir.shapes import ceil_div, is_empty, product, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu.grid import Team
from tilewright.kernels.nvidia.epilogue import CELL, Cells, Results
from tilewright.kernels.nvidia.instructions import WARP
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator, normal_axes
from tilewright.target import GpuTarget

_LENGTHS = range(128, 2048 + 1, CELL)
_WARPS = 4


def is_along_rows(node: Node) -> bool:
    """Whether it is a norm in float32 along a last axis of whole cells."""
    if node.op is not ops.standardize or accumulator(node.output.dtype) is not FLOAT32 or is_empty(node.output.shape):
        return False
    rank, length = node.output.ndim, node.output.shape[-1]
    return (
        tuple(normal_axes(node.attrs["axes"], rank)) == (rank - 1,) and isinstance(length, int) and length % CELL == 0
    )


def applies(fused: Fused) -> bool:
    return is_along_rows(fused.anchor) and fused.order[-1] == len(fused.shape) - 1 and fused.shape[-1] in _LENGTHS


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    rows = product(fused.shape[:-1])
    few = typical(rows) <= _WARPS * target.multiprocessors
    b, warps = Builder(), ceil_div(max(1, typical(rows)), target.multiprocessors) if few else _WARPS
    with b.threads(ceil_div(rows, warps), "blockIdx.x") as block, b.threads(warps * WARP, "threadIdx.x") as thread:
        standardise(b, fused, Team(target, thread, WARP, warps), block * warps + thread // WARP, 64 if few else 16)
    recorder.launch(b, "norm")


def standardise(b: Builder, fused: Fused, team: Team, row: Expr | None, spare: int) -> None:
    """A row, which may lie beyond the last, or None where there is only one. The epilogue has `spare` registers."""
    leading, length = fused.shape[:-1] if row is not None else (1,) * (len(fused.shape) - 1), typical(fused.shape[-1])
    own, rows, count = as_index(0) if row is None else row, product(leading), ceil_div(length, team.size * CELL)
    values = b.allocate("values", FLOAT32, (count, CELL))

    def first_column(cell: Expr) -> Expr:
        return (cell * team.size + team.member) * CELL

    def mean(term: Callable[[Expr], Expr]) -> Expr:
        total = b.variable("total", cast(0, FLOAT32))
        with b.unroll(count) as cell:
            part = functools.reduce(operator.add, [term(values[cell, lane]) for lane in range(CELL)])
            b.store(total, total + select(first_column(cell) < length, part, 0.0))
        return b.let(team.sum(b, total) / length, "mean")

    with b.unroll(count) as cell, b.vectorize(CELL) as lane:
        at = [*unravel(minimum(own, rows - 1), leading), minimum(first_column(cell), length - CELL) + lane]
        b.store(values[cell, lane], cast(fused.operands[0][at], FLOAT32))
    results = Results(rows, length, lambda b, i, j, value: fused.store(b, [*unravel(i, leading), j], value))
    cells = Cells(b, results, count, 1, lambda cell, _: (own, first_column(cell)), spare)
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
