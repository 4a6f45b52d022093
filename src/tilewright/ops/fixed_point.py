"""Scaling integers by real factors in integer arithmetic, as the 8-bit scheme of LiteRT and gemmlowp does.

A factor is a `multiplier` of 31 bits, which stands for a number from 0.5 to 1, times two to the power of `exponent`.
"""

from __future__ import annotations

import numpy as np

from tilewright import ir
from tilewright.dtype import INT32, INT64
from tilewright.errors import Error
from tilewright.ir import Expr, ExprLike
from tilewright.ops.pointwise import elementwise

_LARGEST_EXPONENT = 30


def split_factor(factor: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The multipliers and the exponents. A factor below 2 ** -32 is zero."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    if not np.isfinite(fraction).all() or exponent.max(initial=0) >= _LARGEST_EXPONENT:
        raise Error("its scales are too far apart for 32-bit arithmetic")
    multiplier = np.copysign(np.floor(np.abs(fraction) * 2**31 + 0.5), fraction)
    carries, vanishes = multiplier == 2**31, (exponent < -31) | (fraction == 0)
    multiplier, exponent = np.where(carries, 2**30, multiplier), exponent + carries
    return np.where(vanishes, 0, multiplier).astype(np.int32), np.where(vanishes, -1, exponent).astype(np.int32)


def _high_product(x: Expr, multiplier: ExprLike) -> Expr:
    """x * multiplier / 2 ** 31, with halves rounded up."""
    return ir.cast((ir.cast(x, INT64) * ir.cast(multiplier, INT64) + 2**30) >> 31, INT32)


def _halved(x: Expr, more: ExprLike, *, signed: bool = True) -> Expr:
    """x / 2 ** (1 + more), with halves rounded away from zero. Unless `signed`, negative ones are rounded up."""
    return ((x + (x >> 31) if signed else x) >> more) + 1 >> 1


def _shifted(x: Expr, exponent: int) -> Expr:
    return _halved(x, -exponent - 1) if exponent < 0 else x << exponent


@elementwise
def scale_down(x: Expr, multiplier: Expr, more: Expr, *, signed: bool) -> Expr:
    """By a factor whose exponent is -1 - `more`. The product is rounded, and then so is the shift."""
    return _halved(_high_product(x, multiplier), more & 31, signed=signed)


@elementwise
def scale_by(x: Expr, multiplier: Expr, exponent: Expr) -> Expr:
    """Like `scale_down`, for any exponent."""
    product = _high_product(x << ir.maximum(exponent, 0), multiplier)
    return ir.select(exponent < 0, _halved(product, (-1 - exponent) & 31), product)


@elementwise
def scale_rounding_once(x: Expr, multiplier: Expr, exponent: Expr) -> Expr:
    """Halves are rounded away from zero."""
    product = ir.cast(x, INT64) * ir.cast(multiplier, INT64)
    nearest = ((product + (product >> 63)) >> ir.cast(30 - exponent, INT64)) + 1 >> 1
    return ir.cast(ir.clamp(nearest, -(2**30), 2**30), INT32)


@elementwise
def hard_swish_steps(x: Expr, *, gate: tuple[int, int], linear: tuple[int, int]) -> Expr:
    """The hard swish of 8-bit steps, in 16-bit fixed point.

    The two factors take 128 x to the gate, for which 3 is 2 ** 15, and to the result's steps.
    """

    def high(y: Expr, multiplier: int) -> Expr:
        return (y * min((multiplier + 2**15) >> 16, 2**15 - 1) + 2**14) >> 15

    def saturated(y: Expr) -> Expr:
        return ir.clamp(y, -(2**15), 2**15 - 1)

    fine, exponent = x << 7, gate[1]
    if exponent > 0:
        opening = saturated(high(saturated(fine << min(exponent - 1, 15)), gate[0]) << 1)
    else:
        opening = _shifted(high(fine, gate[0]), exponent)
    product = ((opening + 2**15) >> 1) * high(fine, linear[0])
    return _shifted((product + (product >> 31 & 2**15 - 1)) >> 15, linear[1])
