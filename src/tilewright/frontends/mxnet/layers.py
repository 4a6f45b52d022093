"""MXNet's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.converters import Converters
from tilewright.graph import Value
from tilewright.ir.shapes import ceil_div, is_static, product, same_shape
from tilewright.ops.rules import normal_axis, one_of

CONVERTERS = Converters(
    # These concern training or speed, or repeat what the inputs' shapes say.
    """ctx_group cudnn_off cudnn_tune force_mirroring grad_scale ignore_label input_dim lr_mult mirror_stage momentum
    no_bias normalization num_args num_filter num_hidden out_grad output_dim smooth_alpha sparse_grad use_global_stats
    use_ignore wd_mult workspace""".split()  # noqa: SIM905
)
converts = CONVERTERS.converts

LOSSES = ("SoftmaxOutput", "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput")


def _kernel_shapes(x: Value, attrs: Mapping[str, Any], *, transposed: bool = False) -> list[Any]:
    filters, groups, last = attrs["num_filter"], attrs.get("num_group", 1), _is_channels_last(attrs.get("layout"))
    channels = x.shape[-1 if last else 1]
    outer, inner = (channels, filters // groups) if transposed else (filters, channels // groups)
    return [(outer, *attrs["kernel"], inner) if last else (outer, inner, *attrs["kernel"]), (filters,)]


def _dense_shapes(x: Value, attrs: Mapping[str, Any]) -> list[Any]:
    depth = product(x.shape[1:]) if attrs.get("flatten", True) else x.shape[-1]
    return [(attrs["num_hidden"], depth), (attrs["num_hidden"],)]


WEIGHTED: dict[str, Callable[[Value, Mapping[str, Any]], list[Any]]] = {
    "BatchNorm": lambda x, attrs: [(x.shape[attrs.get("axis", 1)],)] * 4,
    "Convolution": _kernel_shapes,
    "Deconvolution": lambda x, attrs: _kernel_shapes(x, attrs, transposed=True),
    "FullyConnected": _dense_shapes,
    "InstanceNorm": lambda x, attrs: [x.shape[1:2]] * 2,
    "LayerNorm": lambda x, attrs: [(x.shape[attrs.get("axis", -1)],)] * 2,
    "LeakyReLU": lambda x, attrs: [x.shape[1:2]],
}
"""The shapes of each layer's weights, for a symbol that comes without them."""


def _is_channels_last(layout: str | None) -> bool:
    return bool(layout and layout.endswith("C"))


def _in_layout(layout: str | None, function: Callable[..., Any], *tensors: Value) -> Any:
    if not _is_channels_last(layout):
        return function(*tensors)
    rank = tensors[0].ndim
    result = function(*(ops.transpose(x, axes=(0, rank - 1, *range(1, rank - 1))) for x in tensors))
    return ops.transpose(result, axes=(0, *range(2, rank), 1))


def _window(kernel: Sequence[int], stride: Any, dilate: Any, pad: Any, ceil: bool = False) -> tuple[ops.Slide, ...]:
    """An empty tuple means the default."""
    ones, zeros = [1] * len(kernel), [0] * len(kernel)
    parts = zip(kernel, stride or ones, dilate or ones, pad or zeros, strict=True)
    return tuple(ops.Slide(size, step, gap, width, width, ceil) for size, step, gap, width in parts)


def _biased(x: Value, bias: Value | None, axis: int = 1) -> Any:
    return x if bias is None else ops.add(x, ops.along_axis(bias, axis, x.ndim))


@converts("Convolution", "Convolution_v1")
def convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel: Any,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    num_group: int = 1,
    layout: str | None = None,
) -> Any:
    window = _window(kernel, stride, dilate, pad)
    return _in_layout(layout, lambda x, w: _biased(ops.conv(x, w, window=window, groups=num_group), bias), x, w)


@converts("Deconvolution")
def deconvolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel: Any,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    adj: Any = (),
    target_shape: Any = (),
    num_group: int = 1,
    layout: str | None = None,
) -> Any:
    if any(target_shape):
        raise Error("target_shape is not supported; use pad and adj")
    extras = zip(_window(kernel, stride, dilate, pad), adj or [0] * len(kernel), strict=True)
    window = tuple(replace(slide, after=slide.after - extra) for slide, extra in extras)
    return _in_layout(
        layout, lambda x, w: _biased(ops.conv_transpose(x, w, window=window, groups=num_group), bias), x, w
    )


def flattened(x: Value) -> Any:
    return ops.reshape(x, shape=(x.shape[0], product(x.shape[1:])))


@converts("FullyConnected")
def fully_connected(x: Value, w: Value, bias: Value | None = None, *, flatten: bool = True) -> Any:
    return _biased(ops.dot(flattened(x) if flatten else x, ops.swap_last_axes(w)), bias, -1)


@converts("Pooling", "Pooling_v1")
def pooling(
    x: Value,
    *,
    kernel: Any = (),
    pool_type: str = "max",
    global_pool: bool = False,
    stride: Any = (),
    pad: Any = (),
    pooling_convention: str = "valid",
    count_include_pad: bool = True,
    layout: str | None = None,
) -> Any:
    one_of(pool_type, ("max", "avg", "sum") if global_pool else ("max", "avg"), "pool_type")
    one_of(pooling_convention, ("valid", "full"), "pooling_convention")

    def pooled(x: Value) -> Any:
        if global_pool:
            reduce = {"max": ops.reduce_max, "avg": ops.reduce_mean, "sum": ops.reduce_sum}[pool_type]
            return reduce(x, axes=tuple(range(2, x.ndim)), keepdims=True)
        window = _window(kernel, stride, (), pad, pooling_convention == "full")
        if pooling_convention == "full" and is_static(x.shape[2:]):
            full = [ceil_div(n + 2 * s.before - s.size, s.stride) + 1 for s, n in zip(window, x.shape[2:], strict=True)]
            if not same_shape(full, list(map(ops.Slide.positions, window, x.shape[2:]))):
                raise Error("its last window lies wholly outside the input")
        if pool_type == "max":
            return ops.max_pool(x, window=window)
        return ops.average_pool(x, window=window, count_padding=bool(count_include_pad))

    return _in_layout(layout, pooled, x)


