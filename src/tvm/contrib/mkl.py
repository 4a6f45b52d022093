"""Matrix products by the machine's BLAS, which may be Intel's MKL."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.vendors.blas import CBLAS
from tvm import te, topi
from tvm.contrib._vendor import cpu_products, labelled, operator

matmul, batch_matmul = cpu_products(CBLAS, "mkl")


def _definition(a: te.Tensor, b: te.Tensor, transa: int, transb: int, dtype: str) -> te.Tensor:
    return topi.nn.matmul(a, b, None, dtype, bool(transa), bool(transb))


_of_bytes = operator(CBLAS, None, "matmul_u8s8s32", _definition, "mkl")


def matmul_u8s8s32(
    lhs: te.Tensor, rhs: te.Tensor, transa: bool = False, transb: bool = False, **kwargs: Any
) -> te.Tensor:
    return labelled(_of_bytes([lhs, rhs], transa, transb, kwargs.pop("dtype", "int32")), **kwargs)
