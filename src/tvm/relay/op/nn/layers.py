"""Dense layers, activations, normalisations, padding and losses."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.ir.shapes import same_shape, same_size
from tilewright.ops.rules import normal_axis
from tvm import topi
from tvm.error import TVMError
from tvm.relay._operator import Sizes, define, operator
from tvm.relay.op import _dynamic
from tvm.topi._adapt import as_type


def _one_for_each_channel(call: Any) -> list[Any]:
    return [(call.data.shape[normal_axis(call.axis, call.data.ndim)],)] * 4


def _channelwise(data: Value, axis: int, *vectors: Value) -> list[Any]:
    size = data.shape[normal_axis(axis, data.ndim)]
    vectors = tuple(_dynamic.assume(vector, 0, size) if vector.ndim else vector for vector in vectors)
    if not all(vector.dtype == data.dtype and same_shape(vector.shape, (size,)) for vector in vectors):
        raise TVMError(f"axis {axis} needs vectors of {size} {data.dtype} elements")
    return [ops.along_axis(vector, axis, data.ndim) for vector in vectors]


def _product(a: Value, b: Value, units: Any, out_dtype: str, transpose_a: bool, transpose_b: bool) -> Any:
    rows = ops.expand_dims(a, [0]) if a.ndim == 1 else a
    b = b if units is None else _dynamic.assume(b, -1 - bool(transpose_b), units)
    result = topi.nn.matmul(rows, b, None, out_dtype, transpose_a, transpose_b)
    if units is not None and not same_size(result.shape[-1], units):
        raise TVMError(f"the weights don't have units={units}")
    return ops.squeeze(result, [0]) if a.ndim == 1 else result


@operator("nn", weights=lambda call: [(call.units, call.data.shape[-1])])
def dense(data: Value, weight: Value, units: Any = None, out_dtype: str = "") -> Any:
    return _product(data, weight, units, out_dtype, False, True)


def _matrix_product(
    tensor_a: Value,
    tensor_b: Value,
    units: Any = None,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    return _product(tensor_a, tensor_b, units, out_dtype, transpose_a, transpose_b)


_matmul = define(
    "nn.matmul",
    _matrix_product,
    weights=lambda call: [(call.tensor_a.shape[-1 - call.transpose_a], call.units)[:: 1 - 2 * call.transpose_b]],
)


def matmul(
    tensor_a: Any,
    tensor_b: Any,
    units: Any = None,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    """As in TVM, the form that `dense` has is a call of that."""
    if transpose_b and not transpose_a:
        return dense(tensor_a, tensor_b, units, out_dtype)
    return _matmul(tensor_a, tensor_b, units, out_dtype, transpose_a, transpose_b)


@operator("nn")
def contrib_dense_pack(
    data: Value, weight: Value, weight_layout: str = "NC", units: Any = None, out_dtype: str = ""
) -> Any:
    return _product(data, ops.change_layout(weight, weight_layout, "NC"), units, out_dtype, False, True)


@operator("nn")
def batch_matmul(
    tensor_a: Value, tensor_b: Value, out_dtype: str = "", transpose_a: bool = False, transpose_b: bool = True
) -> Any:
    a, b = _dynamic.broadcast(tensor_a, tensor_b, kept=2)
    return topi.nn.batch_matmul(a, b, None, out_dtype, transpose_a, transpose_b)


@operator("nn", weights=_one_for_each_channel)
def bias_add(data: Value, bias: Value, axis: int = 1) -> Any:
    return ops.add(data, *_channelwise(data, axis, bias))


@operator("nn")
def relu(data: Value) -> Any:
    return topi.nn.relu(data)


@operator("nn")
def leaky_relu(data: Value, alpha: float = 0.01) -> Any:
    return topi.nn.leaky_relu(data, alpha)


@operator("nn", weights=_one_for_each_channel)
def prelu(data: Value, alpha: Value, axis: int = 1) -> Any:
    return topi.nn.prelu(data, alpha, axis)


@operator("nn")
def softmax(data: Value, axis: int = -1) -> Any:
    return ops.softmax(data, axis=axis)


@operator("nn")
def fast_softmax(data: Value, axis: int = -1) -> Any:
    return ops.softmax(data, axis=axis)


@operator("nn")
def log_softmax(data: Value, axis: int = -1) -> Any:
    return ops.log_softmax(data, axis=axis)


def _keep_all(data: Value, rate: float = 0.5) -> Any:
    """The data and the mask, as they are at inference."""
    return [data, topi.full(data.shape, data.dtype, constant(1, data.dtype))]


dropout_raw = define("nn.dropout", _keep_all, outputs=lambda _: 2)


def dropout(data: Any, *args: Any, **named: Any) -> Any:
    return dropout_raw(data, *args, **named)[0]


@operator("nn", weights=_one_for_each_channel, outputs=lambda _: 3)
def batch_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    _channelwise(data, axis, gamma, beta, moving_mean, moving_var)
    data = _dynamic.assume(data, axis, gamma.shape[0])
    return topi.nn.batch_norm(data, gamma, beta, moving_mean, moving_var, axis, epsilon, center, scale)


def _affine(x: Value, gamma: Value, beta: Value, axis: int, center: bool, scale: bool) -> Any:
    factor, shift = _channelwise(x, axis, gamma, beta)
    x = ops.multiply(x, factor) if scale else x
    return ops.add(x, shift) if center else x


@operator("nn", weights=_one_for_each_channel)
def layer_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    standard = ops.standardize(data, axes=(normal_axis(axis, data.ndim),), epsilon=epsilon)
    return _affine(standard, gamma, beta, axis, center, scale)


@operator("nn", weights=_one_for_each_channel)
def instance_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    axes = tuple(n for n in range(1, data.ndim) if n != normal_axis(axis, data.ndim))
    return _affine(ops.standardize(data, axes=axes, epsilon=epsilon), gamma, beta, axis, center, scale)


@operator("nn", weights=_one_for_each_channel)
def group_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    num_groups: int,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    """A group takes in the axes after the channels, and none before."""
    at = normal_axis(axis, data.ndim)
    standard = topi.nn.group_norm(data, None, None, num_groups, at, range(at, data.ndim), epsilon)
    return _affine(standard, gamma, beta, axis, center, scale)


@operator("nn")
def lrn(data: Value, size: int = 5, axis: int = 1, bias: float = 2, alpha: float = 0.00001, beta: float = 0.75) -> Any:
    return topi.nn.lrn(data, size, axis, alpha, beta, bias)


@operator("nn")
def l2_normalize(data: Value, eps: float, axis: Any = None) -> Any:
    return topi.nn.l2_normalize(data, eps, axis)


@operator("nn")
def batch_flatten(data: Value) -> Any:
    return topi.nn.flatten(data)


@operator("nn", inputs="data pad_value", dynamic="data pad_width pad_value")
def pad(data: Value, pad_width: Sizes, pad_value: Value | float = 0, pad_mode: str = "constant") -> Any:
    fill = as_type(pad_value, data.dtype) if isinstance(pad_value, Value) else pad_value
    return ops.pad(data, fill, widths=pad_width, mode=pad_mode)


@operator("nn")
def mirror_pad(data: Value, pad_width: Any, mode: str = "SYMMETRIC") -> Any:
    before, after = zip(*pad_width, strict=True)
    return topi.nn.mirror_pad(data, before, after, mode)


@operator("nn")
def dilate(data: Value, strides: Any, dilation_value: float = 0.0) -> Any:
    return topi.nn.dilate(data, strides, dilation_value)


@operator("nn")
def depth_to_space(data: Value, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Any:
    return topi.nn.depth_to_space(data, block_size, layout, mode)


@operator("nn")
def space_to_depth(data: Value, block_size: int, layout: str = "NCHW") -> Any:
    return topi.nn.space_to_depth(data, block_size, layout)


@operator("nn")
def space_to_batch_nd(data: Value, block_shape: Any, paddings: Any, pad_value: float = 0) -> Any:
    return ops.space_to_batch(data, block_shape, paddings, pad_value)


@operator("nn")
def batch_to_space_nd(data: Value, block_shape: Any, crops: Any) -> Any:
    return ops.batch_to_space(data, block_shape, crops)


@operator("nn")
def nll_loss(
    predictions: Value, targets: Value, weights: Value, reduction: str = "mean", ignore_index: int = -100
) -> Any:
    return topi.nn.nll_loss(predictions, targets, weights, reduction, ignore_index)


@operator("nn")
def fifo_buffer(data: Value, buffer: Value, axis: int) -> Any:
    return topi.nn.fifo_buffer(data, buffer, axis)