@converts("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(x: Value, *, output_size: Any = (1,)) -> Any:
    size = output_size if isinstance(output_size, tuple) else (output_size,)
    return ops.adaptive_pool(x, size=(size * 2)[:2] or (1, 1), average=True)


@converts("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm")
def batch_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
    output_mean_var: bool = False,
) -> Any:
    scale = ops.integer_power(gamma, exponent=0) if fix_gamma else gamma
    return ops.batch_norm(x, scale, beta, mean, variance, epsilon=eps, axis=axis)


@converts("LayerNorm")
def layer_norm(
    x: Value, gamma: Value, beta: Value, *, axis: int = -1, eps: float = 1e-5, output_mean_var: bool = False
) -> Any:
    standard = ops.standardize(x, axes=(normal_axis(axis, x.ndim),), epsilon=eps)
    return _biased(ops.multiply(standard, ops.along_axis(gamma, axis, x.ndim)), beta, axis)


@converts("InstanceNorm")
def instance_norm(x: Value, gamma: Value, beta: Value, *, eps: float = 1e-3) -> Any:
    standard = ops.standardize(x, axes=tuple(range(2, x.ndim)), epsilon=eps)
    return _biased(ops.multiply(standard, ops.along_axis(gamma, 1, x.ndim)), beta)


@converts("LRN")
def local_response_norm(x: Value, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2) -> Any:
    return ops.local_response_norm(x, size=nsize, alpha=alpha, beta=beta, bias=knorm)


@converts("L2Normalization")
def l2_normalization(x: Value, *, eps: float = 1e-10, mode: str = "instance") -> Any:
    axes = {"instance": range(1, x.ndim), "channel": [1], "spatial": range(2, x.ndim)}[mode]
    return ops.divide(x, ops.sqrt(ops.add(ops.reduce_sum(ops.multiply(x, x), axes=tuple(axes), keepdims=True), eps)))


@converts("Activation")
def activation(x: Value, *, act_type: str) -> Any:
    one_of(act_type, ("relu", "sigmoid", "tanh", "softrelu", "softsign"), "act_type")
    return ops.softplus(x) if act_type == "softrelu" else CONVERTERS[act_type](x)


@converts("LeakyReLU")
def leaky_relu(
    x: Value,
    gamma: Value | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Any:
    one_of(act_type, ("leaky", "prelu", "rrelu", "elu", "selu", "gelu"), "act_type")
    if act_type == "prelu":
        assert gamma is not None
        return ops.prelu(x, ops.along_axis(gamma, min(1, x.ndim - 1), x.ndim) if gamma.ndim == 1 else gamma)
    if act_type in ("leaky", "rrelu"):
        return ops.prelu(x, slope if act_type == "leaky" else (lower_bound + upper_bound) / 2)
    return ops.elu(x, alpha=slope) if act_type == "elu" else ops.selu(x) if act_type == "selu" else ops.gelu(x)


@converts("Dropout")
def dropout(x: Value, *, p: float = 0.5, mode: str = "training", axes: Any = ()) -> Any:
    one_of(mode, ("training",), "mode for inference")
    return x


@converts("softmax")
def softmax(x: Value, *, axis: int = -1, temperature: float = 1.0, use_length: bool = False) -> Any:
    return ops.softmax(x if temperature == 1 else ops.divide(x, temperature), axis=axis)


@converts("log_softmax")
def log_softmax(x: Value, *, axis: int = -1, temperature: float = 1.0) -> Any:
    return ops.log_softmax(x if temperature == 1 else ops.divide(x, temperature), axis=axis)


@converts("SoftmaxOutput")
def softmax_output(x: Value, *, multi_output: bool = False, preserve_shape: bool = False) -> Any:
    if multi_output or preserve_shape:
        return ops.softmax(x, axis=1 if multi_output else -1)
    return ops.reshape(ops.softmax(flattened(x)), shape=x.shape)


@converts("SoftmaxActivation")
def softmax_activation(x: Value, *, mode: str = "instance") -> Any:
    return softmax_output(x, multi_output=mode == "channel")


@converts("Embedding")
def embedding(indices: Value, table: Value, *, dtype: str = "") -> Any:
    return CONVERTERS["take"](table, indices)


@converts("UpSampling")
def upsampling(x: Value, *, scale: int, sample_type: str, multi_input_mode: str = "concat") -> Any:
    one_of(sample_type, ("nearest",), "sample_type")
    return ops.resize(x, scales=(1, 1, scale, scale), coordinates="asymmetric", rounding="floor")


@converts("_contrib_BilinearResize2D")
def bilinear_resize(
    x: Value,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Any:
    one_of(mode, ("size",), "mode")
    if scale_height is not None:
        height, width = int(x.shape[2] * scale_height), int(x.shape[3] * (scale_width or scale_height))  # type: ignore[arg-type]
    coordinates = "align_corners" if align_corners else "half_pixel"
    return ops.resize(x, shape=(*x.shape[:2], height, width), method="linear", coordinates=coordinates)
