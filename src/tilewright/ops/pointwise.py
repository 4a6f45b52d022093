"""Operators that treat each position alone."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright import ir
from tilewright.dtype import FLOAT64, as_dtype
from tilewright.ir import Expr, ExprLike, intrinsics
from tilewright.ops.definition import AnyTensor, Attribute, Kind, Operator
from tilewright.ops.properties import PLAIN, Application, Magnitude, Properties, always
from tilewright.ops.rules import Requirements, broadcast_indices, widen
from tilewright.te import Tensor, compute

GROWING = Properties(magnitude=Magnitude.GROWS)
_BOUNDED = Properties(magnitude=Magnitude.BOUNDED)


def elementwise(
    formula: Callable[..., ExprLike], name: str | None = None, properties: Properties = PLAIN
) -> Operator[Tensor]:
    """The operator that applies `formula` to its operands' elements. Its attributes are the formula's keywords."""
    label = name or formula.__name__

    def definition(*operands: Tensor, **attrs: Attribute) -> Tensor:
        requires = Requirements()
        shape = requires.broadcast(*(x.shape for x in operands))
        return compute(
            shape, lambda *i: formula(*(x[broadcast_indices(x.shape, i)] for x in operands), **attrs), label, requires
        )

    return Operator(label, Kind.ELEMENTWISE, definition, properties)


def elementwise_with(properties: Properties) -> Callable[[Callable[..., ExprLike]], Operator[Tensor]]:
    return lambda formula: elementwise(formula, properties=properties)


def activation(formula: Callable[..., ExprLike], properties: Properties = PLAIN) -> Operator[Tensor]:
    """An elementwise operator of several steps, which narrow floats take in float32 and round once."""

    def rounded_once(x: Expr, **attrs: Attribute) -> Expr:
        return ir.cast(formula(widen(x), **attrs), x.dtype)

    return elementwise(rounded_once, formula.__name__, properties)


def _binary(op: str, name: str, properties: Properties = PLAIN) -> Operator[Tensor]:
    return elementwise(lambda a, b: ir.binary(op, a, b), name, properties)


add = _binary("add", "add")
subtract = _binary("sub", "subtract")
multiply = _binary("mul", "multiply", Properties(factors=2))
divide = _binary("div", "divide")  # truncates integers
floor_divide = _binary("floordiv", "floor_divide")
fmod = _binary("mod", "fmod")
floor_mod = _binary("floormod", "floor_mod")
minimum = _binary("min", "minimum")
maximum = _binary("max", "maximum")
bitwise_and = _binary("and", "bitwise_and")
bitwise_or = _binary("or", "bitwise_or")
bitwise_xor = _binary("xor", "bitwise_xor")
left_shift = _binary("shl", "left_shift")
right_shift = _binary("shr", "right_shift")
equal = _binary("eq", "equal")
not_equal = _binary("ne", "not_equal")
less = _binary("lt", "less")
less_equal = _binary("le", "less_equal")
greater = elementwise(lambda a, b: a > b, "greater")
greater_equal = elementwise(lambda a, b: a >= b, "greater_equal")

copy = elementwise(lambda x: x, "copy", Properties(is_identity=always))
negative = elementwise(lambda x: -x, "negative")
bitwise_not = elementwise(lambda x: ~x, "bitwise_not")
logical_not = elementwise(ir.logical_not)
where = elementwise(ir.select, "where")
clip = elementwise(ir.clamp, "clip")
absolute = elementwise(intrinsics.absolute)
reciprocal = elementwise(lambda x: 1.0 / x, "reciprocal", GROWING)
exp = elementwise(intrinsics.exp, properties=GROWING)
expm1 = elementwise(intrinsics.expm1)
log = elementwise(intrinsics.log)
log1p = elementwise(intrinsics.log1p)
sqrt = elementwise(intrinsics.sqrt)
rsqrt = elementwise(intrinsics.rsqrt, properties=GROWING)
erf = elementwise(intrinsics.erf)
sin = elementwise(intrinsics.sin)
cos = elementwise(intrinsics.cos)
tan = elementwise(intrinsics.tan, properties=GROWING)
asin = elementwise(intrinsics.asin)
acos = elementwise(intrinsics.acos)
atan = elementwise(intrinsics.atan)
atan2 = elementwise(intrinsics.atan2)
copysign = elementwise(intrinsics.copysign)
sinh = elementwise(intrinsics.sinh, properties=GROWING)
cosh = elementwise(intrinsics.cosh, properties=GROWING)
tanh = elementwise(intrinsics.tanh, properties=_BOUNDED)
asinh = elementwise(intrinsics.asinh)
acosh = elementwise(intrinsics.acosh)
atanh = elementwise(intrinsics.atanh)
floor = elementwise(intrinsics.floor)
ceil = elementwise(intrinsics.ceil)
trunc = elementwise(intrinsics.trunc)
round_even = elementwise(intrinsics.round_even, "round_even")
round_away = elementwise(intrinsics.round_away)
log2 = elementwise(intrinsics.log2)
log10 = elementwise(intrinsics.log10)
reinterpret = elementwise(intrinsics.reinterpret)
isfinite = elementwise(lambda x: ~(intrinsics.isnan(x) | intrinsics.isinf(x)), "isfinite")
isnan = elementwise(intrinsics.isnan)
isinf = elementwise(intrinsics.isinf)
sigmoid = activation(intrinsics.sigmoid, _BOUNDED)


def _adds_bits(call: Application) -> bool:
    return call.output.dtype.bits > call.operands[0].dtype.bits


@elementwise_with(Properties(widens=_adds_bits, is_identity=always))
def cast(x: Expr, *, dtype: str) -> Expr:
    return ir.cast(x, as_dtype(dtype))


zeros_like = elementwise(lambda x: ir.const(0, x.dtype), "zeros")


@elementwise_with(Properties(gradient=lambda call, _: zeros_like(call.cotangent)))
def sign(x: Expr) -> Expr:
    """A zero or a NaN passes through, but its gradient must not."""
    return ir.select(x > 0, ir.const(1, x.dtype), ir.select(x < 0, ir.const(-1, x.dtype), x))


@elementwise_with(GROWING)
def power(base: Expr, exponent: Expr) -> Expr:
    """The result has the type of the base."""
    if base.dtype.is_float:
        return ir.cast(intrinsics.power(widen(base), widen(exponent)), base.dtype)
    if exponent.dtype.is_float:
        return ir.cast(intrinsics.power(ir.cast(base, FLOAT64), exponent), base.dtype)
    # By squaring, which is exact and wraps. Of a negative exponent, only the parity matters.
    bits = ir.select(exponent < 0, exponent & 1 | 2, exponent)
    result, square = ir.const(1, base.dtype), base
    for bit in range(int(exponent.dtype.highest).bit_length()):
        result = ir.select((bits >> bit & 1).equal(1), result * square, result)
        square = ir.select(bits >> bit > 1, square * square, square)  # the choice keeps it from being multiplied out
    return ir.select((exponent < 0) & (intrinsics.absolute(base) > 1), ir.const(0, base.dtype), result)


@elementwise_with(GROWING)
def integer_power(base: Expr, *, exponent: int) -> Expr:
    result, square = ir.const(1, widen(base).dtype), widen(base)
    for bit in reversed(f"{abs(exponent):b}"):
        result, square = (result * square if bit == "1" else result), square * square
    return ir.cast(result if exponent >= 0 else ir.binary("div", 1, result), base.dtype)


@elementwise
def relu(x: Expr) -> Expr:
    return ir.maximum(x, 0)


@elementwise
def prelu(x: Expr, slope: Expr) -> Expr:
    return ir.select(x < 0, x * slope, x)


@activation
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return ir.select(x < 0, alpha * intrinsics.expm1(x), x)


@activation
def softplus(x: Expr) -> Expr:
    return ir.maximum(x, 0) + intrinsics.log1p(intrinsics.exp(-intrinsics.absolute(x)))


@activation
def hard_sigmoid(x: Expr, *, alpha: float = 1 / 6, beta: float = 0.5) -> Expr:
    return ir.clamp(x * alpha + beta, 0, 1)


@activation
def gelu(x: Expr, *, approximate: bool = False) -> Expr:
    if approximate:
        return 0.5 * x * (1 + intrinsics.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + intrinsics.erf(x * math.sqrt(0.5)))


def selu(x: AnyTensor) -> AnyTensor:
    return multiply(elu(x, alpha=1.6732632423543772), 1.0507009873554805)
