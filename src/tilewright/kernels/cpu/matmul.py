"""Contractions with no window."""

from __future__ import annotations

from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32
from tilewright.graph.nodes import typical
from tilewright.ir import Builder
from tilewright.ir.shapes import is_one, product, same_size
from tilewright.kernels.cpu import contraction
from tilewright.kernels.cpu.blocking import LeftCosts
from tilewright.kernels.cpu.contraction import Left, Rows, TiledGemm
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm, is_contraction
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.strips import strip_matmul


def applies(fused: Fused, machine: Machine) -> bool:
    if not is_contraction(fused):
        return False
    gemm = Gemm(fused)
    return not gemm.window and not _gives_dot_products(gemm, machine)


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    problem = Matmul(Gemm(fused), machine, fused.operands[1] if fused.op is strip_matmul else None)
    contraction.build(problem, recorder, recorder.choose(problem.candidates()))


def _gives_dot_products(gemm: Gemm, machine: Machine) -> bool:
    """Whether lanes are better along the depth: a tile would use one lane, or pack the right factor for one row."""
    has_one_row = same_size(product(gemm.matrices), product([*gemm.batch, *gemm.rows]))
    is_thin = is_one(gemm.columns) or (has_one_row and not gemm.right.operand.is_constant)
    if not (is_thin and gemm.dtype.is_float and typical(gemm.inner) >= 4 * machine.lanes(gemm.dtype)):
        return False
    return all(factor.runs_along(gemm.loops.inner) for factor in (gemm.left, gemm.right))


class Matmul(TiledGemm):
    def __init__(self, gemm: Gemm, machine: Machine, strips: Operand | None = None) -> None:
        super().__init__(gemm, machine)
        self.strips, weights = strips, strips or self.w
        if weights.is_constant and weights.dtype in (FLOAT16, BFLOAT16) and self.arithmetic.words is FLOAT32:
            self.narrow = weights.dtype
        self.depth, self.matrices = (gemm.inner,), None if gemm.batch else ()
        is_one_load = gemm.left.strides is not None and is_one(gemm.inner)
        self.in_place = (gemm.left.runs_along(gemm.loops.inner) or is_one_load) and self.is_read_in_place(gemm.inner)
        self.linear_rows = not self.in_place or self.rows_are_linear()
        row_bytes = typical(gemm.inner) * self.arithmetic.left.bytes
        self.left_costs = LeftCosts(row_bytes, staging_cycles=0 if self.in_place else 0.2)

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self.element(rows.batch, row, k[0])
        return self.copy_rows(b, rows)
