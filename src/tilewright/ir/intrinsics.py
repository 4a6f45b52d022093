"""The functions that every back end knows, each with its meaning."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtype import BOOL, FLOAT32, HANDLE, INT64, VOID, as_dtype
from tilewright.errors import Error
from tilewright.ir import semantics
from tilewright.ir.expr import (
    Expr,
    ExprLike,
    Intrinsic,
    as_expr,
    as_index,
    call,
    cast,
    const,
    not_equal,
    select,
    unify,
)


@dataclass(frozen=True)
class Extern(Intrinsic):
    """A function of the platform, such as one of libc's, called by its name."""


@dataclass(frozen=True)
class Symbol(Intrinsic):
    """The address of the function of this name."""


def _maths(name: str, meaning: Callable[..., Any]) -> Callable[..., Expr]:
    """A function on floats; integers become float32 first."""
    intrinsic = Intrinsic(name, meaning)

    def build(*arguments: ExprLike) -> Expr:
        operands = [x if x.dtype.is_float else cast(x, FLOAT32) for x in unify(*arguments)]
        return call(intrinsic, operands[0].dtype, *operands)

    build.__name__ = name
    return build


def _number(value: ExprLike) -> Expr:
    x = as_expr(value)
    return cast(x, FLOAT32) if x.dtype.coding else x


def _rounding(name: str, meaning: Callable[..., Any]) -> Callable[[ExprLike], Expr]:
    on_floats = _maths(name, meaning)

    def build(value: ExprLike) -> Expr:
        x = _number(value)
        return on_floats(x) if x.dtype.is_float else x

    build.__name__ = name
    return build


exp = _maths("exp", np.exp)
exp2 = _maths("exp2", np.exp2)
expm1 = _maths("expm1", np.expm1)
log = _maths("log", np.log)
log2 = _maths("log2", np.log2)
log10 = _maths("log10", np.log10)
log1p = _maths("log1p", np.log1p)
sqrt = _maths("sqrt", np.sqrt)
erf = _maths("erf", np.vectorize(math.erf, otypes=[np.float64]))
sin = _maths("sin", np.sin)
cos = _maths("cos", np.cos)
tan = _maths("tan", np.tan)
asin = _maths("asin", np.arcsin)
acos = _maths("acos", np.arccos)
atan = _maths("atan", np.arctan)
atan2 = _maths("atan2", np.arctan2)
sinh = _maths("sinh", np.sinh)
cosh = _maths("cosh", np.cosh)
tanh = _maths("tanh", np.tanh)
asinh = _maths("asinh", np.arcsinh)
acosh = _maths("acosh", np.arccosh)
atanh = _maths("atanh", np.arctanh)
power = _maths("pow", np.power)
floor = _rounding("floor", np.floor)
ceil = _rounding("ceil", np.ceil)
trunc = _rounding("trunc", np.trunc)
round_even = _rounding("rint", np.rint)
_fabs = _maths("fabs", np.abs)
copysign = _maths("copysign", np.copysign)
multiply_add = _maths("fma", lambda a, b, c: np.multiply(a, b, dtype=np.float64) + c)
"""a * b + c, rounded once where the hardware can."""


def absolute(value: ExprLike) -> Expr:
    x = _number(value)
    if x.dtype.is_float:
        return _fabs(x)
    return select(x < 0, -x, x) if x.dtype.kind == "int" else x


def round_away(value: ExprLike) -> Expr:
    """Ties go away from zero, as in C."""
    x = _number(value)
    return select(absolute(x - trunc(x)) >= 0.5, trunc(x) + copysign(1, x), trunc(x)) if x.dtype.is_float else x


def _rounded_once(formula: Callable[[Expr], Expr], value: ExprLike) -> Expr:
    x = as_expr(value)
    is_narrow = x.dtype.is_float and x.dtype.bits == 16
    return cast(formula(cast(x, FLOAT32)), x.dtype.scalar) if is_narrow else formula(x)


def rsqrt(value: ExprLike) -> Expr:
    return _rounded_once(lambda x: 1.0 / sqrt(x), value)


def sigmoid(value: ExprLike) -> Expr:
    return _rounded_once(lambda x: 1.0 / (1.0 + exp(-x)), value)


def isnan(value: ExprLike) -> Expr:
    x = _number(value)
    return not_equal(x, x) if x.dtype.is_float else const(False, BOOL.with_lanes(x.dtype.lanes))


def isinf(value: ExprLike) -> Expr:
    x = _number(value)
    return absolute(x).equal(math.inf) if x.dtype.is_float else const(False, BOOL.with_lanes(x.dtype.lanes))


def _count_ones(x: Any) -> Any:
    octets = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    return np.unpackbits(octets, axis=1).sum(axis=1).reshape(np.shape(x))


