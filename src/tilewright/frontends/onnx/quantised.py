"""Converters for quantised models, with the operators that ONNX Runtime's quantiser adds in its own domain.

A QLinear operator is its float one between conversions. The graph's passes then find the integer products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.dtype import FLOAT32, FLOAT64, UINT8, DType, Minifloat, SmallInteger
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.layers import convolution_window
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts
from tilewright.frontends.onnx.rounding import converted
from tilewright.graph import Value, constant
from tilewright.graph.measuring import stretched
from tilewright.ir.shapes import is_one
from tilewright.ops.gguf import BLOCK_FORMATS, dequantize_blocks
from tilewright.ops.quantization import spread_blocks
from tilewright.ops.rules import normal_axis

_MICROSOFT = "com.microsoft."


def _spread(parameter: Value | None, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast over `x`. One that is left out is zero."""
    if parameter is None:
        return constant(0, x.dtype)
    if all(map(is_one, parameter.shape)):
        return ops.reshape(parameter, shape=())
    if block:
        axis = normal_axis(axis, x.ndim)
        return spread_blocks(parameter, axis=normal_axis(axis, parameter.ndim), block=block, size=x.shape[axis])
    return ops.along_axis(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _uncoded(x: Value) -> Value:
    """The same numbers in a type that has arithmetic."""
    if x.dtype.coding is None:
        return x
    return ops.cast(x, dtype="int8" if isinstance(x.dtype.coding, SmallInteger) else FLOAT32)


def dequantised(x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    """The result has the type of the scale."""
    if not (x.dtype.is_integer or x.dtype.coding):
        raise Error(f"it can't dequantise {x.dtype}")
    x = _uncoded(x)
    scale, offset = _spread(scale, x, axis, block), _spread(zero and _uncoded(zero), x, axis, block)
    if x.dtype.is_integer and offset.dtype.is_integer:
        return ops.dequantize(x, scale, offset)
    steps = ops.cast(x, dtype=FLOAT32)
    steps = steps if zero is None else ops.subtract(steps, offset)
    return ops.cast(ops.multiply(steps, scale), dtype=scale.dtype)


def _real_along(parts: Sequence[Any], axis: int) -> Value:
    x, scale, zero = parts
    return dequantised(x, scale, zero, axis)


def _quantised(x: Value, scale: Value, zero: Value, axis: int = 1, block: int = 0, *, saturate: bool = True) -> Value:
    """The result has the type of the zero point."""
    dtype = zero.dtype
    if not (dtype.is_integer or isinstance(dtype.coding, SmallInteger | Minifloat)):
        raise Error(f"it can't quantise to {dtype}")
    scale, zero = _spread(scale, x, axis, block), _spread(_uncoded(zero), x, axis, block)
    if zero.dtype.is_float:
        # Subtracting a zero, unlike adding one, leaves -0 as it is.
        return ops.encode(ops.subtract(ops.divide(x, scale), ops.subtract(0, zero)), dtype=dtype, saturate=saturate)
    whole = ops.quantize(x, scale, zero, dtype=zero.dtype)
    return ops.cast(ops.clip(whole, dtype.lowest, dtype.highest), dtype=dtype) if dtype.coding else whole


def _type_attribute(node: OnnxNode, name: str, default: DType) -> DType:
    code = node.attr(name, 0)
    return element_type(code, f"its attribute {name!r}") if code else default


@converts("QuantizeLinear", _MICROSOFT + "QuantizeLinear")
def _quantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = _type_attribute(node, "output_dtype", zero.dtype if zero else UINT8)
    if zero and zero.dtype is not dtype:
        raise Error(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    precision = _type_attribute(node, "precision", scale.dtype)
    if not precision.is_float:  # one that holds the scale exactly
        precision = FLOAT32 if precision.coding else FLOAT64
    axis, block = node.attr("axis", 1), node.attr("block_size", 0)
    x, scale = converted(x, precision), converted(scale, precision)
    if precision is not FLOAT32:
        x, scale = ops.divide(x, _spread(scale, x, axis, block)), constant(1, precision)
    return _quantised(x, scale, zero or constant(0, dtype), axis, block, saturate=bool(node.attr("saturate", 1)))


@converts("DequantizeLinear", _MICROSOFT + "DequantizeLinear")
def _dequantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = _type_attribute(node, "output_dtype", scale.dtype)
    if not dtype.is_float:
        raise Error(f"it can't dequantise to {dtype}; it needs an output_dtype of 16 or 32 bits")
    scale = scale if scale.dtype is dtype else converted(scale, FLOAT32)
    return converted(dequantised(x, scale, zero, node.attr("axis", 1), node.attr("block_size", 0)), dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Value) -> list[Value]:
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = ops.where(ops.equal(low, high), 1, ops.divide(ops.subtract(high, low), 255))
    zero = ops.quantize(ops.negative(low), scale, constant(0, "uint8"), dtype="uint8")
    return [ops.quantize(x, scale, zero, dtype="uint8"), scale, zero]


@converts("ConvInteger")
def _conv_integer(
    node: OnnxNode, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    zeros = _spread(x_zero, x, 1), _spread(w_zero, w, 0)
    return ops.integer_conv(x, w, *zeros, window=convolution_window(node, x, w), groups=node.attr("group", 1))


@converts("MatMulInteger")
def _matmul_integer(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a, b = stretched([a, b], kept=2)
    zeros = _spread(a_zero, a, -2), _spread(b_zero, b, -1)
    return ops.dot(a, b, lambda left, right: ops.integer_matmul(left, right, *zeros))


def _real_bias(bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    return bias and dequantised(bias, ops.multiply(x_scale, w_scale), None, -1)


@converts("QLinearConv")
def _qlinear_conv(node: OnnxNode, *inputs: Any) -> Value:
    bias = _real_bias(inputs[8] if len(inputs) > 8 else None, inputs[1], inputs[4])
    return _quantised(
        CONVERTERS["Conv"](node, dequantised(*inputs[:3]), _real_along(inputs[3:6], 0), bias), *inputs[6:8]
    )


@converts("QLinearMatMul")
def _qlinear_matmul(node: OnnxNode, *inputs: Any) -> Value:
    wide = [ops.cast(x, dtype="float32") if x.dtype.is_float else x for x in inputs]
    wide[0], wide[3] = stretched([wide[0], wide[3]], kept=2)
    return _quantised(ops.dot(_real_along(wide[:3], -2), _real_along(wide[3:6], -1)), *wide[6:8])


@converts(_MICROSOFT + "QGemm")
def _qgemm(node: OnnxNode, *given: Any) -> Value:
    inputs: list[Any] = [*given, *[None] * (9 - len(given))]
    a, b = dequantised(*inputs[:3]), _real_along(inputs[3:6], 0 if node.attr("transB", 0) else 1)
    bias = _real_bias(inputs[6], ops.multiply(inputs[1], node.attr("alpha", 1.0)), inputs[4])
    result = CONVERTERS["Gemm"](node, a, b, bias)
    return result if inputs[7] is None else _quantised(result, inputs[7], inputs[8] or constant(0, inputs[0].dtype))


def _between_conversions(op_type: str, operands: int, node: OnnxNode, *given: Any) -> Value:
    """Each operand comes with its scale and zero point, and then come the result's."""
    if node.attr("channels_last", 0):
        raise Error("channels_last is not supported")
    node.op_type, node.opset = op_type, node.attr("opset", node.opset)
    inputs: list[Any] = [*given, None]
    result = CONVERTERS[op_type](node, *stretched([dequantised(*inputs[3 * n : 3 * n + 3]) for n in range(operands)]))
    return _quantised(result, inputs[3 * operands], inputs[3 * operands + 1] or constant(0, inputs[0].dtype))


for _name in ("Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _operands = 2 if _name in ("Add", "Mul") else 1
    CONVERTERS[f"{_MICROSOFT}QLinear{_name}"] = functools.partial(_between_conversions, _name, _operands)


@converts(_MICROSOFT + "QLinearConcat")
def _qlinear_concat(node: OnnxNode, scale: Value, zero: Value, *inputs: Any) -> Value:
    parts = [dequantised(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    return ops.concatenate(*(_quantised(part, scale, zero) for part in parts), axis=node.attr("axis"))


@converts("DequantizePacked")
def _dequantize_packed(node: OnnxNode, x: Value) -> Value:
    names = {f"gguf:{name}": name for name in BLOCK_FORMATS}
    given, shape, dtype = node.attr("format"), node.attr("shape"), _type_attribute(node, "output_dtype", FLOAT32)
    if given not in names:
        raise Error(f"the format {given!r} is not supported; use one of {', '.join(names)}")
    form = BLOCK_FORMATS[names[given]]
    if x.dtype is not UINT8 or not dtype.is_float:
        raise Error(f"it turns uint8 into floats, not {x.dtype} into {dtype}")
    if min(shape) < 0 or shape[-1] % form.elements:
        raise Error(f"the shape {shape} doesn't have rows of whole blocks of {form.elements}")
    blocks = ops.reshape(x, shape=(math.prod(shape) // form.elements, form.nbytes))
    return converted(ops.reshape(dequantize_blocks(blocks, name=names[given]), shape=shape), dtype)
