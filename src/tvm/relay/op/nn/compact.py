"""Layers whose operands are sparse, or have only a few bits."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tvm import topi
from tvm.relay._operator import define, operator
from tvm.relay.expr import TupleWrapper
from tvm.relay.op.nn.windows import declared_weight, window_in_full
from tvm.topi._adapt import in_layout, require_shape

__all__ = ["bitpack", "bitserial_conv2d", "bitserial_dense", "sparse_add", "sparse_dense", "sparse_transpose"]


def _parts(matrix: Any) -> Any:
    """The entries, their columns and the rows' starts, from an object with SciPy's names for them or from a triple."""
    return (matrix.data, matrix.indices, matrix.indptr) if hasattr(matrix, "indptr") else tuple(matrix)


def _sparse_product(a: Value, b: Value, c: Value, d: Value, sparse_lhs: bool = False) -> Any:
    """The operands are the left matrix and then the right one, of which the sparse one has three parts."""
    return (topi.nn.sparse_dense_sp_lhs if sparse_lhs else topi.nn.sparse_dense_sp_rhs)(a, b, c, d)


def _sparse_sum(dense: Value, data: Value, indices: Value, indptr: Value) -> Any:
    return topi.nn.sparse_add(dense, data, indices, indptr)


def _sparse_transposed(data: Value, indices: Value, indptr: Value) -> Any:
    return topi.nn.sparse_transpose(data, indices, indptr)


_sparse_dense = define("nn.sparse_dense", _sparse_product)
_sparse_add = define("nn.sparse_add", _sparse_sum)
_sparse_transpose = define("nn.sparse_transpose", _sparse_transposed)


def sparse_dense(dense_mat: Any, sparse_mat: Any, sparse_lhs: bool = False) -> Any:
    """`dense @ sparse.T`, or with `sparse_lhs`, `sparse @ dense.T`."""
    operands = (*_parts(sparse_mat), dense_mat) if sparse_lhs else (dense_mat, *_parts(sparse_mat))
    return _sparse_dense(*operands, sparse_lhs)


def sparse_add(dense_mat: Any, sparse_mat: Any) -> Any:
    return _sparse_add(dense_mat, *_parts(sparse_mat))


def sparse_transpose(x: Any) -> TupleWrapper:
    return TupleWrapper(_sparse_transpose(*_parts(x)), 3)


@operator("nn")
def sparse_conv2d(
    dense: Value, data: Value, indices: Value, indptr: Value, layout: str = "NHWC", kernel_size: Any = (1, 1)
) -> Any:
    """Only passes make calls of this. The image keeps its size."""
    size = max(kernel_size)
    return topi.nn.sparse_conv2d(dense if size == 1 else _patches(dense, layout, size), data, indices, indptr, layout)


def _patches(image: Value, layout: str, size: int) -> Value:
    """Each pixel's window as its channels, in the order of a kernel in "HWIO", or for "NCHW" in "OIHW"."""
    rows, channels = layout.index("H"), layout.index("C")
    padded = ops.pad(image, widths=tuple((size // 2 * (axis in "HW"),) * 2 for axis in layout))

    def shifted(x: Value, axis: int, offset: int) -> Value:
        return ops.slice_axis(x, axis, offset, offset + image.shape[axis])

    views = [shifted(shifted(padded, rows, y), rows + 1, x) for y in range(size) for x in range(size)]
    shape = tuple(n * size**2 if axis == channels else n for axis, n in enumerate(image.shape))
    return ops.reshape(ops.stack(views, 2 if layout == "NCHW" else 3), shape=shape)


@operator("nn")
def bitpack(
    data: Value, bits: int = 1, pack_axis: int = 1, bit_axis: int = 2, pack_type: str = "uint32", name: str = "BitPack"
) -> Any:
    return topi.nn.bitpack(data, bits, pack_axis, bit_axis, pack_type, name)


@operator("nn", weights=lambda call: [(call.units, call.data.shape[-1])])
def bitserial_dense(
    data: Value,
    weight: Value,
    units: Any = None,
    data_bits: int = 1,
    weight_bits: int = 1,
    pack_dtype: str = "uint32",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Any:
    result = topi.nn.bitserial_dense(data, weight, data_bits, weight_bits, pack_dtype, out_dtype, unipolar)
    return require_shape(result, (*result.shape[:-1], units))


@operator("nn", in_full=window_in_full(2))
def bitserial_conv2d(
    data: Value,
    weight: Value,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    channels: Any = None,
    kernel_size: Any = (3, 3),
    activation_bits: int = 1,
    weight_bits: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    pack_dtype: str = "uint32",
    out_dtype: str = "int16",
    unipolar: bool = True,
) -> Any:
    """As in TVM, the weights of NHWC data are HWIO if their layout is left at its default."""
    layout = "HWIO" if (data_layout, kernel_layout) == ("NHWC", "OIHW") else kernel_layout
    w = ops.change_layout(weight, layout, "OIHW")
    w = declared_weight(w, channels, kernel_size)
    options = strides, padding, activation_bits, weight_bits, pack_dtype, out_dtype, unipolar
    return in_layout(data, data_layout, lambda x: topi.nn.bitserial_conv2d_nchw(x, w, *options))
