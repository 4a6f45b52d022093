"""Bindings of the vendors' libraries, by their names in a target's -libs. None loads until it is asked for."""

from tilewright.runtime.vendors.blas import CBLAS, CUBLAS, ROCBLAS
from tilewright.runtime.vendors.cudnn import CUDNN
from tilewright.runtime.vendors.miopen import MIOPEN

LIBRARIES = {library.key: library for library in (CBLAS, CUBLAS, ROCBLAS, CUDNN, MIOPEN)}
