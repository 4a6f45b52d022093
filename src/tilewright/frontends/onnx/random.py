"""Converters for operators that draw random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32, DType
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.graph import Value, constant
from tilewright.graph.constants import scalar_value
from tilewright.graph.effects import RandomKey, checked
from tilewright.ir import Dim
from tilewright.ops.rules import accumulator


def _key(node: OnnxNode) -> RandomKey:
    seed = node.attr("seed", None)
    # Dropout's is an integer, and all others are floats.
    return RandomKey(int(np.float32(seed).view(np.uint32)) if isinstance(seed, float) else seed)


def _draw(node: OnnxNode, op: ops.Operator, shape: Sequence[Dim], dtype: DType, **attrs: Any) -> Value:
    return op(_key(node), shape=tuple(shape), dtype=dtype, **attrs)


def _result_type(node: OnnxNode, default: DType) -> DType:
    code = node.attr("dtype", None)
    return default if code is None else element_type(code, "its result")


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: OnnxNode, like: Value | None = None) -> Value:
    shape, dtype = like.shape if like else node.attr("shape"), _result_type(node, like.dtype if like else FLOAT32)
    if "Normal" in node.op_type:
        return _draw(node, ops.random_normal, shape, dtype, mean=node.attr("mean", 0.0), scale=node.attr("scale", 1.0))
    return _draw(node, ops.random_uniform, shape, dtype, low=node.attr("low", 0.0), high=node.attr("high", 1.0))


@converts("Bernoulli")
def _bernoulli(node: OnnxNode, chances: Value) -> Value:
    draws = _draw(node, ops.random_uniform, chances.shape, accumulator(chances.dtype))
    return ops.cast(ops.less(draws, ops.cast(chances, dtype=draws.dtype)), dtype=_result_type(node, chances.dtype))


@converts("Multinomial")
def _multinomial(node: OnnxNode, logits: Value) -> Value:
    if logits.ndim != 2:
        raise Error(f"its input must have two axes, not {logits.ndim}")
    # As in ONNX Runtime, a class whose logit isn't finite is never drawn. Large logits would swallow the noise.
    finite = ops.where(ops.isfinite(logits), ops.cast(logits, dtype=accumulator(logits.dtype)), -math.inf)
    shifted = ops.subtract(finite, ops.reduce_max(finite, axes=-1, keepdims=True))
    classes = ops.random_classes(shifted, _key(node), count=node.attr("sample_size", 1))
    return ops.cast(classes, dtype=_result_type(node, INT32))


@converts("Dropout")
def _dropout(node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    node.ignore("ratio", "seed")
    if training is None or scalar_value(training) == 0 or scalar_value(ratio) == 0:
        return [x, ops.broadcast_to(constant(1, "bool" if node.opset >= 10 else x.dtype), shape=x.shape)]
    share = ops.cast(ops.reshape(ratio or constant(0.5), shape=()), dtype=accumulator(x.dtype))
    share = ops.where(ops.reshape(training, shape=()), share, 0)
    valid = ops.bitwise_and(ops.greater_equal(share, 0), ops.less(share, 1))
    return list(ops.dropout(x, _key(node), checked(share, valid, "its ratio must be at least 0, and less than 1")))
