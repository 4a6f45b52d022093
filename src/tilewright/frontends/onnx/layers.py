"""Converters for the layers of neural networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.dtype import FLOAT64
from tilewright.errors import Error
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.frontends.onnx.rounding import converted, plus, unrounded, unrounded_dot, widened
from tilewright.frontends.onnx.shaping import flattened
from tilewright.graph import Value, constant
from tilewright.graph.measuring import stretched, stretched_to
from tilewright.ir import as_dim
from tilewright.ops.rules import accumulator, normal_axis


@converts("MatMul")
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    a, b = stretched([a, b], kept=2)
    return ops.dot(a, b)


@converts("Gemm")
def _gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    if c is None and node.attr("alpha", 1.0) == 1:
        node.ignore("beta")
        return ops.dot(*_gemm_factors(node, a, b))
    return converted(unrounded_gemm(node, a, b, c), a.dtype)


def _gemm_factors(node: OnnxNode, a: Value, b: Value) -> tuple[Value, Value]:
    flagged = ((a, node.attr("transA", 0)), (b, node.attr("transB", 0)))
    a, b = (ops.swap_last_axes(x) if transposed and x.ndim > 1 else x for x, transposed in flagged)
    return a, b


def unrounded_gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    alpha, beta = node.attr("alpha", 1.0), node.attr("beta", 1.0)
    exact = accumulator(a.dtype) if a.dtype.is_float or alpha % 1 == beta % 1 == 0 else FLOAT64

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else ops.multiply(converted(x, exact), factor)

    y = scaled(unrounded_dot(*_gemm_factors(node, a, b)), alpha)
    return y if c is None or beta == 0 else plus(y, scaled(stretched_to(c, y.shape), beta))


def explicit_window(node: OnnxNode, sizes: Sequence[Any]) -> list[ops.Slide]:
    """The window with its explicit padding."""
    rank, ceil = len(sizes), bool(node.attr("ceil_mode", 0))
    strides, dilations = node.attr("strides", [1] * rank), node.attr("dilations", [1] * rank)
    pads = node.attr("pads", None) or [0] * 2 * rank
    if not all(isinstance(size, int) for size in sizes):
        raise Error("the sizes of its window must be whole numbers, not symbolic")
    for name, numbers, count in (("strides", strides, rank), ("dilations", dilations, rank), ("pads", pads, 2 * rank)):
        if len(numbers) != count or min(numbers, default=0) < 0:
            raise Error(f"its {name} must be {count} numbers, none negative, but are {list(numbers)}")
    return [ops.Slide(*each, ceil) for each in zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def _auto_pad(node: OnnxNode) -> str:
    mode = node.attr("auto_pad", "") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"unknown auto_pad {mode!r}")
    return mode


def sliding_window(node: OnnxNode, x: Value, sizes: Sequence[Any]) -> tuple[ops.Slide, ...]:
    slides, mode = explicit_window(node, sizes), _auto_pad(node)
    if mode.startswith("SAME"):
        pairs = zip(slides, x.shape[2:], strict=True)
        return tuple(slide.padded_to_same(extent, extra_before=mode == "SAME_LOWER") for slide, extent in pairs)
    return tuple(replace(slide, before=0, after=0) if mode == "VALID" else slide for slide in slides)


def convolution_window(node: OnnxNode, x: Value, w: Value) -> tuple[ops.Slide, ...]:
    return sliding_window(node, x, node.attr("kernel_shape", w.shape[2:]))


def with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else plus(y, ops.along_axis(bias, 1, y.ndim))


@converts("Conv")
def _conv(node: OnnxNode, x: Value, w: Value, bias: Value | None = None) -> Value:
    if bias is None:
        return ops.conv(x, w, window=convolution_window(node, x, w), groups=node.attr("group", 1))
    return converted(unrounded_conv(node, x, w, bias), x.dtype)


def unrounded_conv(node: OnnxNode, x: Value, w: Value, bias: Value | None) -> Value:
    y = ops.conv(x, w, window=convolution_window(node, x, w), groups=node.attr("group", 1), **unrounded(x, w))
    return with_bias(y, bias)


@converts("ConvTranspose")
def _conv_transpose(node: OnnxNode, x: Value, w: Value, bias: Value | None = None) -> Value:
    slides, mode = explicit_window(node, node.attr("kernel_shape", w.shape[2:])), _auto_pad(node)
    extras, wanted = node.attr("output_padding", [0] * len(slides)), node.attr("output_shape", None)
    window = []
    for axis, (slide, extent, extra) in enumerate(zip(slides, x.shape[2:], extras, strict=True)):
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - len(slides)] if wanted else extent * slide.stride
            total = as_dim((extent - 1) * slide.stride + slide.reach + extra - size)
            half = max(total, 0) // 2 if isinstance(total, int) else as_dim(total // 2)
            before = half if mode == "SAME_UPPER" or (isinstance(total, int) and total < 0) else as_dim(total - half)
            slide = replace(slide, before=before, after=as_dim(total - before))
        window.append(replace(slide, after=as_dim(slide.after - extra)))
    y = ops.conv_transpose(x, w, window=tuple(window), groups=node.attr("group", 1), **unrounded(x, w))
    return converted(with_bias(y, bias), x.dtype)


def _hardmax(x: Value, *, axis: int) -> Value:
    winners = ops.arg_extreme(x, axis=axis, largest=True)
    return ops.one_hot(winners, constant(1, x.dtype), constant(0, x.dtype), depth=x.shape[axis], axis=axis)


_ALONG_AXIS: dict[str, Any] = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax}


@converts(*_ALONG_AXIS)
def _softmax(node: OnnxNode, x: Value) -> Value:
    op, axis = _ALONG_AXIS[node.op_type], normal_axis(node.attr("axis", -1 if node.opset >= 13 else 1), x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return op(x, axis=axis)
    return ops.reshape(op(flattened(x, axis), axis=1), shape=x.shape)


def _moments(x: Value, axes: tuple[int, ...], *, center: bool = True) -> tuple[Value, Value]:
    """The mean and the variance, or uncentred, the mean square."""
    wide = ops.cast(x, dtype=accumulator(x.dtype))
    mean = ops.reduce_mean(wide, axes=axes, keepdims=True)
    squares = ops.integer_power(ops.subtract(wide, mean) if center else wide, exponent=2)
    return mean, ops.reduce_mean(squares, axes=axes, keepdims=True)


def norm_statistics(x: Value, axes: tuple[int, ...], epsilon: float, *, center: bool = True) -> list[Value]:
    """The mean and the inverse of the standard deviation, which a layer norm may give too."""
    mean, variance = _moments(x, axes, center=center)
    return [ops.cast(statistic, dtype="float32") for statistic in (mean, ops.rsqrt(ops.add(variance, epsilon)))]


@converts("BatchNormalization")
def _batch_norm(node: OnnxNode, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> list[Value]:
    epsilon, momentum = node.attr("epsilon", 1e-5), node.attr("momentum", 0.9)
    if not node.attr("spatial", 1):  # there are statistics for each position too
        flat = (ops.reshape(each, shape=(-1,)) for each in (scale, bias, mean, variance))
        return [ops.reshape(ops.batch_norm(flattened(x, 1), *flat, epsilon=epsilon), shape=x.shape)]
    if not node.attr("training_mode", 0):
        return [ops.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)]
    current = [ops.reshape(each, shape=(x.shape[1],)) for each in _moments(x, (0, *range(2, x.ndim)))]
    running = (
        converted(ops.add(ops.multiply(widened(old), momentum), ops.multiply(new, 1 - momentum)), old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    )
    return [ops.batch_norm(x, scale, bias, *current, epsilon=epsilon), *running]


def affine(y: Value, scale: Value, bias: Value | None) -> Value:
    """The end of a norm, from its unrounded values. The result has the type of the scale."""
    scaled = ops.multiply(converted(y, accumulator(scale.dtype)), widened(stretched_to(scale, y.shape)))
    return converted(plus(scaled, bias and stretched_to(bias, y.shape)), scale.dtype)


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    node.ignore("stash_type")  # statistics are kept in float32 or wider
    axes, epsilon = tuple(range(normal_axis(node.attr("axis", -1), x.ndim), x.ndim)), node.attr("epsilon", 1e-5)
    center = node.op_type == "LayerNormalization"
    y = affine(ops.standardize(widened(x), axes=axes, epsilon=epsilon, center=center), scale, bias)
    return [y] if node.output_count == 1 else [y, *norm_statistics(x, axes, epsilon)]


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    y = ops.standardize(widened(x), axes=tuple(range(2, x.ndim)), epsilon=node.attr("epsilon", 1e-5))
    return affine(y, ops.along_axis(scale, 1, x.ndim), ops.along_axis(bias, 1, x.ndim))


@converts("GroupNormalization")
def _group_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    node.ignore("stash_type")
    groups = node.attr("num_groups")
    grouped = ops.reshape(widened(x), shape=(x.shape[0], groups, -1, *x.shape[2:]))
    y = ops.standardize(grouped, axes=tuple(range(2, grouped.ndim)), epsilon=node.attr("epsilon", 1e-5))
    # Opset 18 has a scale for each group, and later ones for each channel.
    scale, bias = (ops.reshape(vector, shape=(groups, -1, *[1] * (x.ndim - 2))) for vector in (scale, bias))
    return ops.reshape(affine(y, scale, bias), shape=x.shape)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(node: OnnxNode, x: Value) -> Value:
    """In older opsets, its body takes the difference of two mean squares, which cancels if the mean is large."""
    mean, variance = _moments(x, node.attr("axes", (0, 2, 3)) or tuple(range(x.ndim)))
    deviation = ops.add(ops.sqrt(variance), node.attr("epsilon", 1e-9))
    return converted(ops.divide(ops.subtract(widened(x), mean), deviation), x.dtype)


@converts("LpNormalization")
def _lp_norm(node: OnnxNode, x: Value) -> Value:
    p, wide = node.attr("p", 2), ops.cast(x, dtype=accumulator(x.dtype))
    if p not in (1, 2):
        raise Error(f"its p must be 1 or 2, not {p}")
    total = ops.reduce_sum(ops.power(ops.absolute(wide), p), axes=node.attr("axis", -1), keepdims=True)
    return ops.cast(ops.where(ops.equal(total, 0), 0, ops.divide(wide, ops.power(total, 1 / p))), dtype=x.dtype)


@converts("LRN")
def _local_response_norm(node: OnnxNode, x: Value) -> Value:
    alpha, beta, bias = node.attr("alpha", 1e-4), node.attr("beta", 0.75), node.attr("bias", 1.0)
    return ops.local_response_norm(x, size=node.attr("size"), alpha=alpha, beta=beta, bias=bias)
