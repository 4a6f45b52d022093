"""Converters for elementwise operators and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import torch

from tilewright import ops
from tilewright.dtype import INT64, DType
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, element_type, reshaped, widened
from tilewright.graph import Value
from tilewright.graph.effects import checked
from tilewright.graph.measuring import integers
from tilewright.ir import Expr
from tilewright.ir.semantics import represent
from tilewright.ir.shapes import product
from tilewright.ops.linear import safe_softmax
from tilewright.ops.rules import accumulator, normal_axes

_SAME_NAME = """acos acosh asin asinh atan atanh bitwise_and bitwise_not bitwise_or bitwise_xor cos cosh erf
    digamma erfc erfinv lgamma exp expm1 log log10 log1p log2 maximum minimum reciprocal relu rsqrt
    sigmoid sin sinh sqrt tan tanh"""
# These compute in the type of their result.
_PROMOTING: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "atan2": ops.atan2,
    "copysign": ops.copysign,
    "hypot": lambda a, b: hypotenuse(widened(a), widened(b)),
    "exp2": lambda x: ops.power(2, x),
    "abs": ops.absolute,
    "neg": ops.negative,
    "sign": lambda x: ops.subtract(*(converted(op(x, 0), x.dtype) for op in (ops.greater, ops.less))),
    "fmod": lambda a, b: ops.fmod(a, _divisor(b)),
    "remainder": lambda a, b: ops.floor_mod(a, _divisor(b)),
    "logical_and": ops.bitwise_and,
    "logical_or": ops.bitwise_or,
    "logical_xor": ops.bitwise_xor,
    "logical_not": ops.logical_not,
    "bitwise_left_shift": ops.left_shift,
    "bitwise_right_shift": ops.right_shift,
    "__lshift__": ops.left_shift,
    "__rshift__": ops.right_shift,
    "mul": lambda a, b: (ops.bitwise_and if a.dtype.is_bool else ops.multiply)(a, b),
    "floor": lambda x: ops.floor(x) if x.dtype.is_float else x,
    "ceil": lambda x: ops.ceil(x) if x.dtype.is_float else x,
    "trunc": lambda x: ops.trunc(x) if x.dtype.is_float else x,
    "round.default": lambda x: ops.round_even(x) if x.dtype.is_float else x,
    "hardsigmoid": ops.hard_sigmoid,
    "_prelu_kernel": lambda x, slope: ops.where(ops.greater(x, 0), x, ops.multiply(x, slope)),
}
# x times one of these.
_GATES: dict[str, Callable[[Value], Value]] = {
    "silu": ops.sigmoid,
    "mish": lambda x: ops.tanh(ops.softplus(x)),
    "hardswish": ops.hard_sigmoid,
}
_COMPARISONS = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}


def _in_type(dtype: DType, operands: Sequence[Any]) -> list[Value]:
    """For one step with a result of that type. A scalar joins a narrow float in float32, if that matters."""

    def fits(x: Any) -> bool:
        if isinstance(x, int | float):
            return represent(x, dtype) == x
        return isinstance(x, Value) and (x.ndim > 0 or x.dtype is dtype)

    return [converted(x, dtype if all(map(fits, operands)) else accumulator(dtype)) for x in operands]


def hypotenuse(a: Value, b: Value) -> Value:
    """It overflows only if the result does."""
    a, b = ops.absolute(a), ops.absolute(b)
    long, short = ops.maximum(a, b), ops.minimum(a, b)
    y = ops.multiply(long, ops.sqrt(ops.add(ops.integer_power(ops.divide(short, long), exponent=2), 1)))
    return ops.where(ops.bitwise_or(ops.isinf(a), ops.isinf(b)), math.inf, ops.where(ops.equal(long, 0), 0, y))


def _divisor(x: Value) -> Value:
    return x if x.dtype.is_float else checked(x, ops.not_equal(x, 0), "an integer is divided by zero")


def _held(number: Any, dtype: DType) -> Value:
    """A bound or a filling, which eager refuses if the type can't hold it. An unsigned one takes negative numbers."""
    if isinstance(number, Value) or dtype.is_bool or dtype.coding or dtype.bits == 64:
        return converted(number, dtype)
    highest = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.is_float else dtype.highest
    lowest = dtype.lowest if dtype.kind == "int" else -highest
    is_special = dtype.is_float and isinstance(number, float) and not math.isfinite(number)
    message = f"the number {number} is out of the range of {dtype}"
    if isinstance(number, Expr):
        return checked(converted(number, dtype), dtype.is_float or (number >= lowest) & (number <= highest), message)
    if not (is_special or lowest <= number <= highest):
        raise Error(message)
    return converted(number, dtype)


