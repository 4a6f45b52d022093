"""Matrix products by NVIDIA's cuBLAS."""

from tvm.contrib._blas import column_major, products
from tvm.contrib._vendor import Vendor

_FUNCTIONS = {"float32": "cublasSgemmStridedBatched", "float64": "cublasDgemmStridedBatched"}

matmul, batch_matmul = products(
    Vendor("cuBLAS", "cuda", ["cublas"], "cublasCreate_v2"), column_major(_FUNCTIONS, plain=0, transposed=1)
)
