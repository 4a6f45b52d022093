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
from tvm.error import InvalidValue
from tvm.tir import arithmetic, fragments, intrinsic_rules
from tvm.tir.arithmetic import PrimExpr, cast, const, located, max_value, min_value, operand, promoted
from tvm.tir.expr import IterVar

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "call_extern",
    "call_intrin",
    "call_packed",
    "call_pure_extern",
    "call_pure_intrin",
    "ceil",
    "ceildiv",
    "clz",
    "comm_reducer",
    "const",
    "copysign",
    "cos",
    "cosh",
    "div",
    "dp4a",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "hypot",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "infinity",
    "isfinite",
    "isinf",
    "isnan",
    "ldexp",
    "likely",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "multiply",
    "nearbyint",
    "nextafter",
    "popcount",
    "pow",
    "power",
    "q_multiply_shift",
    "q_multiply_shift_per_axis",
    "reinterpret",
    "round",
    "rsqrt",
    "shift_left",
    "shift_right",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "subtract",
    "sum",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]  # fmt: skip


def _shown(function: Callable[..., Expr]) -> Callable[..., PrimExpr]:
    """A function of Tilewright's expressions, as one of classic ones."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> PrimExpr:
        values = [x.as_expr() if hasattr(x, "as_expr") else x for x in args]  # a tensor with no axes is one too
        return PrimExpr(function(*values, **native(kwargs)))

    return call


def _unary(function: Callable[[Any], Expr]) -> Callable[..., PrimExpr]:
    def call(x: Any, span: object = None) -> PrimExpr:
        return PrimExpr(function(x.as_expr() if hasattr(x, "as_expr") else x), span=span)

    call.__name__ = call.__qualname__ = function.__name__
    return call


def _binary(function: Callable[[Any, Any], PrimExpr]) -> Callable[..., PrimExpr]:
    return lambda a, b, span=None: located(function(a, b), span)


def _arithmetic(function: Callable[[Any, Any], PrimExpr]) -> Callable[..., PrimExpr]:
    return lambda lhs, rhs, span=None: located(function(lhs, rhs), span)


abs, popcount = map(_unary, (intrinsics.absolute, intrinsics.popcount))
acos, acosh, asin, asinh = map(_unary, (intrinsics.acos, intrinsics.acosh, intrinsics.asin, intrinsics.asinh))
atan, atanh = map(_unary, (intrinsics.atan, intrinsics.atanh))
cos, cosh, sin, sinh = map(_unary, (intrinsics.cos, intrinsics.cosh, intrinsics.sin, intrinsics.sinh))
tan, tanh, erf, sigmoid = map(_unary, (intrinsics.tan, intrinsics.tanh, intrinsics.erf, intrinsics.sigmoid))
exp, exp2, sqrt, rsqrt = map(_unary, (intrinsics.exp, intrinsics.exp2, intrinsics.sqrt, intrinsics.rsqrt))
log, log1p, log2, log10 = map(_unary, (intrinsics.log, intrinsics.log1p, intrinsics.log2, intrinsics.log10))
ceil, floor, trunc = map(_unary, (intrinsics.ceil, intrinsics.floor, intrinsics.trunc))
round, nearbyint = map(_unary, (intrinsics.round_away, intrinsics.round_even))
isinf, isnan = map(_unary, (intrinsics.isinf, intrinsics.isnan))
atan2, copysign = map(_shown, (intrinsics.atan2, intrinsics.copysign))

add, subtract, multiply = map(_arithmetic, (arithmetic.add, arithmetic.subtract, arithmetic.multiply))
div = truncdiv = _binary(arithmetic.div)
truncmod = _binary(arithmetic.truncmod)
floordiv = indexdiv = _binary(arithmetic.floordiv)
floormod = indexmod = _binary(arithmetic.floormod)
bitwise_and, bitwise_or = _binary(arithmetic.bitwise_and), _binary(arithmetic.bitwise_or)
bitwise_xor = _binary(arithmetic.bitwise_xor)
shift_left, shift_right = _binary(arithmetic.shift_left), _binary(arithmetic.shift_right)
call_packed = translated(te.call_packed)


def power(x: Any, y: Any, span: object = None) -> PrimExpr:
    return located(arithmetic.power(x, y), span)


pow = power


def bitwise_not(x: Any, span: object = None) -> PrimExpr:
    return located(~operand(x), span)


def ceildiv(lhs: Any, rhs: Any, span: object = None) -> PrimExpr:
    return floordiv(operand(lhs) + rhs - 1, rhs, span)


def clz(x: Any) -> PrimExpr:
    """The zeros above the highest one, found by filling all bits below that."""
    bits = operand(x).dtype.bits
    filled = cast(x, f"uint{bits}")
    for step in range(bits.bit_length() - 1):
        filled |= filled >> (1 << step)
    return bits - cast(popcount(filled), "int32")


def q_multiply_shift(x: Any, y: Any, q: Any, s: Any) -> PrimExpr:
    """x * y * 2 ** (s - q), with halves rounded up."""
    return q_multiply_shift_per_axis(x, y, arithmetic.maximum(s, 0), arithmetic.maximum(-operand(s), 0), q, 1, 1)


def q_multiply_shift_per_axis(
    x: Any, y: Any, ls: Any, rs: Any, q: Any, is_lshift_required: Any, is_rshift_required: Any
) -> PrimExpr:
    """x * y * 2 ** (ls - rs - q). As in TVM, the shift to the right is made whether or not it is required."""
    left, right = cast(ls, "int64") if int(is_lshift_required) else 0, cast(rs, "int64") + q
    product = (cast(x, "int64") << left) * cast(y, "int64")
    return cast((product + (const(1, "int64") << (right - 1))) >> right, "int32")


def nextafter(x1: Any, x2: Any) -> PrimExpr:
    """Floats of one sign are in the order of their bits."""
    x, y = map(PrimExpr, promoted(x1, x2))
    if not x.dtype.is_float:
        raise InvalidValue(f"nextafter takes floats, not {x.dtype}")
    word = f"int{x.dtype.bits}"
    step = cast(if_then_else((x < y).equal(x > 0), 1, -1), word)
    from_zero = copysign(reinterpret(x.dtype, const(1, word)), y)
    moved = if_then_else(x.equal(0), from_zero, reinterpret(x.dtype, reinterpret(word, x) + step))
    return if_then_else(isnan(x) | isnan(y), x + y, if_then_else(x.equal(y), y, moved))


def _bytes(vector: Any) -> list[Expr]:
    value = ir.as_expr(vector)
    if value.dtype not in ("int8x4", "uint8x4"):
        raise InvalidValue(f"dp4a multiplies vectors of type int8x4 or uint8x4, not {value.dtype}")
    return [ir.cast(intrinsics.extract(value, lane), "int32") for lane in range(4)]


def dp4a(vec1: Any, vec2: Any, acc: Any = 0) -> PrimExpr:
    products = [PrimExpr(a * b) for a, b in zip(_bytes(vec1), _bytes(vec2), strict=True)]
    return functools.reduce(arithmetic.add, products, operand(acc))


def _extern_arguments(name: str, args: Any) -> list[Any]:
    """CUDA's `__dp4a` takes each vector of four bytes as one word."""
    values = native(args)
    for position, value in enumerate(values[:2] if name == "__dp4a" else ()):
        if isinstance(value, Expr) and value.dtype.lanes > 1:
            shifted = [(byte & 0xFF) << (8 * lane) for lane, byte in enumerate(_bytes(value))]
            word = functools.reduce(lambda a, b: a | b, shifted)
            values[position] = ir.cast(word, "int32" if value.dtype.kind == "int" else "uint32")
    return values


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


