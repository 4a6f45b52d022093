"""Finds the products by constant weights, and shows convolutions and dense layers in one form."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32
from tilewright.graph import Graph, Node, Value
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import producers, typical
from tilewright.graph.passes.matching import either_order
from tilewright.ir.shapes import is_empty, is_one, same_shape

_LEAST_DEPTH = 16
_MOST_DEPTH = int(INT32.highest) // (255 * 255)


@dataclass(frozen=True)
class Activation:
    """What layers read, and its axis of channels. Layers that read the same one share its codes."""

    value: Value
    axis: int

    def by_channel(self) -> Value:
        """With the channels first."""
        others = [axis for axis in range(self.value.ndim) if axis != self.axis]
        return ops.transpose(self.value, axes=[self.axis, *others])

    def along_channels(self, vector: Value) -> Value:
        return ops.along_axis(vector, self.axis, self.value.ndim)


@dataclass(frozen=True, eq=False)
class Layer:
    product: Node
    last: Node
    """The node that adds its bias, or else the product."""
    bias: Value | None

    @property
    def name(self) -> str:
        return next(iter(self.product.origin), self.product.op.name)

    @property
    def is_dense(self) -> bool:
        return self.product.op is ops.matmul

    @property
    def activation(self) -> Activation:
        x = self.product.operands[0]
        return Activation(x, x.ndim - 1 if self.is_dense else 1)

    def weights(self) -> np.ndarray:
        """By group, output, input and tap."""
        array = constant_array(self.product.operands[1])
        if self.is_dense:
            return array.reshape(array.shape[-2:]).T[None, :, :, None]
        groups = self.product.attrs.get("groups", 1)
        return array.reshape(groups, len(array) // groups, array.shape[1], -1)

    def as_operand(self, weights: np.ndarray) -> np.ndarray:
        """The reverse of `weights`."""
        shape = tuple(map(typical, self.product.operands[1].shape))
        return np.ascontiguousarray(weights[0, :, :, 0].T if self.is_dense else weights).reshape(shape)

    def multiplications(self, rows: float) -> float:
        """When each channel of its activation has so many elements."""
        strides = math.prod(slide.stride for slide in self.product.attrs.get("window", ()))
        return rows / strides * math.prod(map(typical, self.product.operands[1].shape))

    def obstacle(self) -> str | None:
        """Why it can't be quantised, or gains nothing."""
        x, weights = self.product.operands[:2]
        if self.product.op not in (ops.matmul, ops.conv):
            return f"{self.product.op.name} has no quantised form"
        if not x.dtype is weights.dtype is self.product.output.dtype is FLOAT32:
            return "it is not float32"
        if any(node.op is ops.dequantize for node in producers([weights])):
            return "its weights are quantised already"
        if self.is_dense and not all(map(is_one, weights.shape[:-2])):
            return "it has a batch of weights"
        if is_empty(weights.shape) or is_empty(x.shape):
            return "it is empty"
        array = self.weights()
        groups, _, inputs, taps = array.shape
        if groups > 1 and inputs == 1:
            return "it is depthwise"
        if inputs * taps < _LEAST_DEPTH:
            return "its sums are too short to gain"
        if inputs * taps > _MOST_DEPTH:
            return "its sums could overflow"
        return None if np.isfinite(array).all() else "its weights are not finite"


def find_layers(graph: Graph) -> list[Layer]:
    return [_with_bias(graph, node) for node in graph.nodes if is_layer(node)]


def is_layer(node: Node) -> bool:
    return bool(node.op.properties.contraction) and node.operands[1].is_constant and node.output.dtype.is_float


def _with_bias(graph: Graph, product: Node) -> Layer:
    y, users = product.output, graph.users.get(product.output, [])
    if graph.use_count(y) == len(users) == 1 and users[0].op is ops.add and same_shape(users[0].output.shape, y.shape):
        for x, other in either_order(users[0]):
            if x is y and other.is_constant:
                return Layer(product, users[0], other)
    return Layer(product, product, None)
