"""Sizes that a Plan computes once its inputs' shapes are known.

A size is an integer, the name of a symbol, or a tuple of an operator and its operands. That is also how it is saved.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Size: TypeAlias = int | str | tuple[Any, ...]

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "div": lambda a, b: (abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)) if b else 0,
    "mod": lambda a, b: (abs(a) % abs(b) * (-1 if a < 0 else 1)) if b else 0,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select": lambda condition, a, b: a if condition else b,
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "floormod": "%"}


def evaluate_size(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return symbols[size]
    return int(OPERATORS[size[0]](*[evaluate_size(operand, symbols) for operand in size[1:]]))


def substitute_size(size: Size, symbols: Mapping[str, Size]) -> Size:
    if isinstance(size, tuple):
        return (size[0], *(substitute_size(operand, symbols) for operand in size[1:]))
    return symbols[size] if isinstance(size, str) else size


class Formulas:
    """Sizes that are evaluated together, with each part that they share computed once."""

    def __init__(self) -> None:
        self._places: dict[Size, int] = {}
        self._numbers: list[int] = []
        self._symbols: list[tuple[int, str]] = []
        self._steps: list[tuple[int, Callable[..., Any], Callable[[list[int]], Any]]] = []

    def add(self, size: Size) -> int:
        """Gives the size's place among the results."""
        if size not in self._places:
            operands = list(map(self.add, size[1:])) if isinstance(size, tuple) else []
            place = self._places[size] = len(self._numbers)
            self._numbers.append(size if isinstance(size, int) else 0)
            if isinstance(size, str):
                self._symbols.append((place, size))
            elif isinstance(size, tuple):
                self._steps.append((place, OPERATORS[size[0]], operator.itemgetter(*operands)))
        return self._places[size]

    def evaluate(self, symbols: Mapping[str, int]) -> list[int]:
        values = list(self._numbers)
        for place, name in self._symbols:
            values[place] = symbols[name]
        for place, function, operands in self._steps:
            values[place] = function(*operands(values))
        return values


def format_size(size: Size, nested: bool = False) -> str:
    if not isinstance(size, tuple):
        return str(size)
    if size[0] not in _SYMBOLS:
        return f"{size[0]}({', '.join(format_size(operand) for operand in size[1:])})"
    text = f"{format_size(size[1], True)} {_SYMBOLS[size[0]]} {format_size(size[2], True)}"
    return f"({text})" if nested else text
