"""Checks what users give a language model, and follows one sequence's continuation until something stops it."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.llm.text import TextStream

Ids: TypeAlias = Sequence[int] | np.ndarray
Stop: TypeAlias = str | int | Iterable[str | int] | None


def is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def as_batch(prompt: object) -> tuple[list[object], bool]:
    """The prompts, and whether they were given as a list of several."""
    items = _as_list(prompt)
    if items and all(isinstance(item, str) or _as_list(item) is not None for item in items):
        return items, True
    return [prompt], False


def as_ids(ids: object, vocabulary_size: int) -> list[int]:
    items = _as_list(ids)
    if items is None:
        raise Error(f"expected a list of token ids, not {type(ids).__name__}")
    for item in items:
        if not is_whole(item):
            raise Error(f"a token id must be a whole number, not {item!r:.80}")
    checked = list(map(int, np.array(items, object)))
    for item in checked:
        if not 0 <= item < vocabulary_size:
            raise Error(f"the token id {item} is outside the vocabulary, which has 0 to {vocabulary_size - 1}")
    return checked


def as_stops(stop: Stop, vocabulary_size: int) -> tuple[list[str], list[int]]:
    """Its texts and its ids."""
    if stop is None:
        return [], []
    items = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    for item in items:
        if not is_whole(item) and not (isinstance(item, str) and item):
            raise Error(f"stop takes token ids, and texts that are not empty, but it has {item!r:.80}")
    return [item for item in items if isinstance(item, str)], as_ids(list(filter(is_whole, items)), vocabulary_size)


def _as_list(thing: object) -> list[object] | None:
    plain = thing.tolist() if hasattr(thing, "tolist") else thing
    return list(plain) if isinstance(plain, list | tuple | range) else None


class Continuation:
    """Of a prompt of ids, or with `text`, of a text. An end token is the last of the ids, but no part of the text."""

    def __init__(self, prompt: list[int], ends: Collection[int], text: TextStream | None) -> None:
        self.prompt, self._ends, self._text = prompt, ends, text
        self.is_text, self.has_stopped = text is not None, False

    def push(self, token: int, is_last: bool) -> str | int | None:
        """What the token adds. That may be an empty text, and is None for ids that have stopped."""
        if self.has_stopped:
            return "" if self.is_text else None
        self.has_stopped = token in self._ends
        if self._text is None:
            return token
        piece = "" if self.has_stopped else self._text.push(token)
        if (self.has_stopped or is_last) and not self._text.stopped:
            piece += self._text.finish()
        self.has_stopped |= self._text.stopped
        return piece
