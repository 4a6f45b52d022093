"""Searches: which candidates to measure next, given what those so far took."""

from __future__ import annotations

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from tilewright.tuning.space import OPTION, Knob, Space

_BARREN_MATINGS = 50


class Search:
    """Goes through the candidates in order. No search proposes one twice, and each ends when none is left."""

    def __init__(self, space: Space, seed: int | None = None, within: range | None = None) -> None:
        self.space, self.random = space, random.Random(seed)
        self.within = range(space.size) if within is None else within
        self.seconds: dict[int, float] = {}
        self._taken: set[int] = set()
        self._remaining = self._order()

    @property
    def is_exhausted(self) -> bool:
        return len(self._taken) >= self.within.stop - self.within.start

    def propose(self, count: int, first: Sequence[int] = ()) -> list[int]:
        """`count` new candidates, or as many as are left. Those of `first` that are new go before any other."""
        chosen: list[int] = []
        offered = itertools.chain(filter(self.within.__contains__, first), self._promising(count), self._remaining)
        while len(chosen) < count and (index := next(offered, None)) is not None:
            if index not in self._taken:
                self._taken.add(index)
                chosen.append(index)
        return chosen

    def learn(self, index: int, seconds: float) -> None:
        """Notes a trial of this run or of an earlier one. A failure takes infinitely long."""
        self.seconds[index] = min(seconds, self.seconds.get(index, math.inf))
        if index in self.within:
            self._taken.add(index)

    def fastest(self, count: int) -> list[int]:
        working = [index for index, seconds in self.seconds.items() if seconds < math.inf]
        return heapq.nsmallest(count, working, key=self.seconds.__getitem__)

    def _order(self) -> Iterator[int]:
        return iter(self.within)

    def _promising(self, count: int) -> Iterator[int]:
        """Candidates that go before those in `_order`."""
        return iter(())


class RandomSearch(Search):
    def _order(self) -> Iterator[int]:
        """A shuffle that stores only what it has moved, since a space may have billions of candidates."""
        moved: dict[int, int] = {}
        for position in self.within:
            other = self.random.randrange(position, self.within.stop)
            yield moved.get(other, other)
            moved[other] = moved.pop(position, position)


class GeneticSearch(RandomSearch):
    """After a random first generation, breeds from the `population` fastest so far."""

    def __init__(self, space: Space, seed: int | None = None, population: int = 100, mutation: float = 0.1) -> None:
        super().__init__(space, seed)
        self.population, self.mutation = population, mutation

    def _promising(self, count: int) -> Iterator[int]:
        parents = self.fastest(self.population)
        if len(self.seconds) < self.population or not parents:
            return
        for _ in range(count * _BARREN_MATINGS):
            mother, father = (self.space.digits(self._tournament(parents)) for _ in range(2))
            child = [
                self.random.randrange(radix) if self.random.random() < self.mutation else self.random.choice(genes)
                for radix, *genes in zip(self.space.radices, mother, father, strict=True)
            ]
            yield self.space.index(child)

    def _tournament(self, ranked: list[int]) -> int:
        return ranked[min(self.random.randrange(len(ranked)) for _ in range(4))]


class RankedSearch(Search):
    """For candidates that a cost model has ranked, best first. A name lists a candidate's settings, between spaces.

    The top of a ranking is all much alike. So the next in rank takes turns with the best that has a setting which
    none has had, and with the one that is nearest to the fastest so far.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(Space([Knob("candidate", OPTION, names)]))
        self._settings = [frozenset(name.split()) for name in names]

    def _promising(self, count: int) -> Iterator[int]:
        while left := [index for index in self.within if index not in self._taken]:
            turn, fastest = len(self._taken) % 3, self.fastest(1)
            if turn == 2:
                seen = frozenset().union(*(self._settings[index] for index in self._taken))
                yield next((index for index in left if not self._settings[index] <= seen), left[0])
            elif turn == 0 and fastest:
                yield min((len(self._settings[index] ^ self._settings[fastest[0]]), index) for index in left)[1]
            else:
                yield left[0]


class NeighbourSearch(Search):
    """For knobs whose values are ranked, best first. It starts from all first values, and turns one knob of the fastest
    so far: to the values that it has tried least, the best ranked first. Then it goes on from the next fastest.

    `outcome` gives what a candidate comes to. One that comes to the same as another is not proposed.
    """

    def __init__(self, space: Space, outcome: Callable[[int], Hashable]) -> None:
        super().__init__(space)
        self._outcome, self._outcomes = outcome, set[Hashable]()
        self._seen, self._tries = set[int](), Counter[tuple[int, int]]()
        self._has_ended = False

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended

    def learn(self, index: int, seconds: float) -> None:
        super().learn(index, seconds)
        self._is_new(index)

    def _order(self) -> Iterator[int]:
        return iter(())

    def _promising(self, count: int) -> Iterator[int]:
        found = 0
        for index in itertools.chain([0], *map(self._neighbours, self.fastest(len(self.seconds)) or [0])):
            if self._is_new(index):
                found += 1
                yield index
        self._has_ended = not found and self._taken <= self.seconds.keys()

    def _neighbours(self, centre: int) -> Iterator[int]:
        digits, radices = self.space.digits(centre), self.space.radices
        turns = [(knob, digit) for knob, radix in enumerate(radices) for digit in range(radix)]
        for knob, digit in sorted(turns, key=lambda turn: self._tries[turn] + 2 * turn[1] / radices[turn[0]]):
            yield self.space.index([*digits[:knob], digit, *digits[knob + 1 :]])

    def _is_new(self, index: int) -> bool:
        if index in self._seen:
            return False
        self._seen.add(index)
        if (outcome := self._outcome(index)) in self._outcomes:
            return False
        self._outcomes.add(outcome)
        self._tries.update(enumerate(self.space.digits(index)))
        return True
