"""The functions of expressions, which classic TVM offers under `tvm`, `te` and `tir` alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from tilewright import ir, te
from tilewright.dtype import as_dtype
from tilewright.ir import Expr, intrinsics
from tvm._views import native, translated
from tvm.error import InvalidValue, TVMError
from tvm.tir.expr import IterVar

__all__ = [
    *("abs", "acos", "acosh", "all", "any", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not"),
    *("bitwise_or", "bitwise_xor", "call_extern", "call_intrin", "call_packed", "call_pure_extern", "call_pure_intrin"),
    *("ceil", "ceildiv", "comm_reducer", "const", "copysign", "cos", "cosh", "div", "erf", "exp", "exp2", "exp10"),
    *("floor", "floordiv", "floormod", "fmod", "hypot", "if_then_else", "indexdiv", "indexmod", "infinity", "isfinite"),
    *("isinf", "isnan", "ldexp", "likely", "log", "log1p", "log2", "log10", "max", "max_value", "min", "min_value"),
    *("nearbyint", "popcount", "pow", "power", "reinterpret", "round", "rsqrt", "shift_left", "shift_right", "sigmoid"),
    *("sin", "sinh", "sqrt", "sum", "tan", "tanh", "trunc", "truncdiv", "truncmod"),
]

abs = intrinsics.absolute
acos, acosh, asin, asinh = intrinsics.acos, intrinsics.acosh, intrinsics.asin, intrinsics.asinh
atan, atan2, atanh = intrinsics.atan, intrinsics.atan2, intrinsics.atanh
cos, cosh, sin, sinh = intrinsics.cos, intrinsics.cosh, intrinsics.sin, intrinsics.sinh
tan, tanh, erf, sigmoid = intrinsics.tan, intrinsics.tanh, intrinsics.erf, intrinsics.sigmoid
exp, exp2, sqrt, rsqrt = intrinsics.exp, intrinsics.exp2, intrinsics.sqrt, intrinsics.rsqrt
log, log1p, log2, log10 = intrinsics.log, intrinsics.log1p, intrinsics.log2, intrinsics.log10
ceil, floor, trunc = intrinsics.ceil, intrinsics.floor, intrinsics.trunc
round, nearbyint = intrinsics.round_away, intrinsics.round_even
isinf, isnan, copysign, popcount = intrinsics.isinf, intrinsics.isnan, intrinsics.copysign, intrinsics.popcount
pow = power = intrinsics.power

div = truncdiv = functools.partial(ir.binary, "div")
fmod = truncmod = functools.partial(ir.binary, "mod")
floordiv = indexdiv = functools.partial(ir.binary, "floordiv")
floormod = indexmod = functools.partial(ir.binary, "floormod")
bitwise_and = functools.partial(ir.binary, "and")
bitwise_or = functools.partial(ir.binary, "or")
bitwise_xor = functools.partial(ir.binary, "xor")
shift_left = functools.partial(ir.binary, "shl")
shift_right = functools.partial(ir.binary, "shr")
call_packed = translated(te.call_packed)


def const(value: Any, dtype: Any = None) -> Expr:
    return ir.const(value.value if isinstance(value, ir.Const) else value, dtype)


def bitwise_not(x: Any) -> Expr:
    return ~ir.as_expr(x)


def ceildiv(lhs: Any, rhs: Any) -> Expr:
    return floordiv(lhs + rhs - 1, rhs)


def exp10(x: Any) -> Expr:
    return power(10.0, x)


def hypot(x1: Any, x2: Any) -> Expr:
    return sqrt(x1 * x1 + x2 * x2)


def ldexp(x1: Any, x2: Any) -> Expr:
    return x1 * exp2(ir.cast(x2, ir.as_expr(x1).dtype))


def isfinite(x: Any) -> Expr:
    return ~(isnan(x) | isinf(x))


def reinterpret(dtype: Any, value: Any) -> Expr:
    return intrinsics.reinterpret(value, dtype)


def likely(cond: Any) -> Expr:
    return ir.as_expr(cond)


def if_then_else(cond: Any, t: Any, f: Any) -> Expr:
    return ir.if_then_else(cond, t, f)


def all(*args: Any) -> Expr:
    if not args:
        raise InvalidValue("all() needs at least one condition")
    return ir.all_of(*args)


def any(*args: Any) -> Expr:
    if not args:
        raise InvalidValue("any() needs at least one condition")
    return ir.any_of(*args)


def max_value(dtype: Any) -> Expr:
    """The largest finite value."""
    kind = as_dtype(dtype)
    return ir.const(float(ml_dtypes.finfo(kind.numpy).max) if kind.is_float else kind.highest, kind)


def min_value(dtype: Any) -> Expr:
    kind = as_dtype(dtype)
    return -max_value(kind) if kind.is_float else ir.const(kind.lowest, kind)


def infinity(dtype: Any) -> Expr:
    return ir.const(math.inf, dtype)


def _reducer(reduce: Callable[..., Any], combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def reducer(expr: Any, axis: Any, where: Any = None, init: Any = None, *more: Any) -> Any:
        """A reduction over axes or, given expressions in their place, the combination of those."""
        if isinstance(axis, list | tuple | IterVar):
            return reduce(*native([expr, axis, where, init]))
        values = [value for value in (expr, axis, where, init, *more) if value is not None]
        return functools.reduce(combine, values)

    return reducer


sum = _reducer(te.sum, functools.partial(ir.binary, "add"))
max = _reducer(te.max, ir.maximum)
min = _reducer(te.min, ir.minimum)


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    return _reducer(te.comm_reducer(fcombine, fidentity, name), fcombine)


def call_extern(dtype: Any, func_name: str, *args: Any) -> Expr:
    return intrinsics.call_extern(func_name, dtype or "void", *native(args))


def call_pure_extern(dtype: Any, func_name: str, *args: Any) -> Expr:
    return intrinsics.call_extern(func_name, dtype, *native(args), pure=True)


def call_intrin(dtype: Any, func_name: str, *args: Any) -> Expr:
    """Calls one of this module's functions by its name, with or without "tir." before it."""
    name = func_name.removeprefix("tir.").removeprefix("tvm_")
    name = {"fabs": "abs"}.get(name, name)
    if name == "storage_sync":
        return intrinsics.barrier()
    if name not in __all__:
        raise TVMError(f"there is no intrinsic {func_name!r}; call a function of the platform with call_pure_extern")
    return ir.cast(reinterpret(dtype, *args) if name == "reinterpret" else globals()[name](*args), dtype)


call_pure_intrin = call_intrin