def _gated(gate: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def convert(x: Value) -> Value:
        wide = widened(x)
        return converted(ops.multiply(wide, gate(wide)), x.dtype)

    return convert


def _promoting(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, out: converted(formula(*_in_type(out.dtype, operands)), out.dtype)


def _comparing(op: ops.Operator) -> Callable[..., Value]:
    def compare(a: Value, b: Any, *, out: Result) -> Value:
        dtype = element_type(torch.result_type(*map(promoting_like, out.operands)))
        return op(converted(a, dtype), converted(b, dtype))

    return compare


def promoting_like(x: Any) -> Any:
    """Something plain that promotes as `x` does."""
    if isinstance(x, torch.Tensor):
        return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)


CONVERTERS.update({f"aten.{name}": _promoting(formula) for name, formula in _PROMOTING.items()})
CONVERTERS.update({f"aten.{name}": _gated(gate) for name, gate in _GATES.items()})
CONVERTERS.update({f"aten.{name}": _comparing(op) for name, op in _COMPARISONS.items()})
CONVERTERS.update(
    {
        "aten.isnan": lambda x: ops.isnan(x),
        "aten.isinf": lambda x: ops.isinf(x),
        "aten.gelu": lambda x, *, approximate="none": ops.gelu(x, approximate=approximate == "tanh"),
        "aten.where": lambda c, a, b, *, out: ops.where(
            converted(c, "bool"), *(converted(x, out.dtype) for x in (a, b))
        ),
        "aten.masked_fill": lambda x, mask, fill: ops.where(mask, _held(fill, x.dtype), x),
        "aten.leaky_relu": lambda x, slope=0.01: ops.where(ops.greater(x, 0), x, scaled(x, slope)),
    }
)


def _is_unit(factor: Any) -> bool:
    return isinstance(factor, int | float) and factor == 1


def scaled(x: Value, factor: Any) -> Value:
    return x if _is_unit(factor) else converted(ops.multiply(*_in_type(x.dtype, (x, factor))), x.dtype)


def _summing(op: ops.Operator) -> Callable[..., Value]:
    def convert(a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1, out: Result) -> Value:
        a, b = _in_type(out.dtype, (a, b))
        if not (_is_unit(factor) and _is_unit(alpha)):
            a, b = widened(a), scaled(scaled(widened(b), factor), alpha)
        return converted(op(a, b), out.dtype)

    return convert


CONVERTERS.update({"aten.add": _summing(ops.add), "aten.sub": _summing(ops.subtract)})


@converts("aten.div", "aten.true_divide.Tensor")
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None, out: Result) -> Value:
    a, b = _in_type(out.dtype, (a, b))
    if not out.dtype.is_float:
        return (ops.floor_divide if rounding_mode == "floor" else ops.divide)(a, _divisor(b))
    if rounding_mode == "floor":
        return converted(_floored_quotient(widened(a), widened(b)), out.dtype)
    return converted(ops.trunc(ops.divide(a, b)) if rounding_mode else ops.divide(a, b), out.dtype)


