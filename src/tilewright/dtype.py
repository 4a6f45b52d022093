"""Element types, shared by the compiler and the runtime."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from tilewright.errors import Error

_SCALARS = {
    "bool": ("bool", 8),
    **{f"{kind}{bits}": (kind, bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": ("float", bits) for bits in (16, 32, 64)},
    "bfloat16": ("float", 16),
    "handle": ("handle", 64),
    "void": ("void", 0),
}


class DType(str):
    """A scalar or vector type. It is its own name, such as "float32" or "int8x4"; `as_dtype` makes one."""

    kind: str
    bits: int
    lanes: int
    scalar: DType

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_bool(self) -> bool:
        return self.kind == "bool"

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one lane."""
        return _numpy_dtype(self.scalar)

    @property
    def lowest(self) -> int | float:
        """The value that no other is below; for floats, minus infinity."""
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        return 1 if self.is_bool else (1 << (self.bits - (self.kind == "int"))) - 1

    def with_lanes(self, lanes: int) -> DType:
        if lanes == self.lanes:
            return self
        return self.scalar if lanes == 1 else _parse(f"{self.scalar}x{lanes}")

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str.__str__(self),)


def as_dtype(spelling: Any) -> DType:
    """The one `DType` object for a name, a NumPy type or a `DType`."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, str):
        return _parse(spelling)
    try:
        return _from_numpy(np.dtype(spelling))
    except TypeError:
        raise Error(f"{spelling!r} is not an element type") from None


@functools.cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    """NumPy takes microseconds to spell a name, which would show in every copy of a small array."""
    return _parse(dtype.name)


@functools.cache
def _parse(name: str) -> DType:
    match = re.fullmatch(r"([a-z]+?\d*)(?:x([1-9]\d{0,3}))?", name)
    if match is None or match[1] not in _SCALARS:
        known = ", ".join(scalar for scalar in _SCALARS if scalar not in ("handle", "void"))
        raise Error(f"the element type {name!r} is not supported; use one of {known}")
    if match[2] == "1":
        return _parse(match[1])
    dtype = DType(name)
    dtype.kind, dtype.bits = _SCALARS[match[1]]
    dtype.lanes = int(match[2] or 1)
    dtype.scalar = dtype if dtype.lanes == 1 else _parse(match[1])
    return dtype


@functools.cache
def _numpy_dtype(scalar: DType) -> np.dtype[Any]:
    if scalar == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype("uint64" if scalar == "handle" else str.__str__(scalar))


BOOL = _parse("bool")
UINT8 = _parse("uint8")
INT32 = _parse("int32")
INT64 = _parse("int64")
FLOAT16 = _parse("float16")
BFLOAT16 = _parse("bfloat16")
FLOAT32 = _parse("float32")
FLOAT64 = _parse("float64")
HANDLE = _parse("handle")
VOID = _parse("void")
