"""Layers with a sparse matrix, which is given by rows (CSR), or by rows of blocks (BSR), as SciPy holds it."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.ops.rules import one_of
from tvm.error import InvalidValue
from tvm.topi._adapt import as_type, operator
from tvm.topi._values import composite, count_to

__all__ = [
    "sparse_add",
    "sparse_conv2d",
    "sparse_dense",
    "sparse_dense_sp_lhs",
    "sparse_dense_sp_rhs",
    "sparse_transpose",
]


def _product(dense: Any, data: Any, indices: Any, indptr: Any) -> Any:
    blocks = ops.expand_dims(data, range(data.ndim, 3))
    return ops.sparse_matmul(dense, blocks, indices, indptr)


@operator("sparse_dense_sp_rhs")
def sparse_dense_sp_rhs(data: Any, weight_data: Any, weight_indices: Any, weight_indptr: Any) -> Any:
    """`data @ sparse.T`"""
    return _product(data, weight_data, weight_indices, weight_indptr)


@operator("sparse_dense_sp_lhs")
def sparse_dense_sp_lhs(data_data: Any, data_indices: Any, data_indptr: Any, weight: Any) -> Any:
    """`sparse @ weight.T`"""
    return ops.swap_last_axes(_product(weight, data_data, data_indices, data_indptr))


def sparse_dense(
    dense_data: Any, sparse_data: Any, sparse_indices: Any, sparse_indptr: Any, sparse_lhs: bool = False
) -> Any:
    if sparse_lhs:
        return sparse_dense_sp_lhs(sparse_data, sparse_indices, sparse_indptr, dense_data)
    return sparse_dense_sp_rhs(dense_data, sparse_data, sparse_indices, sparse_indptr)


@operator("sparse_conv2d")
def sparse_conv2d(
    dense_data: Any,
    sparse_data: Any,
    sparse_indices: Any,
    sparse_indptr: Any,
    layout: str = "NHWC",
    kernel_size: int = 1,
) -> Any:
    one_of(layout, ("NHWC", "NCHW"), "layout")
    if kernel_size != 1:
        raise InvalidValue(f"a sparse convolution has a kernel of size 1, not {kernel_size}")
    pixels = ops.change_layout(dense_data, layout, "NHWC")
    return ops.change_layout(_product(pixels, sparse_data, sparse_indices, sparse_indptr), "NHWC", layout)


def _rows(indices: Value, indptr: Value) -> Value:
    """The row of each entry."""
    return ops.subtract(ops.searchsorted(indptr, count_to(indices.shape[0], indptr.dtype), right=True), 1)


@composite("sparse_add")
def sparse_add(dense_data: Any, sparse_data: Any, sparse_indices: Any, sparse_indptr: Any) -> Any:
    places = ops.stack([_rows(sparse_indices, sparse_indptr), as_type(sparse_indices, "int64")], -1)
    return ops.scatter_nd(dense_data, places, sparse_data, combine="add")


@composite("sparse_transpose")
def sparse_transpose(sparse_data: Any, sparse_indices: Any, sparse_indptr: Any) -> Any:
    """Of a square matrix."""
    order = ops.argsort(sparse_indices)
    columns = as_type(ops.take(_rows(sparse_indices, sparse_indptr), order), sparse_indices.dtype)
    starts = ops.searchsorted(ops.take(sparse_indices, order), count_to(sparse_indptr.shape[0], sparse_indices.dtype))
    return [ops.take(sparse_data, order), columns, as_type(starts, sparse_indptr.dtype)]
