"""A product by warps that both copy and multiply, with several steps of the depth on their way. From sm_80 on."""

from __future__ import annotations

from tilewright.ir import Buffer, Builder, Dim, Expr, Loop
from tilewright.ir.expr import pack
from tilewright.ir.gpu import multiply_fragments, run_of
from tilewright.ir.intrinsics import barrier, extract
from tilewright.ir.summation import blocked
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.nvidia.epilogue import allocate_sums, make_finisher
from tilewright.kernels.nvidia.instructions import CHUNK, FRAGMENT_ROWS, LINE, PANEL, WARP, WORD
from tilewright.kernels.nvidia.tile import LeftCopier, Tiling


def write(b: Builder, tiling: Tiling) -> None:
    tile, steps, lead = tiling.tile, tiling.steps, tiling.tile.stages - 1
    with b.threads(tiling.count, "blockIdx.x") as block, b.threads(tile.threads, "threadIdx.x") as thread:
        place, warp, lane = tiling.place(block), thread // WARP, thread % WARP
        left, right = tiling.allocate_stages(b)
        finisher = make_finisher(b, tiling, block, thread)

        def copy_right(stage: Dim, step: Dim) -> None:
            with b.unroll(tile.columns * LINE // CHUNK // tile.threads) as turn:
                offset = (turn * tile.threads + thread) * tiling.lanes
                ptx.copy_chunk(b, right.address(stage, 0, offset), tiling.right_address(place, step, offset))

        if not tiling.right_is_fixed:
            overlap.wait(b, tiling.target)
        with b.loop(lead, "step", tiling.step_loop) as step, b.if_(step < steps):
            copy_right(step, step)
        tiling.prefetch_right(b, place, thread, lead)
        copier = LeftCopier(b, tiling, place, thread, tile.threads)
        overlap.wait(b, tiling.target)
        with b.loop(lead, "step", tiling.step_loop) as step:
            with b.if_(step < steps):
                copier.copy(b, left, step, step)
            ptx.commit_copies(b)

        finisher.begin(b, place, warp, lane)
        sums = allocate_sums(b, tiling)
        carried = blocked(b, sums, tiling.problem.steps, tiling.blocks)
        with carried as end_step, b.loop(steps, "step", tiling.step_loop) as step:
            ptx.wait_for_copies(b, lead - 1)
            b.evaluate(barrier())
            with b.if_(step + lead < steps):
                copier.copy(b, left, (step + lead) % tile.stages, step + lead)
                copy_right((step + lead) % tile.stages, step + lead)
            ptx.commit_copies(b)
            _multiply(b, tiling, sums, left, right, step % tile.stages, warp, lane)
            end_step(step)
        finisher.finish(b, sums)


def _multiply(
    b: Builder, tiling: Tiling, sums: Buffer, left: Buffer, right: Buffer, stage: Expr, warp: Expr, lane: Expr
) -> None:
    tile = tiling.tile
    parts, matrices = tiling.line // tiling.instruction.depth, tile.panels * PANEL // tiling.instruction.columns
    rows = b.allocate("rows", WORD, (parts, tile.fragments, 4))
    columns = b.allocate("columns", WORD, (parts, matrices, 2))

    def fragment(chunk: Expr) -> Expr:
        words = b.let(ptx.load_matrices(chunk))
        return (
            pack([ptx.round_to_tf32(extract(words, n)) for n in range(4)]) if tiling.instruction.ignored_bits else words
        )

    def load(part: Dim) -> None:
        with b.unroll(tile.fragments) as m:
            row = (m * tile.row_warps + warp % tile.row_warps) * FRAGMENT_ROWS + lane % 16
            chunk = (part * 2 + lane // 16) ^ (lane % 8)
            b.store(run_of(rows, part, m, 0, count=4), fragment(left.address(stage, row, chunk * tiling.lanes)))
        with b.unroll(matrices // 2) as pair:
            matrix = warp // tile.row_warps * matrices + pair * 2 + lane // 16
            chunk = right.address(stage, matrix, (part * 16 + lane % 16) * tiling.lanes)
            b.store(run_of(columns, part, pair * 2, 0, count=4), fragment(chunk))

    load(0)
    with b.unroll(parts) as part:
        with b.if_(part + 1 < parts):
            load(part + 1)
        with b.loops((tile.fragments, matrices), kind=Loop.UNROLLED) as (m, n):
            operands = run_of(rows, part, m, 0, count=4), run_of(columns, part, n, 0, count=2)
            multiply_fragments(b, tiling.instruction, run_of(sums, m, n, 0, count=4), *operands)
