"""Sums of products of the narrow integers that are packed into 32-bit words."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tilewright.dtype import INT32, as_dtype
from tilewright.ir.expr import Expr, Intrinsic, call, cast
from tilewright.matrix_instructions import MatrixInstruction

AS_WORD = Intrinsic("as_word", lambda vector: np.ascontiguousarray(vector).view(np.int32)[0], lanewise=False)


@dataclass(frozen=True)
class DotProduct(Intrinsic):
    """total + the sum of the products of the parts of two words, exactly."""

    left: str = ""
    right: str = ""

    def expand(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """The same with ordinary operators."""
        kinds = as_dtype(self.left), as_dtype(self.right)
        for shift in range(0, 32, kinds[0].bits):
            a, b = (cast(cast(word >> shift, kind), INT32) for word, kind in zip((left, right), kinds, strict=True))
            total = total + a * b
        return total


@functools.cache
def _intrinsic(instruction: MatrixInstruction) -> DotProduct:
    def meaning(*words: ArrayLike) -> np.ndarray:
        return instruction.apply(*(np.array(word, np.int32)[..., None, None] for word in words))[..., 0, 0][()]

    left, right = instruction.left, instruction.right
    return DotProduct(f"dot_{left}_{right}", meaning, left=left, right=right)


def dot_product(instruction: MatrixInstruction, total: Expr, left: Expr, right: Expr) -> Expr:
    """One lane of the instruction. Once its loop is vectorized, the back end takes the form of that width."""
    return call(_intrinsic(instruction), INT32, total, left, right)


def as_word(vector: Expr) -> Expr:
    """A vector of 32 bits as one int32."""
    return call(AS_WORD, INT32, vector)
