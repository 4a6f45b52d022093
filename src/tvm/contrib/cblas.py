"""Matrix products by the machine's BLAS."""

from tilewright.runtime.vendors.blas import CBLAS
from tvm.contrib._vendor import products

matmul, batch_matmul = products(CBLAS)