def isfinite(x: Any, span: object = None) -> PrimExpr:
    return located(~(isnan(x) | isinf(x)), span)


def reinterpret(dtype: Any, value: Any, span: object = None) -> PrimExpr:
    return PrimExpr(intrinsics.reinterpret(value, dtype), span=span)


def likely(cond: Any, span: object = None) -> PrimExpr:
    return located(operand(cond), span)


def if_then_else(cond: Any, t: Any, f: Any, span: object = None) -> PrimExpr:
    return PrimExpr(ir.if_then_else(cond, *promoted(t, f)), span=span)


def all(*args: Any, span: object = None) -> PrimExpr:
    if not args:
        raise InvalidValue("all() needs at least one condition")
    return PrimExpr(ir.all_of(*args), span=span)


def any(*args: Any, span: object = None) -> PrimExpr:
    if not args:
        raise InvalidValue("any() needs at least one condition")
    return PrimExpr(ir.any_of(*args), span=span)


def infinity(dtype: Any, span: object = None) -> PrimExpr:
    return const(math.inf, dtype, span)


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


def call_extern(dtype: Any, func_name: str, *args: Any, span: object = None) -> PrimExpr:
    return PrimExpr(intrinsics.call_extern(func_name, dtype or "void", *_extern_arguments(func_name, args)), span=span)


def call_pure_extern(dtype: Any, func_name: str, *args: Any, span: object = None) -> PrimExpr:
    call = intrinsics.call_extern(func_name, dtype, *_extern_arguments(func_name, args), pure=True)
    return PrimExpr(call, span=span)


def call_intrin(dtype: Any, func_name: str, *args: Any, span: object = None) -> PrimExpr:
    """Calls one of this module's functions, or one that a program has registered, with or without "tir." before it."""
    name = func_name.removeprefix("tir.").removeprefix("tvm_")
    name = {"fabs": "abs"}.get(name, name)
    if name == "storage_sync":
        return PrimExpr(intrinsics.barrier(), span=span)
    if f"tvm_{name}" in fragments.__all__:
        return located(getattr(fragments, f"tvm_{name}")(*args), span)
    if name not in __all__:
        return located(intrinsic_rules.call_declared(dtype, func_name, native(args)), span)
    return located(cast(reinterpret(dtype, *args) if name == "reinterpret" else globals()[name](*args), dtype), span)


call_pure_intrin = call_intrin
