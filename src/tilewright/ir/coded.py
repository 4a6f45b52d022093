"""Conversions to and from the coded types, written out in integer arithmetic as soon as they are asked for.

So the evaluator, the interpreter and every back end agree, and all that they do with a coded value is to move its byte.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.dtype import FLOAT32, FLOAT64, INT32, UINT8, DType, Minifloat, SmallInteger
from tilewright.errors import Error
from tilewright.ir.expr import Expr, cast, const, minimum, select
from tilewright.ir.intrinsics import absolute, reinterpret

# The bits of some float32 values.
_INFINITY, _NAN, _TWO_TO_127, _TWO_TO_MINUS_127 = 0x7F800000, 0x7FC00000, 0x7F000000, 0x00400000

# What is added to a float32 before its fraction is dropped, and the first one that becomes 2**-126 or more.
_TO_POWERS = {"up": (0x7FFFFF, 0x400001), "nearest": (0x400000, 0x600000), "down": (0, 0x800000)}


def coded_constant(number: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        code = np.array(number).astype(dtype.numpy).view(np.uint8).item()
    return reinterpret(const(code, UINT8.with_lanes(dtype.lanes)), dtype)


def decode(value: Expr) -> Expr:
    """The number that a code stands for, exactly, as a float32 or an int32. Other values stay as they are."""
    coding = value.dtype.coding
    if coding is None:
        return value
    code = cast(reinterpret(value, UINT8), "uint32")
    if isinstance(coding, SmallInteger):
        return cast((code & (1 << coding.bits) - 1) ^ -coding.lowest, INT32) + coding.lowest
    if isinstance(coding, Minifloat):
        return reinterpret(_from_minifloat(code, coding), FLOAT32)
    return reinterpret(select(code.equal(0), _TWO_TO_MINUS_127, select(code < 0xFF, code << 23, _NAN)), FLOAT32)


def encode(value: Expr, dtype: DType, *, saturate: bool = False, rounding: str = "nearest") -> Expr:
    """To a small integer, an integer wraps, and a float is truncated or, if out of range, gives zero as in ml_dtypes.

    To a float, a value rounds once, with ties to even. If out of range it becomes infinity or NaN, unless the type has
    neither or `saturate` is set. Powers of two ignore the sign, and round "up", "down", or to the "nearest" with
    ties going up.
    """
    coding, value = dtype.coding, decode(value)
    if isinstance(coding, SmallInteger):
        if value.dtype.is_float:
            value = select((value > coding.lowest - 1) & (value < coding.highest + 1), value, 0)
        code = cast(value, INT32) & (1 << coding.bits) - 1
    elif isinstance(coding, Minifloat):
        code = _to_minifloat(reinterpret(round_to_odd(value), "uint32"), coding, saturate)
    else:
        code = _to_power_of_two(reinterpret(round_to_odd(value), "uint32"), saturate, rounding)
    return reinterpret(cast(code, UINT8), dtype)


def round_to_odd(value: Expr) -> Expr:
    """A float32 that rounds to any narrower type as `value` does: its last bit says if any of a float64's were lost."""
    nearest = cast(value, FLOAT32)
    if value.dtype.scalar is not FLOAT64:
        return nearest
    bits, kept, whole = reinterpret(nearest, "uint32"), absolute(cast(nearest, FLOAT64)), absolute(value)
    return reinterpret(select(kept > whole, (bits - 1) | 1, select(kept < whole, bits | 1, bits)), FLOAT32)


def _from_minifloat(code: Expr, coding: Minifloat) -> Expr:
    magnitude = code & coding.sign - 1
    normal = (magnitude << 23 - coding.fraction_bits) + (127 - coding.bias << 23)
    denormal = reinterpret(cast(cast(magnitude, INT32), FLOAT32) * coding.smallest, "uint32")
    unsigned = select(magnitude < 1 << coding.fraction_bits, denormal, normal)
    if coding.nan is not None:
        unsigned = select(code.equal(coding.nan) | (magnitude > coding.largest), _NAN, unsigned)
    if coding.infinity is not None:
        unsigned = select(magnitude.equal(coding.infinity), _INFINITY, unsigned)
    return unsigned | (code & coding.sign) << 32 - coding.bits


def _to_minifloat(bits: Expr, coding: Minifloat, saturate: bool) -> Expr:
    magnitude, dropped = bits & 0x7FFFFFFF, 23 - coding.fraction_bits
    almost_half = (1 << dropped - 1) - 1
    normal = (magnitude - (127 - coding.bias << 23) + almost_half + (magnitude >> dropped & 1)) >> dropped
    # Beside this number, a float32's last place is the smallest denormal, so the addition does the rounding.
    anchor = np.float32(coding.smallest * 2**23)
    denormal = reinterpret(reinterpret(magnitude, FLOAT32) + anchor, "uint32") - int(anchor.view(np.uint32))
    rounded = select(magnitude < 128 - coding.bias << 23, denormal, normal)
    beyond = coding.largest if saturate else coding.infinity or coding.nan or coding.largest
    finite, sign = select(rounded > coding.largest, beyond, rounded), bits >> 32 - coding.bits & coding.sign
    if coding.nan is None:  # NaN becomes a zero of the other sign, as in ml_dtypes
        return select(magnitude > _INFINITY, sign ^ coding.sign, finite | sign)
    unsigned = select(magnitude > _INFINITY, coding.nan, finite)
    return select(unsigned.equal(0), 0, unsigned | sign) if coding.nan == coding.sign else unsigned | sign


def _to_power_of_two(bits: Expr, saturate: bool, rounding: str) -> Expr:
    if rounding not in _TO_POWERS:
        raise Error(f"unknown rounding mode {rounding!r}; use one of {', '.join(_TO_POWERS)}")
    magnitude, (nudge, second_power) = bits & 0x7FFFFFFF, _TO_POWERS[rounding]
    exponent = select(magnitude < second_power, 0, minimum(magnitude + nudge >> 23, 0xFE))
    fits = magnitude <= _INFINITY if saturate else (magnitude >= _TWO_TO_MINUS_127) & (magnitude <= _TWO_TO_127)
    return select(fits, exponent, 0xFF)