POPCOUNT = Intrinsic("popcount", _count_ones)
REINTERPRET = Intrinsic("reinterpret")  # its meaning depends on the type of the result


def popcount(value: ExprLike) -> Expr:
    x = as_expr(value)
    return call(POPCOUNT, x.dtype, x)


def reinterpret(value: ExprLike, dtype: Any) -> Expr:
    """The same bits as another type of the same width."""
    x, result = as_expr(value), as_dtype(dtype).scalar
    if x.dtype.bits != result.bits or x.dtype.is_bool != result.is_bool:
        raise Error(f"can't reinterpret {x.dtype} as {result}: their widths differ")
    return x if x.dtype.scalar is result else call(REINTERPRET, result, x)


def _check_index(index: Any, size: Any) -> Any:
    if np.any((index < 0) | (index >= size)):
        raise Error("an index is out of range")
    return index


CHECKED_INDEX = Intrinsic("checked_index", _check_index)


def checked_index(index: ExprLike, size: ExprLike) -> Expr:
    """An index that comes from data. Outside [0, size) it gives 0, and the kernel reports a fault."""
    return call(CHECKED_INDEX, INT64, as_index(index), as_index(size))


GUARD = Intrinsic("guard", lambda condition, _: condition)


def guard(condition: Expr, fault: int) -> Expr:
    """The condition itself. Where it fails, the kernel reports the fault of this number."""
    return call(GUARD, BOOL, condition, fault)


def _across_lanes(op: str) -> Intrinsic:
    def meaning(vector: Any) -> Any:
        result = vector[0]
        for lane in vector[1:]:
            result = semantics.apply(op, result, lane)
        return result

    return Intrinsic(f"lanes_{op}", meaning, lanewise=False)


ACROSS_LANES = {op: _across_lanes(op) for op in ("add", "mul", "min", "max", "and", "or")}
EXTRACT = Intrinsic("extract", lambda vector, lane: vector[lane], lanewise=False)


def across_lanes(op: str, vector: Expr) -> Expr:
    """The lanes of a vector combined by a binary operator, in any order."""
    return vector if vector.dtype.lanes == 1 else call(ACROSS_LANES[op], vector.dtype.scalar, vector)


def extract(vector: Expr, lane: ExprLike) -> Expr:
    return vector if vector.dtype.lanes == 1 else call(EXTRACT, vector.dtype.scalar, vector, lane)


def _effect(name: str, meaning: Callable[..., Any] | None = None) -> Intrinsic:
    return Intrinsic(name, meaning, lanewise=False, has_effects=True)


PREFETCH = _effect("prefetch", lambda *_: None)
BARRIER = _effect("barrier")
ATOMIC_ADD = _effect("atomic_add")
ATOMIC_LOAD = _effect("atomic_load")
ATOMIC_STORE = _effect("atomic_store")
ATOMIC_SWAP_IF = _effect("atomic_swap_if")
SPIN_HINT = _effect("spin_hint", lambda: None)
CALL_POINTER = _effect("call_pointer")
RETURN = _effect("return")


def prefetch(address: Expr, level: int = 1) -> Expr:
    """A hint to bring an address, which need not be valid, into the cache of that level."""
    return call(PREFETCH, VOID, address, level)


def barrier() -> Expr:
    """Waits for all threads of a GPU block, and makes their writes to shared memory visible."""
    return call(BARRIER, VOID)


def atomic_add(address: Expr, amount: Expr) -> Expr:
    """Adds to memory and gives the value that was there. Atomics are sequentially consistent."""
    return call(ATOMIC_ADD, amount.dtype, address, amount)


def atomic_load(address: Expr, dtype: Any) -> Expr:
    return call(ATOMIC_LOAD, dtype, address)


def atomic_store(address: Expr, value: Expr) -> Expr:
    return call(ATOMIC_STORE, VOID, address, value)


def atomic_swap_if(address: Expr, expected: Expr, value: Expr) -> Expr:
    """Stores `value` if memory holds `expected`, and tells whether it did."""
    return call(ATOMIC_SWAP_IF, BOOL, address, expected, value)


def function_address(name: str) -> Expr:
    """The address of another function of the same module."""
    return call(Symbol(name, lanewise=False), HANDLE)


def function_return(value: Expr) -> Expr:
    """Leaves a function whose attribute `result` is the value's type."""
    return call(RETURN, VOID, value)


def call_extern(name: str, dtype: Any, *arguments: Any, pure: bool = False) -> Expr:
    if not (name.isascii() and name.isidentifier()):
        raise Error(f"{name!r} is not the name of a C function")
    return call(Extern(name, lanewise=False, has_effects=not pure), dtype, *arguments)


def call_pointer(function: Expr, dtype: Any, *arguments: Any) -> Expr:
    return call(CALL_POINTER, dtype, function, *arguments)
