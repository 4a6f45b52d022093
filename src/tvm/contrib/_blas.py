"""What the three BLAS libraries share: the meaning of a product, and its sizes in their terms."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tvm import topi
from tvm.contrib._vendor import Session, Vendor, real
from tvm.error import TVMError
from tvm.runtime.ndarray import NDArray


class Operand(NamedTuple):
    """Row-major matrices. `stride` is the distance between two in elements, and zero if one serves the whole batch."""

    array: NDArray
    transposed: bool
    row: int
    stride: int

    @classmethod
    def of(cls, array: NDArray, transposed: Any = False) -> Operand:
        *batch, rows, columns = array.shape
        return cls(array, bool(transposed), columns, rows * columns * (batch not in ([], [1])))


Gemm = Callable[[Session, int, int, int, int, Operand, Operand, Operand], None]
"""Takes the batch, m, n and k of the row-major product c = a @ b, and then a, b and c."""


def products(vendor: Vendor, gemm: Gemm) -> list[Callable[..., Any]]:
    """The functions matmul and batch_matmul of a library."""

    def call(session: Session, a: NDArray, b: NDArray, c: NDArray, transa: int = 0, transb: int = 0, *_: str) -> None:
        batch, m, n = (1, *c.shape)[-3:]
        gemm(
            session,
            batch,
            m,
            n,
            a.shape[-2 if transa else -1],
            Operand.of(a, transa),
            Operand.of(b, transb),
            Operand.of(c),
        )

    def product(name: str, rank: int) -> Callable[..., Any]:
        def definition(a: Any, b: Any, transa: int = 0, transb: int = 0, dtype: str = "") -> Any:
            if (a.ndim, b.ndim) != (rank, rank):
                raise TVMError(f"{name} takes tensors with {rank} axes, not of the shapes {a.shape} and {b.shape}")
            return topi.nn.matmul(a, b, None, dtype or None, bool(transa), bool(transb))

        tensor = vendor.operator(name, definition, call, ("float32", "float64"))

        def function(lhs: Any, rhs: Any, transa: Any = False, transb: Any = False, dtype: Any = None, **_: Any) -> Any:
            # cblas has a flag in the place of the type, which only chooses how to loop over the batch.
            return tensor([lhs, rhs], transa, transb, dtype if isinstance(dtype, str) else "")

        return function

    return [product("matmul", 2), product("batch_matmul", 3)]


def column_major(functions: Mapping[str, str], plain: int, transposed: int) -> Gemm:
    """A GPU library's strided batched product. To it, each of our matrices is its transpose, so it computes b' @ a'."""

    def gemm(session: Session, batch: int, m: int, n: int, k: int, a: Operand, b: Operand, c: Operand) -> None:
        dtype = c.array.dtype
        one, zero = (ctypes.byref(real(value, dtype)) for value in (1, 0))
        first, second, result = ((x.array, x.row, ctypes.c_int64(x.stride)) for x in (b, a, c))
        flags = [transposed if x.transposed else plain for x in (b, a)]
        session.call(functions[dtype], session.handle, *flags, n, m, k, one, *first, *second, zero, *result, batch)

    return gemm
