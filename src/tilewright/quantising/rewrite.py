"""Writes quantised layers into a graph. Integer ones are products of dequantised operands, as in a QDQ model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT16, FLOAT32, UINT8, as_dtype
from tilewright.graph import Graph, Node, Value, constant
from tilewright.graph.nodes import name_nodes
from tilewright.graph.passes.matching import New
from tilewright.ops.quantization import to_float8_on_nvidia
from tilewright.quantising.layers import Activation, Layer
from tilewright.quantising.scales import HIGHEST_FLOAT8, HIGHEST_WEIGHT, Encoding

_FLOAT8 = "float8_e4m3fn"


@dataclass(frozen=True, eq=False)
class Rounded:
    """A layer's weights as codes, with a scale and a correction of the bias for each output."""

    encoding: Encoding
    codes: np.ndarray
    scales: np.ndarray
    correction: np.ndarray


def round_weights(layer: Layer, encoding: Encoding, mean: np.ndarray) -> Rounded:
    """The correction keeps each output's mean, given that of each channel of the activation."""
    weights = layer.weights()
    steps, centres, mean = (x.reshape(len(weights), -1) for x in (encoding.steps, encoding.centres, mean))
    scaled = weights * steps[:, None, :, None].astype(np.float32)
    is_float = encoding.precision == "float8"
    scales = np.abs(scaled).max(axis=(2, 3)) / np.float32(HIGHEST_FLOAT8 if is_float else HIGHEST_WEIGHT)
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    scaled /= scales[:, :, None, None]
    codes = scaled.astype(as_dtype(_FLOAT8).numpy) if is_float else np.rint(scaled).astype(np.int8)
    exact = np.einsum("goct,gc->go", weights, mean)
    rounded = np.einsum("goct,gc->go", codes.astype(np.float32), (mean - centres) / steps) * scales
    return Rounded(encoding, layer.as_operand(codes), scales.reshape(-1), (exact - rounded).reshape(-1))


def with_quantised(
    graph: Graph, chosen: Mapping[Layer, Rounded], switches: Mapping[Layer, Value] = {}, *, on_nvidia: bool = False
) -> Graph:
    """A layer that has a switch is computed both ways, and gives its quantised result if that is on.

    Factors in float8 are widened for their product, unless all of the graph runs `on_nvidia`.
    """
    ends = {layer.last: layer for layer in chosen}
    encodings = {layer.activation: rounded.encoding for layer, rounded in chosen.items()}

    @functools.cache
    def encoded(activation: Activation, x: Value) -> tuple[Value, ...]:
        return _encode(x, activation, encodings[activation], on_nvidia)

    def rule(node: Node, new: New) -> Value | None:
        if (layer := ends.get(node)) is None:
            return None
        result = _apply(layer, chosen[layer], *encoded(layer.activation, new(layer.activation.value)))
        if layer not in switches:
            return result
        return ops.where(switches[layer], result, node.op(*map(new, node.operands), **node.attrs))

    return graph.rewrite(rule)


def _encode(x: Value, activation: Activation, encoding: Encoding, on_nvidia: bool) -> tuple[Value, ...]:
    """The left factor of the products. If it is scaled by row, also each row's step and lowest value."""
    if encoding.centres.any():
        x = ops.subtract(x, activation.along_channels(constant(encoding.centres, FLOAT32)))
    # Layers whose scales are vectors share their kernels, whereas a number would be compiled in.
    x = ops.multiply(x, activation.along_channels(constant(1 / encoding.steps, FLOAT32)))
    if encoding.precision == "float8" and on_nvidia:
        return (to_float8_on_nvidia(x),)
    if encoding.precision == "float8":  # float16 holds each code exactly
        return (ops.cast(ops.encode(x, dtype=_FLOAT8, saturate=True), dtype=FLOAT16),)
    one, zero_point = constant(1, FLOAT32), constant(encoding.zero_point, UINT8)
    codes, *of_rows = ops.quantize_rows(x) if encoding.by_row else [ops.quantize(x, one, zero_point, dtype=UINT8)]
    return ops.dequantize(codes, one, zero_point), *of_rows


def _apply(layer: Layer, rounded: Rounded, x: Value, step: Value | None = None, low: Value | None = None) -> Value:
    node, codes, scales = layer.product, constant(rounded.codes), constant(rounded.scales)
    channels = node.op.properties.channels
    assert channels is not None

    def by_output(vector: Value) -> Value:
        return ops.along_axis(vector, channels.of_result, node.output.ndim)

    attrs = {name: value for name, value in node.attrs.items() if name != "out_dtype"}
    if rounded.encoding.precision == "float8":
        y = ops.multiply(node.op(x, ops.cast(codes, dtype=x.dtype), **attrs, out_dtype=FLOAT32), by_output(scales))
    else:
        weights = ops.dequantize(codes, ops.along_axis(scales, channels.of_weights, codes.ndim), constant(0, "int8"))
        y = node.op(x, weights, **attrs)
    if step is not None and low is not None:
        sums = rounded.codes.sum(axis=-2, dtype=np.int32).reshape(-1) * rounded.scales
        y = ops.add(ops.multiply(y, step), ops.multiply(low, by_output(constant(sums, FLOAT32))))
    name_nodes([y], node.origin, node.kind)
    correction = by_output(constant(rounded.correction, FLOAT32))
    return ops.add(y, correction if layer.bias is None else ops.add(layer.bias, correction))
