"""What one step of a contraction multiplies: two numbers, or two words of narrow ones."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.dtype import INT32, INT64, UINT8, DType
from tilewright.graph.nodes import typical
from tilewright.ir import Dim, Expr, Load, as_dim, cast, const, ramp
from tilewright.ir.dot_products import add_pairs, as_word, block_product, dot_product
from tilewright.ir.expr import load, pack
from tilewright.ir.intrinsics import reinterpret
from tilewright.ir.shapes import product
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.operand import Operand
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.ops.rules import accumulator
from tilewright.target import CpuTarget

BLOCK_LANES = 4
"""A vector of so many columns is two blocks."""
_ONE_IN_EACH_HALF = 0x00010001


@dataclass(frozen=True, eq=False, kw_only=True)
class Words(Operand):
    """Each element is made of so many narrow `terms`."""

    terms: int
    part: Callable[[Sequence[Expr], Dim], Expr]


@dataclass(frozen=True)
class Arithmetic:
    """The types of the sums, and of the operands as the micro-kernel reads them."""

    sums: DType
    left: DType
    right: DType
    instruction: MatrixInstruction | None = None
    """The dot product or the product of tiles, if a step takes words."""
    takes_pairs: bool = False
    """Whether bytes are first multiplied and summed in pairs, which needs small left ones (`pairs.py`)."""

    @staticmethod
    def plain(dtype: DType) -> Arithmetic:
        return Arithmetic(dtype, dtype, dtype)

    @staticmethod
    def of(gemm: Gemm, target: CpuTarget) -> Arithmetic:
        """The target's fastest dot product whose types hold the factors, or else plain multiplications."""
        left, right = gemm.left.operand, gemm.right.operand
        if target.pair_product and _suits_pairs(gemm, target):
            return Arithmetic(INT32, left.dtype, right.dtype, _after_pairs(target.pair_product), takes_pairs=True)
        has_blocks = typical(product(gemm.rows)) > 1 and isinstance(gemm.columns, int) and gemm.columns >= BLOCK_LANES
        for each in (*(target.block_products if has_blocks else ()), *target.dot_products):
            has_whole_words = isinstance(gemm.inner, int) and gemm.inner % each.depth == 0
            # A last word reaches past the end, where the weights are zero. A float there could be a NaN.
            may_overrun = right.is_constant and left.dtype.is_integer
            if suits(each, gemm) and (has_whole_words or may_overrun) and (right.is_constant or not gemm.window):
                return Arithmetic.by(each)
        return Arithmetic.plain(accumulator(gemm.dtype))

    @staticmethod
    def by(instruction: MatrixInstruction) -> Arithmetic:
        return Arithmetic(instruction.sums, instruction.left, instruction.right, instruction)

    @property
    def terms(self) -> int:
        """How many products one step adds."""
        return self.words.bits // self.left.bits if self.instruction else 1

    @property
    def takes_blocks(self) -> bool:
        """Whether an instruction takes two rows and two columns."""
        return self.instruction is not None and self.instruction.rows == 2

    @property
    def words(self) -> DType:
        """The type of what a step takes of the right operand."""
        if self.instruction is None:
            return self.sums
        return INT64 if self.takes_blocks else INT32

    def word(self, parts: Sequence[Expr]) -> Expr:
        """Neighbours of the right operand, as a step takes them."""
        if self.terms == 1:
            return parts[0]
        bits = self.right.bits
        unsigned = [cast(reinterpret(cast(part, self.right), f"uint{bits}"), self.words) for part in parts]
        return functools.reduce(operator.or_, [part << bits * n for n, part in enumerate(unsigned)])

    def in_words(self, elements: Operand) -> Operand:
        """An operand of the shape (columns, depth, ...), whose depth is a whole number of words, as steps take it."""
        if self.terms == 1:
            return elements

        def part(at: Sequence[Expr], number: Dim) -> Expr:
            return cast(elements[(at[0], at[1] * self.terms + number, *at[2:])], self.right)

        def word(at: Sequence[Expr]) -> Expr:
            return self.word([part(at, number) for number in range(self.terms)])

        columns, depth, *rest = elements.shape
        return Words(self.words, (columns, as_dim(depth // self.terms), *rest), word, terms=self.terms, part=part)

    def step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """With several terms, `right` is a word, and `left` loads the first of its neighbours in memory."""
        if self.instruction is None:
            return left * right + total
        return self.word_step(total, self._word_at(left), right)

    def word_step(self, total: Expr, left: Expr, right: Expr) -> Expr:
        assert self.instruction is not None
        if self.takes_pairs:
            left, right = add_pairs(const(0, INT32), left, right), const(_ONE_IN_EACH_HALF, INT32)
        return dot_product(self.instruction, total, left, right)

    def block_step(self, sums: Expr, rows: Sequence[Expr], column: Expr) -> Expr:
        """Like `step`, for two rows, and for the word of a column with the one after it in memory."""
        assert self.instruction is not None
        return block_product(self.instruction, sums, pack(list(map(self._word_at, rows))), vector_at(column, 2))

    def _word_at(self, first: Expr) -> Expr:
        return as_word(vector_at(first, self.terms))


def vector_at(first: Expr, lanes: int) -> Expr:
    """What `first` loads, and its neighbours in memory."""
    assert isinstance(first, Load)
    return load(first.buffer, ramp(first.index, 1, lanes))


def _suits_pairs(gemm: Gemm, target: CpuTarget) -> bool:
    """Only a convolution's activations are likely to be small."""
    left, right = gemm.left.operand, gemm.right.operand
    fills_vectors = isinstance(gemm.columns, int) and gemm.columns * 32 >= target.vector_bits
    has_types = (left.dtype, right.dtype, gemm.dtype) == (UINT8, "int8", INT32)
    return has_types and bool(gemm.window) and right.is_constant and isinstance(gemm.inner, int) and fills_vectors


@functools.cache
def _after_pairs(instruction: MatrixInstruction) -> MatrixInstruction:
    """The pairs take the same units as it does."""
    return replace(instruction, rate=instruction.rate / 2)


def suits(instruction: MatrixInstruction, gemm: Gemm) -> bool:
    """Whether its types are right. Floats that are decoded keep to the layout that their operator has."""
    fits = _holds(instruction.left, gemm.left.operand.dtype) and _holds(instruction.right, gemm.right.operand.dtype)
    if instruction.sums.is_float:
        return fits and accumulator(gemm.dtype) is instruction.sums and gemm.loops.decode is None
    return fits and gemm.dtype is instruction.sums


def _holds(wide: DType, narrow: DType) -> bool:
    if not (wide.is_integer and narrow.is_integer):
        return wide is narrow
    return wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
