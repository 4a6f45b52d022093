"""Shapes as they are written on a command line."""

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


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
