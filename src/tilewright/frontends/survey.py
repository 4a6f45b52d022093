"""What is told of a model, whether or not it can be imported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.graph import Value
from tilewright.graph.statements import Found, is_tensor
from tilewright.ir.shapes import size_vars

Described: TypeAlias = tuple[str, str, Sequence[object]]
"""A name, a type and a shape."""


@dataclass(frozen=True)
class Survey:
    opset: int | None
    inputs: list[Described]
    outputs: list[Described]
    operators: Counter[str]
    unsupported: dict[str, list[str]]
    """The names of the nodes, by their operator."""
    problem: str | None
    """What else stops the import, such as an attribute."""


def inferred(declared: Described, value: Value) -> Described:
    if not is_tensor(value):
        return declared
    shape = ["?" if any(isinstance(var, Found) for var in size_vars([size])) else size for size in value.shape]
    return declared[0], str(value.dtype), shape
