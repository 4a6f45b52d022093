"""Folds a constant factor for each channel, such as a batch norm's, into the weights that come before it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilewright import ops
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Graph, Node, Value, name_nodes
from tilewright.graph.passes.compact import embedding_tables, narrow_form, tied_table
from tilewright.graph.passes.matching import New, either_order
from tilewright.ir.shapes import is_one, same_shape
from tilewright.ops.rules import normal_axis

_LARGEST_FACTOR = 2.0**40


@dataclass(frozen=True)
class _Layer:
    """A convolution or a product, as it will be with these weights, and what is added to its result."""

    linear: Node
    product: Value
    weights: Value
    bias: Value | None = None
    is_scaled: bool = False
    """Whether a factor came after the bias. Two shifts in a row stay apart, as one may be there to round."""


def fold_scales(graph: Graph) -> Graph:
    layers: dict[Value, _Layer] = {}
    tables = embedding_tables(graph)

    def rule(node: Node, new: New) -> Value | None:
        y = node.output
        # Narrower weights would lose precision, and could overflow.
        if not y.dtype.is_float or y.dtype.bits < 32:
            return None
        if node.op.properties.channels and node.operands[1].is_constant and node.operands[1].dtype is y.dtype:
            layers[y] = _Layer(node, y, node.operands[1])
        for x, other in either_order(node) if node.op in (ops.multiply, ops.add) else ():
            if x in layers and other.is_constant and graph.use_count(x) == 1 and same_shape(x.shape, y.shape):
                return (shift if node.op is ops.add else scale)(node, layers[x], other, new)
        return None

    def shift(node: Node, layer: _Layer, offset: Value, new: New) -> Value | None:
        may_round = not layer.is_scaled or any(map(_is_shift, graph.users.get(node.output, ())))
        if layer.bias is not None and may_round:
            return None
        bias = offset if layer.bias is None else ops.add(layer.bias, offset)
        layers[node.output] = replace(layer, bias=bias, is_scaled=False)
        return layer.bias and ops.add(new(layer.product), bias)

    def scale(node: Node, layer: _Layer, factor: Value, new: New) -> Value | None:
        linear, weights = layer.linear, _scaled_weights(layer, factor)
        if weights is None or _would_take_more_memory(linear, tables):
            return None
        product = linear.op(new(linear.operands[0]), weights, **linear.attrs)
        earlier = layer.product.node or linear
        name_nodes([product], earlier.origin + node.origin)
        if earlier is not linear:
            earlier.origin = ()  # It is replaced, and a long chain must not keep all its lists of names.
        bias = layer.bias and ops.multiply(layer.bias, factor)
        layers[node.output] = _Layer(linear, product, weights, bias, is_scaled=True)
        return product if bias is None else ops.add(product, bias)

    return graph.rewrite(rule)


def _would_take_more_memory(linear: Node, tables: list[Value]) -> bool:
    """Whether the weights can stay in 16 bits, or be shared with an embedding, as long as they are not scaled."""
    return linear.op is ops.matmul and bool(narrow_form(linear.operands[1]) or tied_table(linear, tables))


def _is_shift(node: Node) -> bool:
    return node.op in (ops.add, ops.subtract) and any(x.is_constant for x in node.operands)


def _is_moderate(factors: np.ndarray) -> bool:
    """Whether weights can take them without leaving their range."""
    sizes = np.abs(factors)
    return bool(np.all((sizes <= _LARGEST_FACTOR) & (sizes >= 1 / _LARGEST_FACTOR)))


def _scaled_weights(layer: _Layer, factor: Value) -> Value | None:
    channels, weights, rank = layer.linear.op.properties.channels, layer.weights, layer.product.ndim
    assert channels is not None
    channel_axis = normal_axis(channels.of_result, rank)
    varies = [axis for axis, size in enumerate(factor.shape, start=rank - factor.ndim) if not is_one(size)]
    if set(varies) - {channel_axis} or factor.is_late or not _is_moderate(constant_array(factor)):
        return None
    return ops.multiply(weights, ops.along_axis(factor, channels.of_weights, weights.ndim))
