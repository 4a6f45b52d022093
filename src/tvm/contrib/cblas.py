"""Matrix products by the machine's BLAS."""

from __future__ import annotations

from tvm.contrib._blas import Operand, products
from tvm.contrib._vendor import Session, Vendor, real

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


def _gemm(session: Session, batch: int, m: int, n: int, k: int, a: Operand, b: Operand, c: Operand) -> None:
    dtype = c.array.native.dtype
    function = "cblas_dgemm" if dtype == "float64" else "cblas_sgemm"
    flags = [_TRANSPOSED if x.transposed else _PLAIN for x in (a, b)]
    for index in range(batch):
        left, right, result = ((x.array.native.memory.view(index * x.stride * dtype.bytes), x.row) for x in (a, b, c))
        operands = (real(1, dtype), *left, *right, real(0, dtype), *result)
        session.call(function, _ROW_MAJOR, *flags, m, n, k, *operands, checked=False)


matmul, batch_matmul = products(Vendor("CBLAS", "cpu", ["openblas", "mkl_rt", "cblas", "Accelerate"]), _gemm)
