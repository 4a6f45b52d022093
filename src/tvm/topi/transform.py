"""Operators that move, pick and place elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import ir, ops, te
from tilewright.graph import apply
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import format_shape, product, same_shape
from tilewright.ops.definition import Kind, Traced
from tilewright.ops.definition import operator as core_operator
from tilewright.ops.indexing import position
from tilewright.ops.rules import Requirements, normal_axis, one_of, replaced
from tilewright.te.reduction import reduce_by
from tilewright.te.tensor import Tensor, compute, scalar, size_var
from tvm._views import sizes
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.topi import tag
from tvm.topi._adapt import alike, as_type, operator, range_plan
from tvm.topi._values import composite, count_to, first, true_first
from tvm.topi.math import where as where
from tvm.topi.reduction import matmul as matmul
from tvm.topi.reduction import tensordot as tensordot

injective = operator(tag.INJECTIVE)


@operator(tag.BROADCAST)
def broadcast_to(data: Any, shape: Any) -> Any:
    result = ops.broadcast_to(data, shape=sizes(shape))
    if not same_shape(result.shape, tuple(map(ir.as_dim, sizes(shape)))):
        raise TVMError(f"can't broadcast {format_shape(data.shape)} to {format_shape(sizes(shape))}")
    return result


@operator(tag.BROADCAST)
def expand_dims(a: Any, axis: int, num_newaxis: int = 1) -> Any:
    first = normal_axis(axis, a.ndim + 1)
    return ops.expand_dims(a, range(first, first + num_newaxis))


@operator(tag.BROADCAST)
def expand_like(a: Any, shape_like: Any, axis: Sequence[int]) -> Any:
    """`axis` names the axes of `shape_like` that `a` lacks."""
    whole = a.ndim + len(axis) != shape_like.ndim and product(a.shape) == 1
    return ops.broadcast_to(a if whole else ops.expand_dims(a, axis), shape=shape_like.shape)


@injective
def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    return ops.transpose(a, axes=axes or tuple(reversed(range(a.ndim))))


@injective
def flip(a: Any, axis: int = 0) -> Any:
    return ops.flip(a, axis)


@injective
def reverse_sequence(a: Any, seq_lengths: Any, seq_axis: int = 1, batch_axis: int = 0) -> Any:
    return ops.reverse_sequence(a, seq_lengths, axis=seq_axis, batch_axis=batch_axis)


@injective
def sequence_mask(data: Any, valid_length: Any, mask_value: float = 0, axis: int = 0) -> Any:
    if axis not in (0, 1):
        raise InvalidValue(f"the axis of the sequences must be 0 or 1, not {axis}")
    return ops.sequence_mask(data, valid_length, axis=axis, batch_axis=1 - axis, fill=mask_value)


def _slice_by_tensors(a: Tensor, begin: Any, end: Any, strides: Any, shape: Sequence[Any]) -> Tensor:
    """By Python's rules. An element of the result that lies beyond the slice's end is a fault."""
    vectors = [ops.sizes(values=given) if isinstance(given, tuple) else given for given in (begin, end, strides)]

    def source(axis: int, index: ir.Expr) -> ir.Expr:
        given = [ir.as_index(x[axis]) if x is not None and axis < x.shape[0] else None for x in vectors]
        size, step = ir.as_index(a.shape[axis]), ir.as_index(1) if given[2] is None else given[2]
        low, high = ir.select(step < 0, ir.as_index(-1), 0), ir.select(step < 0, size - 1, size)
        start, stop = (
            default if at is None else ir.clamp(ir.select(at < 0, at + size, at), low, high)
            for at, default in ((given[0], ir.select(step < 0, high, low)), (given[1], ir.select(step < 0, low, high)))
        )
        place = start + index * step
        return checked_index(ir.select(ir.select(step < 0, place > stop, place < stop), place, -1), size)

    return compute(shape, lambda *i: a[tuple(map(source, range(a.ndim), i))])


@injective
def dynamic_strided_slice(a: Any, begin: Any, end: Any, strides: Any, output_shape: Any) -> Any:
    return _slice_by_tensors(a, begin, end, strides, sizes(output_shape))


@injective
def sliding_window(data: Any, axis: int, window_shape: Any, strides: Any) -> Any:
    return ops.sliding_window(data, axis=axis, size=window_shape, strides=strides)


@injective
def strided_slice(
    a: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
    assume_inbound: bool = True,
) -> Any:
    """In the mode "size", `end` holds lengths, of which -1 means all the rest. Bounds are clamped, assumed or not.

    With tensors for bounds, the result's sizes are those of the array that it is written to.
    """
    one_of(slice_mode, ("end", "size"), "slice_mode")
    if any(isinstance(bounds, Tensor) for bounds in (begin, end, strides)):
        if axes is not None or slice_mode != "end":
            raise TVMError("with tensors for its bounds, strided_slice takes no axes and no slice_mode")
        count = len(begin) if isinstance(begin, tuple) else begin.shape[0]
        return _slice_by_tensors(a, begin, end, strides, (*(size_var("dim") for _ in range(count)), *a.shape[count:]))
    for n, (start, stop, step) in enumerate(itertools.zip_longest(begin, end, strides or ())):
        axis = n if axes is None else axes[n]
        if slice_mode == "size":
            start = (start or 0) % a.shape[axis] if isinstance(start, int) and start < 0 else start
            stop, step = None if stop in (None, -1) else stop + (0 if start is None else start), 1
        a = ops.slice_axis(a, axis, start, stop, 1 if step is None else step)
    return a


@injective
def strided_set(a: Any, v: Any, begin: Any, end: Any, strides: Any = None) -> Any:
    vectors = [ops.sizes(values=given) if isinstance(given, tuple) else given for given in (begin, end, strides)]
    return ops.strided_set(a, v, *vectors)


@injective
def reshape(a: Any, newshape: Any) -> Any:
    return ops.reshape(a, shape=sizes(newshape))


@injective
def squeeze(a: Any, axis: Any = None) -> Any:
    return ops.squeeze(a, None if axis is None else sizes(axis))


@injective
def concatenate(a_tuple: Sequence[Any], axis: int = 0) -> Any:
    return ops.concatenate(*alike(a_tuple), axis=axis)


@injective
def stack(a: Sequence[Any], axis: int = 0) -> Any:
    return ops.stack(alike(a), axis)


@injective
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    size = ary.shape[normal_axis(axis, ary.ndim)]
    if isinstance(indices_or_sections, tuple):
        return ops.split(ary, axis, [b - a for a, b in itertools.pairwise((0, *indices_or_sections, size))])
    if indices_or_sections < 1 or (isinstance(size, int) and size % indices_or_sections):
        raise TVMError(f"can't split an axis of size {size} into {indices_or_sections} equal parts")
    return ops.split(ary, axis, [size // indices_or_sections] * indices_or_sections)


@injective
def repeat(a: Any, repeats: int, axis: int) -> Any:
    return ops.repeat(a, repeats, axis)


@operator(tag.BROADCAST)
def tile(a: Any, reps: Any) -> Any:
    repeats = (1,) * (a.ndim - len(sizes(reps))) + sizes(reps)
    return ops.tile(ops.expand_dims(a, range(len(repeats) - a.ndim)), repeats=repeats)


@injective
def layout_transform(array: Any, src_layout: str, dst_layout: str, schedule_rule: str = "None") -> Any:
    refuse_options("layout_transform", schedule_rule=schedule_rule != "None" and schedule_rule)
    return ops.change_layout(array, src_layout, dst_layout)


@injective
def meshgrid(a_tuple: Sequence[Any], indexing: str = "ij") -> Any:
    one_of(indexing, ("ij", "xy"), "indexing")
    axes = list(range(len(a_tuple)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    shape = tuple(product(a_tuple[n].shape) for n in axes)
    return [ops.broadcast_to(ops.along_axis(x, n, len(axes)), shape=shape) for x, n in zip(a_tuple, axes, strict=True)]


@injective
def take(a: Any, indices: Any, axis: int | None = None, batch_dims: Any = 0, mode: str = "clip") -> Any:
    """An index out of range is clamped ("clip"), wraps around ("wrap") or is an error ("fast")."""
    if isinstance(batch_dims, str):  # where the mode stood before there were batches
        batch_dims, mode = 0, batch_dims
    one_of(mode, ("clip", "wrap", "fast"), "mode")
    a = ops.reshape(a, shape=(product(a.shape),)) if axis is None else a
    axis, indices = normal_axis(axis or 0, a.ndim), as_type(indices, "int64")
    if mode != "fast":
        bound: Any = ir.as_dim(a.shape[axis] - 1) if mode == "clip" else a.shape[axis]
        if isinstance(bound, ir.Expr) and isinstance(indices, Traced):  # which takes only numbers as scalars
            bound = ops.reshape(apply(ops.sizes, values=(bound,)), shape=())
        indices = ops.clip(indices, 0, bound) if mode == "clip" else ops.floor_mod(indices, bound)
    batch = batch_dims + indices.ndim * (batch_dims < 0)
    if not batch:
        return ops.take(a, indices, axis=axis)
    if batch > min(axis, indices.ndim):
        raise TVMError(f"batch_dims is {batch_dims}, but the axis is {axis} and the indices have {indices.ndim} axes")
    picks, before, after = indices.shape[batch:], a.shape[:axis], a.shape[axis + 1 :]
    lined = (*indices.shape[:batch], *[1] * (axis - batch), product(picks), *[1] * len(after))
    spread = ops.broadcast_to(ops.reshape(indices, shape=lined), shape=(*before, product(picks), *after))
    return ops.reshape(ops.take_along_axis(a, spread, axis=axis), shape=(*before, *picks, *after))


@injective
def gather(data: Any, axis: int, indices: Any) -> Any:
    return ops.take_along_axis(data, indices, axis=axis)


def _positions_last(indices: Any) -> Any:
    return ops.transpose(as_type(indices, "int64"), axes=(*range(1, indices.ndim), 0))


@injective
def gather_nd(a: Any, indices: Any, batch_dims: int = 0) -> Any:
    """The first axis of `indices` holds positions."""
    return ops.gather_nd(a, _positions_last(indices), batch_axes=batch_dims)


@injective
def adv_index(data: Any, indices: Sequence[Any]) -> Any:
    shape = Requirements().broadcast(*(index.shape for index in indices))
    return ops.gather_nd(data, ops.stack([ops.broadcast_to(as_type(i, "int64"), shape=shape) for i in indices], -1))


@operator("scatter")
def scatter_nd(data: Any, indices: Any, updates: Any, mode: str = "update") -> Any:
    return ops.scatter_nd(data, _positions_last(indices), updates, combine="replace" if mode == "update" else mode)


@core_operator(Kind.HEAVY)
def faded(indices: Tensor, updates: Tensor, *, axis: int, size: ir.Dim) -> Tensor:
    """Each update, halved once for itself and once for each later one that goes to its place."""

    def element(*i: ir.Expr) -> ir.Expr:
        k = te.reduce_axis(indices.shape[axis])
        meets = (k >= i[axis]) & position(indices[replaced(i, axis, k)], size).equal(position(indices[i], size))
        return updates[i] * reduce_by("mul", ir.const(0.5, updates.dtype), k, meets)

    return compute(indices.shape, element, "faded")


def _scatter_means(data: Any, indices: Any, updates: Any, axis: int) -> Any:
    """As in TVM, an element becomes the mean of itself and each of its updates in turn."""
    if not data.dtype.is_float:
        raise InvalidValue(f'the reduction "mean" takes floats, not {data.dtype}')
    halves = ops.multiply(ops.integer_power(updates, exponent=0), 0.5)
    old = ops.scatter_along_axis(data, indices, halves, axis=axis, combine="mul")
    new = faded(indices, updates, axis=axis, size=data.shape[axis])
    return ops.scatter_along_axis(old, indices, new, axis=axis, combine="add")


@operator("scatter")
def scatter_elements(data: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "update") -> Any:
    if reduction == "mean":
        return _scatter_means(data, indices, updates, normal_axis(axis, data.ndim))
    combine = "replace" if reduction == "update" else reduction
    return ops.scatter_along_axis(data, indices, updates, axis=axis, combine=combine)


scatter = scatter_elements
scatter_add = functools.partial(scatter_elements, reduction="add")


def _tensor(value: Any, dtype: str) -> Any:
    return as_type(value, dtype) if isinstance(value, Tensor | Traced) else scalar(value, dtype)


@operator("scatter")
def sparse_to_dense(sparse_indices: Any, output_shape: Any, sparse_values: Any, default_value: Any = 0) -> Any:
    rows = ops.reshape(sparse_indices, shape=(*sparse_indices.shape, 1, 1)[:2])
    dense = ops.broadcast_to(_tensor(default_value, sparse_values.dtype), shape=sizes(output_shape))
    return ops.scatter_nd(dense, rows, ops.broadcast_to(sparse_values, shape=rows.shape[:1]))


@injective
def one_hot(indices: Any, on_value: Any, off_value: Any, depth: int, axis: int, dtype: str) -> Any:
    on, off = _tensor(on_value, dtype), _tensor(off_value, dtype)
    return ops.one_hot(indices, on, off, depth=depth, axis=axis, wrap=False)


@injective
def unravel_index(indices: Any, shape: Any) -> Any:
    return ops.unravel_index(indices, ops.sizes(values=shape) if isinstance(shape, tuple) else shape)


@injective
def matrix_set_diag(data: Any, diagonal: Any, k: Any = 0, align: str = "RIGHT_LEFT") -> Any:
    one_of(align, ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"), "alignment")
    right_aligned = tuple(side == "RIGHT" for side in align.split("_"))
    return ops.set_diagonals(data, diagonal, band=(sizes(k)[0], sizes(k)[-1]), right_aligned=right_aligned)


@injective
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: str = "float32") -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    count, working = range_plan(start, stop, step, dtype)
    return as_type(ops.add(ops.multiply(ops.cast(ops.arange(size=count), dtype=working), step), start), dtype)


@injective
def shape(array: Any, dtype: str = "int32") -> Any:
    return ops.cast(ops.sizes(values=array.shape), dtype=dtype)


@injective
def ndarray_size(array: Any, dtype: str = "int32") -> Any:
    return scalar(product(array.shape), dtype)


@injective
def trilu(data: Any, k: Any, upper: bool) -> Any:
    return ops.triangle(data, _tensor(k, "int64"), upper=bool(upper))


@injective
def eye(n: Any, m: Any = None, k: Any = 0, dtype: str = "float32") -> Any:
    return compute((n, n if m is None else m), lambda i, j: ir.cast(j.equal(i + k), dtype))


@composite("invert_permutation")
def invert_permutation(data: Any) -> Any:
    return ops.scatter_along_axis(data, data, count_to(data.shape[0], data.dtype))


def truths(condition: Any) -> Any:
    """As in TVM, a NaN counts as zero."""
    return ops.greater(ops.absolute(condition), 0) if condition.dtype.is_float else as_type(condition, "bool")


def argwhere(output_shape: Any, condition: Any) -> Any:
    """`output_shape` is the result's type or its shape, which says how many elements are not zero."""
    count = sizes(getattr(output_shape, "shape", output_shape))[0]

    @composite("argwhere")
    def found(x: Any) -> Any:
        places = first(true_first(ops.reshape(truths(x), shape=(-1,))), 0, count)
        return as_type(ops.swap_last_axes(ops.unravel_index(places, apply(ops.sizes, values=x.shape))), "int32")

    return found(condition)
