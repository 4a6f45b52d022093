"""NNVM's operators under their own names and defaults. Each is one of Relay's definitions, or a few together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from nnvm._signature import Operator
from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.graph.autodiff import gradients, stop_gradient
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.ops.rules import normal_axes
from tvm import relay, topi
from tvm.error import TVMError
from tvm.topi._adapt import as_type

OPERATORS: dict[str, Operator] = {}


def _operator(**rules: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda definition: OPERATORS.update({definition.__name__: Operator(definition, **rules)})


def _relay(name: str, *operands: Any, **attrs: Any) -> Any:
    return relay.op.get(name).definition(*operands, **attrs)


def _for_each_channel(call: Any) -> list[Any]:
    return [(call.data.shape[call.axis],)] * (len(call.inputs) - 1)


def _require_one_shape(*operands: Value) -> None:
    if not all(same_shape(x.shape, operands[0].shape) for x in operands):
        raise TVMError(f"the shapes {' and '.join(format_shape(x.shape) for x in operands)} must be the same")


def _unary(name: str) -> Operator:
    return Operator(lambda data: _relay(name, data), one_shape=name != "nn.batch_flatten")


def _binary(name: str, *, broadcasts: bool) -> Operator:
    def definition(lhs: Value, rhs: Value) -> Any:
        """Even a comparison gives the type of its operands."""
        if not broadcasts:
            _require_one_shape(lhs, rhs)
        return as_type(_relay(name, lhs, rhs), lhs.dtype)

    return Operator(definition, one_shape=not broadcasts)


def _with_scalar(name: str, *, reflected: bool) -> Operator:
    def definition(data: Value, *, scalar: float) -> Any:
        number = constant(scalar, data.dtype)
        return _relay(name, number, data) if reflected else _relay(name, data, number)

    return Operator(definition, one_shape=True)


def _reduction(name: str) -> Operator:
    def definition(
        data: Value, *, axis: Any = (), keepdims: bool = False, exclude: bool = False, dtype: Any = ""
    ) -> Any:
        result = _relay(name, data, None if axis == () else axis, keepdims, exclude)
        return as_type(result, dtype) if name.startswith("arg") else result

    return Operator(definition)


_SAME_NAMES = "abs ceil copy exp floor log logical_not negative ones_like round sigmoid sqrt tanh trunc zeros_like"
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "mod": "mod", "pow": "power"}
_BROADCASTING = "equal not_equal greater greater_equal less less_equal left_shift right_shift"
OPERATORS |= {name: _unary(name) for name in _SAME_NAMES.split()}
OPERATORS["block_grad"] = Operator(lambda data: stop_gradient(data), one_shape=True)
OPERATORS |= {"flatten": _unary("nn.batch_flatten"), "relu": _unary("nn.relu")}
OPERATORS |= {name: _binary(name, broadcasts=False) for name in ("greater", "less", "logical_and", "logical_or")}
OPERATORS |= {f"elemwise_{short}": _binary(name, broadcasts=False) for short, name in _ARITHMETIC.items()}
OPERATORS |= {
    f"broadcast_{short}": _binary(name, broadcasts=True)
    for short, name in (
        _ARITHMETIC | {"max": "maximum", "min": "minimum"} | {n: n for n in _BROADCASTING.split()}
    ).items()
}
OPERATORS |= {
    f"__{side}{short}_scalar__": _with_scalar(name, reflected=bool(side))
    for short, name in (_ARITHMETIC | {"lshift": "left_shift", "rshift": "right_shift"}).items()
    for side in ("", "r")
}
OPERATORS |= {name: _reduction(name) for name in ("sum", "prod", "mean", "max", "min", "argmax", "argmin")}


@_operator(one_shape=True)
def elemwise_sum(*args: Value, num_args: int = 0) -> Any:
    _require_one_shape(*args)
    return topi.elemwise_sum(args)


@_operator()
def cast(data: Value, *, dtype: str) -> Any:
    return _relay("cast", data, dtype)


@_operator(one_shape=True)
def clip(data: Value, *, a_min: float, a_max: float) -> Any:
    return _relay("clip", data, a_min, a_max)


@_operator()
def where(condition: Value, x: Value, y: Value) -> Any:
    """A vector of conditions chooses whole rows."""
    return _relay("where", ops.along_axis(condition, 0, x.ndim) if condition.ndim == 1 else condition, x, y)


@_operator()
def full(*, shape: Any, fill_value: float, dtype: str = "float32") -> Any:
    return _relay("full", constant(fill_value, dtype), shape)


@_operator()
def zeros(*, shape: Any, dtype: str = "float32") -> Any:
    return _relay("zeros", shape, dtype)


@_operator()
def ones(*, shape: Any, dtype: str = "float32") -> Any:
    return _relay("ones", shape, dtype)


@_operator()
def full_like(data: Value, *, fill_value: float) -> Any:
    return _relay("full_like", data, constant(fill_value, data.dtype))


@_operator()
def reshape(data: Value, *, shape: Any) -> Any:
    return _relay("reshape", data, shape)


@_operator()
def reshape_like(data: Value, shape_like: Value) -> Any:
    return _relay("reshape_like", data, shape_like)


@_operator()
def expand_dims(data: Value, *, axis: int, num_newaxis: int = 1) -> Any:
    return _relay("expand_dims", data, axis, num_newaxis)


@_operator()
def expand_like(input: Value, shape_like: Value, *, axis: Any = (), exclude: bool = False) -> Any:
    """Undoes a reduction of `shape_like` that had these attributes."""
    named = normal_axes(None if axis == () else axis, shape_like.ndim)
    axes = [n for n in range(shape_like.ndim) if n not in named] if exclude and axis != () else named
    return (
        topi.broadcast_to(input, shape_like.shape)
        if input.ndim == shape_like.ndim
        else topi.expand_like(input, shape_like, axes)
    )


@_operator()
def broadcast_to(data: Value, *, shape: Sequence[int]) -> Any:
    """A size of 0 keeps the data's."""
    return _relay("broadcast_to", data, [size or data.shape[n - len(shape)] for n, size in enumerate(shape)])


