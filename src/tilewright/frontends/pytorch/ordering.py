"""Converters for operators that sort, search and pick by rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright import ops
from tilewright.dtype import INT64
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, element_type, expanded, reshaped
from tilewright.frontends.pytorch.indexing import within
from tilewright.frontends.pytorch.maths import promoting_like
from tilewright.frontends.pytorch.shaping import positions
from tilewright.graph import Value, varying
from tilewright.ir import as_dim
from tilewright.ir.shapes import is_empty, product
from tilewright.ops.rules import normal_axis


def _flat(x: Value) -> Value:
    return reshaped(x, (product(x.shape),))


@converts("aten.sort")
def _sort(
    x: Value, axis: int = -1, reverse: bool = False, *, stable: Any = None, dim: Any = None, descending: Any = None
) -> Any:
    if not x.ndim:
        return x, converted(0, INT64)
    axis = axis if dim is None else dim
    order = ops.argsort(x, axis=axis, descending=bool(reverse or descending))
    return ops.take_along_axis(x, order, axis=axis), order


@converts("aten.topk")
def _top_k(x: Value, k: Any, axis: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    return ops.top_k(x, k=k, axis=axis, largest=largest) if x.ndim else _sort(x)


@converts("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def _search(
    ordered: Value,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Value | None = None,
    out: Result,
) -> Value:
    dtype = element_type(torch.result_type(*map(promoting_like, out.operands)))
    if sorter is not None:
        ordered = ops.take_along_axis(ordered, within(sorter, ordered.shape[-1]), axis=-1)
    places = ops.searchsorted(converted(ordered, dtype), converted(x, dtype), right=right or side == "right")
    return converted(places, out.dtype)


@converts("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def _bucketize(x: Any, boundaries: Value, *, out_int32: bool = False, right: bool = False, out: Result) -> Value:
    return _search(boundaries, x, right=right, out=out)


def _running_extreme(largest: bool) -> Callable[..., list[Value]]:
    """Of equal elements the last counts, and a NaN beats all."""

    def convert(x: Value, axis: int, *, out: Result) -> list[Value]:
        x = reshaped(x, x.shape or (1,))
        keys = converted(x, "int32") if x.dtype.is_bool else x
        if not largest:
            keys = ops.negative(keys) if x.dtype.is_float else ops.bitwise_not(keys)
        is_record = ops.bitwise_or(ops.equal(keys, ops.cummax(keys, axis=axis)), ops.isnan(keys))
        records = ops.where(is_record, ops.along_axis(positions(x.shape[axis]), axis, x.ndim), 0)
        places = ops.cummax(records, axis=axis)
        return out.fitted([ops.take_along_axis(x, places, axis=axis), places])

    return convert


def _median(skips_nans: bool) -> Callable[..., Any]:
    """The lower of two middle elements. NaNs are sorted last, and the first is the result unless they are skipped."""

    def convert(x: Value, axis: int | None = None, keepdim: bool = False, *, out: Result) -> Any:
        if axis is None and is_empty(x.shape):
            return converted(float("nan"), x.dtype)
        rows = _flat(x) if axis is None or not x.ndim else x
        along = normal_axis(axis or 0, rows.ndim)
        size = converted(rows.shape[along], INT64)
        numbers = ops.subtract(size, ops.reduce_sum(converted(ops.isnan(rows), INT64), axes=along, keepdims=True))
        if skips_nans:
            rank = ops.floor_divide(ops.subtract(ops.where(ops.equal(numbers, 0), size, numbers), 1), 2)
        else:
            rank = ops.where(ops.less(numbers, size), numbers, converted(as_dim((rows.shape[along] - 1) // 2), INT64))
        places = ops.take_along_axis(ops.argsort(rows, axis=along), rank, axis=along)
        middle = ops.take_along_axis(rows, places, axis=along)
        return reshaped(middle, ()) if axis is None else out.fitted([middle, places])

    return convert


CONVERTERS.update({"aten.cummax": _running_extreme(True), "aten.cummin": _running_extreme(False)})
CONVERTERS.update({"aten.median": _median(False), "aten.nanmedian": _median(True)})


def _if_asked(y: Value, is_asked: bool) -> Value:
    return y if is_asked else expanded(converted(0, INT64), (0,))


@converts("aten._unique2")
def _unique(x: Value, _sorted: bool = True, gives_inverse: bool = False, gives_counts: bool = False) -> list[Value]:
    values, _, inverse, counts = varying.distinct(x)
    return [values, _if_asked(reshaped(inverse, x.shape), gives_inverse), _if_asked(counts, gives_counts)]


@converts("aten.unique_dim")
def _unique_slices(x: Value, axis: int, *_flags: bool) -> list[Value]:
    """The CPU's kernel gives all three results, whichever are asked for."""
    values, _, inverse, counts = varying.distinct(x, axis)
    return [values, inverse, counts]
