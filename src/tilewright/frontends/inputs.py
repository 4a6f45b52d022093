"""A model's inputs, from what the model declares and what the user adds."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.graph import Symbol, Value, graph_input
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape
from tilewright.options import parse_shapes

Declared: TypeAlias = Sequence[int | str | None]
"""A shape in which a name is a symbolic size, and None or -1 one with no name."""

_MOST_ELEMENTS = 2**56


def typical_size(axis: int, rank: int) -> int:
    """A guess at an input's open size: a batch, an image's side, or a length."""
    if axis == 0 and rank > 1:
        return 1
    return 224 if rank == 4 else 128


def make_inputs(
    declared: Mapping[str, tuple[DType, Declared | None]], shapes: Mapping[str, Declared] | None
) -> list[Value]:
    """A size that `shapes` fixes in one input is fixed wherever the model gives it the same name."""
    chosen = {name: shape for name, (_, shape) in declared.items()}
    fixed: dict[str, int] = {}
    for name, wanted in parse_shapes(shapes):
        if name not in declared:
            raise Error(f"a shape is given for {name!r}, but the model's inputs are {', '.join(map(repr, declared))}")
        chosen[name] = _refine(name, declared[name][1], wanted, fixed)
    symbols: dict[str, Symbol] = {}

    def size(name: str, axis: int, rank: int, given: int | str | None) -> Dim:
        if isinstance(given, int) and given >= 0:
            return given
        label = _label(given) or f"{name}[{axis}]"
        if label not in fixed and label not in symbols:
            symbols[label] = Symbol(label, typical_size(axis, rank))
        return fixed[label] if label in fixed else symbols[label]

    inputs = []
    for name, shape in chosen.items():
        if shape is None:
            raise Error(f"the model doesn't say what shape its input {name!r} has; give it in shapes")
        inputs.append(graph_input(name, declared[name][0], [size(name, n, len(shape), s) for n, s in enumerate(shape)]))
    return inputs


def _label(size: int | str | None) -> str | None:
    """Its name, unless that is an exporter's word for none. It is kept apart from the compiler's own symbols."""
    if not isinstance(size, str) or size.strip("?.*") in ("", "-1", "None"):
        return None
    return f"size {size}" if re.fullmatch(r"#[a-z]+|size#\d+", size) else size


def _refine(name: str, declared: Declared | None, given: Declared, fixed: dict[str, int]) -> Declared:
    if math.prod(max(size, 1) for size in given if isinstance(size, int)) > _MOST_ELEMENTS:
        raise Error(f"the shape {format_shape(given)} of {name!r} is too large for any memory")
    if declared is None:
        return given
    clash = any(isinstance(a, int) and a >= 0 and b not in (a, None) for a, b in zip(declared, given, strict=False))
    if clash or len(given) != len(declared):
        raise Error(f"input {name!r} has the shape {format_shape(declared)}, which {format_shape(given)} doesn't fit")
    for symbol, size in zip(map(_label, declared), given, strict=True):
        if symbol and isinstance(size, int) and fixed.setdefault(symbol, size) != size:
            raise Error(f"the size {symbol!r} is given as both {fixed[symbol]} and {size}")
    return [old if new is None else new for old, new in zip(declared, given, strict=True)]
