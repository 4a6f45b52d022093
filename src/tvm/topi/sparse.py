"""Sparse matrices by rows, as `tvm.contrib.sparse` declares them, and sparse tensors as lists of coordinates."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.graph import Value
from tilewright.ir import Dim
from tvm._views import sizes
from tvm.topi import math, transform
from tvm.topi._adapt import as_type, require_shape
from tvm.topi._values import composite, filled, first, scalar, true_first
from tvm.topi.nn.sparse import sparse_dense_sp_lhs, sparse_dense_sp_rhs


def _biased(result: Any, bias: Any) -> Any:
    return result if bias is None else math.add(result, bias)


def csrmm_default(data: Any, indices: Any, indptr: Any, weight: Any, bias: Any = None) -> Any:
    """The bias has an element for each row."""
    product = sparse_dense_sp_lhs(data, indices, indptr, transform.transpose(weight))
    return _biased(product, bias and transform.expand_dims(bias, 1))


csrmv_default = csrmm_default


def csrmm(a: Any, b: Any, c: Any = None) -> Any:
    return csrmm_default(a.data, a.indices, a.indptr, b, c)


def csrmv(a: Any, x: Any, y: Any = None) -> Any:
    return csrmm(a, x, y)


def dense_si(data: Any, indices: Any, indptr: Any, weight: Any, bias: Any = None) -> Any:
    return _biased(sparse_dense_sp_lhs(data, indices, indptr, weight), bias)


def dense_sw(data: Any, w_data: Any, w_indices: Any, w_indptr: Any, bias: Any = None) -> Any:
    return _biased(sparse_dense_sp_rhs(data, w_data, w_indices, w_indptr), bias)


def dense(data: Any, weight: Any, bias: Any = None) -> Any:
    """One of the data and the weight is sparse."""
    if hasattr(data, "indptr"):
        return dense_si(data.data, data.indices, data.indptr, weight, bias)
    return dense_sw(data, weight.data, weight.indices, weight.indptr, bias)


@composite("sparse_reshape")
def sparse_reshape(
    sparse_indices: Any,
    prev_shape: Any,
    new_shape: Any,
    new_sparse_indices_shape: Any = None,
    new_shape_shape: Any = None,
) -> Any:
    """The coordinates in the new shape, and that shape with its -1 worked out."""
    old, new = as_type(prev_shape, "int64"), as_type(new_shape, "int64")
    rest = ops.floor_divide(ops.reduce_prod(old), ops.maximum(ops.absolute(ops.reduce_prod(new)), 1))
    new = ops.where(ops.equal(new, -1), rest, new)
    steps = ops.flip(ops.cumprod(ops.flip(old, 0), axis=0, exclusive=True), 0)
    positions = ops.reduce_sum(ops.multiply(as_type(sparse_indices, "int64"), steps), axes=-1)
    indices = as_type(ops.swap_last_axes(ops.unravel_index(positions, new)), sparse_indices.dtype)
    shape = as_type(new, new_shape.dtype)
    return [require_shape(indices, new_sparse_indices_shape), require_shape(shape, new_shape_shape)]


def empty_rows(indices: Value, rows: Dim) -> Value:
    own = first(indices, 1, 1)
    return ops.scatter_nd(filled((rows,), 1, "bool"), own, filled(own.shape[:1], 0, "bool"))


def with_rows(indices: Value, values: Value, rows: Value, default: Value) -> list[Value]:
    """With one more entry at the start of each of the rows, and all in the order of their rows."""
    starts = ops.pad(ops.expand_dims(as_type(rows, indices.dtype), [1]), widths=((0, 0), (0, indices.shape[1] - 1)))
    indices = ops.concatenate(indices, starts, axis=0)
    values = ops.concatenate(values, filled(rows.shape, scalar(default, values.dtype), values.dtype), axis=0)
    order = ops.argsort(ops.squeeze(first(indices, 1, 1), [1]))
    return [ops.take(indices, order, axis=0), ops.take(values, order, axis=0)]


@composite("sparse_fill_empty_rows")
def sparse_fill_empty_rows(
    sparse_indices: Any,
    sparse_values: Any,
    dense_shape: Any,
    default_value: Any,
    new_sparse_indices_shape: Any,
    new_sparse_values_shape: Any,
    empty_row_indicator_shape: Any,
) -> Any:
    """The results' shapes are given, so they say how many rows there are in place of `dense_shape`."""
    is_empty = empty_rows(sparse_indices, sizes(empty_row_indicator_shape)[0])
    rows = first(true_first(is_empty), 0, sizes(new_sparse_values_shape)[0] - sparse_values.shape[0])
    indices, values = with_rows(sparse_indices, sparse_values, rows, default_value)
    return [require_shape(indices, new_sparse_indices_shape), values, is_empty]


def random_bsr_matrix(m: int, n: int, bs_r: int, bs_c: int, density: float, dtype: str) -> object:
    """A SciPy matrix of that shape in which `density` of the blocks, and at least one, hold values from 0 to 1."""
    rows, columns, random = m // bs_r, n // bs_c, np.random.default_rng()
    count = min(int(density * rows * columns) + 1, rows * columns)
    row, column = np.divmod(np.sort(random.choice(rows * columns, count, replace=False)), columns)
    parts = random.random((count, bs_r, bs_c)).astype(dtype), column, np.searchsorted(row, np.arange(rows + 1))
    return importlib.import_module("scipy.sparse").bsr_matrix(parts, shape=(m, n))
