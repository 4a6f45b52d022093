"""Operators that move, pick and place elements."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.frontends.mxnet.shaping import coded_shape
from tilewright.graph import Value, constant, varying
from tilewright.graph.constants import constant_array
from tilewright.graph.measuring import comes_from_data, measure_size
from tilewright.ops.rules import normal_axis, one_of
from tvm import topi
from tvm._views import sizes
from tvm.error import TVMError
from tvm.relay._operator import Sizes, Values, define, lists, operator
from tvm.relay.expr import Expr, Tuple, TupleWrapper, const
from tvm.relay.op import _dynamic
from tvm.topi._values import first


@operator(dynamic="data newshape", in_full=lists("newshape"))
def reshape(data: Value, newshape: Sizes, allowzero: bool = False) -> Any:
    """0 copies a size, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one into the next two."""
    if comes_from_data(*sizes(newshape)):
        return _dynamic.reshape(data, sizes(newshape), bool(allowzero))
    return ops.reshape(data, shape=sizes(newshape) if allowzero else coded_shape(data.shape, sizes(newshape)))


def _reshape_from_the_right(data: Value, newshape: Any) -> Any:
    return ops.reshape(data, shape=coded_shape(data.shape, sizes(newshape), reverse=True))


reverse_reshape = define("contrib_reverse_reshape", _reshape_from_the_right, in_full=lists("newshape"))


@operator()
def reshape_like(
    data: Value, shape_like: Value, lhs_begin: int = 0, lhs_end: Any = None, rhs_begin: int = 0, rhs_end: Any = None
) -> Any:
    shape = list(data.shape)
    shape[lhs_begin:lhs_end] = shape_like.shape[rhs_begin:rhs_end]
    return ops.reshape(data, shape=tuple(shape))


@operator(dynamic="data axis")
def expand_dims(data: Value, axis: Sizes, num_newaxis: int = 1) -> Any:
    if comes_from_data(*sizes(axis)):
        return _dynamic.expand_dims(data, sizes(axis)[0], num_newaxis)
    return topi.expand_dims(data, sizes(axis)[0], num_newaxis)


@operator(dynamic="data axis", in_full=lists("axis"))
def squeeze(data: Value, axis: Sizes = None) -> Any:
    if comes_from_data(*sizes(axis)):
        return _dynamic.squeeze(data, sizes(axis))
    return topi.squeeze(data, axis)


@operator()
def transpose(data: Value, axes: Any = None) -> Any:
    return topi.transpose(data, axes)


@operator()
def layout_transform(data: Value, src_layout: str, dst_layout: str) -> Any:
    return ops.change_layout(data, src_layout, dst_layout)


@operator(dynamic="data shape", in_full=lists("shape"))
def broadcast_to(data: Value, shape: Sizes) -> Any:
    if _dynamic.is_open(*data.shape, *sizes(shape)):
        return _dynamic.broadcast_to(data, _dynamic.extents(shape))
    return topi.broadcast_to(data, shape)


@operator()
def broadcast_to_like(data: Value, broadcast_type: Value) -> Any:
    if _dynamic.is_open(*data.shape, *broadcast_type.shape):
        return _dynamic.broadcast_to(data, broadcast_type.shape)
    return topi.broadcast_to(data, broadcast_type.shape)


@operator()
def repeat(data: Value, repeats: Sizes, axis: int | None) -> Any:
    (count,) = _dynamic.extents(repeats)
    return ops.repeat(ops.reshape(data, shape=(-1,)) if axis is None else data, count, axis or 0)


@operator(dynamic="data reps", in_full=lists("reps"))
def tile(data: Value, reps: Sizes) -> Any:
    return topi.tile(data, _dynamic.extents(reps))


@operator()
def reverse(data: Value, axis: int) -> Any:
    return ops.flip(data, axis)


@operator()
def reverse_sequence(data: Value, seq_lengths: Value, seq_axis: int = 1, batch_axis: int = 0) -> Any:
    return topi.reverse_sequence(data, seq_lengths, seq_axis, batch_axis)


@operator()
def sequence_mask(data: Value, valid_length: Value, mask_value: float = 0, axis: int = 0) -> Any:
    return topi.sequence_mask(data, valid_length, mask_value, axis)


@operator()
def concatenate(data: Values, axis: int) -> Any:
    return ops.concatenate(*data, axis=axis)


@operator()
def stack(data: Values, axis: int) -> Any:
    return ops.stack(data, axis)


def _parts(call: Any) -> int:
    if not isinstance(call.indices_or_sections, tuple | int):
        raise TVMError("split needs a number or a list of positions, not an expression")
    return (
        len(call.indices_or_sections) + 1 if isinstance(call.indices_or_sections, tuple) else call.indices_or_sections
    )


@operator(outputs=_parts)
def split(data: Value, indices_or_sections: Any, axis: int = 0) -> Any:
    return topi.split(data, indices_or_sections, axis)


def _grids(data: Values, indexing: str = "ij") -> Any:
    return topi.meshgrid(data, indexing)


_meshgrid = define("meshgrid", _grids)


def meshgrid(data: Any, indexing: str = "ij") -> TupleWrapper:
    return TupleWrapper(_meshgrid(Tuple(data), indexing), len(data))


@operator(dynamic="data begin end strides")
def strided_slice(
    data: Value, begin: Sizes, end: Sizes, strides: Sizes = None, axes: Any = None, slice_mode: str = "end"
) -> Any:
    if isinstance(axes, str):  # where the mode stood before there were axes
        axes, slice_mode = None, axes
    if not comes_from_data(*sizes(begin), *sizes(end), *sizes(strides)):
        return topi.strided_slice(data, begin, end, strides, axes, slice_mode)
    one_of(slice_mode, ("end", "size"), "slice_mode")
    for n, (start, stop, step) in enumerate(itertools.zip_longest(sizes(begin), sizes(end), sizes(strides))):
        axis = n if axes is None else axes[n]
        if slice_mode == "size":
            data = _dynamic.slice_by_length(data, axis, start, stop)
        else:
            data = _dynamic.slice_axis(data, axis, start, stop, 1 if step is None else step)
    return data


@operator()
def slice_like(data: Value, shape_like: Value, axes: Any = None) -> Any:
    for axis in axes or range(min(data.ndim, shape_like.ndim)):
        size = shape_like.shape[normal_axis(axis + data.ndim * (axis < 0), shape_like.ndim)]
        data = ops.split(data, axis, [size, data.shape[axis] - size])[0]
    return data


@operator(inputs="data v begin end strides")
def strided_set(data: Value, v: Value, begin: Value, end: Value, strides: Value | None = None) -> Any:
    return ops.strided_set(data, v, begin, end, strides)


@operator()
def take(data: Value, indices: Value, axis: int | None = None, batch_dims: Any = 0, mode: str = "clip") -> Any:
    return topi.take(data, indices, axis, batch_dims, mode)


@operator(inputs="data indices")
def gather(data: Value, axis: int, indices: Value) -> Any:
    return topi.gather(data, axis, indices)


@operator()
def gather_nd(data: Value, indices: Value, batch_dims: int = 0, index_rank: int | None = None) -> Any:
    indices = indices if index_rank is None else _dynamic.assume(indices, 0, index_rank)
    return topi.gather_nd(data, indices, batch_dims)


@operator()
def adv_index(inputs: Values) -> Any:
    return topi.adv_index(inputs[0], _dynamic.broadcast(*inputs[1:]))


@operator()
def scatter(data: Value, indices: Value, updates: Value, axis: int) -> Any:
    return topi.scatter_elements(data, indices, updates, axis)


@operator()
def scatter_add(data: Value, indices: Value, updates: Value, axis: int) -> Any:
    return topi.scatter_elements(data, indices, updates, axis, "add")


@operator()
def scatter_elements(data: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "update") -> Any:
    return topi.scatter_elements(data, indices, updates, axis, reduction)


@operator()
def scatter_nd(data: Value, indices: Value, updates: Value, mode: str = "update") -> Any:
    indices = _dynamic.assume(indices, 0, data.ndim - (updates.ndim - (indices.ndim - 1)))
    return topi.scatter_nd(data, indices, updates, mode)


@operator(
    inputs="sparse_indices sparse_values default_value",
    dynamic="sparse_indices sparse_values default_value output_shape",
)
def sparse_to_dense(
    sparse_indices: Value, output_shape: Sizes, sparse_values: Value, default_value: Value | float = 0
) -> Any:
    default = default_value if isinstance(default_value, Value) else constant(default_value, sparse_values.dtype)
    if sparse_indices.ndim == 2:
        sparse_indices = _dynamic.assume(sparse_indices, 1, len(sizes(output_shape)))
    return topi.sparse_to_dense(sparse_indices, _dynamic.extents(output_shape), sparse_values, default)


@operator(dynamic="indices on_value off_value depth")
def one_hot(indices: Value, on_value: Value, off_value: Value, depth: Sizes, axis: int, dtype: str) -> Any:
    return topi.one_hot(indices, on_value, off_value, _dynamic.extents(depth)[0], axis, dtype)


@operator()
def argwhere(condition: Value) -> Any:
    """A row of indices for each element that is not zero."""
    truths = topi.transform.truths(condition)
    if truths.is_constant:
        return constant(np.argwhere(constant_array(truths)), "int32")
    return ops.cast(ops.transpose(varying.nonzero(truths), axes=(1, 0)), dtype="int32")


@operator()
def unravel_index(indices: Value, shape: Value) -> Any:
    return ops.unravel_index(indices, shape)


def _with_diagonals(
    data: Value, diagonal: Value, k1: int, k2: int, super_diag_right_align: bool, sub_diag_right_align: bool
) -> Any:
    right_aligned = super_diag_right_align, sub_diag_right_align
    return ops.set_diagonals(data, diagonal, band=(k1, k2), right_aligned=right_aligned)


_matrix_set_diag = define("matrix_set_diag", _with_diagonals)


def matrix_set_diag(data: Any, diagonal: Any, k: Any = 0, align: str = "RIGHT_LEFT") -> Any:
    one_of(align, ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"), "alignment")
    return _matrix_set_diag(data, diagonal, sizes(k)[0], sizes(k)[-1], *(side == "RIGHT" for side in align.split("_")))


@operator()
def trilu(data: Value, k: Value, upper: bool = True) -> Any:
    return topi.trilu(data, k, upper)


@operator()
def sliding_window(data: Value, axis: int, window_shape: Any, strides: Any) -> Any:
    return topi.sliding_window(data, axis, window_shape, strides)


@operator()
def invert_permutation(data: Value) -> Any:
    return topi.invert_permutation(data)


@operator(outputs=lambda _: 2)
def sparse_reshape(sparse_indices: Value, prev_shape: Value, new_shape: Value) -> Any:
    return topi.sparse_reshape(sparse_indices, prev_shape, new_shape)


def _with_empty_rows(sparse_indices: Value, sparse_values: Value, dense_shape: Value, default_value: Value) -> Any:
    is_empty = topi.sparse.empty_rows(sparse_indices, measure_size(ops.squeeze(first(dense_shape, 0, 1), [0])))
    rows = varying.true_positions(is_empty)
    return [*topi.sparse.with_rows(sparse_indices, sparse_values, rows, default_value), is_empty]


_fill_empty_rows = define("sparse_fill_empty_rows", _with_empty_rows, outputs=lambda _: 3)


def sparse_fill_empty_rows(sparse_indices: Expr, sparse_values: Expr, dense_shape: Expr, default_value: Expr) -> Tuple:
    """The coordinates and values with an entry at the start of each empty row, and which rows those were."""
    return Tuple(list(_fill_empty_rows(sparse_indices, sparse_values, dense_shape, default_value)))


def _short_time_transform(
    data: Value, window: Value, n_fft: int, hop_length: int, win_length: int, normalized: bool, onesided: bool
) -> Any:
    return topi.stft(data, n_fft, hop_length, win_length, window, normalized, onesided)


_stft = define("stft", _short_time_transform)


def stft(
    data: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool = True,
) -> Any:
    window = const(np.ones(n_fft, "int32")) if window is None else window
    return _stft(data, window, n_fft, hop_length or n_fft // 4, win_length or n_fft, normalized, onesided)


@operator(outputs=lambda _: 2)
def dft(re_data: Value, im_data: Value, inverse: bool | None = False) -> Any:
    return topi.dft(re_data, im_data, inverse)
