"""Operators that move, pick and place elements."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.frontends.mxnet.shaping import coded_shape
from tilewright.graph import Value, constant
from tilewright.ops.rules import normal_axis
from tvm import topi
from tvm._views import sizes
from tvm.error import TVMError
from tvm.relay._operator import Values, define, operator
from tvm.relay.expr import Tuple, TupleWrapper


@operator()
def reshape(data: Value, newshape: Any, allowzero: bool = False) -> Any:
    """0 copies a size, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one into the next two."""
    return ops.reshape(data, shape=sizes(newshape) if allowzero else coded_shape(data.shape, sizes(newshape)))


@operator()
def reverse_reshape(data: Value, newshape: Any) -> Any:
    return ops.reshape(data, shape=coded_shape(data.shape, sizes(newshape), reverse=True))


@operator()
def reshape_like(
    data: Value, shape_like: Value, lhs_begin: int = 0, lhs_end: Any = None, rhs_begin: int = 0, rhs_end: Any = None
) -> Any:
    shape = list(data.shape)
    shape[lhs_begin:lhs_end] = shape_like.shape[rhs_begin:rhs_end]
    return ops.reshape(data, shape=tuple(shape))


@operator()
def expand_dims(data: Value, axis: Any, num_newaxis: int = 1) -> Any:
    return topi.expand_dims(data, sizes(axis)[0], num_newaxis)


@operator()
def squeeze(data: Value, axis: Any = None) -> Any:
    return topi.squeeze(data, axis)


@operator()
def transpose(data: Value, axes: Any = None) -> Any:
    return topi.transpose(data, axes)


@operator()
def layout_transform(data: Value, src_layout: str, dst_layout: str) -> Any:
    return ops.change_layout(data, src_layout, dst_layout)


@operator()
def broadcast_to(data: Value, shape: Any) -> Any:
    return topi.broadcast_to(data, shape)


@operator()
def broadcast_to_like(data: Value, broadcast_type: Value) -> Any:
    return topi.broadcast_to(data, broadcast_type.shape)


@operator()
def repeat(data: Value, repeats: int, axis: int | None) -> Any:
    return ops.repeat(ops.reshape(data, shape=(-1,)) if axis is None else data, repeats, axis or 0)


@operator()
def tile(data: Value, reps: Any) -> Any:
    return topi.tile(data, reps)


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


@operator()
def strided_slice(
    data: Value, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Any:
    if isinstance(axes, str):  # where the mode stood before there were axes
        axes, slice_mode = None, axes
    return topi.strided_slice(data, begin, end, strides, axes, slice_mode)


@operator()
def slice_like(data: Value, shape_like: Value, axes: Any = None) -> Any:
    for axis in axes or range(min(data.ndim, shape_like.ndim)):
        size = shape_like.shape[normal_axis(axis + data.ndim * (axis < 0), shape_like.ndim)]
        data = ops.split(data, axis, [size, data.shape[axis] - size])[0]
    return data


@operator()
def strided_set(data: Value, v: Value, begin: Value, end: Value, strides: Value | None = None) -> Any:
    return ops.strided_set(data, v, begin, end, constant(strides) if isinstance(strides, tuple) else strides)


@operator()
def take(data: Value, indices: Value, axis: int | None = None, batch_dims: Any = 0, mode: str = "clip") -> Any:
    return topi.take(data, indices, axis, batch_dims, mode)


@operator()
def gather(data: Value, axis: int, indices: Value) -> Any:
    return topi.gather(data, axis, indices)


@operator()
def gather_nd(data: Value, indices: Value, batch_dims: int = 0, index_rank: int | None = None) -> Any:
    return topi.gather_nd(data, indices, batch_dims)


@operator()
def adv_index(inputs: Values) -> Any:
    return topi.adv_index(inputs[0], inputs[1:])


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
    return topi.scatter_nd(data, indices, updates, mode)


@operator()
def sparse_to_dense(
    sparse_indices: Value, output_shape: Any, sparse_values: Value, default_value: Value | float = 0
) -> Any:
    default = default_value if isinstance(default_value, Value) else constant(default_value, sparse_values.dtype)
    return topi.sparse_to_dense(sparse_indices, output_shape, sparse_values, default)


@operator()
def one_hot(indices: Value, on_value: Value, off_value: Value, depth: Any, axis: int, dtype: str) -> Any:
    return topi.one_hot(indices, on_value, off_value, sizes(depth)[0], axis, dtype)


@operator()
def unravel_index(indices: Value, shape: Value) -> Any:
    return ops.unravel_index(indices, shape)


@operator()
def matrix_set_diag(data: Value, diagonal: Value, k: Any = 0, align: str = "RIGHT_LEFT") -> Any:
    return topi.matrix_set_diag(data, diagonal, k, align)


@operator()
def trilu(data: Value, k: Value, upper: bool = True) -> Any:
    return ops.triangle(data, ops.cast(k, dtype="int64"), upper=bool(upper))
