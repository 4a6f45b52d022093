"""Dense layers, activations, normalisations and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import constant
from tilewright.ir import as_dim, const
from tilewright.ir.expr import constant_value
from tilewright.ir.shapes import format_shape, product, same_shape
from tilewright.ops.pointwise import elementwise
from tilewright.ops.rules import normal_axes, normal_axis, one_of
from tvm._views import native, sizes
from tvm.error import InvalidValue
from tvm.tir import arithmetic
from tvm.topi import math, tag
from tvm.topi._adapt import as_declared, in_layout, operator
from tvm.topi._values import composite


def _product(a: Any, b: Any, out_dtype: str | None, transpose_a: bool, transpose_b: bool) -> Any:
    a, b = ops.swap_last_axes(a) if transpose_a else a, ops.swap_last_axes(b) if transpose_b else b
    dtype = out_dtype or a.dtype
    return ops.matmul(a, b) if dtype == a.dtype == b.dtype else ops.matmul(a, b, out_dtype=dtype)


_dense = operator("dense", "T_dense")(_product)


@as_declared
def matmul(
    tensor_a: Any,
    tensor_b: Any,
    bias: Any = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    result = _dense(tensor_a, tensor_b, out_dtype, transpose_a, transpose_b)
    if bias is None:
        return result
    return math.add(result, bias if bias.dtype == result.dtype else math.cast(bias, result.dtype))


@as_declared
def dense(data: Any, weight: Any, bias: Any = None, out_dtype: str | None = None) -> Any:
    return matmul(data, weight, bias, out_dtype, transpose_b=True)


@as_declared
@operator("batch_matmul")
def batch_matmul(
    tensor_a: Any,
    tensor_b: Any,
    oshape: Any = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Any:
    result = _product(tensor_a, tensor_b, out_dtype, transpose_a, transpose_b)
    if oshape is not None and not same_shape(result.shape, tuple(map(as_dim, oshape))):
        raise InvalidValue(f"oshape is {format_shape(oshape)}, but the result is {format_shape(result.shape)}")
    return result


_rectified = elementwise(lambda x: arithmetic.larger(x, const(0, x.dtype)), "relu")


@operator(tag.ELEMWISE)
def relu(x: Any) -> Any:
    return _rectified(x)


@operator(tag.ELEMWISE)
def leaky_relu(x: Any, alpha: float) -> Any:
    return _rectified(x) if constant_value(alpha) == 0 else ops.prelu(x, alpha)


@operator(tag.BROADCAST)
def prelu(x: Any, slope: Any, axis: int = 1) -> Any:
    return ops.prelu(x, ops.along_axis(slope, axis, x.ndim))


@operator(tag.BROADCAST, "ScaleShift")
def scale_shift_nchw(Input: Any, Scale: Any, Shift: Any) -> Any:
    return ops.add(ops.multiply(Input, ops.along_axis(Scale, 1, 4)), ops.along_axis(Shift, 1, 4))


@operator(tag.BROADCAST, "ScaleShift")
def scale_shift_nhwc(Input: Any, Scale: Any, Shift: Any) -> Any:
    return ops.add(ops.multiply(Input, Scale), Shift)


@operator("softmax_output", stages=True)
def softmax(x: Any, axis: int = -1) -> Any:
    return ops.softmax(x, axis=axis)


fast_softmax = softmax


def softmax_common(x: Any, axis: int, use_fast_exp: bool) -> Any:
    return (fast_softmax if use_fast_exp else softmax)(x, axis)


@operator("log_softmax_output", stages=True)
def log_softmax(x: Any, axis: int = -1) -> Any:
    return ops.log_softmax(x, axis=axis)


@operator(tag.BROADCAST, stages=True)
def batch_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    axis: int | None = None,
    epsilon: float | None = None,
    center: bool | None = None,
    scale: bool | None = None,
    training: bool | None = None,
    momentum: float | None = None,
) -> Any:
    """The result, and the moving mean and variance, which change only in training."""
    axis, mean, variance = 1 if axis is None else axis, moving_mean, moving_var
    if training:
        others = tuple(n for n in range(data.ndim) if n != axis % data.ndim)
        mean = ops.reduce_mean(data, axes=others)
        centered = ops.subtract(data, ops.along_axis(mean, axis, data.ndim))
        variance = ops.reduce_mean(ops.multiply(centered, centered), axes=others)
        rate = 0.1 if momentum is None else momentum
        moving_mean, moving_var = (
            ops.add(ops.multiply(old, 1 - rate), ops.multiply(new, rate))
            for old, new in ((moving_mean, mean), (moving_var, variance))
        )
    gamma = gamma if scale is None or scale else ops.integer_power(mean, exponent=0)
    beta = beta if center is None or center else ops.subtract(*[ops.integer_power(mean, exponent=0)] * 2)
    result = ops.batch_norm(data, gamma, beta, mean, variance, epsilon=1e-5 if epsilon is None else epsilon, axis=axis)
    return [result, moving_mean, moving_var]


@operator(tag.INJECTIVE, stages=True)
def layer_norm(data: Any, gamma: Any, beta: Any, axis: Any, epsilon: float = 1e-5) -> Any:
    axes = normal_axes(axis, data.ndim)
    others = [n for n in range(data.ndim) if n not in axes]
    result = ops.multiply(ops.standardize(data, axes=axes, epsilon=epsilon), ops.expand_dims(gamma, others))
    return result if beta is None else ops.add(result, ops.expand_dims(beta, others))


instance_norm = layer_norm


@operator(tag.INJECTIVE, stages=True)
def rms_norm(data: Any, weight: Any, axis: Any, epsilon: float = 1e-5) -> Any:
    axes = normal_axes(axis, data.ndim)
    factors = ops.expand_dims(weight, [n for n in range(data.ndim) if n not in axes])
    return ops.multiply(ops.standardize(data, axes=axes, epsilon=epsilon, center=False), factors)


@operator(tag.INJECTIVE, stages=True)
def group_norm(
    data: Any, gamma: Any, beta: Any, num_groups: int, channel_axis: int, axes: Any, epsilon: float = 1e-5
) -> Any:
    """Over each group of channels, and the other `axes`."""
    at = normal_axis(channel_axis, data.ndim)
    grouped = ops.reshape(data, shape=(*data.shape[:at], num_groups, -1, *data.shape[at + 1 :]))
    within = sorted([at + 1, *(n + (n > at) for n in normal_axes(axes, data.ndim) if n != at)])
    result = ops.reshape(ops.standardize(grouped, axes=tuple(within), epsilon=epsilon), shape=data.shape)
    result = result if gamma is None else ops.multiply(result, ops.along_axis(gamma, at, data.ndim))
    return result if beta is None else ops.add(result, ops.along_axis(beta, at, data.ndim))


@operator("lrn")
def lrn(data: Any, size: int, axis: int = 1, alpha: float = 0.0001, beta: float = 0.75, bias: float = 2) -> Any:
    return ops.local_response_norm(data, size=size, alpha=alpha, beta=beta, bias=bias, axis=axis)


@operator("l2_normalize", stages=True)
def l2_normalize(data: Any, eps: float, axis: Any = None) -> Any:
    squares = ops.reduce_sum(ops.multiply(data, data), axes=axis, keepdims=True)
    return ops.divide(data, ops.sqrt(ops.maximum(squares, eps)))


def _widths(data: Any, before: Sequence[Any], after: Sequence[Any] | None) -> tuple[Any, ...]:
    after = after or before
    if not len(before) == len(after) == data.ndim:
        raise InvalidValue(f"the padding {list(before)}, {list(after)} doesn't fit a tensor with {data.ndim} axes")
    return tuple(zip(before, after, strict=True))


def pad(
    data: Any, pad_before: Any, pad_after: Any = None, pad_value: Any = 0.0, name: str = "PadInput", attrs: Any = None
) -> Any:
    @operator(f"{tag.INJECTIVE},pad", name)
    def padded(x: Any, before: Any, after: Any, fill: Any) -> Any:
        return ops.pad(x, fill, widths=_widths(x, before, after))

    result = padded(data, pad_before, pad_after, pad_value)
    if attrs:
        native(result).op.attrs = dict(attrs)
    return result


def mirror_pad(
    data: Any, pad_before: Any, pad_after: Any = None, mode: str = "SYMMETRIC", name: str = "MirrorPadInput"
) -> Any:
    return operator(f"{tag.INJECTIVE},pad", name)(_mirrored)(data, pad_before, pad_after, mode)


def _mirrored(data: Any, pad_before: Any, pad_after: Any, mode: str) -> Any:
    one_of(mode, ("SYMMETRIC", "REFLECT"), "mode")
    widths = _widths(data, pad_before, pad_after)
    if mode == "REFLECT":
        return ops.pad(data, widths=widths, mode="reflect")
    for axis, (before, after) in enumerate(widths):
        if before or after:
            first, last = ops.slice_axis(data, axis, 0, before), ops.slice_axis(ops.flip(data, axis), axis, 0, after)
            data = ops.concatenate(ops.flip(first, axis), data, last, axis=axis)
    return data


def dilate(data: Any, strides: Any, dilation_value: float = 0.0, name: str = "DilatedInput") -> Any:
    return operator(f"{tag.INJECTIVE},dilate", name)(ops.dilate)(data, strides=sizes(strides), fill=dilation_value)


@operator(tag.INJECTIVE)
def flatten(data: Any) -> Any:
    return ops.reshape(data, shape=(data.shape[0], product(data.shape[1:])))


@operator(tag.INJECTIVE)
def depth_to_space(data: Any, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Any:
    one_of(mode, ("DCR", "CDR", "CRD"), "mode")
    return in_layout(data, layout, lambda x: ops.depth_to_space(x, block_size, blocks_first=mode == "DCR"))


@operator(tag.INJECTIVE)
def space_to_depth(data: Any, block_size: int, layout: str = "NCHW") -> Any:
    return in_layout(data, layout, lambda x: ops.space_to_depth(x, block_size))


@operator(tag.INJECTIVE)
def space_to_batch_nd(data: Any, block_shape: Any, pad_before: Any, pad_after: Any, pad_value: float = 0.0) -> Any:
    return ops.space_to_batch(data, block_shape, list(zip(pad_before, pad_after, strict=True)), pad_value)


@operator(tag.INJECTIVE)
def batch_to_space_nd(data: Any, block_shape: Any, crop_begin_list: Any, crop_end_list: Any) -> Any:
    return ops.batch_to_space(data, block_shape, list(zip(crop_begin_list, crop_end_list, strict=True)))


@operator(f"{tag.INJECTIVE},fifo_buffer")
def fifo_buffer(data: Any, buffer: Any, axis: int) -> Any:
    """The buffer, with the data pushed in at its end and as much dropped from its start."""
    at = normal_axis(axis, buffer.ndim)
    return ops.strided_view(
        ops.concatenate(buffer, data, axis=at), axis=at, start=data.shape[at], size=buffer.shape[at]
    )


@composite("nll_loss")
def nll_loss(predictions: Any, targets: Any, weights: Any, reduction: str, ignore_index: int) -> Any:
    one_of(reduction, ("none", "sum", "mean"), "reduction")
    counted = ops.not_equal(targets, ignore_index)
    classes, axis = ops.where(counted, targets, constant(0, targets.dtype)), min(1, targets.ndim)
    weight = ops.where(counted, ops.take(weights, classes), constant(0, weights.dtype))
    picked = ops.squeeze(ops.take_along_axis(predictions, ops.expand_dims(classes, [axis]), axis=axis), [axis])
    losses = ops.where(counted, ops.multiply(ops.negative(picked), weight), weight)
    if reduction == "none":
        return losses
    return ops.divide(ops.reduce_sum(losses), ops.reduce_sum(weight)) if reduction == "mean" else ops.reduce_sum(losses)
