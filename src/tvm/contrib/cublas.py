"""Matrix products by NVIDIA's cuBLAS."""

from tilewright.runtime.vendors.blas import CUBLAS
from tvm.contrib._vendor import products

matmul, batch_matmul = products(CUBLAS)
