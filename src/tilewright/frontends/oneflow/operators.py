"""OneFlow's operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.converters import Converters
from tilewright.graph import Value, constant
from tilewright.graph.passes.matching import made_by
from tilewright.ir.shapes import product
from tilewright.ops.rules import normal_axes, one_of

CONVERTERS = Converters(["filters", "max_dim_size", "momentum", "nd_sbp", "pin_memory", "return_indices"])
converts = CONVERTERS.converts

_SAME_NAME = (
    "acos asin atan ceil cos cosh erf exp floor gelu log log_softmax negative reciprocal relu rsqrt selu sigmoid"
)
CONVERTERS.update({name: getattr(ops, name) for name in f"{_SAME_NAME} sign sin sinh softmax sqrt tan tanh".split()})
CONVERTERS.update(
    abs=ops.absolute,
    identity=lambda x: x,
    square=lambda x: ops.multiply(x, x),
    silu=lambda x: ops.multiply(x, ops.sigmoid(x)),
    mish=lambda x: ops.multiply(x, ops.tanh(ops.softplus(x))),
    hardsigmoid=ops.hard_sigmoid,
    hardswish=lambda x: ops.multiply(x, ops.hard_sigmoid(x)),
    elu=lambda x, *, alpha: ops.elu(x, alpha=alpha),
    leaky_relu=lambda x, *, alpha: ops.prelu(x, alpha),
    prelu=lambda x, slope: ops.prelu(x, ops.along_axis(slope, min(1, x.ndim - 1), x.ndim)),
    hardtanh=lambda x, *, min_val, max_val: ops.clip(x, min_val, max_val),
    softplus=lambda x, *, beta, threshold: ops.where(
        ops.greater(ops.multiply(x, beta), threshold), x, ops.divide(ops.softplus(ops.multiply(x, beta)), beta)
    ),
    add_n=lambda *terms: functools.reduce(ops.add, terms),
    bias_add=lambda x, bias, *, axis: ops.add(x, ops.along_axis(bias, axis, x.ndim)),
    elementwise_maximum=ops.maximum,
    elementwise_minimum=ops.minimum,
    where=ops.where,
    cast=lambda x, *, dtype: ops.cast(x, dtype=dtype),
    argmax=lambda x: ops.arg_extreme(x, axis=-1, largest=True),
    reshape=lambda x, *, shape: ops.reshape(x, shape=shape),
    transpose=lambda x, *, perm: ops.transpose(x, axes=perm),
    expand=lambda x, *, expand_shape: ops.broadcast_to(x, shape=expand_shape),
    expand_dims=lambda x, *, axis: ops.expand_dims(x, [axis]),
    squeeze=lambda x, *, axes: ops.squeeze(x, axes),
    concat=lambda *parts, axis: ops.concatenate(*parts, axis=axis),
    stack=lambda *parts, axis: ops.stack(parts, axis),
    narrow=lambda x, *, dim, start, length: ops.slice_axis(x, dim, start, start + length),
    flip=lambda x, *, dims: functools.reduce(ops.flip, dims, x),
    gather=lambda x, indices, *, axis: ops.take(x, indices, axis=axis),
)


def _with_number(op: Callable[..., Any]) -> Callable[..., Any]:
    def convert(
        x: Value, *, has_float_operand: bool, float_operand: float, has_int_operand: bool, int_operand: int
    ) -> Any:
        if has_float_operand and not x.dtype.is_float:
            raise Error(f"it combines {x.dtype} elements with a fraction; cast them first")
        return op(x, float_operand if has_float_operand else int_operand)

    return convert


def _scaled(x: Value, factor: float) -> Any:
    """OneFlow writes a mean as a sum and a product."""
    total = made_by(x, ops.reduce_sum)
    if total and x.dtype.is_float:
        count = product(total.operands[0].shape[axis] for axis in total.attrs["axes"])
        if math.isclose(factor * count, 1, rel_tol=1e-12):  # type: ignore[arg-type]
            return ops.reduce_mean(total.operands[0], **total.attrs)
    return ops.multiply(x, factor)


for _name, _op in {
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "div": ops.divide,
    "pow": ops.power,
}.items():
    CONVERTERS[f"broadcast_{_name}"], CONVERTERS[f"scalar_{_name}"] = _op, _with_number(_op)
for _name in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum"):
    _op = getattr(ops, _name)
    CONVERTERS[f"broadcast_{_name}"], CONVERTERS[f"scalar_logical_{_name}"] = _op, _with_number(_op)
CONVERTERS["scalar_mul"] = _with_number(_scaled)


@converts("clip_by_scalar", "clip_by_scalar_min", "clip_by_scalar_max")
def clip(
    x: Value, *, floating_min: Any = None, floating_max: Any = None, integral_min: Any = None, integral_max: Any = None
) -> Any:
    low, high = (floating_min, floating_max) if x.dtype.is_float else (integral_min, integral_max)
    return ops.clip(x, x.dtype.lowest if low is None else low, x.dtype.highest if high is None else high)


def _reduction(op: ops.Operator) -> Callable[..., Any]:
    return lambda x, *, axis, keepdims: op(x, axes=normal_axes(axis or None, x.ndim), keepdims=keepdims)


CONVERTERS.update(
    {f"reduce_{name}": _reduction(getattr(ops, f"reduce_{name}")) for name in ("sum", "prod", "max", "min")}
)


@converts("var")
def variance(x: Value, *, dim: Sequence[int], unbiased: bool, keepdim: bool, dtype: str) -> Any:
    axes = normal_axes(dim or None, x.ndim)
    centered = ops.subtract(x, ops.reduce_mean(x, axes=axes, keepdims=True))
    result = ops.reduce_mean(ops.integer_power(centered, exponent=2), axes=axes, keepdims=keepdim)
    count: Any = product(x.shape[axis] for axis in axes)
    return ops.multiply(result, count / (count - 1) if count > 1 else math.nan) if unbiased else result


@converts("constant")
def filled(
    *, shape: Sequence[int], dtype: str, is_floating_value: bool, floating_value: float, integer_value: int
) -> Any:
    return ops.broadcast_to(constant(floating_value if is_floating_value else integer_value, dtype), shape=shape)


@converts("slice")
def slice_axes(x: Value, *, start: Sequence[int], stop: Sequence[int], step: Sequence[int]) -> Any:
    for axis, bounds in enumerate(zip(start, stop, step, strict=True)):
        x = ops.slice_axis(x, axis, *bounds)
    return x


@converts("pad")
def pad(
    x: Value,
    *,
    padding: Any,
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    floating_constant_value: float,
    integral_constant_value: int,
) -> Any:
    fill = floating_constant_value if x.dtype.is_float else integral_constant_value
    return ops.pad(x, fill, widths=tuple(zip(padding_before, padding_after, strict=True)))


def _padding(mode: str) -> Callable[..., Any]:
    return lambda x, *, padding: ops.pad(x, widths=((0, 0), (0, 0), padding[2:], padding[:2]), mode=mode)


CONVERTERS.update(reflection_pad2d=_padding("reflect"), replication_pad2d=_padding("edge"))


@converts("matmul", "batch_matmul", "broadcast_matmul")
def matmul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool, alpha: float) -> Any:
    result = ops.matmul(ops.swap_last_axes(a) if transpose_a else a, ops.swap_last_axes(b) if transpose_b else b)
    return result if alpha == 1 else ops.multiply(result, alpha)


def _window(
    data_format: str, sizes: Any, strides: Any, gaps: Any, widths: Any, ceil: bool = False
) -> tuple[ops.Slide, ...]:
    one_of(data_format, ("channels_first",), "data_format")
    return tuple(map(ops.Slide, sizes, strides, gaps, widths, widths, [ceil] * len(sizes)))


@converts("conv1d", "conv2d", "conv3d", "deconv1d", "deconv2d", "deconv3d")
def convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    data_format: str,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    dilation_rate: Sequence[int],
    padding_before: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Any:
    """Only a transposed convolution has `output_padding`."""
    window = _window(data_format, kernel_size, strides, dilation_rate, padding_before)
    if output_padding is None:
        result = ops.conv(x, w, window=window, groups=groups)
    else:
        cropped = tuple(replace(s, after=s.after - extra) for s, extra in zip(window, output_padding, strict=True))
        result = ops.conv_transpose(x, w, window=cropped, groups=groups)
    return result if bias is None else CONVERTERS["bias_add"](result, bias, axis=1)


@converts("max_pool_1d", "max_pool_2d", "max_pool_3d")
def max_pool(
    x: Value, *, data_format: str, kernel_size: Any, stride: Any, dilation: Any, padding: Any, ceil_mode: bool
) -> Any:
    return ops.max_pool(x, window=_window(data_format, kernel_size, stride, dilation, padding, ceil_mode))


@converts("avg_pool_1d", "avg_pool_2d", "avg_pool_3d")
def average_pool(
    x: Value,
    *,
    data_format: str,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int,
) -> Any:
    if divisor_override:
        raise Error("divisor_override is not supported")
    window = _window(data_format, kernel_size, stride, [1] * len(stride), padding, ceil_mode)
    return ops.average_pool(x, window=window, count_padding=count_include_pad)


def _adaptive_pool(average: bool) -> Callable[..., Any]:
    def convert(x: Value, *, output_size: tuple[int, ...]) -> Any:
        if set(output_size) == {1}:
            return (ops.reduce_mean if average else ops.reduce_max)(x, axes=tuple(range(2, x.ndim)), keepdims=True)
        return x if output_size == x.shape[2:] else ops.adaptive_pool(x, size=output_size, average=average)

    return convert


CONVERTERS.update({f"adaptive_{k}_pool{n}d": _adaptive_pool(k == "avg") for k in ("avg", "max") for n in (1, 2, 3)})


@converts("normalization")
def batch_norm(x: Value, *statistics: Value, axis: int, epsilon: float, training: bool) -> Any:
    if training:
        raise Error("it is in training mode; call the model's eval() before making the graph")
    return ops.batch_norm(x, *statistics, epsilon=epsilon, axis=axis)


@converts("layer_norm")
def layer_norm(
    x: Value, *affine: Value, begin_norm_axis: int, begin_params_axis: int, epsilon: float, scale: bool, center: bool
) -> Any:
    result = ops.standardize(x, axes=tuple(range(x.ndim))[begin_norm_axis:], epsilon=epsilon)
    result = ops.multiply(result, affine[0]) if scale else result
    return ops.add(result, affine[-1]) if center else result


@converts("upsample_nearest_2d", "upsample_bilinear_2d")
def upsample(
    x: Value,
    *,
    data_format: str,
    height_scale: float,
    width_scale: float,
    output_size: tuple[int, ...],
    align_corners: bool | None = None,
) -> Any:
    """Only a bilinear one has `align_corners`."""
    one_of(data_format, ("channels_first",), "data_format")
    scales: Any = (1, 1, height_scale, width_scale)
    shape = (
        (*x.shape[:2], *output_size) if output_size else tuple(int(n * s) for n, s in zip(x.shape, scales, strict=True))
    )
    scales = None if output_size else scales
    if align_corners is None:
        return ops.resize(x, shape=shape, scales=scales, coordinates="asymmetric", rounding="floor")
    coordinates = "align_corners" if align_corners else "half_pixel"
    return ops.resize(x, shape=shape, scales=scales, method="linear", coordinates=coordinates)
