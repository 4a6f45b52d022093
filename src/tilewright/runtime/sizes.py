"""Sizes that a Plan computes once its inputs' shapes are known.

A size is an integer, the name of a symbol, or a tuple of an operator and its operands. That is also how it is saved.
A large one is ("let", part, ..., part), and has the value of its last part. In a part, ("part", n) stands for an
earlier one, so that what is used many times is written and computed once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Size: TypeAlias = int | str | tuple[Any, ...]
_Result = TypeVar("_Result")
FOUND = "size#"
"""This and a number name a symbol whose value comes from data. Users don't know it by any name."""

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
    """Other symbols stay."""
    if isinstance(size, tuple):
        return (size[0], *(substitute_size(operand, symbols) for operand in size[1:]))
    return symbols.get(size, size) if isinstance(size, str) else size


def symbols_in(sizes: Iterable[Size]) -> list[str]:
    found: dict[str, None] = {}
    for size in sizes:
        if isinstance(size, tuple):
            found.update(dict.fromkeys(symbols_in(size[1:])))
        elif isinstance(size, str):
            found[size] = None
    return list(found)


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
