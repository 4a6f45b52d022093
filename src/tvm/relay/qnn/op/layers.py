"""Conversions, arithmetic and layers. A scale or a zero point is a scalar, or a vector along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.ir.shapes import same_size
from tilewright.ops.rules import one_of
from tvm import topi
from tvm.error import TVMError
from tvm.relay._operator import Values, define, get, operator
from tvm.relay.op import _dynamic, reshape
from tvm.relay.op.nn.windows import declared_weight, standard_weight, transposed_weight, window_in_full
from tvm.relay.qnn._config import COMPUTE_TYPES, ROUNDINGS
from tvm.relay.qnn._rescale import rescale
from tvm.topi._adapt import as_type
from tvm.topi.nn.utils import window


def _along(axis: int, data: Value, *vectors: Value) -> list[Any]:
    return [ops.along_axis(x, axis, data.ndim) if x.ndim and data.ndim else ops.squeeze(x) for x in vectors]


@operator("qnn")
def quantize(
    data: Value, output_scale: Value, output_zero_point: Value, axis: Any = -1, out_dtype: str = "int8"
) -> Any:
    if isinstance(axis, str):  # where the type stood before there was an axis
        axis, out_dtype = -1, axis
    scale, zero = _along(axis, data, output_scale, output_zero_point)
    # Halves round away from zero here, so they are settled before `ops.quantize` could round them to even.
    return ops.quantize(ops.round_away(ops.divide(data, scale)), constant(1, data.dtype), zero, dtype=out_dtype)


@operator("qnn")
def dequantize(
    data: Value, input_scale: Value, input_zero_point: Value, axis: int = -1, out_dtype: str = "float32"
) -> Any:
    return as_type(ops.dequantize(data, *_along(axis, data, input_scale, input_zero_point)), out_dtype)


@operator("qnn")
def requantize(
    data: Value,
    input_scale: Value,
    input_zero_point: Value,
    output_scale: Value,
    output_zero_point: Value,
    axis: int = -1,
    rounding: str = "None",
    compute_dtype: str = "None",
    out_dtype: str = "int8",
) -> Any:
    one_of(rounding, ("None", *ROUNDINGS), "rounding")
    one_of(compute_dtype, ("None", *COMPUTE_TYPES), "compute_dtype")
    steps = _along(axis, data, input_scale, input_zero_point, output_scale, output_zero_point)
    return rescale(data, *steps, dtype=out_dtype, rounding=rounding, compute_dtype=compute_dtype)


def _saturated(x: Any, dtype: Any) -> Any:
    return as_type(ops.clip(x, dtype.lowest, dtype.highest), dtype)


def _sum(op: ops.Operator) -> Callable[..., Any]:
    def combine(lhs: list[Any], rhs: list[Any], scale: Value, zero: Value) -> Any:
        """Each term is rounded to the result's steps first."""
        terms = (rescale(x, old, at, scale, constant(0, "int32"), dtype="int32") for x, old, at in (lhs, rhs))
        return _saturated(ops.add(op(*terms), as_type(zero, "int32")), lhs[0].dtype)

    return combine


def _product(lhs: list[Any], rhs: list[Any], scale: Value, zero: Value) -> Any:
    factors = (ops.subtract(as_type(x, "int32"), as_type(own_zero, "int32")) for x, _, own_zero in (lhs, rhs))
    steps = ops.multiply(lhs[1], rhs[1]), ops.multiply(zero, 0), scale, zero
    return rescale(ops.multiply(*factors), *steps, dtype=lhs[0].dtype)


def _binary(name: str, combine: Callable[..., Any]) -> Callable[..., Any]:
    def definition(
        lhs: Value,
        rhs: Value,
        lhs_scale: Value,
        lhs_zero_point: Value,
        rhs_scale: Value,
        rhs_zero_point: Value,
        output_scale: Value,
        output_zero_point: Value,
        lhs_axis: int = -1,
        rhs_axis: int = -1,
    ) -> Any:
        lhs, rhs = _dynamic.broadcast(lhs, rhs)
        left = [lhs, *_along(lhs_axis, lhs, lhs_scale, lhs_zero_point)]
        right = [rhs, *_along(rhs_axis, rhs, rhs_scale, rhs_zero_point)]
        return combine(left, right, output_scale, output_zero_point)

    return define(f"qnn.{name}", definition)


add, subtract, mul = _binary("add", _sum(ops.add)), _binary("subtract", _sum(ops.subtract)), _binary("mul", _product)


@operator("qnn")
def concatenate(
    data: Values,
    input_scales: Values,
    input_zero_points: Values,
    output_scale: Value,
    output_zero_point: Value,
    axis: int,
) -> Any:
    parts = zip(data, input_scales, input_zero_points, strict=True)
    rescaled = (rescale(*part, output_scale, output_zero_point, dtype=data[0].dtype) for part in parts)
    return ops.concatenate(*rescaled, axis=axis)


