"""The functions that an extern tensor calls to sort. Each builds topi's operator for the arrays that it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import te, topi
from tvm.error import InvalidValue
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import register_func


@functools.lru_cache(maxsize=256)
def _kernel(definition: Callable[..., Any], inputs: Any, options: Any, kind: str) -> Callable[..., None]:
    tensors = [te.placeholder(shape, dtype) for shape, dtype in inputs]
    with tvm.target.Target(kind):
        results = definition(*tensors, *options)
        results = list(results) if isinstance(results, list | tuple) else [results]
        return tvm.build(topi.schedules.generic(results), [*tensors, *results])


def _run(definition: Callable[..., Any], inputs: list[NDArray], outputs: list[NDArray], *options: object) -> None:
    types = tuple((array.shape, array.dtype) for array in inputs)
    _kernel(definition, types, options, inputs[0].device.kind)(*inputs, *outputs)


def _order(data: te.Tensor, axis: int, is_ascend: bool, dtype: str) -> te.Tensor:
    return topi.argsort(data, None, axis, is_ascend, dtype)


def _order_of_first(data: te.Tensor, counts: te.Tensor, axis: int, is_ascend: bool, dtype: str) -> te.Tensor:
    return topi.argsort(data, counts, axis, is_ascend, dtype)


@register_func("tvm.contrib.sort.sort")
def _sort(data: NDArray, out: NDArray, axis: int, is_ascend: int) -> None:
    _run(topi.sort, [data], [out], axis, bool(is_ascend))


@register_func("tvm.contrib.sort.argsort")
def _argsort(data: NDArray, out: NDArray, axis: int, is_ascend: int) -> None:
    _run(_order, [data], [out], axis, bool(is_ascend), out.dtype)


@register_func("tvm.contrib.sort.argsort_nms")
def _argsort_nms(data: NDArray, counts: NDArray, out: NDArray, axis: int, is_ascend: int) -> None:
    """Only the first `counts` of each row are sorted."""
    _run(_order_of_first, [data, counts], [out], axis, bool(is_ascend), out.dtype)


@register_func("tvm.contrib.sort.topk")
def _topk(data: NDArray, *rest: Any) -> None:
    *outputs, k, axis, ret_type, is_ascend = rest
    if len(outputs) != (2 if ret_type == "both" else 1):
        raise InvalidValue(f"topk of {ret_type!r} can't fill {len(outputs)} arrays")
    index_type = "int64" if ret_type == "values" else outputs[-1].dtype
    _run(topi.topk, [data], outputs, k, axis, ret_type, bool(is_ascend), index_type)
