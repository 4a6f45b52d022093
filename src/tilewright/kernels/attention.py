"""What the attention kernels of every device share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir import Dim, Expr, ExprLike, as_index, cast, const, maximum, select
from tilewright.ir.intrinsics import multiply_add, reinterpret
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.ops.linear import split_scale
from tilewright.ops.rules import broadcast_indices, widen

FLOAT16_DOUBLINGS = 14
"""Weights are scaled up by these, or the many small ones of a long row would be lost to float16's range."""


def element(operand: Operand, head: Sequence[Expr], row: ExprLike, column: ExprLike) -> Expr:
    """Of the matrix that an operand has for one head. Narrow floats are widened."""
    return widen(operand[broadcast_indices(operand.shape, [*head, row, column])])


class Attention:
    """The operands and attributes of `ops.attention`, for a kernel that sums in float32."""

    def __init__(self, fused: Fused) -> None:
        self.queries, self.keys, self.values = fused.operands[:3]
        self.seen, self.bias = fused.inputs[3:5]
        self.query_count, self.key_count = fused.shape[-2], self.values.shape[-2]
        self.scale: float = fused.attrs["scale"]
        self.query_scale, self.product_scale = split_scale(self.scale)
        self.fill: float = fused.attrs.get("fill", -math.inf)
        self.zeroes_blind_rows = fused.attrs.get("zero_rows") is not None
        self.zeroes_nan_rows = fused.attrs.get("zero_rows") == "nan"

    def masks(self, head: Sequence[Expr], query: Expr, key: Expr) -> tuple[Expr | None, Expr | None]:
        """Whether the query sees the key, and their bias."""
        seen, bias = (None if x is None else element(x, head, query, key) for x in (self.seen, self.bias))
        return seen, bias

    def score(self, product: Expr, scale: float, seen: Expr | None, bias: Expr | None) -> Expr:
        """A kernel must compute it once, so that it and the largest score agree to the last bit."""
        if seen is None and bias is not None and scale != 1:
            return multiply_add(product, scale, cast(bias, FLOAT32))
        score = product if scale == 1 else product * scale
        if seen is not None:
            score = select(seen, score, self.fill)
        return score if bias is None else score + cast(bias, FLOAT32)

    def divisor(self, total: Expr) -> Expr:
        """For sums whose weights add up to `total`. That is zero only if all are, and 0 / 0 is NaN, as in a softmax."""
        stays_zero = const(True) if self.zeroes_blind_rows else as_index(self.key_count).equal(0)
        return select(total.equal(0) & stays_zero, 1.0, total)


def shift(peak: Expr) -> Expr:
    """What to subtract from scores whose largest is `peak`. If all are minus infinity, their weights are then zero."""
    return select(peak.equal(-math.inf), 0.0, peak)


def halvings(key_count: Dim) -> Expr:
    """How often to halve weights of at most 1, so that their sum with any finite values stays finite: an int32."""
    if isinstance(key_count, int):
        return const(max(key_count - 1, 0).bit_length(), INT32)
    return (reinterpret(cast(maximum(key_count, 1), FLOAT32), INT32) >> 23) - 126


def headroom(key_count: Dim) -> Expr:
    """The factor that those halvings come to."""
    return reinterpret((127 - halvings(key_count)) << 23, FLOAT32)
