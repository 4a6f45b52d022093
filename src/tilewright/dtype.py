"""Element types, shared by the compiler and the runtime."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error


@dataclass(frozen=True)
class SmallInteger:
    bits: int
    lowest: int

    @functools.cached_property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a fraction. `largest`, `nan` and `infinity` are codes; -0 is missing if NaN has its."""

    bits: int
    fraction_bits: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    @property
    def highest(self) -> float:
        exponent, fraction = divmod(self.largest, 1 << self.fraction_bits)
        return ((1 << self.fraction_bits) + fraction) * self.smallest * 2.0 ** (exponent - 1)

    @functools.cached_property
    def lowest(self) -> float:
        return -self.highest


@dataclass(frozen=True)
class PowerOfTwo:
    """A float32's exponent alone. The last code is NaN."""

    bits: int = 8
    lowest: float = 2.0**-127
    highest: float = 2.0**127


Coding = SmallInteger | Minifloat | PowerOfTwo

_CODINGS: dict[str, Coding] = {
    **{f"int{bits}": SmallInteger(bits, -(1 << (bits - 1))) for bits in (2, 4)},
    **{f"uint{bits}": SmallInteger(bits, 0) for bits in (2, 4)},
    "float4_e2m1fn": Minifloat(4, fraction_bits=1, bias=1, largest=0x07),
    "float6_e2m3fn": Minifloat(6, fraction_bits=3, bias=1, largest=0x1F),
    "float6_e3m2fn": Minifloat(6, fraction_bits=2, bias=3, largest=0x1F),
    "float8_e4m3fn": Minifloat(8, fraction_bits=3, bias=7, largest=0x7E, nan=0x7F),
    "float8_e4m3fnuz": Minifloat(8, fraction_bits=3, bias=8, largest=0x7F, nan=0x80),
    "float8_e5m2": Minifloat(8, fraction_bits=2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C),
    "float8_e5m2fnuz": Minifloat(8, fraction_bits=2, bias=16, largest=0x7F, nan=0x80),
    "float8_e8m0fnu": PowerOfTwo(),
}
_SCALARS = {
    "bool": ("bool", 8),
    **{f"{kind}{bits}": (kind, bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": ("float", bits) for bits in (16, 32, 64)},
    "bfloat16": ("float", 16),
    **dict.fromkeys(_CODINGS, ("coded", 8)),
    "handle": ("handle", 64),
    "void": ("void", 0),
}
# C's names, and classic TVM's.
_SYNONYMS = {"int": "int32", "uint": "uint32", "float": "float32", "uint1": "bool", "handle64": "handle"}
_SYNONYMS |= {"e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}


class DType(str):
    """A scalar or vector type. It is its own name, such as "float32" or "int8x4"; `as_dtype` makes one."""

    kind: str
    bits: int
    lanes: int
    scalar: DType
    coding: Coding | None
    """A coded type takes a byte, of which the low bits count. It is moved, compared and cast, but has no arithmetic."""

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_bool(self) -> bool:
        return self.kind == "bool"

    @functools.cached_property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def significant_bits(self) -> int:
        return self.coding.bits if self.coding else self.bits

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one lane."""
        return _numpy_dtype(self.scalar)

    @property
    def lowest(self) -> int | float:
        """The value that no other is below; for floats, minus infinity."""
        if self.coding:
            return self.coding.lowest
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> int | float:
        if self.coding:
            return self.coding.highest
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
    match = re.fullmatch(r"(\w+?)(?:x([1-9]\d{0,3}))?", name)
    if match and match[1] in _SYNONYMS:
        return _parse(name.replace(match[1], _SYNONYMS[match[1]], 1))
    if match is None or match[1] not in _SCALARS:
        known = ", ".join(scalar for scalar in _SCALARS if scalar not in ("handle", "void"))
        raise Error(f"the element type {name!r} is not supported; use one of {known}")
    if match[2] == "1":
        return _parse(match[1])
    dtype = DType(name)
    dtype.kind, dtype.bits = _SCALARS[match[1]]
    dtype.lanes, dtype.coding = int(match[2] or 1), _CODINGS.get(match[1])
    dtype.scalar = dtype if dtype.lanes == 1 else _parse(match[1])
    return dtype


@functools.cache
def _numpy_dtype(scalar: DType) -> np.dtype[Any]:
    if scalar == "bfloat16" or scalar.coding:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, scalar))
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
