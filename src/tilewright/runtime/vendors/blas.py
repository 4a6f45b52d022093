"""Matrix products by the machine's BLAS, NVIDIA's cuBLAS and AMD's rocBLAS."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.runtime.array import Array
from tilewright.runtime.vendors.library import Library, Session, real

_TYPES = ("float32", "float64")
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


class _Matrices(NamedTuple):
    """Row-major. `stride` is the distance between two in elements, and zero if one serves the whole batch."""

    array: Array
    transposed: bool
    row: int
    stride: int

    @classmethod
    def of(cls, array: Array, transposed: int = 0) -> _Matrices:
        *batch, rows, columns = array.shape
        return cls(array, bool(transposed), columns, rows * columns * (batch not in ([], [1])))


_Gemm = Callable[[Session, int, int, int, int, _Matrices, _Matrices, _Matrices], None]
"""Takes the batch, m, n and k of the row-major product c = a @ b, and then a, b and c."""


def _matmul(gemm: _Gemm, session: Session, a: Array, b: Array, c: Array, transa: int = 0, transb: int = 0) -> None:
    """The arrays have two axes, or three."""
    (batch, m, n), k = (1, *c.shape)[-3:], a.shape[-2 if transa else -1]
    gemm(session, batch, m, n, k, _Matrices.of(a, transa), _Matrices.of(b, transb), _Matrices.of(c))


def _row_major(session: Session, batch: int, m: int, n: int, k: int, a: _Matrices, b: _Matrices, c: _Matrices) -> None:
    dtype = c.array.dtype
    function = "cblas_dgemm" if dtype == "float64" else "cblas_sgemm"
    flags = [_TRANSPOSED if x.transposed else _PLAIN for x in (a, b)]
    for index in range(batch):
        left, right, result = ((x.array.memory.view(index * x.stride * dtype.bytes), x.row) for x in (a, b, c))
        operands = (real(1, dtype), *left, *right, real(0, dtype), *result)
        session.call(function, _ROW_MAJOR, *flags, m, n, k, *operands, checked=False)


def _column_major(single: str, double: str, plain: int, transposed: int) -> _Gemm:
    """A GPU library's strided batched product. To it, each of our matrices is its transpose, so it computes b' @ a'."""

    def gemm(session: Session, batch: int, m: int, n: int, k: int, a: _Matrices, b: _Matrices, c: _Matrices) -> None:
        dtype = c.array.dtype
        one, zero = (ctypes.byref(real(value, dtype)) for value in (1, 0))
        first, second, result = ((x.array, x.row, ctypes.c_int64(x.stride)) for x in (b, a, c))
        flags = [transposed if x.transposed else plain for x in (b, a)]
        function = double if dtype == "float64" else single
        session.call(function, session.handle, *flags, n, m, k, one, *first, *second, zero, *result, batch)

    return gemm


def _blas(name: str, kind: str, gemm: _Gemm, stems: Sequence[str], create_handle: str = "") -> Library:
    return Library(name, kind, {"matmul": functools.partial(_matmul, gemm)}, _TYPES, stems, create_handle)


CBLAS = _blas("CBLAS", "cpu", _row_major, ["openblas", "mkl_rt", "cblas", "Accelerate"])
CUBLAS = _blas(
    "cuBLAS",
    "cuda",
    _column_major("cublasSgemmStridedBatched", "cublasDgemmStridedBatched", plain=0, transposed=1),
    ["cublas"],
    "cublasCreate_v2",
)
ROCBLAS = _blas(
    "rocBLAS",
    "rocm",
    _column_major("rocblas_sgemm_strided_batched", "rocblas_dgemm_strided_batched", _PLAIN, _TRANSPOSED),
    ["rocblas"],
    "rocblas_create_handle",
)
