"""The tables of converters, and what they share.

A converter takes an operator's inputs by position, and by keyword its options, its `kind`, and `results`, the file's
description of its outputs. An option that the file leaves out is zero, unless the schema gives another default.
"""

from __future__ import annotations

import math

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.converters import Converters
from tilewright.graph import Value
from tilewright.graph.measuring import integers

# Shapes and types say the same as these, or they only choose among LiteRT's kernels.
_IGNORED = ["asymmetric_inputs", "bias_type", "depth_multiplier", "in_type", "out_type", "pot_scale_int16"]
_IGNORED += ["new_height", "new_width", "values_count"]
_IGNORED += ["kind", "results"]

REAL = Converters(_IGNORED)
"""On numbers. Quantised operands are dequantised for these, and their results quantised."""
MOVING = Converters(_IGNORED)
"""Those that move or select elements, and so treat codes like any others."""
QUANTISED = Converters(_IGNORED)
"""On 8-bit codes, with the integer arithmetic of LiteRT's reference kernels."""

_RANGES = {0: (-math.inf, math.inf), 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


def activation_range(activation: int) -> tuple[float, float]:
    if activation not in _RANGES:
        raise Error(f"its fused activation, number {activation}, is not supported")
    return _RANGES[activation]


def clamped(x: Value, low: float, high: float) -> Value:
    if high < math.inf:
        return ops.clip(x, low, high)
    return ops.relu(x) if low == 0 else x


def activated(x: Value, activation: int) -> Value:
    return clamped(x, *activation_range(activation))


def known(value: Value, what: str) -> tuple[int, ...]:
    """The elements of a tensor that decides what the model computes."""
    found = integers(value)
    numbers = tuple(number for number in found if isinstance(number, int))
    if len(numbers) != len(found):
        raise Error(f"its {what} must be constant")
    return numbers
