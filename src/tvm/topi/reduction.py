"""Reductions, running totals, sorting and contractions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir, ops, te
from tilewright.ir.shapes import format_shape, is_one, product, same_size
from tilewright.ops.rules import normal_axes, normal_axis, one_of, replaced
from tvm._views import classic, native, sizes
from tvm.error import InvalidValue
from tvm.topi import tag
from tvm.topi._adapt import alike, as_type, from_finite, operator
from tvm.topi._values import composite


def _axes(data: Any, axis: Any) -> tuple[int, ...]:
    """None, and an empty list too, mean every axis."""
    return normal_axes(None if axis in (None, ()) else axis, data.ndim)


def _reduction(op: Callable[..., Any], name: str, dtype: str | None = None) -> Callable[..., Any]:
    def definition(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
        return op(as_type(data, dtype), axes=_axes(data, axis), keepdims=bool(keepdims))

    return operator(tag.COMM_REDUCE, f"T_{name}")(definition)


sum = _reduction(ops.reduce_sum, "sum")
prod = _reduction(ops.reduce_prod, "prod")
max = _reduction(lambda x, **attrs: from_finite(ops.reduce_max(x, **attrs)), "max")
min = _reduction(lambda x, **attrs: from_finite(ops.reduce_min(x, **attrs), largest=False), "min")
all = _reduction(ops.reduce_min, "all", "bool")
any = _reduction(ops.reduce_max, "any", "bool")


def _position(largest: bool, name: str) -> Callable[..., Any]:
    def definition(data: Any, axis: Any = None, keepdims: bool = False, select_last_index: bool = False) -> Any:
        """An int32. Over several axes, it is the row-major position among them."""
        axes = _axes(data, axis)
        kept = [n for n in range(data.ndim) if n not in axes]
        rows = (*(data.shape[n] for n in kept), product(data.shape[n] for n in axes))
        merged = ops.reshape(ops.transpose(data, axes=(*kept, *axes)), shape=rows)
        found = ops.arg_extreme(merged, axis=-1, largest=largest, last=bool(select_last_index))
        return ops.cast(ops.expand_dims(found, axes) if keepdims else found, dtype="int32")

    return operator(tag.COMM_REDUCE_IDX, f"T_{name}")(definition)


argmax = _position(True, "argmax")
argmin = _position(False, "argmin")


def _running(op: ops.Operator) -> Callable[..., Any]:
    def definition(data: Any, axis: int | None = None, dtype: str | None = None, exclusive: Any = None) -> Any:
        data = ops.reshape(data, shape=(product(data.shape),)) if axis is None else data
        return op(as_type(data, dtype), axis=axis or 0, exclusive=bool(exclusive))

    return operator(op.name, f"T_{op.name}")(definition)


cumsum = _running(ops.cumsum)
cumprod = _running(ops.cumprod)


@operator("scan")
def scanop(
    data: Any,
    binop: Callable[[Any, Any], Any],
    identity_value: Any,
    op_name: str,
    axis: int | None = None,
    dtype: str | None = None,
    exclusive: Any = None,
) -> Any:
    """The running results of any operation that is associative and commutative, each found on its own."""
    x = as_type(ops.reshape(data, shape=(product(data.shape),)) if axis is None else data, dtype)
    at = normal_axis(axis or 0, x.ndim)
    reducer = te.comm_reducer(
        lambda a, b: native(binop(classic(a), classic(b))), lambda kind: ir.cast(identity_value, kind), op_name
    )

    def element(*i: ir.Expr) -> Any:
        k = te.reduce_axis(i[at] if exclusive else i[at] + 1)
        return reducer(x[replaced(i, at, k)], k)

    return te.compute(x.shape, element)


@operator(tag.COMM_REDUCE)
def collapse_sum(data: Any, target_shape: Any) -> Any:
    """The reverse of broadcasting from `target_shape`."""
    shape = sizes(target_shape)
    padded = (1,) * (data.ndim - len(shape)) + shape
    if len(shape) > data.ndim or [
        n for n, m in zip(padded, data.shape, strict=True) if not (is_one(n) or same_size(n, m))
    ]:
        raise InvalidValue(f"{format_shape(shape)} doesn't broadcast to {format_shape(data.shape)}")
    axes = tuple(n for n, size in enumerate(padded) if is_one(size))
    return ops.reshape(ops.reduce_sum(data, axes=axes, keepdims=True) if axes else data, shape=shape)


@composite("unique")
def unique(data: Any, is_sorted: bool = True, return_counts: bool = False) -> Any:
    """The distinct elements, where each first stands, each element's place among them, how many there are, and how
    often each occurs. Vectors are as long as `data`, and end in zeros."""
    values, *integers = ops.unique(data, ordered=bool(is_sorted))
    return [values, *(as_type(x, "int32") for x in integers)][: 5 if return_counts else 4]


@operator("sort", stages=True)
def sort(data: Any, axis: int = -1, is_ascend: Any = True) -> Any:
    return ops.sort(data, axis=axis, descending=not is_ascend)


@operator("sort", stages=True)
def argsort(data: Any, valid_count: Any = None, axis: int = -1, is_ascend: Any = True, dtype: str = "float32") -> Any:
    """With `valid_count`, only that many elements of each row are sorted, and the rest stay where they are."""
    if valid_count is not None:
        last = data.dtype.highest if is_ascend else data.dtype.lowest
        data = ops.sequence_mask(data, valid_count, axis=axis, batch_axis=0, fill=last)
    return as_type(ops.argsort(data, axis=axis, descending=not is_ascend), dtype)


@operator("sort", stages=True)
def sort_by_key(keys: Any, values: Any, axis: int = -1, is_ascend: Any = True) -> Any:
    order = ops.argsort(keys, axis=axis, descending=not is_ascend)
    return [ops.take_along_axis(x, order, axis=axis) for x in (keys, values)]


@operator("topk", stages=True)
def topk(
    data: Any, k: int = 1, axis: int = -1, ret_type: str = "both", is_ascend: Any = False, dtype: str = "int64"
) -> Any:
    """A `k` below 1 means all."""
    one_of(ret_type, ("both", "values", "indices"), "ret_type")
    count = data.shape[axis] if isinstance(k, int) and k < 1 else k
    values, positions = ops.top_k(data, k=count, axis=axis, largest=not is_ascend)
    indices = as_type(positions, dtype)
    return {"both": [values, indices], "values": values, "indices": indices}[ret_type]


@operator("searchsorted")
def searchsorted(sorted_sequence: Any, values: Any, right: bool = False, out_dtype: str = "int64") -> Any:
    return as_type(ops.searchsorted(sorted_sequence, values, right=bool(right)), out_dtype)


@operator("matmul")
def matmul(a: Any, b: Any, transp_a: bool = False, transp_b: bool = False) -> Any:
    a, b = alike([a, b])
    return ops.matmul(ops.swap_last_axes(a) if transp_a else a, ops.swap_last_axes(b) if transp_b else b)


@operator("matmul")
def tensordot(a: Any, b: Any, axes: Any) -> Any:
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    return ops.tensordot(*alike([a, b]), *map(sizes, pairs))


@operator("einsum", stages=True)
def einsum(subscripts: str, *operand: Any) -> Any:
    return ops.einsum(subscripts, *operand)
