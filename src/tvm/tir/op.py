"""The functions of expressions, which classic TVM offers under `tvm`, `te` and `tir` alike."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from tilewright import ir, te
from tilewright.dtype import DType
from tilewright.ir import Expr, intrinsics
from tilewright.ir.expr import unify
from tilewright.te.reduction import Reducer, operator_reducer, reduce
from tvm._views import classic, native, translated
from tvm.error import InvalidValue, TVMError
from tvm.tir import arithmetic
from tvm.tir.arithmetic import PrimExpr, cast, const, max_value, min_value, operand, promoted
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


def _shown(function: Callable[..., Expr]) -> Callable[..., PrimExpr]:
    """A function of Tilewright's expressions, as one of classic ones."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> PrimExpr:
        values = [x.as_expr() if hasattr(x, "as_expr") else x for x in args]  # a tensor with no axes is one too
        return PrimExpr(function(*values, **native(kwargs)))

    return call


abs, popcount, copysign = map(_shown, (intrinsics.absolute, intrinsics.popcount, intrinsics.copysign))
acos, acosh, asin, asinh = map(_shown, (intrinsics.acos, intrinsics.acosh, intrinsics.asin, intrinsics.asinh))
atan, atan2, atanh = map(_shown, (intrinsics.atan, intrinsics.atan2, intrinsics.atanh))
cos, cosh, sin, sinh = map(_shown, (intrinsics.cos, intrinsics.cosh, intrinsics.sin, intrinsics.sinh))
tan, tanh, erf, sigmoid = map(_shown, (intrinsics.tan, intrinsics.tanh, intrinsics.erf, intrinsics.sigmoid))
exp, exp2, sqrt, rsqrt = map(_shown, (intrinsics.exp, intrinsics.exp2, intrinsics.sqrt, intrinsics.rsqrt))
log, log1p, log2, log10 = map(_shown, (intrinsics.log, intrinsics.log1p, intrinsics.log2, intrinsics.log10))
ceil, floor, trunc = map(_shown, (intrinsics.ceil, intrinsics.floor, intrinsics.trunc))
round, nearbyint = map(_shown, (intrinsics.round_away, intrinsics.round_even))
isinf, isnan = map(_shown, (intrinsics.isinf, intrinsics.isnan))

pow = power = arithmetic.power
div = truncdiv = arithmetic.div
truncmod = arithmetic.truncmod
floordiv = indexdiv = arithmetic.floordiv
floormod = indexmod = arithmetic.floormod
bitwise_and, bitwise_or, bitwise_xor = arithmetic.bitwise_and, arithmetic.bitwise_or, arithmetic.bitwise_xor
shift_left, shift_right = arithmetic.shift_left, arithmetic.shift_right
call_packed = translated(te.call_packed)


def bitwise_not(x: Any) -> PrimExpr:
    return ~operand(x)


def ceildiv(lhs: Any, rhs: Any) -> PrimExpr:
    return floordiv(operand(lhs) + rhs - 1, rhs)


@_shown
def fmod(x: Any, y: Any) -> Expr:
    return ir.binary("mod", x, y)


@_shown
def exp10(x: Any) -> Expr:
    return intrinsics.power(10.0, x)


@_shown
def hypot(x1: Any, x2: Any) -> Expr:
    """The longer side is taken out, or the squares could overflow or vanish."""
    sides = [intrinsics.absolute(side * 1.0) for side in unify(x1, x2)]
    longer, shorter = ir.maximum(*sides), ir.minimum(*sides)
    ratio = ir.select(shorter.equal(longer), 1.0, shorter / longer)
    return longer * intrinsics.sqrt(1.0 + ratio * ratio)


@_shown
def ldexp(x1: Any, x2: Any) -> Expr:
    return x1 * intrinsics.exp2(ir.cast(x2, ir.as_expr(x1).dtype))


def isfinite(x: Any) -> PrimExpr:
    return ~(isnan(x) | isinf(x))


def reinterpret(dtype: Any, value: Any) -> PrimExpr:
    return PrimExpr(intrinsics.reinterpret(value, dtype))


def likely(cond: Any) -> PrimExpr:
    return operand(cond)


def if_then_else(cond: Any, t: Any, f: Any) -> PrimExpr:
    return PrimExpr(ir.if_then_else(cond, *promoted(t, f)))


def all(*args: Any) -> PrimExpr:
    if not args:
        raise InvalidValue("all() needs at least one condition")
    return PrimExpr(ir.all_of(*args))


def any(*args: Any) -> PrimExpr:
    if not args:
        raise InvalidValue("any() needs at least one condition")
    return PrimExpr(ir.any_of(*args))


def infinity(dtype: Any) -> PrimExpr:
    return const(math.inf, dtype)


def _reducer(reduction: Callable[..., Any], combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def reducer(expr: Any, axis: Any, where: Any = None, init: Any = None, *more: Any) -> Any:
        """A reduction over axes or, given expressions in their place, the combination of those."""
        if isinstance(axis, list | tuple | IterVar):
            result = reduction(*native([expr, axis, where, init]))
            return tuple(map(PrimExpr, result)) if isinstance(result, tuple) else PrimExpr(result)
        values = [value for value in (expr, axis, where, init, *more) if value is not None]
        return functools.reduce(combine, values)

    return reducer


@functools.cache
def _from_finite(op: str, dtype: DType) -> Reducer:
    start = min_value(dtype) if op == "max" else max_value(dtype)
    return dataclasses.replace(operator_reducer(op, dtype), identity=(start.native,))


def _extreme(op: str, reduction: Callable[..., Expr]) -> Callable[..., Expr]:
    """Without an `init`, TVM starts from the last finite value, not from infinity."""

    def extreme(source: Any, axis: Any, where: Any, init: Any) -> Expr:
        value = ir.as_expr(source)
        if init is None and value.dtype.is_float:
            return reduce(_from_finite(op, value.dtype), [value], axis, where)[0]
        return reduction(value, axis, where, init)

    return extreme


sum = _reducer(te.sum, arithmetic.add)
max = _reducer(_extreme("max", te.max), arithmetic.maximum)
min = _reducer(_extreme("min", te.min), arithmetic.minimum)


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    return _reducer(te.comm_reducer(lambda x, y: fcombine(classic(x), classic(y)), fidentity, name), fcombine)


def call_extern(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    return PrimExpr(intrinsics.call_extern(func_name, dtype or "void", *native(args)))


def call_pure_extern(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    return PrimExpr(intrinsics.call_extern(func_name, dtype, *native(args), pure=True))


def call_intrin(dtype: Any, func_name: str, *args: Any) -> PrimExpr:
    """Calls one of this module's functions by its name, with or without "tir." before it."""
    name = func_name.removeprefix("tir.").removeprefix("tvm_")
    name = {"fabs": "abs"}.get(name, name)
    if name == "storage_sync":
        return PrimExpr(intrinsics.barrier())
    if name not in __all__:
        raise TVMError(f"there is no intrinsic {func_name!r}; call a function of the platform with call_pure_extern")
    return cast(reinterpret(dtype, *args) if name == "reinterpret" else globals()[name](*args), dtype)


call_pure_intrin = call_intrin
