"""Synthetic ONNX models of any size, each of a form that makes a careless compiler quadratic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 16
_ACTIVATIONS = ("Relu", "Tanh", "Softsign", "Abs")


class Sketch:
    """A model with the one input "x", of shape (batch, width)."""

    def __init__(self, batch: int | str = "batch", width: int = WIDTH) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._input = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, width])
        self._constants: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self._constants)}"))
        return self._constants[-1].name

    def weights(self, *shape: int, gain: float = 1) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) * np.float32(gain / shape[0] ** 0.5))

    def dense(self, x: str, before: int, after: int, activation: str = "Tanh", gain: float = 1) -> str:
        product = self.node("MatMul", x, self.weights(before, after, gain=gain))
        return self.node(activation, self.node("Add", product, self.weights(after)))

    def model(self, *outputs: str) -> onnx.ModelProto:
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", [self._input], results, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def layers(count: int, batch: int | str = "batch", width: int = WIDTH) -> onnx.ModelProto:
    sketch, x = Sketch(batch, width), "x"
    for _ in range(count):
        x = sketch.dense(x, width, width)
    return sketch.model(x)


def varied(nodes: int, kernels: int = 200) -> onnx.ModelProto:
    """Residual blocks of two layers, whose inner widths differ so that they need `kernels` kernels in all."""
    sketch, x, block = Sketch(), "x", 0
    while len(sketch.nodes) < nodes:
        inner, activation = WIDTH + 1 + block % (kernels // 2), _ACTIVATIONS[block % len(_ACTIVATIONS)]
        # With larger weights, a thousand such blocks are chaotic, and no two engines agree.
        x = sketch.node("Add", x, sketch.dense(sketch.dense(x, WIDTH, inner, activation), inner, WIDTH, gain=0.05))
        block += 1
    return sketch.model(x)


def outputs(nodes: int) -> onnx.ModelProto:
    sketch = Sketch()
    return sketch.model(*(sketch.dense("x", WIDTH, WIDTH) for _ in range(nodes // 3)))


def joined(nodes: int) -> onnx.ModelProto:
    """Branches that are concatenated."""
    sketch = Sketch()
    return sketch.model(sketch.node("Concat", *(sketch.dense("x", WIDTH, WIDTH) for _ in range(nodes // 3)), axis=1))


def alive(nodes: int) -> onnx.ModelProto:
    """Skip connections as in a U-Net, so that half of all values are alive at once."""
    sketch, x, skips = Sketch(), "x", []
    for _ in range(nodes // 7):
        skips.append(x := sketch.dense(x, WIDTH, WIDTH))
    for skip in reversed(skips):
        x = sketch.node("Add", sketch.dense(x, WIDTH, WIDTH), skip)
    return sketch.model(x)


def summed(nodes: int) -> onnx.ModelProto:
    """Branches that one node adds up."""
    sketch = Sketch()
    return sketch.model(sketch.node("Sum", *(sketch.dense("x", WIDTH, WIDTH) for _ in range(nodes // 3))))


def elementwise(nodes: int) -> onnx.ModelProto:
    sketch, x = Sketch(), "x"
    for _ in range(nodes // 3):
        x = sketch.node("Abs", sketch.node("Sub", sketch.node("Max", x, sketch.weights(WIDTH)), "x"))
    return sketch.model(x)


def scalings(nodes: int) -> onnx.ModelProto:
    """Constant factors and offsets after one layer, all of which fold into it."""
    sketch = Sketch()
    x, factor = sketch.node("MatMul", "x", sketch.weights(WIDTH, WIDTH)), sketch.constant(np.float32(-1))
    for _ in range(nodes // 2):
        x = sketch.node("Add", sketch.node("Mul", x, factor), sketch.weights(WIDTH))
    return sketch.model(x)


def views(nodes: int) -> onnx.ModelProto:
    """Reshapes and transposes, and one layer at the end."""
    sketch, x = Sketch(), "x"
    cube, flat = sketch.constant([-1, 2, WIDTH // 2]), sketch.constant([-1, WIDTH])
    for _ in range(nodes // 3):
        x = sketch.node("Reshape", sketch.node("Transpose", sketch.node("Reshape", x, cube), perm=[0, 2, 1]), flat)
    return sketch.model(sketch.dense(x, WIDTH, WIDTH))


def shapes(nodes: int) -> onnx.ModelProto:
    """Each layer's shape is computed from that of the layer before it."""
    sketch, x = Sketch(), "x"
    shape, swap = sketch.node("Shape", "x"), sketch.constant([1, 0])
    for _ in range(nodes // 6):
        shape = sketch.node("Gather", sketch.node("Gather", shape, swap), swap)
        x = sketch.dense(sketch.node("Reshape", x, shape), WIDTH, WIDTH)
    return sketch.model(x)


def constants(nodes: int) -> onnx.ModelProto:
    """Each layer's weights are computed from those of the layer before it."""
    sketch, x, width = Sketch(width=80), "x", 80
    weights = sketch.weights(width, width)
    for _ in range(nodes // 3):
        weights = sketch.node("Neg", weights)
        x = sketch.node("Sigmoid", sketch.node("MatMul", x, weights))
    return sketch.model(x)


def deep(nodes: int) -> onnx.ModelProto:
    return layers(nodes // 3)


FORMS: dict[str, Callable[[int], onnx.ModelProto]] = {
    form.__name__: form
    for form in (deep, outputs, joined, alive, summed, elementwise, scalings, views, shapes, constants)
}
"""Each makes a model of about that many nodes, with few distinct kernels."""
