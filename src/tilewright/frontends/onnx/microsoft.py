"""Converters for the fused operators that ONNX Runtime's optimisers leave in files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.frontends.onnx.layers import affine, norm_statistics, unrounded_conv, unrounded_gemm
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.frontends.onnx.rounding import converted, plus, rounding_once, unrounded_dot, widened
from tilewright.graph import Value
from tilewright.graph.measuring import stretched, stretched_to
from tilewright.ops.rules import normal_axis

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Clip": ops.clip,
    "HardSigmoid": lambda x, alpha, beta: ops.hard_sigmoid(x, alpha=alpha, beta=beta),
    "LeakyRelu": ops.prelu,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
}


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
@rounding_once
def _gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=node.op_type == "FastGelu")


@converts("com.microsoft.QuickGelu")
@rounding_once
def _quick_gelu(node: OnnxNode, x: Value) -> Value:
    return ops.multiply(x, ops.sigmoid(ops.multiply(x, node.attr("alpha", 1.702))))


@converts("com.microsoft.FusedMatMul")
def _fused_matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    def arranged(x: Value, name: str) -> Value:
        if node.attr(f"transBatch{name}", 0):
            x = ops.transpose(x, axes=(*range(1, x.ndim - 1), 0, x.ndim - 1))
        return ops.swap_last_axes(x) if node.attr(f"trans{name}", 0) and x.ndim > 1 else x

    (a, b), alpha = stretched([arranged(a, "A"), arranged(b, "B")], kept=2), node.attr("alpha", 1.0)
    return ops.dot(a, b) if alpha == 1 else converted(ops.multiply(unrounded_dot(a, b), alpha), a.dtype)


@converts("com.microsoft.FusedConv")
def _fused_conv(node: OnnxNode, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None) -> Value:
    y = plus(unrounded_conv(node, x, w, bias), residual)
    activation = node.attr("activation", "")
    return converted(_ACTIVATIONS[activation](y, *node.attr("activation_params", ())) if activation else y, x.dtype)


@converts("com.microsoft.FusedGemm")
def _fused_gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    numbers = (node.attr(f"activation_{name}", None) for name in ("alpha", "beta"))
    activation = _ACTIVATIONS[node.attr("activation")]
    y = activation(unrounded_gemm(node, a, b, c), *(number for number in numbers if number is not None))
    return converted(y, a.dtype)


@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    node.ignore("stash_type")  # statistics are kept in float32 or wider
    axes = tuple(range(normal_axis(node.attr("axis", -1), x.ndim), x.ndim))
    y = ops.standardize(widened(x), axes=axes, epsilon=node.attr("epsilon", 1e-5), center=False)
    return affine(y, scale, None)


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    node: OnnxNode, x: Value, skip: Value, scale: Value, shift: Value | None = None, bias: Value | None = None
) -> list[Any]:
    center = node.op_type == "SkipLayerNormalization"
    total, epsilon = plus(plus(widened(x), bias), stretched_to(skip, x.shape)), node.attr("epsilon", 1e-12)
    y = affine(ops.standardize(total, axes=(x.ndim - 1,), epsilon=epsilon, center=center), scale, shift)
    return [y, *norm_statistics(total, (x.ndim - 1,), epsilon, center=center), converted(total, x.dtype)]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None = None) -> list[Any]:
    return _skip_layer_norm(node, x, skip, scale, None, bias)
