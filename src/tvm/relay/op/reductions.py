"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir, ops, te
from tilewright.graph import Value, apply, constant
from tilewright.graph.measuring import comes_from_data
from tilewright.ir import Dim
from tilewright.ir.shapes import is_one, product, same_size
from tilewright.ops.definition import Kind
from tilewright.ops.definition import operator as core_operator
from tilewright.ops.rules import Requirements, normal_axes, replaced, widen
from tvm import topi
from tvm._views import sizes
from tvm.relay._operator import Sizes, Values, define, lists, operator
from tvm.relay.expr import Tuple, TupleWrapper
from tvm.relay.op import _dynamic, elementwise
from tvm.relay.op.movement import squeeze
from tvm.topi._adapt import as_type


def _axes(data: Value, axis: Any, exclude: bool) -> tuple[int, ...]:
    """`exclude` has no effect on None, which means every axis."""
    named = normal_axes(axis, data.ndim)
    return tuple(n for n in range(data.ndim) if n not in named) if exclude and axis is not None else named


def _reduction(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def definition(data: Value, axis: Any = None, keepdims: bool = False, exclude: bool = False) -> Any:
        axes = _axes(data, axis, exclude)
        return function(data, axes, bool(keepdims)) if axes else data

    return define(name, definition, in_full=lists("axis"))


def _mean(data: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    return ops.reduce_mean(data, axes=axes, keepdims=keepdims)


sum, prod, max, min, all, any = (_reduction(n, getattr(topi, n)) for n in ("sum", "prod", "max", "min", "all", "any"))
mean = _reduction("mean", _mean)


def logsumexp(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
    largest = max(data, axis, True)
    result = elementwise.add(
        elementwise.log(sum(elementwise.exp(elementwise.subtract(data, largest)), axis, True)), largest
    )
    return result if keepdims else squeeze(result, axis)


def _position(name: str) -> Callable[..., Any]:
    def definition(
        data: Value, axis: Any = None, keepdims: bool = False, exclude: bool = False, select_last_index: bool = False
    ) -> Any:
        if not (axes := _axes(data, axis, exclude)):  # which to topi would mean all
            return topi.full(data.shape, "int32", constant(0, "int32"))
        return getattr(topi, name)(data, axes, keepdims, select_last_index)

    return define(name, definition, in_full=lists("axis"))


argmax, argmin = map(_position, ("argmax", "argmin"))


def _spread(
    data: Value, mean: Value, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
) -> Any:
    axes = _axes(data, axis, exclude)
    centered = ops.subtract(data, mean)
    result = _mean(ops.multiply(centered, centered), axes, bool(keepdims))
    if not unbiased:
        return result
    count = as_type(ops.squeeze(apply(ops.sizes, values=(product(data.shape[n] for n in axes),))), data.dtype)
    return ops.multiply(result, ops.divide(count, ops.subtract(count, 1)))


_variance = define("variance", _spread, in_full=lists("axis"))


def variance(
    data: Any,
    axis: Any = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
    with_mean: Any = None,
) -> Any:
    center = mean(data, axis, True, exclude) if with_mean is None else with_mean
    return _variance(data, center, axis, keepdims, exclude, unbiased)


def std(data: Any, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False) -> Any:
    return elementwise.sqrt(variance(data, axis, keepdims, exclude, unbiased))


def mean_variance(
    data: Any, axis: Any = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
) -> TupleWrapper:
    return TupleWrapper(
        Tuple([mean(data, axis, keepdims, exclude), variance(data, axis, keepdims, exclude, unbiased)]), 2
    )


def mean_std(data: Any, axis: Any = None, keepdims: bool = False, exclude: bool = False) -> TupleWrapper:
    """Without `keepdims`, the mean loses every axis of size 1, as in TVM."""
    center = mean(data, axis, True, exclude)
    return TupleWrapper(Tuple([center if keepdims else squeeze(center), std(data, axis, keepdims, exclude)]), 2)


@core_operator(Kind.HEAVY)
def sum_to_size(x: te.Tensor, *, axis: int, size: Dim) -> te.Tensor:
    """The sum along the axis if `size` turns out to be 1, and otherwise `x`."""
    requires, is_summed = Requirements(), ir.equal(size, 1)
    requires.that(is_summed | ir.equal(size, x.shape[axis]), f"{size} doesn't broadcast to {x.shape[axis]}")

    def element(*i: ir.Expr) -> ir.Expr:
        k = te.reduce_axis(ir.select(is_summed, ir.as_index(x.shape[axis]), 1))
        return ir.cast(te.sum(widen(x[replaced(i, axis, i[axis] + k)]), k), x.dtype)

    return te.compute(replaced(x.shape, axis, size), element, "sum_to_size", requires)


def _collapsed(data: Value, shape: Any) -> Any:
    """The reverse of broadcasting from `shape`."""
    padded = (1,) * (data.ndim - len(shape)) + tuple(shape)
    for axis, size in enumerate(padded[: data.ndim]):
        if _dynamic.is_open(size) and not same_size(size, data.shape[axis]):
            data = sum_to_size(data, axis=axis, size=size)
        elif not is_one(size):
            data = _dynamic.assume(data, axis, size)
    topi.broadcast_to(Value(data.dtype, shape), data.shape)
    axes = tuple(n for n, size in enumerate(padded) if isinstance(size, int) and size == 1)
    return ops.reshape(ops.reduce_sum(data, axes=axes, keepdims=True) if axes else data, shape=shape)


@operator()
def collapse_sum_like(data: Value, collapse_type: Value) -> Any:
    return _collapsed(data, collapse_type.shape)


@operator()
def collapse_sum_to(data: Value, shape: Any) -> Any:
    return _collapsed(data, sizes(shape))


@operator()
def cumsum(data: Value, axis: int | None = None, dtype: str | None = None, exclusive: Any = None) -> Any:
    return topi.cumsum(data, axis, dtype, exclusive)


@operator()
def cumprod(data: Value, axis: int | None = None, dtype: str | None = None, exclusive: Any = None) -> Any:
    return topi.cumprod(data, axis, dtype, exclusive)


@operator()
def einsum(data: Values, equation: str) -> Any:
    return ops.einsum(equation, *data)


@operator()
def sort(data: Value, axis: int = -1, is_ascend: Any = True) -> Any:
    return topi.sort(data, axis, is_ascend)


@operator()
def argsort(data: Value, axis: int = -1, is_ascend: Any = True, dtype: str = "int32") -> Any:
    return topi.argsort(data, None, axis, is_ascend, dtype)


@operator(outputs=lambda call: 2 if call.ret_type == "both" else None, dynamic="data k")
def topk(
    data: Value, k: Sizes = 1, axis: int = -1, ret_type: str = "both", is_ascend: Any = False, dtype: str = "int32"
) -> Any:
    (count,) = sizes(k)
    if comes_from_data(count):
        count = _dynamic.top_count(data, count, axis)
    return topi.topk(data, count, axis, ret_type, is_ascend, dtype)


@operator()
def searchsorted(sorted_sequence: Value, values: Value, right: bool = False, dtype: str = "int32") -> Any:
    return topi.searchsorted(sorted_sequence, values, right, dtype)


@operator(outputs=lambda call: 5 if call.return_counts else 4)
def unique(data: Value, is_sorted: bool = True, return_counts: bool = False) -> Any:
    return topi.unique(data, is_sorted, return_counts)


def segment_sum(data: Any, segment_ids: Any, num_segments: Any = None) -> Any:
    """Without `num_segments`, the result's shape depends on the data."""
    count = elementwise.add(elementwise.cast(max(segment_ids), "int32"), 1) if num_segments is None else num_segments
    return _segment_sum(data, segment_ids, count)


def _sum_of_segments(data: Value, segment_ids: Value, num_segments: Sizes) -> Any:
    totals = topi.full((_dynamic.extents(num_segments)[0], *data.shape[1:]), data.dtype, constant(0, data.dtype))
    rows = ops.split(data, 0, [segment_ids.shape[0], data.shape[0] - segment_ids.shape[0]])[0]  # the rest has no ids
    return ops.scatter_nd(totals, ops.expand_dims(segment_ids, [-1]), rows, combine="add")


_segment_sum = define("segment_sum", _sum_of_segments)