def _floored_quotient(a: Value, b: Value) -> Value:
    """As in Python, 1 // 0.1 is 9 although 1 / 0.1 is 10, and -5 // inf is -1."""
    rest, quotient = ops.fmod(a, b), ops.divide(a, b)
    signs_differ = ops.bitwise_and(ops.not_equal(rest, 0), ops.bitwise_xor(ops.less(rest, 0), ops.less(b, 0)))
    nearly_whole = ops.subtract(ops.divide(ops.subtract(a, rest), b), converted(signs_differ, a.dtype))
    below = ops.floor(nearly_whole)
    whole = ops.where(ops.greater(ops.subtract(nearly_whole, below), 0.5), ops.add(below, 1), below)
    return ops.where(ops.equal(b, 0), quotient, ops.copysign(whole, quotient))


@converts("aten.pow")
def _power(base: Any, exponent: Any, *, out: Result) -> Value:
    is_number = isinstance(exponent, int | float)
    if is_number and exponent < 0 and not out.dtype.is_float:
        raise Error("an integer has no negative power; make it a float first")
    if is_number and exponent in (-2, -1, -0.5, 0.5):  # roots differ from powers at -0 and -inf
        base = converted(base, out.dtype)
        if abs(exponent) == 0.5:
            return ops.sqrt(base) if exponent > 0 else ops.rsqrt(base)
        return ops.integer_power(base, exponent=int(exponent))
    return converted(ops.power(*_in_type(out.dtype, (base, exponent))), out.dtype)


@converts("aten.round.decimals")
def _round(x: Value, *, decimals: int) -> Value:
    shift, back = (ops.multiply, ops.divide) if decimals > 0 else (ops.divide, ops.multiply)
    factor = 10.0 ** abs(decimals)
    return converted(back(ops.round_even(shift(widened(x), factor)), factor), x.dtype)


@converts("aten.clamp")
def _clamp(x: Value, low: Any = None, high: Any = None, *, out: Result) -> Value:
    x = converted(x, out.dtype)
    for op, bound in ((ops.maximum, low), (ops.minimum, high)):
        x = x if bound is None else op(x, (converted if out.dtype.is_float else _held)(bound, out.dtype))
    return x


@converts("aten.hardtanh")
def _hard_tanh(x: Value, low: Any = -1, high: Any = 1, *, out: Result) -> Value:
    return _clamp(x, low, high, out=out)


@converts("aten.elu")
def _elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    wide = widened(x)
    if input_scale == 1:
        y = ops.elu(wide, alpha=float(alpha))
    else:
        y = ops.where(ops.greater(wide, 0), wide, ops.multiply(ops.expm1(scaled(wide, input_scale)), alpha))
    return converted(scaled(y, scale), x.dtype)


@converts("aten.softplus")
def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    wide = widened(x)
    steep = scaled(wide, beta)
    y = ops.softplus(steep) if beta == 1 else ops.divide(ops.softplus(steep), beta)
    # From 20 on, the two differ by less than float32 can tell.
    is_plain = beta == 1 and threshold >= 20 and x.dtype.bits <= 32
    return converted(y if is_plain else ops.where(ops.greater(steep, threshold), wide, y), x.dtype)


def item(x: Value) -> Any:
    """A float stays a tensor, but an integer may be wanted as a size."""
    x = reshaped(x, ())
    return converted(x, "float64") if x.dtype.is_float else integers(converted(x, INT64))[0]


def _axes(x: Value, axes: Any) -> tuple[int, ...]:
    """None and the empty list both stand for all, and a scalar may be reduced along axis 0."""
    return normal_axes(axes if x.ndim and axes not in (None, [], ()) else None, x.ndim)


def _reducing(op: ops.Operator) -> Callable[..., Value]:
    def reduce(x: Value, axes: Any = None, keepdim: bool = False, *, out: Result) -> Value:
        x = converted(converted(x, out.dtype), "uint8" if out.dtype.is_bool else out.dtype)
        return converted(op(x, axes=_axes(x, axes), keepdims=keepdim) if x.ndim else x, out.dtype)

    return reduce


