"""Walks through Relay's text, past spaces and comments, and says where it is wrong."""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from tvm.error import DiagnosticError, TVMError
from tvm.ir import SourceName, Span

HEADER = '#[version = "0.0.5"]'
METADATA = "#[metadata]"
NAME = r"[A-Za-z_](?:[\w./]|::|:(?=\d))*"
"""Importers' names have dots, slashes and colons. Any other is written in quotes."""
STRING = r'"(?:[^"\\\n]|\\.)*"'
MOST_CHARACTERS = 64 << 20
MOST_NESTING = 100

_SPACE = re.compile(r"(?:\s+|//[^\n]*)*")
_COMMENT_MARK = re.compile(r"/\*|\*/")
_Item = TypeVar("_Item")
_compiled = functools.cache(re.compile)


class Scanner:
    def __init__(self, text: str, source_name: str) -> None:
        self.text, self._source, self.position = text, SourceName(source_name), 0
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self._depth = self._last_end = 0
        self.move_to(0)

    def move_to(self, position: int) -> None:
        self._last_end = position
        while True:
            self.position = _SPACE.match(self.text, position).end()  # type: ignore[union-attr]
            if not self.text.startswith("/*", self.position):
                return
            position = self._end_of_comment()

    def _end_of_comment(self) -> int:
        depth = 0
        for mark in _COMMENT_MARK.finditer(self.text, self.position):
            depth += 1 if mark[0] == "/*" else -1
            if not depth:
                return mark.end()
        raise self.error("this comment is never closed")

    def peek(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self.text, self.position)

    def match(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.move_to(found.end())
        return found

    def require(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.unexpected(what)

    def take(self, symbol: str) -> bool:
        """Passes over a symbol or a whole word, if it comes next."""
        if not self.text.startswith(symbol, self.position):
            return False
        return bool(self.match(re.escape(symbol) + (r"(?![\w.])" if symbol[-1].isalpha() else "")))

    def expect(self, symbol: str) -> None:
        if not self.take(symbol):
            raise self.unexpected(f"'{symbol}'")

    def string(self) -> str:
        start = self.position
        try:
            return str(json.loads(self.require(STRING, "a string")[0], strict=False))
        except ValueError:
            raise self.error("this string has an escape that is not valid", start) from None

    def name(self) -> str:
        return self.string() if self.peek('"') else self.require(NAME, "a name")[0]

    def items(self, read: Callable[[], _Item], closing: str) -> list[_Item]:
        """Those up to the closing bracket, with commas between them."""
        found = []
        while not self.take(closing):
            found.append(read())
            if not self.take(",") and not self.text.startswith(closing, self.position):
                raise self.unexpected(f"',' or '{closing}'")
        return found

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise self.error(f"the text is nested deeper than the limit of {MOST_NESTING} levels")
        yield
        self._depth -= 1

    def _place(self, position: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._line_starts, position)
        return line, position - self._line_starts[line - 1] + 1

    def span(self, start: int) -> Span:
        """From there to the end of what has been read."""
        (line, column), (end_line, end_column) = self._place(start), self._place(self._last_end)
        return Span(self._source, line, end_line, column, end_column)

    def error(self, message: str, position: int | None = None) -> TVMError:
        line, column = self._place(self.position if position is None else position)
        return DiagnosticError(f"{self._source.name}, line {line}, column {column}: {message}")

    def unexpected(self, wanted: str) -> TVMError:
        found = self.peek(r"[%@]?\w{1,40}|\S")
        return self.error(f"expected {wanted}, but found {repr(found[0]) if found else 'the end of the text'}")
