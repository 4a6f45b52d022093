"""Functions of one quantized tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.graph import Value, constant
from tvm.relay._operator import define, get, operator
from tvm.relay.qnn._rescale import rescale, times
from tvm.topi._adapt import as_type

__all__ = ["abs", "erf", "exp", "hardswish", "leaky_relu", "log", "rsqrt", "sigmoid", "softmax", "sqrt", "tanh"]


def _through_reals(name: str, function: Callable[[Value], Value]) -> Callable[..., Any]:
    def definition(x: Value, scale: Value, zero_point: Value, output_scale: Value, output_zero_point: Value) -> Any:
        """As in TVM, where the function has no value the result is the largest integer."""
        real = function(get("qnn.dequantize").own_definition(x, scale, zero_point))
        real = ops.where(ops.isnan(real), constant(math.inf, real.dtype), real)
        return get("qnn.quantize").own_definition(real, output_scale, output_zero_point, -1, x.dtype)

    return define(f"qnn.{name}", definition)


erf, exp, log, rsqrt, sigmoid, sqrt, tanh = (
    _through_reals(name, getattr(ops, name)) for name in ("erf", "exp", "log", "rsqrt", "sigmoid", "sqrt", "tanh")
)
abs = _through_reals("abs", ops.absolute)
hardswish = _through_reals("hardswish", lambda x: ops.divide(ops.multiply(x, ops.clip(ops.add(x, 3), 0, 6)), 6))


@operator("qnn", inputs="x input_scale input_zero_point output_scale output_zero_point")
def leaky_relu(
    x: Value, alpha: float, input_scale: Value, input_zero_point: Value, output_scale: Value, output_zero_point: Value
) -> Any:
    """In the result's steps, a negative number is a mixture of itself and the zero point, each part rounded."""
    steps = rescale(x, input_scale, input_zero_point, output_scale, output_zero_point, dtype="int32")
    mixed = ops.add(times(steps, alpha), times(output_zero_point, 1 - alpha))
    result = ops.where(ops.less(as_type(x, "int32"), input_zero_point), mixed, steps)
    return as_type(ops.clip(result, x.dtype.lowest, x.dtype.highest), x.dtype)


@operator("qnn")
def softmax(
    x: Value, scale: Value, zero_point: Value, output_scale: Value, output_zero_point: Value, axis: int = -1
) -> Any:
    """In integers alone, by the shifts of I-ViT (Li and Gu, 2023), so that results are within a few steps of exact."""
    steps, one = as_type(x, "int64"), as_type(ops.round_away(ops.divide(1, scale)), "int64")
    below = ops.subtract(steps, ops.reduce_max(steps, axes=axis, keepdims=True))
    binary = ops.subtract(ops.add(below, ops.right_shift(below, 1)), ops.right_shift(below, 4))  # times log2(e)
    halvings = ops.minimum(ops.floor_divide(ops.negative(binary), one), 20)
    fraction = ops.add(ops.right_shift(ops.add(binary, ops.multiply(halvings, one)), 1), one)
    most = ops.reduce_max(halvings, axes=axis, keepdims=True)
    powers = ops.left_shift(fraction, ops.subtract(most, halvings))
    share = ops.floor_divide(constant(1 << 30, "int64"), ops.reduce_sum(powers, axes=axis, keepdims=True))
    in_128ths = as_type(ops.right_shift(ops.multiply(share, powers), 23), "int32")
    unit, zero = constant(1 / 128, "float32"), constant(0, "int32")
    return rescale(in_128ths, unit, zero, output_scale, output_zero_point, dtype=x.dtype)
