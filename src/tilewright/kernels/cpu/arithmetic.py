"""What one step of a contraction multiplies: two numbers, or two words of narrow integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dtype import INT32, DType, as_dtype
from tilewright.ir import Expr, Load, cast, ramp
from tilewright.ir.dot_products import as_word, dot_product
from tilewright.ir.expr import load
from tilewright.kernels.gemm import Gemm
from tilewright.ops.rules import accumulator
from tilewright.target import CpuTarget


@dataclass(frozen=True)
class Arithmetic:
    """The types of the sums, and of the operands as the micro-kernel reads them."""

    sums: DType
    left: DType
    right: DType

    @staticmethod
    def plain(dtype: DType) -> Arithmetic:
        return Arithmetic(dtype, dtype, dtype)

    @staticmethod
    def of(gemm: Gemm, target: CpuTarget) -> Arithmetic:
        """Bytes are widened to 16 bits unless the target has an instruction that multiplies them without saturating."""
        left, right = gemm.left.operand, gemm.right.operand
        whole_words = not gemm.window and isinstance(gemm.inner, int) and gemm.inner % 4 == 0
        if gemm.dtype is not INT32 or not (right.is_constant or whole_words):
            return Arithmetic.plain(accumulator(gemm.dtype))
        if (left.dtype, right.dtype) == target.byte_products:
            return Arithmetic(INT32, left.dtype, right.dtype)
        if target.architecture == "x86_64" and {left.dtype, right.dtype} <= {"int8", "uint8", "int16"}:
            return Arithmetic(INT32, as_dtype("int16"), as_dtype("int16"))
        return Arithmetic.plain(INT32)

    @property
    def terms(self) -> int:
        """How many products one step adds."""
        return self.sums.bits // self.left.bits

    def word(self, parts: Sequence[Expr]) -> Expr:
        """Neighbours of the right operand, as a step takes them."""
        if self.terms == 1:
            return parts[0]
        bits = self.right.bits
        unsigned = [cast(cast(cast(part, self.right), f"uint{bits}"), INT32) for part in parts]
        return functools.reduce(operator.or_, [part << bits * n for n, part in enumerate(unsigned)])

    def step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """With several terms, `right` is a word, and `left` loads the first of its neighbours in memory."""
        if self.terms == 1:
            return left * right + total
        assert isinstance(left, Load)
        word = as_word(load(left.buffer, ramp(left.index, 1, self.terms)))
        return dot_product(total, word, right, self.left, self.right)
