"""Products of a few rows with packed weights, which are bound by reading those. More rows take the tiled kernel.

A block has one panel. Sixteen neighbouring threads read a unit's codes as they lie, four columns' words each.
"""

from __future__ import annotations

from tilewright.dtype import FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Loop, Scope, as_index, minimum
from tilewright.ir.intrinsics import barrier, multiply_add
from tilewright.ir.shapes import ceil_div, product, same_size, unravel
from tilewright.ir.summation import CONTRACTION, blocked
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.gpu import contraction, grid
from tilewright.kernels.gpu.online import filled
from tilewright.kernels.gpu.staging import LANES
from tilewright.kernels.gpu.tiles import core_of
from tilewright.kernels.recorder import Recorder
from tilewright.ops.packed import PANEL, UNIT, packed_matmul
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget

_FEW_ROWS, _ROWS_OF_A_BLOCK = 16, 4
_UNIT_THREADS = 16
_UNITS_AT_ONCE = 2


def applies(fused: Fused, target: GpuTarget) -> bool:
    if (
        fused.op is not packed_matmul
        or accumulator(fused.dtype) is not FLOAT32
        or not contraction.applies(fused, target)
    ):
        return False
    threads = _threads(target)
    return threads >= _ROWS_OF_A_BLOCK * PANEL and threads * _ROWS_OF_A_BLOCK * LANES * 4 <= target.max_shared_bytes


def _threads(target: GpuTarget) -> int:
    return grid.power_of_two(core_of(target).most_threads)


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    gemm = Gemm(fused)
    rows = as_index(product(gemm.rows))
    one, few, many = map(grid.only_if, (rows.equal(1), (rows > 1) & (rows <= _FEW_ROWS), rows > _FEW_ROWS))
    if not same_size(one, 0):
        _multiply(gemm, recorder, target, 1, one)
    if not same_size(few, 0):
        _multiply(gemm, recorder, target, _ROWS_OF_A_BLOCK, few * ceil_div(minimum(rows, _FEW_ROWS), _ROWS_OF_A_BLOCK))
    if not same_size(many, 0):
        contraction.build(fused, recorder, target, many)


def _multiply(gemm: Gemm, recorder: Recorder, target: GpuTarget, height: int, row_tiles: Dim) -> None:
    b, threads, rows, depth = Builder(), _threads(target), product(gemm.rows), typical(gemm.inner)
    panels, slices = ceil_div(gemm.columns, PANEL), threads // _UNIT_THREADS
    steps = ceil_div(depth, slices * _UNITS_AT_ONCE * UNIT)
    with grid.blocks(b, target, product([row_tiles, panels]), threads) as (block, thread):
        first_row, first_column = block // panels * height, block % panels * PANEL
        own_slice, word, across = unravel(thread, (slices, 4, PANEL // LANES))
        places = [[b.let(x) for x in unravel(minimum(first_row + n, rows - 1), gemm.rows)] for n in range(height)]
        sums, weights = filled(b, "sums", (height, LANES), 0.0), b.allocate("weights", FLOAT32, (4, LANES))
        blocks = CONTRACTION.in_steps_of(_UNITS_AT_ONCE * UNIT // 4)
        with blocked(b, sums, steps, blocks) as end_step, b.loop(steps, "step", Loop.ROLLED) as step:
            with b.unroll(_UNITS_AT_ONCE) as turn, b.unroll(2) as half:
                first = ((step * _UNITS_AT_ONCE + turn) * slices + own_slice) * UNIT + (half * 4 + word) * 4
                with b.if_(first < depth):
                    with b.unroll(4) as k, b.vectorize(LANES) as lane:
                        column = first_column + across * LANES + lane
                        b.store(weights[k, lane], gemm.right_element((), first + k, (), column))
                    for row, place in enumerate(places):
                        x = b.allocate("x", FLOAT32, (4,))
                        with b.vectorize(4) as k:
                            at = first + k if depth % 4 == 0 else minimum(first + k, depth - 1)
                            b.store(x[k], gemm.left_element((), place, at))
                        with b.unroll(4) as k, b.if_(depth % 4 == 0 or first + k < depth), b.unroll(LANES) as lane:
                            b.store(sums[row, lane], multiply_add(x[k], weights[k, lane], sums[row, lane]))
            end_step(step)

        parts = b.allocate("parts", FLOAT32, (threads // (PANEL // LANES), height, PANEL), Scope.SHARED)
        with b.unroll(height) as line, b.vectorize(LANES) as lane:
            b.store(parts[own_slice * 4 + word, line, across * LANES + lane], sums[line, lane])
        b.evaluate(barrier())
        own, column = thread // PANEL, first_column + thread % PANEL
        with b.if_((own < height) & (first_row + own < rows) & (column < gemm.columns)):
            total = b.variable("total", parts[0, own, thread % PANEL])
            with b.loop(parts.shape[0] - 1) as part:
                b.store(total, total + parts[part + 1, own, thread % PANEL])
            gemm.store(b, (), unravel(first_row + own, gemm.rows), column, total)
    recorder.launch(b, gemm.name)
