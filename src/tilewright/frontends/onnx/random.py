"""Converters for operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32, DType
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.graph import Value, apply
from tilewright.ir import Dim
from tilewright.ops.rules import accumulator


def _draw(node: OnnxNode, op: ops.Operator, shape: Sequence[Dim], dtype: DType, **attrs: Any) -> Value:
    seed = node.attr("seed", None)
    if seed is None:
        raise Error(
            "it has no seed, and a compiled model draws the same numbers at every run; "
            "set its attribute 'seed' to accept that, or make the numbers an input"
        )
    return apply(op, shape=tuple(shape), seed=int(np.float32(seed).view(np.uint32)), dtype=dtype, **attrs)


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
    """The largest of the logits plus Gumbel's noise is a fair draw."""
    batch, classes = logits.shape
    draws = _draw(node, ops.random_uniform, (batch, node.attr("sample_size", 1), classes), accumulator(logits.dtype))
    wide = ops.expand_dims(ops.cast(logits, dtype=draws.dtype), [1])
    noisy = ops.subtract(wide, ops.log(ops.negative(ops.log(draws))))
    return ops.cast(ops.arg_extreme(noisy, axis=2, largest=True), dtype=_result_type(node, INT32))
