"""Converters for the layers of neural networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import (
    CONVERTERS,
    Result,
    converted,
    converts,
    reshaped,
    widened,
)
from tilewright.frontends.pytorch.products import unrounded
from tilewright.graph import Value
from tilewright.graph.effects import checked
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import same_size


def _each(numbers: Any, rank: int) -> list[Any]:
    """One number stands for that on every axis."""
    numbers = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    return numbers * rank if len(numbers) == 1 else numbers


def window_of(
    rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil: bool = False
) -> tuple[ops.Slide, ...]:
    columns = [_each(numbers, rank) for numbers in (size, stride or size, dilation, padding, padding)]
    if not all(isinstance(number, int) for column in columns[:3] for number in column):
        raise Error("the sizes and strides of its window must be whole numbers, not symbolic")
    return tuple(ops.Slide(*row, ceil) for row in zip(*columns, strict=True))  # type: ignore[call-arg, misc]


@converts("aten.convolution", "aten._convolution")
def convolution(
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
    window = window_of(x.ndim - 2, w.shape[2:], stride, padding, dilation)
    if transposed:
        pairs = zip(window, _each(output_padding, len(window)), strict=True)
        window = tuple(replace(slide, after=as_dim(slide.after - extra)) for slide, extra in pairs)
    attrs = {} if bias is None else unrounded(x)
    y = (ops.conv_transpose if transposed else ops.conv)(x, w, window=window, groups=groups, **attrs)
    return converted(affine(y, None, bias, axis=1), x.dtype)


def _pooling(rank: int, pool: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch pools tensors with no batch axis too."""

    def convert(x: Value, *arguments: Any) -> list[Value]:
        results = pool(rank, x if x.ndim == rank + 2 else ops.expand_dims(x, [0]), *arguments)
        return [reshaped(y, y.shape[-x.ndim :]) for y in ([results] if isinstance(results, Value) else results)]

    return convert


def _max_pool(
    rank: int, x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> list[Value]:
    window = window_of(rank, size, stride, padding, dilation, ceil)
    largest = ops.max_pool(x, window=window)
    return [largest, ops.max_positions(x, largest, window=window, last_nan=True)]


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
    return ops.average_pool(x, window=window_of(rank, size, stride, padding, ceil=ceil), count_padding=count_padding)


def _adaptive(average: bool) -> Callable[..., Value]:
    def pool(rank: int, x: Value, size: Any) -> Value:
        pairs = list(zip(x.shape[2:], _each(size, rank), strict=True))
        if all(same_size(new, 1) for _, new in pairs):
            return (ops.reduce_mean if average else ops.reduce_max)(x, axes=tuple(range(2, x.ndim)), keepdims=True)
        if all(isinstance(old, int) and isinstance(new, int) and new and old % new == 0 for old, new in pairs):
            window = window_of(rank, [old // new for old, new in pairs], (), 0)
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
    window = window_of(2, kernel, stride, padding, dilation)
    patches = patches if patches.ndim == 3 else ops.expand_dims(patches, [0])
    return reshaped(ops.fold_patches(patches, size=out.shape[-2:], window=window), out.shape)


def affine(y: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """With `axis`, the scale and the bias are vectors along it."""
    for op, factor in ((ops.multiply, scale), (ops.add, bias)):
        if factor is not None:
            y = op(y, converted(factor if axis is None else ops.along_axis(factor, axis, y.ndim), y.dtype))
    return y


@converts("aten.grid_sampler_2d", "aten.grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, method: int, padding: int, align_corners: bool) -> Value:
    methods, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    if x.ndim == 5:  # for volumes, a point that has no place lies outside, or else at the far edge
        is_lost = ops.isnan(grid) if paddings[padding] == "border" else ops.logical_not(ops.isfinite(grid))
        grid = ops.where(is_lost, -4 if paddings[padding] == "zeros" else 1, grid)
    options = {"padding": paddings[padding], "align_corners": align_corners, "folds_points": methods[method] != "cubic"}
    return ops.grid_sample(x, grid, method=methods[method], **options)


def _reduced_loss(losses: Value, reduction: int, out: Result) -> Value:
    """PyTorch numbers its reductions: none, mean, sum."""
    if reduction and losses.ndim:
        losses = ops.reduce_mean(losses) if reduction == 1 else ops.reduce_sum(losses)
    return reshaped(converted(losses, out.dtype), out.shape)


@converts("aten.binary_cross_entropy")
def _cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = 1, *, out: Result) -> Value:
    def probabilities(p: Value) -> Value:
        holds = ops.bitwise_and(ops.greater_equal(p, 0), ops.less_equal(p, 1))
        return widened(checked(p, holds, "a probability isn't between 0 and 1"))

    x, target = probabilities(x), probabilities(target)
    log_no, log_yes = (ops.maximum(log, -100) for log in (ops.log1p(ops.negative(x)), ops.log(x)))
    losses = ops.subtract(ops.multiply(ops.subtract(target, 1), log_no), ops.multiply(target, log_yes))
    return _reduced_loss(affine(losses, weight, None), reduction, out)
