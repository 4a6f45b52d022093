"""The text of a kernel as it is being written, and the names in it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

# How tightly a piece of code binds. A name or a literal also keeps its value, where a load may not.
LOOSE, SUM, PRODUCT, PREFIX, TERM, NAME = range(6)


class Code(str):
    """An expression."""

    strength: int

    def __new__(cls, text: str, strength: int = TERM) -> Code:
        code = super().__new__(cls, text)
        code.strength = strength
        return code

    def within(self, strength: int) -> str:
        """The text, for a place that needs at least this strength."""
        return self if self.strength >= strength else f"({self})"


def identifier(name: str) -> str:
    """What is left of a user's name when only ASCII letters, digits and single underscores are kept."""
    words = "_".join(re.findall("[A-Za-z0-9]+", name))[:40].rstrip("_")
    return words if words[:1].isalpha() else f"v{words}"


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, name: str) -> Code:
        """A new name. It ends in one underscore, as no keyword, built-in function or macro does."""
        stem = text = identifier(name)
        while text in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            text = f"{stem}{self._counts[stem]}"
        self._taken.add(text)
        return Code(f"{text}_", NAME)

    def line(self, text: str) -> None:
        self.lines.append(text)

    def nest(self, header: str, lines: list[str]) -> None:
        self.lines += [f"{header} {{", *(f"  {line}" for line in lines), "}"]

    def branch(self, condition: str, then: list[str], otherwise: list[str]) -> None:
        self.nest(f"if ({condition})", then)
        if otherwise:
            self.nest(f"{self.lines.pop()} else", otherwise)

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[str]]:
        """Collects what is written, instead of adding it to the text."""
        outer, self.lines = self.lines, []
        try:
            yield self.lines
        finally:
            self.lines = outer
