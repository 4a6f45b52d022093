"""Element types, by DLPack's codes."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from tilewright.dtype import as_dtype
from tvm.error import InvalidValue


class DataTypeCode:
    INT, UINT, FLOAT, HANDLE, BFLOAT = range(5)
    E4M3Float, E5M2Float = 6, 7


_PLAIN = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
_PLAIN += ["float16", "float32", "float64"]
_CODES = {"int": 0, "uint": 1, "bool": 1, "float": 2, "handle": 3, "void": 3, "bfloat": 4}
_CODES |= {"float8_e4m3fn": DataTypeCode.E4M3Float, "float8_e5m2": DataTypeCode.E5M2Float}


def _fields(spelling: object) -> dict[str, int]:
    dtype = as_dtype(spelling)
    code = _CODES.get(dtype.scalar, _CODES.get(dtype.scalar.rstrip("0123456789")))
    if code is None:
        raise InvalidValue(f"classic TVM has no code for the type {dtype}")
    return {"type_code": code, "bits": 1 if dtype.is_bool else dtype.significant_bits, "lanes": dtype.lanes}


class DataType(str):
    """It is its own name too, so it serves wherever a type is wanted."""

    type_code: int
    bits: int
    lanes: int

    CODE2STR: ClassVar = {0: "int", 1: "uint", 2: "float", 3: "handle", 4: "bfloat", 6: "e4m3_float", 7: "e5m2_float"}
    NUMPY2STR: ClassVar = {np.dtype(name): name for name in _PLAIN}
    STR2DTYPE: ClassVar = {name: _fields(name) for name in _PLAIN}

    def __new__(cls, type_str: object) -> DataType:
        dtype = super().__new__(cls, as_dtype(type_str))
        vars(dtype).update(_fields(type_str))
        return dtype

    def itemsize(self) -> int:
        return (self.bits + 7) // 8 * self.lanes

    def __repr__(self) -> str:
        return str(self)