CONVERTERS.update(
    {
        "aten.sum": _reducing(ops.reduce_sum),
        "aten.mean": _reducing(ops.reduce_mean),
        "aten.prod": _reducing(ops.reduce_prod),
        **dict.fromkeys(("aten.amax", "aten.max.default"), _reducing(ops.reduce_max)),
        **dict.fromkeys(("aten.amin", "aten.min.default"), _reducing(ops.reduce_min)),
    }
)


@converts("aten.any")
def _any(x: Value, axes: Any = None, keepdim: bool = False, *, out: Result) -> Value:
    truths = converted(converted(x, "bool"), "int32")
    most = truths if axes == [] or not x.ndim else ops.reduce_max(truths, axes=_axes(x, axes), keepdims=keepdim)
    return converted(ops.greater(most, 0), out.dtype)


def _position_of(largest: bool) -> Callable[..., Value]:
    def position(x: Value, axis: int | None = None, keepdim: bool = False, *, out: Result) -> Value:
        if axis is None or not x.ndim:
            x, axis = ops.reshape(x, shape=(product(x.shape),)), 0
        x = converted(x, "uint8") if x.dtype.is_bool else x
        return reshaped(ops.arg_extreme(x, axis=axis, largest=largest, keepdims=keepdim), out.shape)

    return position


def _with_position(name: str) -> Callable[..., list[Value]]:
    return lambda *arguments, out: [CONVERTERS[f"aten.{part}{name}"](*arguments, out=out) for part in ("a", "arg")]


CONVERTERS.update({"aten.argmax": _position_of(True), "aten.argmin": _position_of(False)})
CONVERTERS.update({f"aten.{name}.dim": _with_position(name) for name in ("max", "min")})


@converts("aten.var_mean")
def _variance_and_mean(
    x: Value, axes: Any = None, *, correction: Any = None, keepdim: bool = False, out: Result
) -> Any:
    wide, axes = widened(x), _axes(x, axes)
    mean = ops.reduce_mean(wide, axes=axes, keepdims=True)
    squares = ops.reduce_sum(ops.integer_power(ops.subtract(wide, mean), exponent=2), axes=axes, keepdims=keepdim)
    count = converted(product(x.shape[axis] for axis in axes), wide.dtype)
    freedom = ops.maximum(ops.subtract(count, 1 if correction is None else correction), 0)
    return [converted(reshaped(y, out.shape), x.dtype) for y in (ops.divide(squares, freedom), mean)]


@converts("aten.var")
def _variance(x: Value, axes: Any = None, *, correction: Any = None, keepdim: bool = False, out: Result) -> Value:
    return _variance_and_mean(x, axes, correction=correction, keepdim=keepdim, out=out)[0]


@converts("aten.linalg_vector_norm")
def _norm(x: Value, order: float = 2, axes: Any = None, keepdim: bool = False, *, out: Result) -> Value:
    x = converted(x, accumulator(out.dtype))
    along = {"axes": _axes(x, axes), "keepdims": keepdim}
    if order == 2:
        y = ops.sqrt(ops.reduce_sum(ops.integer_power(x, exponent=2), **along))
    elif math.isinf(order):
        y = (ops.reduce_max if order > 0 else ops.reduce_min)(ops.absolute(x), **along)
    elif order == 0:
        y = ops.reduce_sum(converted(ops.not_equal(x, 0), x.dtype), **along)
    else:
        y = ops.power(ops.reduce_sum(ops.power(ops.absolute(x), order), **along), 1 / order)
    return converted(y, out.dtype)


def _along_axis(op: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, axis: int, _: Any = None, *, out: Result) -> Value:
        return reshaped(op(reshaped(converted(x, out.dtype), x.shape or (1,)), axis=axis), x.shape)

    return convert


CONVERTERS.update({f"aten.{name}": _along_axis(getattr(ops, name)) for name in ("cumsum", "cumprod")})
CONVERTERS.update({f"aten._{name}": _along_axis(getattr(ops, name)) for name in ("softmax", "log_softmax")})
CONVERTERS["aten._safe_softmax"] = _along_axis(safe_softmax)
