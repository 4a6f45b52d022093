"""Evaluates an ONNX model in float64, to tell which of two engines that disagree is nearer the truth."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

erf = np.vectorize(math.erf, otypes=[np.float64])


def windows(x: np.ndarray, size: Any, strides: Any, pads: Any, fill: float) -> np.ndarray:
    """From (batch, channel, height, width) to (batch, channel, row, column, window row, window column)."""
    top, left, bottom, right = pads or (0, 0, 0, 0)
    down, across = strides or (1, 1)
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=fill)
    return sliding_window_view(padded, tuple(size), axis=(2, 3))[:, :, ::down, ::across]


def require_plain_windows(auto_pad: str = "NOTSET", dilations: Any = None, **_: Any) -> None:
    if auto_pad != "NOTSET" or any(step != 1 for step in dilations or ()):
        raise NotImplementedError("the float64 reference has neither auto_pad nor dilations")


# These four replace onnx's own, which take minutes on a real model or round to float32.
class Conv(OpRun):
    def _run(self, x: Any, weight: Any, bias: Any = None, *, group: int, strides: Any, pads: Any, **rest: Any) -> Any:
        require_plain_windows(**rest)
        patches = windows(x, weight.shape[2:], strides, pads, 0)
        groups = zip(np.split(patches, group, axis=1), np.split(weight, group), strict=True)
        y = np.concatenate([np.tensordot(part, filters, ((1, 4, 5), (1, 2, 3))) for part, filters in groups], axis=3)
        return ((y if bias is None else y + bias).transpose(0, 3, 1, 2),)


class MaxPool(OpRun):
    def _run(self, x: Any, *, kernel_shape: Any, strides: Any, pads: Any, ceil_mode: int, **rest: Any) -> Any:
        require_plain_windows(**rest)
        pads = list(pads or (0, 0, 0, 0))
        if ceil_mode:
            for axis, stride in enumerate(strides or ()):
                pads[2 + axis] += -(x.shape[2 + axis] + pads[axis] + pads[2 + axis] - kernel_shape[axis]) % stride
        return (windows(x, kernel_shape, strides, pads, -np.inf).max(axis=(4, 5)),)


class Erf(OpRun):
    def _run(self, x: Any) -> Any:
        return (erf(x),)


class Gelu(OpRun):
    def _run(self, x: Any, approximate: str = "none") -> Any:
        if approximate == "tanh":
            return (x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),)
        return (x / 2 * (1 + erf(x / math.sqrt(2))),)


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        tensor.CopyFrom(numpy_helper.from_array(widen(numpy_helper.to_array(tensor)), tensor.name))


def float64_outputs(path: Path, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        widen_tensor(tensor)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                widen_tensor(attribute.t)
            elif node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(model, new_ops=[Conv, MaxPool, Erf, Gelu])
    return evaluator.run(None, {name: widen(array) for name, array in inputs.items()})
