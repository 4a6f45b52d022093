"""Converters for the fused operators that ONNX Runtime's optimisers leave in files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.frontends.onnx.layers import norm_statistics
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts
from tilewright.graph import Value
from tilewright.ops.rules import normal_axis

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Clip": ops.clip,
    "HardSigmoid": lambda x, alpha, beta: ops.hard_sigmoid(x, alpha=alpha, beta=beta),
    "LeakyRelu": ops.prelu,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
}


def _plus(x: Value, other: Value | None) -> Value:
    return x if other is None else ops.add(x, other)


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(_plus(x, bias), approximate=node.op_type == "FastGelu")


@converts("com.microsoft.QuickGelu")
def _quick_gelu(node: OnnxNode, x: Value) -> Value:
    return ops.multiply(x, ops.sigmoid(ops.multiply(x, node.attr("alpha", 1.702))))


@converts("com.microsoft.FusedMatMul")
def _fused_matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    def arranged(x: Value, name: str) -> Value:
        if node.attr(f"transBatch{name}", 0):
            x = ops.transpose(x, axes=(*range(1, x.ndim - 1), 0, x.ndim - 1))
        return ops.swap_last_axes(x) if node.attr(f"trans{name}", 0) and x.ndim > 1 else x

    return ops.multiply(ops.dot(arranged(a, "A"), arranged(b, "B")), node.attr("alpha", 1.0))


@converts("com.microsoft.FusedConv")
def _fused_conv(node: OnnxNode, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None) -> Value:
    y = _plus(CONVERTERS["Conv"](node, x, w, bias), residual)
    activation = node.attr("activation", "")
    return _ACTIVATIONS[activation](y, *node.attr("activation_params", ())) if activation else y


@converts("com.microsoft.FusedGemm")
def _fused_gemm(node: OnnxNode, *inputs: Value | None) -> Value:
    numbers = (node.attr(f"activation_{name}", None) for name in ("alpha", "beta"))
    activation = _ACTIVATIONS[node.attr("activation")]
    return activation(CONVERTERS["Gemm"](node, *inputs), *(number for number in numbers if number is not None))


@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    node.ignore("stash_type")  # statistics are kept in float32 or wider
    axes = tuple(range(normal_axis(node.attr("axis", -1), x.ndim), x.ndim))
    y = ops.standardize(x, axes=axes, epsilon=node.attr("epsilon", 1e-5), center=False)
    return ops.multiply(ops.cast(y, dtype=scale.dtype), scale)


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    node: OnnxNode, x: Value, skip: Value, scale: Value, shift: Value | None = None, bias: Value | None = None
) -> list[Any]:
    center = node.op_type == "SkipLayerNormalization"
    total, epsilon = ops.add(_plus(x, bias), skip), node.attr("epsilon", 1e-12)
    y = ops.multiply(ops.standardize(total, axes=(x.ndim - 1,), epsilon=epsilon, center=center), scale)
    return [_plus(y, shift), *norm_statistics(total, (x.ndim - 1,), epsilon, center=center), total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None = None) -> list[Any]:
    return _skip_layer_norm(node, x, skip, scale, None, bias)
