"""Element-wise operators. Those of several operands broadcast, and take numbers and expressions too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir, ops
from tilewright.ops.definition import Traced
from tilewright.te.inline import inliner
from tilewright.te.tensor import Tensor, scalar
from tvm._views import sizes
from tvm.error import TVMError
from tvm.topi import tag
from tvm.topi._adapt import as_type, operands, operator


def _apply(op: Callable[..., Any], *values: Any, **attrs: Any) -> Any:
    """With no tensor among the operands, the result is an expression."""
    if any(isinstance(value, Tensor | Traced) for value in values):
        return op(*operands(*values), **attrs)
    tensors = [scalar(value, value.dtype) for value in ir.expr.unify(*values)]
    kept = [read for tensor in tensors for read in tensor.op.input_tensors]
    return inliner(lambda tensor, at: tensor[tuple(at)] if tensor in kept else None)(op(*tensors, **attrs)[()])


def _unary(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    return operator(tag.ELEMWISE, f"T_{name}")(lambda x: _apply(op, x))


def _binary(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    return operator(tag.BROADCAST, f"T_{name}")(lambda lhs, rhs: _apply(op, lhs, rhs))


def _logical(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    return _binary(lambda a, b: op(*(as_type(x, "bool") if hasattr(x, "dtype") else x for x in (a, b))), name)


add = _binary(ops.add, "add")
subtract = _binary(ops.subtract, "subtract")
multiply = _binary(ops.multiply, "multiply")
divide = _binary(ops.divide, "divide")
floor_divide = _binary(ops.floor_divide, "floor_divide")
mod = _binary(ops.fmod, "mod")
floor_mod = _binary(ops.floor_mod, "floor_mod")
maximum = _binary(ops.maximum, "maximum")
minimum = _binary(ops.minimum, "minimum")
power = _binary(ops.power, "power")
left_shift = _binary(ops.left_shift, "left_shift")
right_shift = _binary(ops.right_shift, "right_shift")
greater = _binary(ops.greater, "greater")
greater_equal = _binary(ops.greater_equal, "greater_equal")
less = _binary(ops.less, "less")
less_equal = _binary(ops.less_equal, "less_equal")
equal = _binary(ops.equal, "equal")
not_equal = _binary(ops.not_equal, "not_equal")
bitwise_and = _binary(ops.bitwise_and, "bitwise_and")
bitwise_or = _binary(ops.bitwise_or, "bitwise_or")
bitwise_xor = _binary(ops.bitwise_xor, "bitwise_xor")
logical_and = _logical(ops.bitwise_and, "logical_and")
logical_or = _logical(ops.bitwise_or, "logical_or")
logical_xor = _logical(ops.bitwise_xor, "logical_xor")

identity = _unary(ops.copy, "identity")
negative = _unary(ops.negative, "negative")
logical_not = _unary(ops.logical_not, "logical_not")
bitwise_not = _unary(ops.bitwise_not, "bitwise_not")
abs = _unary(ops.absolute, "abs")
sign = _unary(ops.sign, "sign")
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
def cast(x: Any, dtype: str) -> Any:
    return _apply(ops.cast, x, dtype=dtype)


@operator(tag.ELEMWISE)
def reinterpret(x: Any, dtype: str) -> Any:
    return _apply(ops.reinterpret, x, dtype=dtype)


@operator(tag.ELEMWISE)
def clip(x: Any, a_min: Any, a_max: Any) -> Any:
    """The bounds take the type of `x`, as far as it reaches."""
    bounds = [b if isinstance(b, ir.Expr) else min(max(b, x.dtype.lowest), x.dtype.highest) for b in (a_min, a_max)]
    return ops.clip(x, *bounds)


@operator(tag.BROADCAST)
def where(condition: Any, x: Any, y: Any) -> Any:
    return ops.where(condition, *operands(x, y))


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
