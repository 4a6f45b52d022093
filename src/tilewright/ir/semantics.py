"""What the binary operators and casts mean, on NumPy values. Folding and the interpreter both use this.

Integers wrap. An integer divided by zero gives zero, as does the remainder. `min` and `max` propagate NaN.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtype import DType

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def _divide(a: Any, b: Any) -> Any:
    if a.dtype.kind in "iu":
        return np.floor_divide(a - np.fmod(a, b), b)
    return np.divide(a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b) if a.dtype.kind in "iu" else np.floor(a / b)


_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "floordiv": _floor_divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}


def _truncating_divide(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# Index arithmetic folds so often that it can't afford NumPy's scalars.
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncating_divide,
    "mod": lambda a, b: a - _truncating_divide(a, b) * b if b else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
}


def apply(op: str, a: Any, b: Any) -> Any:
    """`a op b` for NumPy arrays or scalars of one type."""
    result = _ON_ARRAYS[op](a, b)
    return result if op in COMPARISONS else result.astype(a.dtype, copy=False)


def fold(op: str, a: Any, b: Any, dtype: DType) -> Any:
    """`a op b` for Python numbers that stand for values of `dtype`."""
    if not dtype.is_float:
        result = _ON_INTEGERS[op](a, b)
        return result if op in COMPARISONS else represent(result, dtype)
    with np.errstate(all="ignore"):
        return apply(op, dtype.numpy.type(a), dtype.numpy.type(b)).item()


def represent(value: Any, dtype: DType) -> Any:
    """The Python number that `value` becomes when it is cast to `dtype`."""
    if dtype.is_bool:
        return bool(value)
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return float(dtype.numpy.type(float(value)))
    lowest = int(dtype.lowest)
    if isinstance(value, float) and not np.isfinite(value):
        return lowest
    return (int(value) - lowest) % (1 << dtype.bits) + lowest
