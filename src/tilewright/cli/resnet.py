"""The demo's ResNet-18, with seeded weights.

Each layer is written twice: as an ONNX node, and in float64 NumPy. The second owes nothing to the compiler, so it is
the reference, and it also gives each batch norm the statistics of its real input. Without those the signal would die
out, and a constant would pass the check.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

CLASSES = 1000
EPSILON = 2.0**-16  # Exact in float32, as ONNX stores it.


@dataclass(frozen=True)
class Value:
    name: str
    array: np.ndarray


@dataclass(frozen=True)
class Example:
    model: onnx.ModelProto
    image: np.ndarray
    expected: np.ndarray


def windows(x: np.ndarray, size: int, stride: int, fill: float) -> np.ndarray:
    """Axes: batch, channel, row, column, row in the window, column in the window."""
    margin = (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), (0, 0), margin, margin), constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]  # type: ignore[call-overload]


def window_attributes(size: int, stride: int) -> dict[str, list[int]]:
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}


class Network:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def weight(self, array: np.ndarray) -> Value:
        name, rounded = f"weight{len(self.weights)}", array.astype(np.float32)
        self.weights.append(numpy_helper.from_array(rounded, name))
        return Value(name, rounded.astype(np.float64))

    def node(self, operator: str, inputs: list[Value], result: np.ndarray, **attributes: Any) -> Value:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [value.name for value in inputs], [name], name, **attributes))
        return Value(name, result)

    def conv(self, x: Value, channels: int, size: int, stride: int) -> Value:
        depth = x.array.shape[1]
        filters = self.weight(self.random.normal(0, 1 / (size * depth**0.5), (channels, depth, size, size)))
        sums = np.tensordot(windows(x.array, size, stride, 0), filters.array, ((1, 4, 5), (1, 2, 3)))
        return self.node("Conv", [x, filters], sums.transpose(0, 3, 1, 2), **window_attributes(size, stride))

    def batch_norm(self, x: Value) -> Value:
        channels = x.array.shape[1]
        parameters = [
            self.weight(self.random.uniform(0.4, 0.8, (channels,))),
            self.weight(self.random.uniform(0, 0.5, (channels,))),
            self.weight(x.array.mean(axis=(0, 2, 3))),
            self.weight(x.array.var(axis=(0, 2, 3))),
        ]
        scale, bias, mean, variance = (parameter.array.reshape(-1, 1, 1) for parameter in parameters)
        result = (x.array - mean) / np.sqrt(variance + EPSILON) * scale + bias
        return self.node("BatchNormalization", [x, *parameters], result, epsilon=EPSILON)

    def relu(self, x: Value) -> Value:
        return self.node("Relu", [x], np.maximum(x.array, 0))

    def max_pool(self, x: Value) -> Value:
        return self.node("MaxPool", [x], windows(x.array, 3, 2, -np.inf).max(axis=(4, 5)), **window_attributes(3, 2))

    def residual_block(self, x: Value, channels: int, stride: int) -> Value:
        y = self.relu(self.batch_norm(self.conv(x, channels, 3, stride)))
        y = self.batch_norm(self.conv(y, channels, 3, 1))
        shortcut = x if stride == 1 else self.batch_norm(self.conv(x, channels, 1, stride))
        return self.relu(self.node("Add", [y, shortcut], y.array + shortcut.array))

    def classifier(self, x: Value) -> Value:
        x = self.node("GlobalAveragePool", [x], x.array.mean(axis=(2, 3), keepdims=True))
        x = self.node("Flatten", [x], x.array[:, :, 0, 0])
        features = x.array.shape[1]
        matrix = self.weight(self.random.normal(0, features**-0.5, (CLASSES, features)))
        bias = self.weight(self.random.normal(0, 0.1, CLASSES))
        return self.node("Gemm", [x, matrix, bias], x.array @ matrix.array.T + bias.array, transB=1)


def random_images(random: np.random.Generator, count: int) -> np.ndarray:
    """Noise at several scales: unlike white noise, such images still differ after global pooling."""
    layers = [
        np.kron(random.normal(0, random.random((count, 1, 1, 1)), (count, 3, side, side)), np.ones((224 // side,) * 2))
        for side in (1, 7, 28, 224)
    ]
    return np.sum(layers, axis=0).astype(np.float32)


def resnet18() -> Example:
    random = np.random.default_rng(0)
    network = Network(random)
    # Statistics of the checked image alone would normalise away all that sets it apart.
    images = random_images(random, 2)

    x = Value("image", images.astype(np.float64))
    x = network.max_pool(network.relu(network.batch_norm(network.conv(x, 64, 7, 2))))
    for channels, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        x = network.residual_block(x, channels, stride)
        x = network.residual_block(x, channels, 1)
    x = network.classifier(x)

    inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, *images.shape[1:]))]
    outputs = [helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, (1, CLASSES))]
    graph = helper.make_graph(network.nodes, "resnet18", inputs, outputs, network.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return Example(model, images[:1], x.array[:1])
