"""Special functions. They are computed in float64, since their formulas cancel digits near the zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright import ir
from tilewright.dtype import FLOAT64
from tilewright.ir import Expr, intrinsics
from tilewright.ops.definition import Operator
from tilewright.ops.pointwise import elementwise
from tilewright.te import Tensor

__all__ = ["digamma", "erfc", "erfinv", "lgamma"]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B(2), B(4) and so on."""
_FAR = 10
"""From here on, that many terms of Stirling's series give all of float64's digits."""


def _in_float64(formula: Callable[[Expr], Expr], name: str) -> Operator[Tensor]:
    return elementwise(lambda x: ir.cast(formula(ir.cast(x, FLOAT64)), x.dtype), name)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = ir.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _erfc(x: Expr) -> Expr:
    """The tail is Laplace's continued fraction."""
    far = fraction = ir.maximum(x, 3.0)
    for n in range(24, 0, -1):
        fraction = far + n / 2 / fraction
    return ir.select(x >= 3.0, intrinsics.exp(-far * far) / (fraction * math.sqrt(math.pi)), 1 - intrinsics.erf(x))


def _erfinv(x: Expr) -> Expr:
    """Halley's method, from Winitzki's approximation."""
    size, a = intrinsics.absolute(x), 0.147
    log = intrinsics.log1p(-size) + intrinsics.log1p(size)
    middle = 2 / (math.pi * a) + log / 2
    y = intrinsics.sqrt(ir.maximum(intrinsics.sqrt(middle * middle - log / a) - middle, 0.0))
    for _ in range(3):
        excess = ir.select(size < 0.5, intrinsics.erf(y) - size, (1 - size) - _erfc(y))
        step = excess * intrinsics.exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return intrinsics.copysign(
        ir.select(size < 1, y, ir.select(size.equal(1), ir.const(math.inf, x.dtype), math.nan)), x
    )


def _angle(x: Expr) -> Expr:
    """Pi times x, less the nearest multiple of pi."""
    return (x - intrinsics.round_even(x)) * math.pi


def _lgamma(x: Expr) -> Expr:
    """Γ(z + 1) = z Γ(z) leads to where Stirling's series holds, and Γ(x) Γ(1 - x) = π / sin πx to positive numbers."""
    z = ir.select(x < 0, 1 - x, x)
    far, steps = ir.select(z < _FAR, z + _FAR, z), z
    for n in range(1, _FAR):
        steps = steps * (z + n)
    series = _polynomial(1 / (far * far), [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)]) / far
    y = (far - 0.5) * intrinsics.log(far) - far + math.log(2 * math.pi) / 2 + series
    y = ir.select(z < _FAR, y - intrinsics.log(steps), y)
    y = ir.select(x < 0, math.log(math.pi) - intrinsics.log(intrinsics.absolute(intrinsics.sin(_angle(x)))) - y, y)
    return ir.select(intrinsics.isinf(x), math.inf, ir.select(x.equal(1) | x.equal(2), 0.0, y))


def _digamma(x: Expr) -> Expr:
    """The derivative of each step of `_lgamma`. At a negative whole number it is NaN."""
    z = ir.select(x < 0, 1 - x, x)
    far = z + _FAR
    series = _polynomial(1 / (far * far), [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)]) / (far * far)
    y = intrinsics.log(far) - 0.5 / far - series
    for n in range(1, _FAR):
        y = y - 1 / (z + n)
    y = y - 1 / z
    return ir.select(x < 0, ir.select(_angle(x).equal(0), math.nan, y - math.pi / intrinsics.tan(_angle(x))), y)


erfc = _in_float64(_erfc, "erfc")
erfinv = _in_float64(_erfinv, "erfinv")
lgamma = _in_float64(_lgamma, "lgamma")
digamma = _in_float64(_digamma, "digamma")