@operator("qnn", in_full=window_in_full(2))
def conv2d(
    data: Value,
    kernel: Value,
    input_zero_point: Value,
    kernel_zero_point: Value,
    input_scale: Value,
    kernel_scale: Value,
    kernel_size: Any = None,
    channels: Any = None,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: str = "int32",
) -> Any:
    """The result's scale is the product of the two, and its zero point is 0."""
    x, w = (
        ops.change_layout(data, data_layout, "NCHW"),
        standard_weight(data, kernel, groups, channels, data_layout, kernel_layout),
    )
    w = declared_weight(w, channels, kernel_size)
    zeros = *_along(1, x, input_zero_point), *_along(0, w, kernel_zero_point)
    result = ops.integer_conv(x, w, *zeros, window=window(w.shape[2:], strides, dilation, padding), groups=groups)
    return ops.change_layout(as_type(result, out_dtype), "NCHW", out_layout or data_layout)


def _centered(x: Value, zero: Value, axis: int) -> Value:
    return ops.subtract(as_type(x, "int32"), as_type(_along(axis, x, zero)[0], "int32"))


@operator("qnn", in_full=window_in_full(2))
def conv2d_transpose(
    data: Value,
    weight: Value,
    input_zero_point: Value,
    kernel_zero_point: Value,
    input_scale: Value,
    kernel_scale: Value,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "IOHW",
    out_layout: str = "",
    output_padding: Any = (0, 0),
    out_dtype: str = "int32",
) -> Any:
    x = _centered(ops.change_layout(data, data_layout, "NCHW"), input_zero_point, 1)
    w = _centered(transposed_weight(data, weight, data_layout, kernel_layout), kernel_zero_point, 1)
    w = declared_weight(w, channels, kernel_size, 1, groups)
    result = topi.nn.conv_transpose(x, w, strides, padding, None, output_padding, groups, dilation)
    return ops.change_layout(as_type(result, out_dtype), "NCHW", out_layout or data_layout)


@operator("qnn", in_full=window_in_full(2))
def avg_pool2d(
    data: Value,
    input_scale: Value,
    input_zero_point: Value,
    output_scale: Value,
    output_zero_point: Value,
    pool_size: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NHWC",
    out_layout: str = "",
) -> Any:
    """As in TVM, the integers are averaged in the result's steps, and padding counts as the integer 0."""
    steps = rescale(data, input_scale, input_zero_point, output_scale, output_zero_point, dtype="int32")
    mean = topi.nn.pool2d(steps, pool_size, strides, dilation, padding, "avg", ceil_mode, layout, count_include_pad)
    return ops.change_layout(_saturated(mean, data.dtype), layout, out_layout or layout)


@operator("qnn")
def contrib_dense_pack(
    data: Value,
    weight: Value,
    input_zero_point: Value,
    kernel_zero_point: Value,
    input_scale: Value,
    kernel_scale: Value,
    kernel_layout: str = "NC",
    units: Any = None,
    out_dtype: str = "int32",
) -> Any:
    steps = input_zero_point, kernel_zero_point, input_scale, kernel_scale
    return get("qnn.dense").own_definition(
        data, ops.change_layout(weight, kernel_layout, "NC"), *steps, units, out_dtype
    )


@operator("qnn")
def dense(
    data: Value,
    weight: Value,
    input_zero_point: Value,
    kernel_zero_point: Value,
    input_scale: Value,
    kernel_scale: Value,
    units: Any = None,
    out_dtype: str = "int32",
) -> Any:
    weight = weight if units is None else _dynamic.assume(weight, 0, units)
    if units is not None and not same_size(weight.shape[0], units):
        raise TVMError(f"the weights don't have units={units}")
    return as_type(ops.integer_matmul(data, ops.swap_last_axes(weight), input_zero_point, kernel_zero_point), out_dtype)


@operator("qnn")
def batch_matmul(
    x: Value,
    y: Value,
    x_zero_point: Value,
    y_zero_point: Value,
    x_scale: Value,
    y_scale: Value,
    out_dtype: str = "int32",
) -> Any:
    x, y = _dynamic.broadcast(x, y, kept=2)
    return as_type(ops.integer_matmul(x, ops.swap_last_axes(y), x_zero_point, y_zero_point), out_dtype)


def _simulated(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def definition(data: Value, dtype: Value, scale: Value, zero_point: Value, axis: int = -1) -> Any:
        return function(data, dtype, scale, zero_point, axis)

    call = define(f"qnn.{name}", definition)

    def simulated(data: Any, dtype: Any, scale: Any, zero_point: Any, axis: int) -> Any:
        """The type is a name, or an expression that gives its code."""
        if isinstance(dtype, str):
            one_of(dtype, list(topi.nn.SQNN_DTYPE_TO_CODE), "type to simulate")
            dtype = topi.nn.SQNN_DTYPE_TO_CODE[dtype]
        return call(data, dtype, reshape(scale, [-1]), reshape(zero_point, [-1]), axis)

    return simulated


_simulated_quantize = _simulated("simulated_quantize", topi.nn.simulated_quantize)
_simulated_dequantize = _simulated("simulated_dequantize", topi.nn.simulated_dequantize)


def simulated_quantize(
    data: Any, output_scale: Any, output_zero_point: Any, axis: int = -1, out_dtype: Any = "int8"
) -> Any:
    return _simulated_quantize(data, out_dtype, output_scale, output_zero_point, axis)


def simulated_dequantize(
    data: Any, input_scale: Any, input_zero_point: Any, axis: int = -1, in_dtype: Any = "int8"
) -> Any:
    return _simulated_dequantize(data, in_dtype, input_scale, input_zero_point, axis)
