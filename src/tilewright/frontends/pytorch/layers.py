"""Converters for the layers of neural networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, TRAINING, Result, converted, converts, expanded, reshaped
from tilewright.graph import Value
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import same_size


def _each(numbers: Any, rank: int) -> list[Any]:
    """One number stands for that on every axis."""
    numbers = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    return numbers * rank if len(numbers) == 1 else numbers


def _window(
    rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil: bool = False
) -> tuple[ops.Slide, ...]:
    columns = [_each(numbers, rank) for numbers in (size, stride or size, dilation, padding, padding)]
    if not all(isinstance(number, int) for column in columns[:3] for number in column):
        raise Error("the sizes and strides of its window must be whole numbers, not symbolic")
    return tuple(ops.Slide(*row, ceil) for row in zip(*columns, strict=True))  # type: ignore[call-arg, misc]


@converts("aten.convolution", "aten._convolution")
def _convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Dim],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_hints_for_cudnn: bool,
) -> Value:
    window = _window(x.ndim - 2, w.shape[2:], stride, padding, dilation)
    if transposed:
        pairs = zip(window, _each(output_padding, len(window)), strict=True)
        window = tuple(replace(slide, after=as_dim(slide.after - extra)) for slide, extra in pairs)
    y = (ops.conv_transpose if transposed else ops.conv)(x, w, window=window, groups=groups)
    return y if bias is None else ops.add(y, ops.along_axis(bias, 1, y.ndim))


def _pooling(rank: int, pool: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch pools tensors with no batch axis too."""

    def convert(x: Value, *arguments: Any) -> list[Value]:
        results = pool(rank, x if x.ndim == rank + 2 else ops.expand_dims(x, [0]), *arguments)
        return [reshaped(y, y.shape[-x.ndim :]) for y in ([results] if isinstance(results, Value) else results)]

    return convert


