"""Sizes that a Plan computes once its inputs' shapes are known.

A size is an integer, the name of a symbol, or a tuple of an operator and its operands. That is also how it is saved.
A large one is ("let", part, ..., part), and has the value of its last part. In a part, ("part", n) stands for an
earlier one, so that what is used many times is written and computed once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Size: TypeAlias = int | str | tuple[Any, ...]
_Result = TypeVar("_Result")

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


def fold_size(
    size: Size,
    leaf: Callable[[int | str], _Result],
    combine: Callable[[str, list[_Result]], _Result],
    parts: Sequence[_Result] = (),
) -> _Result:
    """What `combine` makes of each operator and its operands, given what `leaf` makes of integers and symbols."""
    if not isinstance(size, tuple):
        return leaf(size)
    if size[0] == "part":
        return parts[size[1]]
    if size[0] != "let":
        return combine(size[0], [fold_size(operand, leaf, combine, parts) for operand in size[1:]])
    own: list[_Result] = []
    for part in size[1:]:
        own.append(fold_size(part, leaf, combine, own))
    return own[-1]


def is_size(value: object, parts: int = 0) -> bool:
    """Whether something from a file is well formed, where so many parts are defined."""
    if type(value) is not tuple or not value:
        return isinstance(value, int | str)
    op, *operands = value
    if op == "part":
        return len(operands) == 1 and type(operands[0]) is int and 0 <= operands[0] < parts
    if op == "let":
        return bool(operands) and all(is_size(part, earlier) for earlier, part in enumerate(operands))
    return op in OPERATORS and len(operands) == 2 + (op == "select") and all(is_size(x, parts) for x in operands)


def evaluate_size(size: Size, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return fold_size(size, lambda leaf: symbols[leaf] if isinstance(leaf, str) else leaf, _apply)


def _apply(op: str, operands: list[int]) -> int:
    return int(OPERATORS[op](*operands))


def substitute_size(size: Size, symbols: Mapping[str, Size]) -> Size:
    if isinstance(size, tuple):
        return (size[0], *(substitute_size(operand, symbols) for operand in size[1:]))
    return symbols[size] if isinstance(size, str) else size


class Formulas:
    """Sizes that are evaluated together, with each part that they share computed once."""

    def __init__(self) -> None:
        self._places: dict[int | str | tuple[str | int, ...], int] = {}
        """Of integers, of symbols, and of operators with the places of their operands."""
        self._numbers: list[int] = []
        self._symbols: list[tuple[int, str]] = []
        self._steps: list[tuple[int, Callable[..., Any], Callable[[list[int]], Any]]] = []

    def add(self, size: Size) -> int:
        """Gives the size's place among the results."""
        return fold_size(size, self._add_leaf, self._add_step)

    def _add_leaf(self, leaf: int | str) -> int:
        if leaf not in self._places:
            place = self._places[leaf] = len(self._numbers)
            self._numbers.append(leaf if isinstance(leaf, int) else 0)
            if isinstance(leaf, str):
                self._symbols.append((place, leaf))
        return self._places[leaf]

    def _add_step(self, op: str, operands: list[int]) -> int:
        key: tuple[str | int, ...] = (op, *operands)
        if key not in self._places:
            place = self._places[key] = len(self._numbers)
            self._numbers.append(0)
            self._steps.append((place, OPERATORS[op], operator.itemgetter(*operands)))
        return self._places[key]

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
    if size[0] == "part":
        return f"t{size[1]}"
    if size[0] == "let":
        *earlier, last = map(format_size, size[1:])
        return f"({last} where {'; '.join(f't{n} = {part}' for n, part in enumerate(earlier))})"
    if size[0] not in _SYMBOLS:
        return f"{size[0]}({', '.join(format_size(operand) for operand in size[1:])})"
    text = f"{format_size(size[1], True)} {_SYMBOLS[size[0]]} {format_size(size[2], True)}"
    return f"({text})" if nested else text
