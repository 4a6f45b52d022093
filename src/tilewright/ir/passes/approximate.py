"""float32 exp, erf and tanh as polynomials, which vectorize where library calls don't.

The coefficients are minimax fits of the relative error. Each function is within a few units of the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.dtype import FLOAT32, INT32
from tilewright.ir.expr import Binary, Call, Expr, cast, clamp, const, constant_value, select
from tilewright.ir.intrinsics import Extern, absolute, copysign, multiply_add, reinterpret
from tilewright.ir.stmt import Function
from tilewright.ir.traverse import map_expressions, rewriter

_EXP = (1.0, 1.0, 0.499999935, 0.166665207, 0.0416683874, 0.00836870996, 0.00138146131)
_ROUGH_EXP2 = (1.0, 0.69328293, 0.24221096, 0.05500893)
_ERF_NUMERATOR = (1.12837915, 0.190407039, 0.0527488041, 0.00376564295, 0.000284883555, 2.05008605e-06)
_ERF_DENOMINATOR = (1.0, 0.502076586, 0.114109353, 0.0149692684, 0.00116254227, 3.80917457e-05)
_LOG_ERFC: tuple[float, ...] = (
    0.0,
    -1.12838748,
    -0.636487653,
    -0.103453961,
    0.0207459142,
    -0.00181798625,
    -0.000293661399,
)
_LOG_ERFC += (9.75345169e-05, -7.84192474e-06)
_TANH_NUMERATOR = (1.0, 0.133797192, 0.00349403597, 2.05835032e-05, 1.33190996e-08)
_TANH_DENOMINATOR = (1.0, 0.467130344, 0.0258710787, 0.000328309509, 7.76203133e-07)

# Adding this rounds a float32 to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has few bits, so that its product with the exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def approximate_maths(function: Function, names: Sequence[str] = ("exp", "erf", "tanh")) -> Function:
    def rule(node: Expr) -> Expr:
        name = _function_name(node)
        return _APPROXIMATIONS[name](node.operands[0]) if name in names else node

    # It is built on our exp, whose rounding a driver that reorders sums would undo.
    body = map_expressions(function.body, rewriter(_one_plus_erf)) if "exp" in names else function.body
    return replace(function, body=map_expressions(body, rewriter(rule)))


def _function_name(node: Expr) -> str:
    """Of a call to one of our own functions in float32."""
    is_ours = isinstance(node, Call) and node.dtype.scalar is FLOAT32 and not isinstance(node.intrinsic, Extern)
    return node.intrinsic.name if isinstance(node, Call) and is_ours else ""


def _one_plus_erf(node: Expr) -> Expr:
    """The heart of GELU. Below zero the sum would cancel, so it is computed as erfc, to within 2e-7 and 0.01%."""
    if not (isinstance(node, Binary) and node.op == "add"):
        return node
    for one, call in (node.operands, node.operands[::-1]):
        if _function_name(call) == "erf" and constant_value(one) == 1:
            x = call.operands[0]
            fraction, n = _split_exp(_horner(absolute(x), _LOG_ERFC))
            tail = select(absolute(x) > 4.0, 0.0, fraction * _power_of_two(n))
            return select(x < 0.0, tail, 2.0 - tail)
    return node


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """A fraction near 1, and a value whose low nine bits are n, such that exp(x) = fraction * 2**n."""
    shifted = multiply_add(x, math.log2(math.e), ROUNDER)
    n = shifted - ROUNDER
    rest = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    return _horner(rest, _EXP), reinterpret(shifted, INT32)


def _power_of_two(n: Expr) -> Expr:
    return reinterpret((n + 127) << 23, FLOAT32)


def _exp(x: Expr) -> Expr:
    fraction, n = _split_exp(clamp(x, -104.0, 89.0))
    # Scaling in two halves reaches the denormals and infinity.
    half = n >> 1
    return fraction * _power_of_two(half) * _power_of_two(n - half)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A cheaper exp for softmax. It gives zero for results below 2**-126, which would be slow as denormals."""
    fraction, n = _split_exp(select(x < -87.0, -87.0, x))  # unlike `maximum`, one instruction
    return select(x < -87.0, 0.0, fraction * _power_of_two(n))


def rough_exp_of_nonpositive(x: Expr, halvings: Expr) -> Expr:
    """exp(x) / 2**halvings to within 0.011%, for results that become bfloat16. It too gives zero for denormals."""
    rounder = ROUNDER + cast(127 - halvings, FLOAT32)  # so that the low bits are the exponent's field
    shifted = multiply_add(x, math.log2(math.e), rounder)
    fraction = _horner(multiply_add(x, math.log2(math.e), rounder - shifted), _ROUGH_EXP2)
    least = cast(halvings, FLOAT32) * math.log(2) - 87.0
    return select(x < least, 0.0, fraction * reinterpret(reinterpret(shifted, INT32) << 23, FLOAT32))


def _saturating(x: Expr, numerator: Sequence[float], denominator: Sequence[float], limit: float) -> Expr:
    """An odd rational function that is exactly ±1 past ±limit, and never beyond."""
    square = x * x
    inside = x * _horner(square, numerator) / _horner(square, denominator)
    return select((absolute(x) > limit) | (absolute(inside) > 1.0), copysign(const(1.0), x), inside)


def _erf(x: Expr) -> Expr:
    return _saturating(x, _ERF_NUMERATOR, _ERF_DENOMINATOR, 3.7)


def _tanh(x: Expr) -> Expr:
    return _saturating(x, _TANH_NUMERATOR, _TANH_DENOMINATOR, 8.0)


_APPROXIMATIONS = {"exp": _exp, "erf": _erf, "tanh": _tanh}
