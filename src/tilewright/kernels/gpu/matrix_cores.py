"""AMD's matrix cores, as another way for the portable kernels to multiply what lies in shared memory.

An instruction gets the product transposed. A lane then has one row of ours and runs of columns, as in any `Patch`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dtype import FLOAT32, DType
from tilewright.ir import Buffer, Builder, Dim, Expr, as_index
from tilewright.ir.gpu import multiply_fragments, run_of
from tilewright.ir.shapes import unravel
from tilewright.kernels.gpu.grid import WIDEST_BYTES
from tilewright.kernels.gpu.staging import LANES, Multiplier, Patch, Window
from tilewright.matrix_instructions import Digit, MatrixInstruction, weighted
from tilewright.ops.rules import accumulator
from tilewright.target import GpuTarget

SIDE = 16
"""The rows and the columns of each of these instructions, and the depth that a patch takes at once."""


def choose_multiplier(target: GpuTarget, factors: Sequence[DType], sums: DType, sizes: Sequence[int]) -> Multiplier:
    """Matrix cores, if the product's typical `sizes` fill them. Factors that they don't take are widened."""
    dtype = accumulator(sums)
    if target.kind == "rocm" and dtype is FLOAT32 and min(sizes) >= SIDE and target.max_threads >= target.warp_size:
        for instruction in target.matrix_instructions:
            if instruction.left is FLOAT32 or all(factor is instruction.left for factor in factors):
                return MatrixCores(instruction.left, instruction)
    return Multiplier(dtype)


@dataclass(frozen=True)
class MatrixCores(Multiplier):
    instruction: MatrixInstruction

    depth = SIDE
    right_by_columns = True

    @property
    def vector(self) -> int:
        return WIDEST_BYTES // self.dtype.bytes

    @property
    def least(self) -> tuple[int, int, int]:
        return SIDE, self.instruction.lanes // SIDE, self.instruction.sums_share.elements // LANES

    @property
    def run(self) -> int:
        """How much of a patch's depth one lane reads."""
        assert self.instruction.factor_shares is not None
        return self.instruction.factor_shares[0].elements * SIDE // self.instruction.depth

    def patch(self, thread: Expr, down: int, across: int, rows: int, vectors: int) -> Patch:
        return _MatrixPatch(thread, down, across, rows, vectors, self)


@dataclass(frozen=True)
class _MatrixPatch(Patch):
    """A warp is `SIDE` threads down. Each of its groups of so many lanes is one thread across."""

    cores: MatrixCores

    @property
    def position(self) -> tuple[Expr, Expr]:
        high, column, low = unravel(self.thread, [self.down // SIDE, self.across, SIDE])
        return high * SIDE + low, column

    def multiply(self, b: Builder, sums: Buffer, left: Window, right: Window, first: Dim) -> None:
        instruction, run, (_, groups, vectors) = self.cores.instruction, self.cores.run, self.cores.least
        steps, fragments = SIDE // instruction.depth, self.vectors // vectors
        # Any order of the terms gives the product, so a lane takes a run of them, which serves several steps.
        start = first + self.position[1] % groups * run % SIDE
        lefts = b.allocate("lefts", self.cores.dtype, [self.rows, run])
        with b.unroll(self.rows, "row") as row, b.vectorize(run) as k:
            b.store(lefts[row, k], left[self.row(row), start + k])
        with b.unroll(fragments, "fragment") as fragment:
            rights = b.allocate("rights", self.cores.dtype, [run])
            with b.vectorize(run) as k:
                b.store(rights[k], right[start + k, self._supplied_column(fragment * vectors)])
            with b.unroll(steps, "step") as step, b.unroll(self.rows, "row") as row:
                count = run // steps
                multiply_fragments(
                    b,
                    instruction,
                    run_of(sums, row, fragment * vectors, 0, count=vectors * LANES),
                    run_of(rights, step * count, count=count),
                    run_of(lefts, row, step * count, count=count),
                )

    def _supplied_column(self, vector: Expr) -> Expr:
        """This lane supplies a row of the instruction. It is the column of whichever lane gets that row's sums."""
        share, groups = self.cores.instruction.sums_share, self.cores.least[1]
        lane, element = (_number(digits, self.thread % SIDE) for digits in (share.lane, share.element))
        across = self.position[1] // groups * groups + lane // SIDE
        return as_index(((vector + element // LANES) * self.across + across) * LANES + element % LANES)


def _number(digits: Sequence[Digit], row: Expr) -> Expr:
    """Of the lane, or of its element, that holds a row's first column."""
    terms = [row // digit.rows % digit.values * weight for digit, weight in weighted(digits) if digit.rows]
    return sum(terms, as_index(0))
