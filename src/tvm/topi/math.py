"""Element-wise operators. Those of several operands broadcast, and take numbers and expressions too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import ir, ops
from tilewright.ir import intrinsics
from tilewright.ops.definition import Traced
from tilewright.ops.pointwise import elementwise
from tilewright.te.inline import inliner
from tilewright.te.tensor import Tensor, scalar
from tvm._views import native, plain, sizes
from tvm.error import InvalidValue, TVMError
from tvm.tir import arithmetic as rules
from tvm.tir.arithmetic import PrimExpr, operand
from tvm.topi import tag
from tvm.topi._adapt import NO_ARRAYS, as_type, operands, operator, with_synonyms


def _apply(op: Callable[..., Any], *values: Any, **attrs: Any) -> Any:
    """With no tensor among the operands, the result is an expression."""
    if any(isinstance(value, Tensor | Traced) for value in values):
        return op(*operands(*values), **attrs)
    tensors = [scalar(value, value.dtype) for value in ir.expr.unify(*values)]
    kept = [read for tensor in tensors for read in tensor.op.input_tensors]
    return inliner(lambda tensor, at: tensor[tuple(at)] if tensor in kept else None)(op(*tensors, **attrs)[()])


def _unary(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    return operator(tag.ELEMWISE, f"T_{name}")(lambda x: _apply(op, x))


def _broadcast(formula: Callable[..., Any], name: str, values: Sequence[Any]) -> Any:
    """`formula` of the elements of the tensors among `values`, and of the others as they are."""
    is_tensor = [isinstance(native(value), Tensor) for value in values]
    if not any(is_tensor):
        return formula(*values)

    def element(*elements: ir.Expr) -> ir.Expr:
        read = map(PrimExpr, elements)
        return formula(*(next(read) if tensor else x for x, tensor in zip(values, is_tensor, strict=True))).native

    definition = operator(tag.BROADCAST, f"T_{name}", stages=True)(elementwise(element, name))
    return definition(*itertools.compress(values, is_tensor))


def _binary(op: ops.Operator, formula: Callable[[Any, Any], PrimExpr], name: str) -> Callable[..., Any]:
    """A graph's values, whose types Relay has checked to be alike, get the operator that the graph's passes know."""

    def binary(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, Traced) or isinstance(rhs, Traced):
            return op(plain(lhs), plain(rhs))
        if isinstance(lhs, np.ndarray) or isinstance(rhs, np.ndarray):
            raise InvalidValue(f"{name} can't take these arguments: {NO_ARRAYS}")
        return _broadcast(lambda a, b: formula(operand(a), operand(b)), name, (lhs, rhs))

    return binary


def _logical(op: ops.Operator, name: str) -> Callable[..., Any]:
    def on_truths(a: Any, b: Any) -> Any:
        return op(*(as_type(x, "bool") if hasattr(x, "dtype") else x for x in (a, b)))

    return operator(tag.BROADCAST, f"T_{name}")(lambda lhs, rhs: _apply(on_truths, lhs, rhs))


def _power(base: PrimExpr, exponent: PrimExpr) -> PrimExpr:
    """TVM has no power of two integers. Ours is exact."""
    return PrimExpr(_apply(ops.power, *rules.promoted(base, exponent)))


def _sign(x: ir.Expr) -> ir.Expr:
    """That of NaN is zero."""
    return ir.cast(x > 0, x.dtype) - ir.cast(x < 0, x.dtype)


def _floor_mod(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """On floats it is what the rounded quotient leaves, so that of 1 and 0.1 is 0."""
    return a - (a // b) * b if a.dtype.is_float else a % b


def _trunc_divide(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    quotient = rules.div(PrimExpr(a), PrimExpr(b)).native
    return intrinsics.trunc(quotient) if a.dtype.is_float else quotient


def _clamp(x: ir.Expr, low: ir.Expr, high: ir.Expr) -> ir.Expr:
    return rules.larger(rules.smaller(x, ir.cast(high, x.dtype)), ir.cast(low, x.dtype))


# Tuning logs know operators by these names.
_clipped = elementwise(_clamp, "clip")
larger, smaller = elementwise(rules.larger, "maximum"), elementwise(rules.smaller, "minimum")

add = _binary(ops.add, rules.add, "add")
subtract = _binary(ops.subtract, rules.subtract, "subtract")
multiply = _binary(ops.multiply, rules.multiply, "multiply")
divide = _binary(ops.divide, rules.div, "divide")
floor_divide = _binary(ops.floor_divide, rules.floordiv, "floor_divide")
mod = _binary(ops.fmod, rules.truncmod, "mod")
floor_mod = _binary(elementwise(_floor_mod, "floor_mod"), rules.promoting(_floor_mod), "floor_mod")
trunc_divide = _binary(elementwise(_trunc_divide, "trunc_divide"), rules.promoting(_trunc_divide), "trunc_divide")
trunc_mod = mod
maximum = _binary(larger, rules.maximum, "maximum")
minimum = _binary(smaller, rules.minimum, "minimum")
power = _binary(ops.power, _power, "power")
left_shift = with_synonyms(_binary(ops.left_shift, rules.shift_left, "left_shift"))
right_shift = with_synonyms(_binary(ops.right_shift, rules.shift_right, "right_shift"))
greater = _binary(ops.greater, rules.greater_than, "greater")
greater_equal = _binary(ops.greater_equal, rules.greater_equal, "greater_equal")
less = _binary(ops.less, rules.less, "less")
less_equal = _binary(ops.less_equal, rules.less_equal, "less_equal")
equal = _binary(ops.equal, rules.equal, "equal")
not_equal = _binary(ops.not_equal, rules.not_equal, "not_equal")
bitwise_and = _binary(ops.bitwise_and, rules.bitwise_and, "bitwise_and")
bitwise_or = _binary(ops.bitwise_or, rules.bitwise_or, "bitwise_or")
bitwise_xor = _binary(ops.bitwise_xor, rules.bitwise_xor, "bitwise_xor")
logical_and = _logical(ops.bitwise_and, "logical_and")
logical_or = _logical(ops.bitwise_or, "logical_or")
logical_xor = _logical(ops.bitwise_xor, "logical_xor")

identity = _unary(ops.copy, "identity")
negative = _unary(ops.negative, "negative")
logical_not = with_synonyms(_unary(ops.logical_not, "logical_not"))
bitwise_not = with_synonyms(_unary(ops.bitwise_not, "bitwise_not"))
abs = _unary(ops.absolute, "abs")
sign = _unary(elementwise(_sign, "sign"), "sign")
floor = _unary(ops.floor, "floor")
ceil = _unary(ops.ceil, "ceil")
trunc = _unary(ops.trunc, "trunc")
round = _unary(ops.round_away, "round")
exp = fast_exp = _unary(ops.exp, "exp")
erf = fast_erf = _unary(ops.erf, "erf")
tanh = fast_tanh = _unary(ops.tanh, "tanh")
log = _unary(ops.log, "log")
log2 = _unary(ops.log2, "log2")
log10 = _unary(ops.log10, "log10")
sqrt = _unary(ops.sqrt, "sqrt")
rsqrt = _unary(ops.rsqrt, "rsqrt")
sigmoid = _unary(ops.sigmoid, "sigmoid")
sin = _unary(ops.sin, "sin")
cos = _unary(ops.cos, "cos")
tan = _unary(ops.tan, "tan")
sinh = _unary(ops.sinh, "sinh")
cosh = _unary(ops.cosh, "cosh")
asin = _unary(ops.asin, "asin")
acos = _unary(ops.acos, "acos")
atan = _unary(ops.atan, "atan")
asinh = _unary(ops.asinh, "asinh")
acosh = _unary(ops.acosh, "acosh")
atanh = _unary(ops.atanh, "atanh")
isnan = _unary(ops.isnan, "isnan")
isinf = _unary(ops.isinf, "isinf")
isfinite = _unary(ops.isfinite, "isfinite")


@operator(tag.ELEMWISE)
def cast(x: Any, dtype: str, span: Any = None) -> Any:
    return _apply(ops.cast, x, dtype=dtype)


@operator(tag.ELEMWISE)
def reinterpret(x: Any, dtype: str) -> Any:
    return _apply(ops.reinterpret, x, dtype=dtype)


@operator(tag.ELEMWISE)
def clip(x: Any, a_min: Any, a_max: Any) -> Any:
    """The bounds take the type of `x`, as far as it reaches."""
    bounds = [b if isinstance(b, ir.Expr) else min(max(b, x.dtype.lowest), x.dtype.highest) for b in (a_min, a_max)]
    return _clipped(x, *bounds)


@operator(tag.BROADCAST)
def where(condition: Any, x: Any, y: Any) -> Any:
    return ops.where(condition, *operands(x, y))


def _rounded_shift(product: Any, bits: Any, dtype: str) -> Any:
    """Halves round up."""
    half = 1 << (bits - 1) if isinstance(bits, int) else ops.left_shift(1, ops.subtract(bits, 1))
    return as_type(ops.right_shift(ops.add(product, half), bits), dtype)


@operator(tag.ELEMWISE)
def fixed_point_multiply(x: Any, multiplier: int, shift: int) -> Any:
    """`x * multiplier * 2 ** (shift - 31)`"""
    return _rounded_shift(ops.multiply(as_type(x, "int64"), multiplier << max(shift, 0)), 31 + max(-shift, 0), x.dtype)


@operator(tag.BROADCAST)
def fixed_point_multiply_per_axis(
    x: Any, y: Any, lshift: Any, rshift: Any, is_lshift_required: int, is_rshift_required: int, axes: Any
) -> Any:
    """`x * y * 2 ** (lshift - rshift - 31)`, with the three lying along the axes. As in TVM, `rshift` always counts."""
    others = [n for n in range(x.ndim) if n not in axes]
    y, left, right = (ops.expand_dims(as_type(each, "int64"), others) for each in (y, lshift, rshift))
    wide = ops.left_shift(as_type(x, "int64"), left) if is_lshift_required else as_type(x, "int64")
    return _rounded_shift(ops.multiply(wide, y), ops.add(right, 31), x.dtype)


def ceil_log2(x: Any) -> Any:
    value = operand(x).native
    return PrimExpr(ir.cast(intrinsics.ceil(intrinsics.log2(ir.cast(value, "float64"))), value.dtype))


@operator(tag.ELEMWISE)
def elemwise_sum(xs: Sequence[Any]) -> Any:
    if not xs:
        raise TVMError("elemwise_sum needs at least one tensor")
    return functools.reduce(ops.add, xs)


@operator(tag.ELEMWISE)
def full(shape: Any, dtype: str, fill_value: Any) -> Any:
    value = as_type(fill_value, dtype) if isinstance(fill_value, Tensor | Traced) else scalar(fill_value, dtype)
    return ops.broadcast_to(value, shape=sizes(shape))


def full_like(x: Any, fill_value: Any) -> Any:
    return full(x.shape, x.dtype, fill_value)
