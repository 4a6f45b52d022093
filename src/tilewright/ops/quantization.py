"""Integers that stand for real numbers: real = (integer - zero point) * scale. Scales and zero points broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright import ir
from tilewright.dtype import FLOAT32, FLOAT64, INT32, UINT8, as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, coded, intrinsics
from tilewright.ir.expr import call, constant_value
from tilewright.ir.gpu import Instruction
from tilewright.ir.passes.approximate import ROUNDER
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.matrix_instructions import FLOAT8
from tilewright.ops.definition import Kind, operator
from tilewright.ops.linear import describe_matmul, matmul
from tilewright.ops.pointwise import elementwise, elementwise_with
from tilewright.ops.properties import Properties, always
from tilewright.ops.reductions import reduce_max, reduce_min
from tilewright.ops.rules import Requirements, replaced, widen
from tilewright.ops.windows import ON_IMAGES, Slide, conv, describe_conv
from tilewright.te import Tensor, compute


@elementwise
def encode(x: Expr, *, dtype: str, saturate: bool, rounding: str = "nearest") -> Expr:
    """A cast to a coded type, with a say in what becomes of values that it doesn't hold."""
    return coded.encode(x, as_dtype(dtype), saturate=saturate, rounding=rounding)


def _float8_codes(x: np.ndarray) -> np.ndarray:
    return np.clip(x, -448, 448).astype(FLOAT8.numpy).view(np.uint8)


@elementwise
def to_float8_on_nvidia(x: Expr) -> Expr:
    """`encode` of a float32 to float8_e4m3fn with saturation, by the one instruction that there is from sm_89 on."""
    ptx = "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, $0; cvt.u32.u16 $r, pair; }"
    instruction = Instruction("to_e4m3", _float8_codes, lanewise=True, has_effects=False, ptx=ptx)
    return intrinsics.reinterpret(call(instruction, UINT8, x), FLOAT8)


def _saturated(steps: Expr, lowest: float, highest: float) -> Expr:
    """NaN counts as the lowest, as in ONNX Runtime."""
    return ir.minimum(ir.select(steps > lowest, steps, lowest), highest)


@elementwise
def whole_steps(x: Expr, scale: Expr, *, lowest: int, highest: int) -> Expr:
    """What `quantize` gives less its zero point, as a float. Like an integer, it is never -0.0."""
    return _saturated(intrinsics.round_even(x / scale), lowest, highest) + 0.0


@elementwise
def quantize(x: Expr, scale: Expr, zero_point: Expr, *, dtype: str) -> Expr:
    """Rounds halves to even, and saturates."""
    result = as_dtype(dtype)
    real = FLOAT64 if result.bits > 16 else FLOAT32  # one that holds the limits exactly
    steps = ir.cast(intrinsics.round_even(widen(x) / widen(scale)), real)
    shifted = steps if constant_value(zero_point) == 0 else steps + ir.cast(zero_point, real)
    return ir.cast(_saturated(shifted, result.lowest, result.highest), result)


@operator(Kind.HEAVY)
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes that span each row along the last axis, and each row's step and lowest value: real = low + byte * step.

    A row with a NaN or an infinity has no finite step.
    """
    low, high = (extreme(x, axes=-1, keepdims=True) for extreme in (reduce_min, reduce_max))
    step = compute(low.shape, lambda *i: ir.maximum((high[i] - low[i]) * (1 / 255), 2.0**-100), "step")
    inverse = compute(low.shape, lambda *i: 1 / step[i], "inverse")

    def code(*i: Expr) -> Expr:
        row = (*i[:-1], 0)
        return ir.cast(_saturated(intrinsics.round_even((x[i] - low[row]) * inverse[row]), 0, 255), "uint8")

    return compute(x.shape, code, "quantize_rows"), step, low


@elementwise
def steps_by_reciprocal(x: Expr, *, scale: float, lowest: int, highest: int, zero: int, dtype: str) -> Expr:
    """`whole_steps` plus `zero`, to the same bits, for a moderate scale and a device with a fused multiply-add.

    A product with the rounded reciprocal, corrected once by its remainder, is the rounded quotient (Markstein).
    """
    least, most = (float(np.float32(steps * scale)) for steps in (lowest, highest))
    reciprocal, x = float(np.float32(1) / np.float32(scale)), _saturated(x, least, most)
    quotient = x * reciprocal
    if reciprocal * scale != 1:
        quotient = intrinsics.multiply_add(intrinsics.multiply_add(quotient, -scale, x), reciprocal, quotient)
    shifted = quotient + ROUNDER
    return shifted - ROUNDER if dtype == FLOAT32 else ir.cast(intrinsics.reinterpret(shifted, INT32) + zero, dtype)


@elementwise_with(Properties(widens=always))
def dequantize(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """The result has the type of the scale."""
    return ir.cast(ir.cast(ir.cast(x, INT32) - ir.cast(zero_point, INT32), FLOAT32) * widen(scale), scale.dtype)


@operator(Kind.MOVEMENT, Properties(widens=always))
def spread_blocks(parameter: Tensor, *, axis: int, block: int, size: Dim) -> Tensor:
    """Each block's scale or zero point for all of its elements, of which the axis has `size`."""
    requires = Requirements()
    message = f"{format_shape(parameter.shape)} has too few blocks of {block} for {size} elements along axis {axis}"
    requires.that(block > 0, f"a block can't have {block} elements")
    requires.that(parameter.shape[axis] * block >= size, message)
    shape = replaced(parameter.shape, axis, size)
    return compute(shape, lambda *i: parameter[replaced(i, axis, i[axis] // block)], "spread_blocks", requires)


@elementwise
def _difference(x: Expr, zero_point: Expr) -> Expr:
    return ir.cast(x, INT32) - ir.cast(zero_point, INT32)


def _centered(x: Tensor, zero_point: Tensor) -> Tensor:
    if not (x.dtype.is_integer and zero_point.dtype.is_integer):
        raise Error(f"expected integers with an integer zero point, not {x.dtype} with {zero_point.dtype}")
    result = _difference(x, zero_point)
    if not same_shape(result.shape, x.shape):
        raise Error(f"zero points of shape {format_shape(zero_point.shape)} don't fit {format_shape(x.shape)}")
    return result


def _less_zero_points(x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> tuple[Tensor, Tensor]:
    return _centered(x, x_zero), _centered(w, w_zero)


@operator(Kind.HEAVY, Properties(contraction=lambda call: replace(describe_matmul(call), decode=_less_zero_points)))
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """(a - a_zero) @ (b - b_zero), exactly, in int32."""
    return matmul(*_less_zero_points(a, b, a_zero, b_zero))


@operator(
    Kind.HEAVY, replace(ON_IMAGES, contraction=lambda call: replace(describe_conv(call), decode=_less_zero_points))
)
def integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, *, window: Sequence[Slide], groups: int = 1
) -> Tensor:
    """The convolution of x - x_zero with w - w_zero, exactly, in int32. Padding stands for the real number zero."""
    return conv(*_less_zero_points(x, w, x_zero, w_zero), window=window, groups=groups)


@operator(Kind.HEAVY, replace(ON_IMAGES, contraction=describe_conv))
def bounded_conv(x: Tensor, w: Tensor, *, window: Sequence[Slide]) -> Tensor:
    """A 3 by 3 convolution of int16 in int32, with an even number of channels and constant weights.

    Whoever makes one vouches that |x| < 2⁸, |w| ≤ 2⁷ and |result| < 2²⁵. Winograd's method is then exact.
    """
    return conv(x, w, window=window, out_dtype=INT32)
