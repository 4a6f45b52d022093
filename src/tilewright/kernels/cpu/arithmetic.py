"""What one step of a contraction multiplies: two numbers, or two words of narrow integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dtype import INT32, DType
from tilewright.ir import Expr, Load, cast, ramp
from tilewright.ir.dot_products import as_word, dot_product
from tilewright.ir.expr import load
from tilewright.kernels.gemm import Gemm
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.rules import accumulator
from tilewright.target import CpuTarget


@dataclass(frozen=True)
class Arithmetic:
    """The types of the sums, and of the operands as the micro-kernel reads them."""

    sums: DType
    left: DType
    right: DType
    instruction: MatrixInstruction | None = None
    """The dot product, if a step takes words."""

    @staticmethod
    def plain(dtype: DType) -> Arithmetic:
        return Arithmetic(dtype, dtype, dtype)

    @staticmethod
    def of(gemm: Gemm, target: CpuTarget) -> Arithmetic:
        """The target's fastest dot product whose types hold the factors, or else plain multiplications."""
        left, right = gemm.left.operand, gemm.right.operand
        whole_words = not gemm.window and isinstance(gemm.inner, int) and gemm.inner % 4 == 0
        if right.is_constant or whole_words:
            for each in target.matrix_instructions:
                if each.sums is gemm.dtype and _holds(each.left, left.dtype) and _holds(each.right, right.dtype):
                    return Arithmetic(each.sums, each.left, each.right, each)
        return Arithmetic.plain(accumulator(gemm.dtype))

    @property
    def terms(self) -> int:
        """How many products one step adds."""
        return self.instruction.depth if self.instruction else 1

    def word(self, parts: Sequence[Expr]) -> Expr:
        """Neighbours of the right operand, as a step takes them."""
        if self.terms == 1:
            return parts[0]
        bits = self.right.bits
        unsigned = [cast(cast(cast(part, self.right), f"uint{bits}"), INT32) for part in parts]
        return functools.reduce(operator.or_, [part << bits * n for n, part in enumerate(unsigned)])

    def step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """With several terms, `right` is a word, and `left` loads the first of its neighbours in memory."""
        if self.instruction is None:
            return left * right + total
        assert isinstance(left, Load)
        word = as_word(load(left.buffer, ramp(left.index, 1, self.terms)))
        return dot_product(self.instruction, total, word, right)


def _holds(wide: DType, narrow: DType) -> bool:
    return wide.is_integer and narrow.is_integer and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
