"""Converters for batch, layer and group norms. Their later results are the statistics that a gradient needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import TRAINING, Result, converted, converts, expanded, widened
from tilewright.frontends.pytorch.layers import affine
from tilewright.graph import Value
from tilewright.ir import Dim, as_dim


def _standardized(x: Value, axes: tuple[int, ...], epsilon: float, out: Result) -> tuple[Value, Value, Value]:
    """With the mean, and the reciprocal of the deviation."""
    wide = widened(x)
    mean = ops.reduce_mean(wide, axes=axes, keepdims=True)
    centred = ops.subtract(wide, mean)
    variance = ops.reduce_mean(ops.integer_power(centred, exponent=2), axes=axes, keepdims=True)
    factor = ops.rsqrt(ops.add(variance, epsilon))
    y = ops.multiply(centred, factor) if out.wants_more else ops.standardize(wide, axes=axes, epsilon=epsilon)
    return y, mean, factor


@converts("aten._native_batch_norm_legit_no_training")
def _batch_norm(x: Value, scale: Any, bias: Any, mean: Value, variance: Value, _: float, epsilon: float) -> list[Value]:
    scale, bias = (given or expanded(converted(n, mean.dtype), mean.shape) for given, n in ((scale, 1), (bias, 0)))
    return [ops.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)]


@converts("aten._native_batch_norm_legit.no_stats")
def _own_statistics_norm(
    x: Value, scale: Any, bias: Any, training: bool, _: float, epsilon: float, *, out: Result
) -> list[Value]:
    """Instance norms and standardised weights come as this."""
    y, mean, factor = _standardized(x, (0, *range(2, x.ndim)), epsilon, out)
    return out.fitted([affine(y, scale, bias, axis=1), mean, factor])


@converts("aten._native_batch_norm_legit.default", "aten._native_batch_norm_legit_functional", "aten.native_batch_norm")
def _any_batch_norm(
    x: Value, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float, out: Result
) -> list[Value]:
    if mean is None:
        return _own_statistics_norm(x, scale, bias, training, *rest, out=out)
    if training:
        raise Error(TRAINING)
    return _batch_norm(x, scale, bias, mean, variance, *rest)


@converts("aten.native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[Dim], scale: Any, bias: Any, epsilon: float, *, out: Result) -> list[Value]:
    y, mean, factor = _standardized(x, tuple(range(x.ndim - len(shape), x.ndim)), epsilon, out)
    return out.fitted([affine(y, scale, bias), mean, factor])


@converts("aten.native_group_norm")
def _group_norm(
    x: Value, scale: Any, bias: Any, _n: Dim, _c: Dim, _hw: Dim, groups: int, epsilon: float, *, out: Result
) -> list[Value]:
    grouped = ops.reshape(x, shape=(x.shape[0], groups, as_dim(x.shape[1] // groups), *x.shape[2:]))
    y, mean, factor = _standardized(grouped, tuple(range(2, grouped.ndim)), epsilon, out)
    scale, bias = (given and ops.reshape(given, shape=(groups, -1, *[1] * (x.ndim - 2))) for given in (scale, bias))
    return out.fitted([affine(y, scale, bias), mean, factor])
