"""Converters for the backward operators that PyTorch doesn't decompose. Most differentiate the forward converter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ops
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, expanded, reshaped, widened
from tilewright.frontends.pytorch.layers import convolution, window_of
from tilewright.frontends.pytorch.resizing import resized
from tilewright.graph import Value
from tilewright.graph.autodiff import gradients, stop_gradient
from tilewright.ir import Dim


def _pulled_back(gradient: Value, forward: Callable[..., Value], *operands: Value) -> list[Value]:
    """The gradient at each operand through `forward` alone, even if one operand was computed from another."""
    leaves = [stop_gradient(x) for x in operands]
    return gradients([forward(*leaves)], [gradient], leaves)


@converts("aten.convolution_backward")
def _convolution_backward(gradient: Value, x: Value, w: Value, _bias_shape: Any, *options: Any) -> list[Value]:
    """The last option says which results are wanted. The others cost nothing, since nobody reads them."""
    at_input, at_weights = _pulled_back(gradient, lambda x, w: convolution(x, w, None, *options[:-1]), x, w)
    at_bias = ops.reduce_sum(widened(gradient), axes=(0, *range(2, gradient.ndim)))
    return [at_input, at_weights, converted(at_bias, w.dtype)]


def _max_pool_backward(rank: int) -> Callable[..., Value]:
    def convert(gradient: Value, x: Value, *arguments: Any) -> Value:
        *options, winners = arguments
        if x.ndim == rank + 1:
            gradient, winners = (ops.expand_dims(y, [0]) for y in (gradient, winners))
        window = window_of(rank, *options)
        return reshaped(ops.max_pool_gradient(gradient, winners, size=x.shape[-rank:], window=window), x.shape)

    return convert


def _average_pool_backward(forward: str) -> Callable[..., Value]:
    def convert(gradient: Value, x: Value, *options: Any) -> Value:
        options = options or (gradient.shape[-int(forward[-2]) :],)
        return _pulled_back(gradient, lambda x: CONVERTERS[forward](x, *options)[0], x)[0]

    return convert


for _rank in (2, 3):
    CONVERTERS[f"aten.max_pool{_rank}d_with_indices_backward"] = _max_pool_backward(_rank)
    for _name in (f"aten.avg_pool{_rank}d", f"aten._adaptive_avg_pool{_rank}d"):
        CONVERTERS[f"{_name}_backward"] = _average_pool_backward(_name)


@converts(*(f"aten.replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def _replication_backward(gradient: Value, x: Value, amounts: Sequence[Dim]) -> Value:
    return _pulled_back(gradient, lambda x: CONVERTERS["aten.replication_pad1d"](x, amounts), x)[0]


@converts("tilewright.interpolate_backward")
def _interpolate_backward(
    gradient: Value,
    _shape: Any,
    _size: Any,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
    *,
    out: Result,
) -> Value:
    def forward(x: Value) -> Value:
        return resized(x, gradient.shape, scales, mode, align_corners, antialias, out)

    anything = expanded(converted(0, gradient.dtype), out.shape)  # resizing is linear
    return _pulled_back(gradient, forward, anything)[0]