def _max_pool(
    rank: int, x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> list[Value]:
    window = _window(rank, size, stride, padding, dilation, ceil)
    largest = ops.max_pool(x, window=window)
    return [largest, ops.max_positions(x, largest, window=window)]


def _average_pool(
    rank: int,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor is not None:
        raise Error("divisor_override is not supported")
    return ops.average_pool(x, window=_window(rank, size, stride, padding, ceil=ceil), count_padding=count_padding)


def _adaptive(average: bool) -> Callable[..., Value]:
    def pool(rank: int, x: Value, size: Any) -> Value:
        pairs = list(zip(x.shape[2:], _each(size, rank), strict=True))
        if all(same_size(new, 1) for _, new in pairs):
            return (ops.reduce_mean if average else ops.reduce_max)(x, axes=tuple(range(2, x.ndim)), keepdims=True)
        if all(isinstance(old, int) and isinstance(new, int) and new and old % new == 0 for old, new in pairs):
            window = _window(rank, [old // new for old, new in pairs], (), 0)
            return (ops.average_pool if average else ops.max_pool)(x, window=window)
        return ops.adaptive_pool(x, size=tuple(new for _, new in pairs), average=average)

    return pool


for _rank in (2, 3):
    CONVERTERS[f"aten.max_pool{_rank}d_with_indices"] = _pooling(_rank, _max_pool)
    CONVERTERS[f"aten.avg_pool{_rank}d"] = _pooling(_rank, _average_pool)
    CONVERTERS[f"aten._adaptive_avg_pool{_rank}d"] = _pooling(_rank, _adaptive(True))
    CONVERTERS[f"aten.adaptive_max_pool{_rank}d"] = _pooling(_rank, _adaptive(False))


@converts("aten.col2im")
def _fold(patches: Value, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any, *, out: Result) -> Value:
    window = _window(2, kernel, stride, padding, dilation)
    patches = patches if patches.ndim == 3 else ops.expand_dims(patches, [0])
    return reshaped(ops.fold_patches(patches, size=out.shape[-2:], window=window), out.shape)


def _affine(y: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """With `axis`, the scale and the bias are vectors along it."""
    for op, factor in ((ops.multiply, scale), (ops.add, bias)):
        if factor is not None:
            y = op(y, converted(factor if axis is None else ops.along_axis(factor, axis, y.ndim), y.dtype))
    return y


@converts("aten._native_batch_norm_legit_no_training")
def _batch_norm(x: Value, scale: Any, bias: Any, mean: Value, variance: Value, _: float, epsilon: float) -> list[Value]:
    scale, bias = (given or expanded(converted(n, mean.dtype), mean.shape) for given, n in ((scale, 1), (bias, 0)))
    return [ops.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)]


@converts("aten._native_batch_norm_legit.no_stats")
def _own_statistics_norm(x: Value, scale: Any, bias: Any, training: bool, _: float, epsilon: float) -> list[Value]:
    """Instance norms and standardised weights come as this."""
    return [_affine(ops.standardize(x, axes=(0, *range(2, x.ndim)), epsilon=epsilon), scale, bias, axis=1)]


@converts("aten._native_batch_norm_legit.default", "aten._native_batch_norm_legit_functional", "aten.native_batch_norm")
def _any_batch_norm(x: Value, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float) -> Any:
    if mean is None:
        return _own_statistics_norm(x, scale, bias, training, *rest)
    if training:
        raise Error(TRAINING)
    return _batch_norm(x, scale, bias, mean, variance, *rest)


@converts("aten.native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[Dim], scale: Any, bias: Any, epsilon: float) -> list[Value]:
    return [_affine(ops.standardize(x, axes=tuple(range(x.ndim - len(shape), x.ndim)), epsilon=epsilon), scale, bias)]


@converts("aten.native_group_norm")
def _group_norm(
    x: Value, scale: Any, bias: Any, _n: Dim, _c: Dim, _hw: Dim, groups: int, epsilon: float
) -> list[Value]:
    grouped = ops.reshape(x, shape=(x.shape[0], groups, as_dim(x.shape[1] // groups), *x.shape[2:]))
    y = ops.standardize(grouped, axes=tuple(range(2, grouped.ndim)), epsilon=epsilon)
    scale, bias = (given and ops.reshape(given, shape=(groups, -1, *[1] * (x.ndim - 2))) for given in (scale, bias))
    return [ops.reshape(_affine(y, scale, bias), shape=x.shape)]


@converts("aten.native_dropout")
def _dropout(x: Value, share: float, training: bool | None) -> list[Value]:
    if share and training is not False:
        raise Error(TRAINING)
    return [x, expanded(converted(True, "bool"), x.shape)]


def _resized(x: Value, scales: Any, method: str, align_corners: bool, antialias: bool, out: Result) -> Value:
    """PyTorch places the samples by the scales if it is given any, and otherwise by the sizes."""
    options: dict[str, Any] = {"method": method, "coordinates": "align_corners" if align_corners else "half_pixel"}
    if method.startswith("nearest"):
        coordinates = "asymmetric" if method == "nearest" else "tf_half_pixel_for_nn"
        options = {"coordinates": coordinates, "rounding": "floor"}
    if antialias:
        options |= {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}
    if scales and None not in scales and not align_corners:
        # An axis that keeps its size is copied, whatever its scale.
        kept = [
            1.0 if same_size(a, b) else scale for scale, a, b in zip(scales, x.shape[2:], out.shape[2:], strict=True)
        ]
        options["scales"] = (1.0, 1.0, *(scales if method == "cubic" or antialias else kept))
    return ops.resize(x, shape=(*x.shape[:2], *out.shape[2:]), **options)


def _upsampling(method: str, antialias: bool = False) -> Callable[..., Value]:
    def convert(x: Value, size: Any, *rest: Any, out: Result) -> Value:
        align_corners, *scales = (False, *rest) if method.startswith("nearest") else rest
        given = scales[0] if scales and isinstance(scales[0], list | tuple) else scales
        return _resized(x, given if len(given) == x.ndim - 2 else None, method, align_corners, antialias, out)

    return convert


_UPSAMPLINGS = {
    **{f"upsample_nearest{rank}d": _upsampling("nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _upsampling("nearest-exact") for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _upsampling("linear")),
    "upsample_bicubic2d": _upsampling("cubic"),
    "_upsample_bilinear2d_aa": _upsampling("linear", antialias=True),
    "_upsample_bicubic2d_aa": _upsampling("cubic", antialias=True),
}
CONVERTERS.update({f"aten.{name}.{form}": each for name, each in _UPSAMPLINGS.items() for form in ("default", "vec")})


@converts("tilewright.interpolate")
def _interpolate(x: Value, size: Any, scales: Any, mode: str, align_corners: bool | None, *, out: Result) -> Value:
    method = "linear" if mode.endswith("linear") else mode.removeprefix("bi")
    return _resized(x, scales, method, bool(align_corners), False, out)


@converts("aten.grid_sampler_2d", "aten.grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, method: int, padding: int, align_corners: bool) -> Value:
    methods, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return ops.grid_sample(x, grid, method=methods[method], padding=paddings[padding], align_corners=align_corners)
