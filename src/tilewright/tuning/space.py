"""A space of candidates: every way to set some knobs, numbered with the first knob varying fastest."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

SPLIT, ORDER, ANNOTATION, OPTION = KINDS = "sp", "re", "an", "ot"


class Setting(NamedTuple):
    name: str
    kind: str
    value: Any


def frozen(value: Any) -> Any:
    """A value in the one form that it has both before and after a trip through a log."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Knob:
    name: str
    kind: str
    values: Sequence[Any]
    length: int = 0
    """That of the loop which a split cuts."""

    def __len__(self) -> int:
        return len(self.values)

    def features(self) -> np.ndarray:
        """A row of numbers for each value. A split's are logarithms: of its loops, then of its tiles."""
        if self.kind == SPLIT:
            loops = np.log2([[-(-max(self.length, 1) // math.prod(size[1:])), *size[1:]] for size in self.values])
            return np.hstack([loops, np.cumsum(loops[:, :0:-1], axis=1)])
        if all(isinstance(value, numbers.Real) for value in self.values):
            return np.array(self.values, float)[:, None]
        if self.kind == OPTION or len(set(map(len, self.values))) > 1:
            return np.arange(len(self), dtype=float)[:, None]
        codes: dict[Any, int] = {}
        return np.array([[codes.setdefault(item, len(codes)) for item in value] for value in self.values], float)


class Space:
    def __init__(self, knobs: Sequence[Knob]) -> None:
        self.knobs = tuple(knobs)
        self.radices = [len(knob) for knob in knobs]
        self.size = math.prod(self.radices)

    def digits(self, index: int) -> list[int]:
        """The position of each knob's value."""
        digits = []
        for radix in self.radices:
            index, digit = divmod(index, radix)
            digits.append(digit)
        return digits

    def index(self, digits: Sequence[int]) -> int:
        index = 0
        for digit, radix in zip(digits[::-1], self.radices[::-1], strict=True):
            index = index * radix + int(digit)
        return index

    def settings(self, index: int) -> tuple[Setting, ...]:
        pairs = zip(self.knobs, self.digits(index), strict=True)
        return tuple(Setting(knob.name, knob.kind, knob.values[digit]) for knob, digit in pairs)

    def find(self, settings: Sequence[Setting]) -> int | None:
        """The number of these settings, if they are in the space. A log's own number may be of another space."""
        given = {setting.name: frozen(setting.value) for setting in settings}
        try:
            return self.index([frozen(knob.values).index(given[knob.name]) for knob in self.knobs])
        except (KeyError, ValueError):
            return None


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def splits(length: int, count: int, factors: Sequence[int], exact: bool) -> Iterator[tuple[int, ...]]:
    """The ways to cut a loop into `count`, outermost first; -1 is what remains. `exact` ones leave no tail."""
    if count == 1:
        yield (-1,)
        return
    for factor in factors:
        if factor <= length and not (exact and length % factor):
            yield from ((*outer, factor) for outer in splits(length // factor, count - 1, factors, exact))
