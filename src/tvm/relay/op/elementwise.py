"""Element-wise operators, and those that make a tensor from nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.graph import Value, apply, constant
from tilewright.ir.shapes import product
from tilewright.ops.rules import same_dtype
from tvm import topi
from tvm._views import sizes
from tvm.relay._operator import Numbers, Sizes, define, lists, operator
from tvm.relay.op import _dynamic
from tvm.topi._adapt import as_type, range_plan


def _unary(name: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def definition(data: Value) -> Any:
        return (function or getattr(topi, name))(data)

    return define(name, definition)


def _binary(name: str) -> Callable[..., Any]:
    def definition(lhs: Value, rhs: Value) -> Any:
        same_dtype(lhs, rhs)  # type: ignore[arg-type]
        return getattr(topi, name)(*_dynamic.broadcast(lhs, rhs))

    return define(name, definition)


abs, negative, sign = map(_unary, ("abs", "negative", "sign"))
ceil, floor, round, trunc = map(_unary, ("ceil", "floor", "round", "trunc"))
exp, log, log2, log10, sqrt, rsqrt = map(_unary, ("exp", "log", "log2", "log10", "sqrt", "rsqrt"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, sigmoid, isnan, isinf, isfinite = map(_unary, ("erf", "sigmoid", "isnan", "isinf", "isfinite"))
logical_not, bitwise_not = map(_unary, ("logical_not", "bitwise_not"))
_fast = [_unary(name) for name in ("fast_exp", "fast_erf", "fast_tanh")]  # only passes make calls of these
copy = _unary("copy", ops.copy)
zeros_like = _unary("zeros_like", lambda x: _filled(0, x.shape, x.dtype))
ones_like = _unary("ones_like", lambda x: _filled(1, x.shape, x.dtype))

add, subtract, multiply, divide, power = map(_binary, ("add", "subtract", "multiply", "divide", "power"))
floor_divide, mod, floor_mod = map(_binary, ("floor_divide", "mod", "floor_mod"))
trunc_divide, trunc_mod = map(_binary, ("trunc_divide", "trunc_mod"))
maximum, minimum, left_shift, right_shift = map(_binary, ("maximum", "minimum", "left_shift", "right_shift"))
equal, not_equal, less, greater = map(_binary, ("equal", "not_equal", "less", "greater"))
less_equal, greater_equal = map(_binary, ("less_equal", "greater_equal"))
logical_and, logical_or, logical_xor = map(_binary, ("logical_and", "logical_or", "logical_xor"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))


def _filled(fill: Any, shape: Any, dtype: str) -> Any:
    return topi.full(_dynamic.extents(shape), dtype, fill if isinstance(fill, Value) else constant(fill, dtype))


@operator(dynamic="shape", in_full=lists("shape"))
def zeros(shape: Sizes, dtype: str) -> Any:
    return _filled(0, shape, dtype)


@operator(dynamic="shape", in_full=lists("shape"))
def ones(shape: Sizes, dtype: str) -> Any:
    return _filled(1, shape, dtype)


@operator(dynamic="fill_value shape", in_full=lists("shape"))
def full(fill_value: Value, shape: Sizes = (), dtype: str = "") -> Any:
    return _filled(fill_value, shape, dtype or fill_value.dtype)


@operator()
def full_like(data: Value, fill_value: Value) -> Any:
    return _filled(fill_value, data.shape, data.dtype)


@operator()
def arange(start: Numbers, stop: Numbers = None, step: Numbers = None, dtype: str = "float32") -> Any:
    start, stop, step = (sizes(given)[0] for given in (start, stop, step))
    start, stop, step = (0, start, step) if stop is None else (start, stop, step)
    step = 1 if step is None else step
    if any(isinstance(given, Value) for given in (start, stop, step)):
        count, working = _dynamic.range_length(start, stop, step), _dynamic.range_type(start, step, dtype)
    else:
        count, working = range_plan(start, stop, step, dtype)
    first, stride = (_dynamic.scalar(given, working) for given in (start, step))
    return as_type(ops.add(ops.multiply(as_type(apply(ops.arange, size=count), working), stride), first), dtype)


@operator()
def shape_of(data: Value, dtype: str = "int32") -> Any:
    return as_type(apply(ops.sizes, values=data.shape), dtype)


@operator()
def ndarray_size(data: Value, dtype: str = "int32") -> Any:
    return _dynamic.scalar(product(data.shape), dtype)


@operator()
def cast(data: Value, dtype: str) -> Any:
    return ops.cast(data, dtype=dtype)


@operator()
def cast_like(data: Value, dtype_like: Value) -> Any:
    return ops.cast(data, dtype=dtype_like.dtype)


@operator()
def reinterpret(data: Value, dtype: str) -> Any:
    return ops.reinterpret(data, dtype=dtype)


@operator()
def clip(a: Value, a_min: float, a_max: float) -> Any:
    return topi.clip(a, a_min, a_max)


@operator()
def where(condition: Value, x: Value, y: Value) -> Any:
    same_dtype(x, y)  # type: ignore[arg-type]
    return ops.where(*_dynamic.broadcast(as_type(condition, "bool"), x, y))


@operator()
def fixed_point_multiply(data: Value, multiplier: int, shift: int) -> Any:
    return topi.fixed_point_multiply(data, multiplier, shift)
