"""Changes the steps of quantized integers as TVM does, which is not quite by the ratio of the scales."""

from __future__ import annotations

from tilewright import ir, ops
from tilewright.dtype import FLOAT64, INT32, INT64, as_dtype
from tilewright.graph import Value, constant
from tilewright.ir import Expr, intrinsics
from tilewright.ops.pointwise import elementwise
from tvm.relay.qnn._config import current_requantize_config

_FRACTION_BITS = 52
_MULTIPLIER_BITS = 31


def _bits(ratio: Expr) -> Expr:
    return intrinsics.reinterpret(ratio, INT64)


@elementwise
def _multiplier(ratio: Expr) -> Expr:
    """The first 31 bits of a float64's significand, rounded."""
    significand = _bits(ratio) & ((1 << _FRACTION_BITS) - 1) | (1 << _FRACTION_BITS)
    dropped = _FRACTION_BITS + 1 - _MULTIPLIER_BITS
    return (significand + (1 << (dropped - 1))) >> dropped


@elementwise
def _shift(ratio: Expr) -> Expr:
    """The power of two by which the multiplier is too large."""
    exponent = (_bits(ratio) >> _FRACTION_BITS) - 1022
    return ir.clamp(_MULTIPLIER_BITS - exponent, 1, 63)


def _saturated(x: Expr, dtype: str) -> Expr:
    result = as_dtype(dtype)
    return ir.cast(ir.clamp(x, max(result.lowest, INT32.lowest), min(result.highest, INT32.highest)), result)


@elementwise
def _in_fixed_point(
    x: Expr, zero: Expr, multiplier: Expr, shift: Expr, new_zero: Expr, *, dtype: str, upward: bool
) -> Expr:
    product = ir.cast(ir.cast(x, INT32) - ir.cast(zero, INT32), INT64) * multiplier
    half = 1 << (shift - 1)
    rounded = (product + (half if upward else ir.select(product < 0, half - 1, half))) >> shift
    return _saturated(ir.cast(rounded, INT32) + ir.cast(new_zero, INT32), dtype)


@elementwise
def _in_floats(x: Expr, zero: Expr, ratio: Expr, new_zero: Expr, *, dtype: str, upward: bool) -> Expr:
    real = ratio.dtype
    steps = (ir.cast(x, real) - ir.cast(zero, real)) * ratio + ir.cast(new_zero, real)
    whole = intrinsics.floor(steps + 0.5) if upward else intrinsics.round_away(steps)
    return _saturated(ir.cast(whole, INT32), dtype)


def rescale(
    x: Value,
    scale: Value,
    zero: Value,
    new_scale: Value,
    new_zero: Value,
    *,
    dtype: str,
    rounding: str = "None",
    compute_dtype: str = "None",
) -> Value:
    """Halves round up, or else away from zero, and the result saturates. With constant scales, the factors fold."""
    config = current_requantize_config()
    upward = (config.rounding if rounding == "None" else rounding) == "UPWARD"
    compute_dtype = config.compute_dtype if compute_dtype == "None" else compute_dtype
    ratio = ops.divide(ops.cast(scale, dtype=FLOAT64), ops.cast(new_scale, dtype=FLOAT64))
    if compute_dtype == "int64":
        return _in_fixed_point(x, zero, _multiplier(ratio), _shift(ratio), new_zero, dtype=dtype, upward=upward)
    return _in_floats(x, zero, ops.cast(ratio, dtype=compute_dtype), new_zero, dtype=dtype, upward=upward)


def times(x: Value, factor: float) -> Value:
    """Integers times a real number, in fixed point, with halves rounded up."""
    ratio, zero = constant(abs(factor), FLOAT64), constant(0, INT32)
    signed = ops.negative(x) if factor < 0 else x
    return _in_fixed_point(signed, zero, _multiplier(ratio), _shift(ratio), zero, dtype="int32", upward=True)
