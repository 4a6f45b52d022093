"""Moves a step's work from one Plan to another, in which kernels and storages have other numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tilewright.runtime.plan import (
    Copy,
    Item,
    Launch,
    LibraryCall,
    Loop,
    Pointer,
    Port,
    PythonCall,
    Scalar,
    Step,
    View,
    Write,
    walk,
)
from tilewright.runtime.sizes import Size, substitute_size

_Moved = TypeVar("_Moved")


@dataclass(frozen=True)
class Relocation:
    """`storage` says where each old storage now begins. The `symbols` are put in for good."""

    kernel: Callable[[int], int]
    storage: Callable[[int], Pointer]
    symbols: Mapping[str, int] = field(default_factory=dict)

    def each(self, things: Iterable[_Moved]) -> tuple[_Moved, ...]:
        return tuple(map(self._moved, things))

    def _moved(self, thing: _Moved) -> _Moved:
        changes: dict[str, object]
        match thing:
            case Pointer():
                start, offset = self.storage(thing.storage), self._size(thing.offset)
                changes = {
                    "storage": start.storage,
                    "offset": ("add", start.offset, offset) if start.offset else offset,
                }
            case Launch():
                given = tuple(self._moved(x) if isinstance(x, Pointer) else self._size(x) for x in thing.arguments)
                changes = {"kernel": self.kernel(thing.kernel), "arguments": given}
            case Step():
                changes = {
                    name: self.each(getattr(thing, name)) for name in ("launches", "reads", "writes", "temporaries")
                }
            case Port():
                changes = {"storage": self.storage(thing.storage).storage}
            case Copy():
                ends = {"destination": self._moved(thing.destination), "source": self._moved(thing.source)}
                changes = {**ends, "nbytes": self._size(thing.nbytes)}
            case Write():
                changes = {"destination": self._moved(thing.destination), "sizes": tuple(map(self._size, thing.sizes))}
            case Loop():
                changes = {"count": self._size(thing.count), "body": self.each(thing.body)}
            case PythonCall():
                changes = {"arguments": self.each(thing.arguments)}
            case LibraryCall():
                changes = {"arrays": self.each(thing.arrays)}
            case View():
                changes = {"start": self._moved(thing.start), "shape": tuple(map(self._size, thing.shape))}
            case Scalar():
                changes = {"word": self._size(thing.word)}
            case _:
                return thing
        return replace(thing, **changes)  # type: ignore[type-var]

    def _size(self, size: Size) -> Size:
        return substitute_size(size, self.symbols) if self.symbols else size


def storages_of(items: Iterable[Item]) -> Iterator[int]:
    """Those that steps, or the work in them, read or write."""
    for item in walk(items):
        operands: Iterable[object] = ()
        match item:
            case Launch() | PythonCall():
                operands = item.arguments
            case LibraryCall():
                operands = item.arrays
            case Copy():
                operands = (item.destination, item.source)
            case Write():
                operands = (item.destination,)
        pointers = (x.start if isinstance(x, View) else x for x in operands)
        yield from (x.storage for x in pointers if isinstance(x, Pointer))
