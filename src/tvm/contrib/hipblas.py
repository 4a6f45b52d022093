"""Matrix products by AMD's rocBLAS, on which hipBLAS stands."""

from tilewright.runtime.vendors.blas import ROCBLAS
from tvm.contrib._vendor import products

matmul, batch_matmul = products(ROCBLAS, "hipblas")
