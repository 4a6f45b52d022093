"""Matrix products by the machine's BLAS."""

from tilewright.runtime.vendors.blas import CBLAS
from tvm.contrib._vendor import cpu_products

matmul, batch_matmul = cpu_products(CBLAS)
