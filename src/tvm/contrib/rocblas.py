"""Matrix products by AMD's rocBLAS."""

from tilewright.runtime.vendors.blas import ROCBLAS
from tvm.contrib._vendor import products

matmul, batch_matmul = products(ROCBLAS)