@_operator()
def collapse_sum(data: Value, as_: Value) -> Any:
    return _relay("collapse_sum_like", data, as_)


@_operator()
def squeeze(data: Value, *, axis: Any = ()) -> Any:
    return _relay("squeeze", data, None if axis == () else axis)


@_operator()
def transpose(data: Value, *, axes: Any = ()) -> Any:
    return _relay("transpose", data, axes)


@_operator()
def flip(data: Value, *, axis: int = 0) -> Any:
    return _relay("reverse", data, axis)


@_operator()
def concatenate(*data: Value, axis: int = 1) -> Any:
    return _relay("concatenate", data, axis)


def _parts(call: Any) -> int:
    return call.indices_or_sections if isinstance(call.indices_or_sections, int) else len(call.indices_or_sections) + 1


@_operator(outputs=_parts)
def split(data: Value, *, indices_or_sections: Any, axis: int = 1) -> Any:
    return _relay("split", data, indices_or_sections, axis)


@_operator()
def strided_slice(data: Value, *, begin: Any, end: Any, stride: Any = ()) -> Any:
    return _relay("strided_slice", data, begin, end, stride)


@_operator()
def slice_like(data: Value, slice_like: Value, *, axis: Any = ()) -> Any:
    return _relay("slice_like", data, slice_like, (axis,) if isinstance(axis, int) else axis)


@_operator()
def take(data: Value, indices: Value, *, axis: int | None = None) -> Any:
    return _relay("take", data, _as_indices(indices), axis)


@_operator()
def gather_nd(data: Value, indices: Value) -> Any:
    return _relay("gather_nd", data, _as_indices(indices))


def _as_indices(indices: Value) -> Any:
    """Inputs are float32 unless a program says otherwise, so indices may be too."""
    return as_type(indices, "int32") if indices.dtype.is_float else indices


@_operator()
def pad(data: Value, *, pad_width: Any, pad_value: float = 0.0) -> Any:
    return _relay("nn.pad", data, pad_width, pad_value)


@_operator(weights=lambda call: [(call.units, call.data.shape[-1]), (call.units,)])
def dense(data: Value, weight: Value, bias: Value | None = None, *, units: int, use_bias: bool = True) -> Any:
    product = _relay("nn.dense", data, weight, units)
    return _relay("nn.bias_add", product, bias, -1) if bias else product


