"""Converters for quantised models, with the operators that ONNX Runtime's quantiser adds in its own domain.

A QLinear operator is its float one between conversions. The graph's passes then find the integer products.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.layers import convolution_window
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts
from tilewright.frontends.onnx.reader import element_type
from tilewright.graph import Value, constant
from tilewright.ir.shapes import is_one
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
        return ops.slice_axis(ops.repeat(parameter, block, axis), axis, 0, x.shape[axis])
    return ops.along_axis(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _real(x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    if not x.dtype.is_integer:
        raise Error(f"it can't dequantise {x.dtype}")
    return ops.dequantize(x, _spread(scale, x, axis, block), _spread(zero, x, axis, block))


def _real_along(parts: Sequence[Any], axis: int) -> Value:
    x, scale, zero = parts
    return _real(x, scale, zero, axis)


def _integer(x: Value, scale: Value, zero: Value, axis: int = 1, block: int = 0) -> Value:
    if not zero.dtype.is_integer:
        raise Error(f"it can't quantise to {zero.dtype}")
    real = x if x.dtype.is_float else ops.cast(x, dtype=scale.dtype)
    return ops.quantize(real, _spread(scale, x, axis, block), _spread(zero, x, axis, block), dtype=zero.dtype)


@converts("QuantizeLinear", _MICROSOFT + "QuantizeLinear")
def _quantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    node.ignore("saturate")  # it concerns 8-bit floats
    code = node.attr("output_dtype", 0)
    zero = zero or constant(0, element_type(code, "its result") if code else "uint8")
    return _integer(x, scale, zero, node.attr("axis", 1), node.attr("block_size", 0))


@converts("DequantizeLinear", _MICROSOFT + "DequantizeLinear")
def _dequantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    real, code = _real(x, scale, zero, node.attr("axis", 1), node.attr("block_size", 0)), node.attr("output_dtype", 0)
    return ops.cast(real, dtype=element_type(code, "its result")) if code else real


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
    zeros = _spread(a_zero, a, -2), _spread(b_zero, b, -1)
    return ops.dot(a, b, lambda left, right: ops.integer_matmul(left, right, *zeros))


def _real_bias(bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    return bias and _real(bias, ops.multiply(x_scale, w_scale), None, -1)


@converts("QLinearConv")
def _qlinear_conv(node: OnnxNode, *inputs: Any) -> Value:
    bias = _real_bias(inputs[8] if len(inputs) > 8 else None, inputs[1], inputs[4])
    return _integer(CONVERTERS["Conv"](node, _real(*inputs[:3]), _real_along(inputs[3:6], 0), bias), *inputs[6:8])


@converts("QLinearMatMul")
def _qlinear_matmul(node: OnnxNode, *inputs: Any) -> Value:
    wide = [ops.cast(x, dtype="float32") if x.dtype.is_float else x for x in inputs]
    return _integer(ops.dot(_real_along(wide[:3], -2), _real_along(wide[3:6], -1)), *wide[6:8])


@converts(_MICROSOFT + "QGemm")
def _qgemm(node: OnnxNode, *given: Any) -> Value:
    inputs: list[Any] = [*given, *[None] * (9 - len(given))]
    a, b = _real(*inputs[:3]), _real_along(inputs[3:6], 0 if node.attr("transB", 0) else 1)
    bias = _real_bias(inputs[6], ops.multiply(inputs[1], node.attr("alpha", 1.0)), inputs[4])
    result = CONVERTERS["Gemm"](node, a, b, bias)
    return result if inputs[7] is None else _integer(result, inputs[7], inputs[8] or constant(0, inputs[0].dtype))


def _between_conversions(op_type: str, operands: int, node: OnnxNode, *given: Any) -> Value:
    """Each operand comes with its scale and zero point, and then come the result's."""
    if node.attr("channels_last", 0):
        raise Error("channels_last is not supported")
    node.op_type, node.opset = op_type, node.attr("opset", node.opset)
    inputs: list[Any] = [*given, None]
    result = CONVERTERS[op_type](node, *(_real(*inputs[3 * n : 3 * n + 3]) for n in range(operands)))
    return _integer(result, inputs[3 * operands], inputs[3 * operands + 1] or constant(0, inputs[0].dtype))


for _name in ("Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _operands = 2 if _name in ("Add", "Mul") else 1
    CONVERTERS[f"{_MICROSOFT}QLinear{_name}"] = functools.partial(_between_conversions, _name, _operands)


@converts(_MICROSOFT + "QLinearConcat")
def _qlinear_concat(node: OnnxNode, scale: Value, zero: Value, *inputs: Any) -> Value:
    parts = [_real(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    return ops.concatenate(*(_integer(part, scale, zero) for part in parts), axis=node.attr("axis"))
