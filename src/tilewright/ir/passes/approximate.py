"""float32 exp, erf and tanh as polynomials, which vectorize where library calls don't.

The coefficients are minimax fits of the relative error. Each function is within a few units of the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir.expr import Call, Expr, clamp, const, maximum, select
from tilewright.ir.intrinsics import Extern, absolute, copysign, reinterpret
from tilewright.ir.stmt import Function
from tilewright.ir.traverse import map_expressions, rewriter

_EXP = (1.0, 1.0, 0.499999935, 0.166665207, 0.0416683874, 0.00836870996, 0.00138146131)
_ERF_NUMERATOR = (1.12837915, 0.190407039, 0.0527488041, 0.00376564295, 0.000284883555, 2.05008605e-06)
_ERF_DENOMINATOR = (1.0, 0.502076586, 0.114109353, 0.0149692684, 0.00116254227, 3.80917457e-05)
_TANH_NUMERATOR = (1.0, 0.133797192, 0.00349403597, 2.05835032e-05, 1.33190996e-08)
_TANH_DENOMINATOR = (1.0, 0.467130344, 0.0258710787, 0.000328309509, 7.76203133e-07)

# Adding this rounds a float32 to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has few bits, so that its product with the exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def approximate_maths(function: Function, names: Sequence[str] = ("exp", "erf", "tanh")) -> Function:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Call) and node.dtype.scalar is FLOAT32 and not isinstance(node.intrinsic, Extern):
            approximation = _APPROXIMATIONS.get(node.intrinsic.name)
            if approximation is not None and node.intrinsic.name in names:
                return approximation(node.operands[0])
        return node

    return replace(function, body=map_expressions(function.body, rewriter(rule)))


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """A fraction near 1, and a value whose low nine bits are n, such that exp(x) = fraction * 2**n."""
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    return _horner(n * -_LN2_LOW + (n * -_LN2_HIGH + x), _EXP), reinterpret(shifted, INT32)


def _power_of_two(n: Expr) -> Expr:
    return reinterpret((n + 127) << 23, FLOAT32)


def _exp(x: Expr) -> Expr:
    fraction, n = _split_exp(clamp(x, -104.0, 89.0))
    # Scaling in two halves reaches the denormals and infinity.
    half = n >> 1
    return fraction * _power_of_two(half) * _power_of_two(n - half)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for softmax. It gives zero for results below 2**-126, which would be slow as denormals."""
    fraction, n = _split_exp(maximum(x, -87.0))
    return select(x < -87.0, 0.0, fraction * _power_of_two(n))


def _saturating(x: Expr, numerator: Sequence[float], denominator: Sequence[float], limit: float) -> Expr:
    """An odd rational function that is exactly ±1 past ±limit."""
    square = x * x
    inside = x * _horner(square, numerator) / _horner(square, denominator)
    return select(absolute(x) > limit, copysign(const(1.0), x), inside)


def _erf(x: Expr) -> Expr:
    return _saturating(x, _ERF_NUMERATOR, _ERF_DENOMINATOR, 3.7)


def _tanh(x: Expr) -> Expr:
    return _saturating(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 8.0)


_APPROXIMATIONS = {"exp": _exp, "erf": _erf, "tanh": _tanh}