@_operator()
def matmul(lhs: Value, rhs: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Sums over the last axis of one and the first of the other. A flag first reverses all of its operand's axes."""
    a, b = (topi.transpose(x) if flag else x for x, flag in ((lhs, transpose_a), (rhs, transpose_b)))
    return topi.tensordot(a, b, 1)


def _convolution(name: str) -> Operator:
    transposed = name.endswith("transpose")

    def in_relay(kernel_layout: str) -> str:
        """NNVM calls a transposed convolution's input channels O, where Relay now calls them I."""
        return kernel_layout.translate(str.maketrans("IOio", "OIoi")) if transposed else kernel_layout

    def definition(
        data: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        channels: int,
        kernel_size: Any,
        strides: Any = (1, 1),
        padding: Any = (0, 0),
        dilation: Any = (1, 1),
        groups: int = 1,
        layout: str = "NCHW",
        kernel_layout: str = "OIHW",
        out_layout: str = "",
        out_dtype: str = "",
        output_padding: Any = (0, 0),
        use_bias: bool = True,
    ) -> Any:
        out_layout = out_layout if out_layout not in ("", "__undef__") else layout
        extra = {"output_padding": output_padding} if transposed else {}
        window = strides, padding, dilation, groups, channels, kernel_size
        dtype = "" if out_dtype == "same" else out_dtype
        y = _relay(name, data, weight, *window, layout, in_relay(kernel_layout), "NCHW", out_dtype=dtype, **extra)
        y = _relay("nn.bias_add", y, as_type(ops.reshape(bias, shape=(-1,)), y.dtype)) if bias else y
        return ops.change_layout(y, "NCHW", out_layout)

    def weights(call: Any) -> list[Any]:
        rule = relay.op.get(name).weights
        assert rule is not None
        layouts = {"data_layout": call.layout, "kernel_layout": in_relay(call.kernel_layout)}
        return [*rule(SimpleNamespace(**vars(call) | layouts)), (call.channels,)]

    return Operator(definition, weights)


def _pool(name: str) -> Operator:
    def definition(
        data: Value,
        *,
        pool_size: Any,
        strides: Any = (1, 1),
        padding: Any = (0, 0),
        layout: str = "NCHW",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Any:
        return _relay(name, data, pool_size, strides, 1, padding, layout, "", ceil_mode, count_include_pad)

    return Operator(definition)


def _global_pool(name: str) -> Operator:
    return Operator(lambda data, *, layout="NCHW": _relay(name, data, layout))


def _softmax(name: str) -> Operator:
    return Operator(lambda data, *, axis=-1: _relay(name, data, axis))


OPERATORS |= {name: _convolution(f"nn.{name}") for name in ("conv2d", "conv2d_transpose")}
OPERATORS |= {name: _pool(f"nn.{name}") for name in ("max_pool2d", "avg_pool2d")}
OPERATORS |= {name: _global_pool(f"nn.{name}") for name in ("global_max_pool2d", "global_avg_pool2d")}
OPERATORS |= {name: _softmax(f"nn.{name}") for name in ("softmax", "log_softmax")}


@_operator()
def leaky_relu(data: Value, *, alpha: float = 0.25) -> Any:
    return _relay("nn.leaky_relu", data, alpha)


@_operator(weights=_for_each_channel)
def prelu(data: Value, alpha: Value, *, axis: int = 1) -> Any:
    return _relay("nn.prelu", data, alpha, axis)


@_operator()
def dropout(data: Value, *, rate: float = 0.5) -> Any:
    return data


@_operator(weights=_for_each_channel)
def batch_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    center: bool = True,
    scale: bool = True,
) -> Any:
    return _relay("nn.batch_norm", data, gamma, beta, moving_mean, moving_var, axis, epsilon, center, scale)[0]


@_operator()
def lrn(data: Value, *, size: int, axis: int = 1, alpha: float = 1e-4, beta: float = 0.75, bias: float = 2) -> Any:
    return _relay("nn.lrn", data, size, axis, bias, alpha, beta)


@_operator()
def l2_normalize(data: Value, *, eps: float, axis: Any = None) -> Any:
    return _relay("nn.l2_normalize", data, eps, axis)


@_operator()
def upsampling(data: Value, *, scale: int, layout: str = "NCHW", method: str = "NEAREST_NEIGHBOR") -> Any:
    return _relay("nn.upsampling", data, scale, scale, layout, method)


@_operator()
def resize(
    data: Value, *, size: Any, layout: str = "NCHW", method: str = "BILINEAR", align_corners: bool = False
) -> Any:
    return _relay("image.resize", data, size, layout, method, bool(align_corners))


@_operator()
def multibox_prior(
    data: Value,
    *,
    sizes: Any = (1.0,),
    ratios: Any = (1.0,),
    steps: Any = (-1.0, -1.0),
    offsets: Any = (0.5, 0.5),
    clip: bool = False,
) -> Any:
    return _relay("vision.multibox_prior", data, sizes, ratios, steps, offsets, clip)


@_operator(outputs=lambda _: 2)
def multibox_transform_loc(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
) -> Any:
    return _relay("vision.multibox_transform_loc", cls_prob, loc_pred, anchor, clip, threshold, variances)


@_operator()
def non_max_suppression(
    data: Value,
    valid_count: Value,
    *,
    return_indices: bool = True,
    iou_threshold: float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    max_output_size: int = -1,
    invalid_to_bottom: bool = False,
) -> Any:
    limits, columns = (max_output_size, iou_threshold, force_suppress, top_k), (coord_start, score_index, id_index)
    counts, modes = _as_indices(valid_count), (return_indices, invalid_to_bottom)
    result = _relay("vision.non_max_suppression", data, counts, None, *limits, *columns, *modes)
    return result[0] if return_indices else result


@_operator()
def yolo_reorg(data: Value, *, stride: int = 1) -> Any:
    return _relay("vision.yolo_reorg", data, stride)


def _shapes_of_heads(call: Any) -> list[Any]:
    return [None] * (call.num_ys - 1) + [y.shape for y in call.inputs[: call.num_ys]]


@_operator(weights=_shapes_of_heads, outputs=lambda call: call.num_xs)
def _gradient(*args: Value, num_ys: int, num_xs: int) -> list[Value]:
    """Takes results, the gradients at them, and the values at which gradients are wanted. See `graph.gradients`."""
    if len(args) != 2 * num_ys + num_xs:
        raise TVMError(f"it takes {2 * num_ys + num_xs} inputs")
    return gradients(args[:num_ys], args[num_ys : 2 * num_ys], args[2 * num_ys :])
