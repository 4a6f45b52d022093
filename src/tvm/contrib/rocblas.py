"""Matrix products by AMD's rocBLAS."""

from tvm.contrib._blas import column_major, products
from tvm.contrib._vendor import Vendor

_FUNCTIONS = {"float32": "rocblas_sgemm_strided_batched", "float64": "rocblas_dgemm_strided_batched"}

matmul, batch_matmul = products(
    Vendor("rocBLAS", "rocm", ["rocblas"], "rocblas_create_handle"), column_major(_FUNCTIONS, plain=111, transposed=112)
)
