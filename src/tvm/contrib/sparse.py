"""Matrices in compressed sparse rows: their values, the column of each, and where each row starts."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvm import te
from tvm.error import InvalidValue
from tvm.runtime import ndarray
from tvm.runtime.devices import Device

float32, itype = "float32", "int32"


def _require_csr(stype: str | None) -> None:
    if stype not in (None, "csr"):
        raise InvalidValue(f"the only sparse format is 'csr', not {stype!r}")


class CSRNDArray:
    """Of a dense NumPy matrix, or of the three arrays (data, indices, indptr) and a shape."""

    stype = "csr"

    def __init__(self, arg1: Any, device: Device | None = None, shape: tuple[int, int] | None = None) -> None:
        if isinstance(arg1, np.ndarray) and arg1.ndim == 2:
            rows, columns = np.nonzero(arg1)
            starts = np.searchsorted(rows, np.arange(len(arg1) + 1))
            parts = arg1[rows, columns], columns.astype(itype), starts.astype(itype)
            arg1, shape = tuple(ndarray.array(part, device) for part in parts), shape or arg1.shape
        if not (isinstance(arg1, tuple) and len(arg1) == 3 and shape):
            raise InvalidValue("a sparse array is made of a NumPy matrix, or of (data, indices, indptr) and a shape")
        self.data, self.indices, self.indptr = arg1
        self.shape, self.dtype = shape, self.data.dtype

    def numpy(self) -> np.ndarray:
        values = self.data.numpy()
        dense = np.zeros(self.shape, values.dtype)
        dense[np.repeat(np.arange(self.shape[0]), np.diff(self.indptr.numpy())), self.indices.numpy()] = values
        return dense

    asnumpy = numpy


def array(source_array: Any, device: Device | None = None, shape: Any = None, stype: str = "csr") -> CSRNDArray:
    _require_csr(stype)
    return CSRNDArray(source_array, device, shape)


class SparsePlaceholderOp:
    stype = "unknown"

    def __init__(self, shape: Any, nonzeros: Any, dtype: str, name: str) -> None:
        self.shape, self.nonzeros, self.dtype, self.name = shape, nonzeros, dtype, name


class CSRPlaceholderOp(SparsePlaceholderOp):
    stype = "csr"

    def __init__(self, shape: Any, nonzeros: Any, dtype: str, name: str) -> None:
        super().__init__(shape, nonzeros, dtype, name)
        self.data = te.placeholder((nonzeros,), dtype, f"{name}_data")
        self.indices = te.placeholder((nonzeros,), itype, f"{name}_indices")
        self.indptr = te.placeholder((shape[0] + 1,), itype, f"{name}_indptr")


def placeholder(
    shape: Any, nonzeros: Any = None, dtype: str | None = None, name: str = "placeholder", stype: str | None = None
) -> CSRPlaceholderOp:
    _require_csr(stype)
    return CSRPlaceholderOp(shape, 0 if nonzeros is None else nonzeros, dtype or float32, name)
