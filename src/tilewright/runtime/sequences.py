"""The sequences of a running Plan. None is ever changed, yet one grows or shrinks at either end in constant time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class SharedSequence(Generic[_Item]):
    """The items of `store` from `start` up to `stop`.

    Sequences that come from each other share a store, in which a place is filled only once.
    """

    store: dict[int, _Item]
    start: int
    stop: int

    @staticmethod
    def of(items: Iterable[_Item]) -> SharedSequence[_Item]:
        store = dict(enumerate(items))
        return SharedSequence(store, 0, len(store))

    def __len__(self) -> int:
        return self.stop - self.start

    def __iter__(self) -> Iterator[_Item]:
        return map(self.store.__getitem__, range(self.start, self.stop))

    def __getitem__(self, index: int) -> _Item:
        return self.store[range(self.start, self.stop)[index]]

    def inserted(self, index: int, item: _Item) -> SharedSequence[_Item]:
        if index == len(self) and self.store.setdefault(self.stop, item) is item:
            return SharedSequence(self.store, self.start, self.stop + 1)
        if index == 0 and self.store.setdefault(self.start - 1, item) is item:
            return SharedSequence(self.store, self.start - 1, self.stop)
        items = list(self)
        items.insert(index, item)
        return SharedSequence.of(items)

    def erased(self, index: int) -> SharedSequence[_Item]:
        # A store keeps what was erased, so a queue must leave it now and then.
        is_mostly_used = 2 * len(self) > len(self.store)
        if is_mostly_used and index == len(self) - 1:
            return SharedSequence(self.store, self.start, self.stop - 1)
        if is_mostly_used and index == 0:
            return SharedSequence(self.store, self.start + 1, self.stop)
        items = list(self)
        del items[index]
        return SharedSequence.of(items)
