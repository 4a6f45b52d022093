"""Sums of products of the narrow integers that are packed into 32-bit words."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtype import INT32, DType, as_dtype
from tilewright.ir.expr import Expr, Intrinsic, call, cast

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
def _intrinsic(left: DType, right: DType) -> DotProduct:
    def parts(word: Any, kind: DType) -> Any:
        return np.array(word, np.int32)[..., None].view(kind.numpy).astype(np.int32)

    def meaning(total: Any, a: Any, b: Any) -> Any:
        return total + (parts(a, left) * parts(b, right)).sum(axis=-1, dtype=np.int32)

    return DotProduct(f"dot_{left}_{right}", meaning, left=left, right=right)


def dot_product(total: Expr, left: Expr, right: Expr, left_parts: DType, right_parts: DType) -> Expr:
    return call(_intrinsic(left_parts, right_parts), INT32, total, left, right)


def as_word(vector: Expr) -> Expr:
    """A vector of 32 bits as one int32."""
    return call(AS_WORD, INT32, vector)
