"""Shapes, bounds and ties of state as they are written on a command line."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tilewright.errors import Error

Shapes = dict[str, tuple[int, ...]]


def parse_shapes(options: Iterable[str]) -> Shapes:
    shapes: Shapes = {}
    for option in options:
        name, _, sizes = option.rpartition("=")
        parts = re.split(r"\s*[xX\u00d7,]\s*", sizes.strip("()[], "))
        if not name or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
            raise Error(f"--shape takes an input's name and sizes, as in input=1x3x224x224, but got {option!r}.")
        if name in shapes:
            raise Error(f"--shape is given twice for {name!r}.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_ties(options: Iterable[str]) -> dict[str, str]:
    return _pairs(options, "--state", ".+", "an input's name and an output's, as in past=present")


def parse_bounds(options: Iterable[str]) -> dict[str, int]:
    pairs = _pairs(options, "--max-size", "[0-9]{1,18}", "a size's name and a number, as in past_length=4096")
    return {name: int(bound) for name, bound in pairs.items()}


def _pairs(options: Iterable[str], flag: str, pattern: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in options:
        name, _, value = option.rpartition("=")
        if not name or not re.fullmatch(pattern, value):
            raise Error(f"{flag} takes {form}, but got {option!r}.")
        if name in pairs:
            raise Error(f"{flag} is given twice for {name!r}.")
        pairs[name] = value
    return pairs


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
