"""Moves a step's work from one Plan to another, in which kernels and storages have other numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilewright.runtime.plan import Copy, Launch, LibraryCall, Pointer, PythonCall, Repeat, Scalar, View
from tilewright.runtime.sizes import Size


def relocated(
    items: Iterable[Any], kernel: Callable[[int], int], storage: Callable[[int], Pointer], symbols: Mapping[str, int]
) -> tuple[Any, ...]:
    """`storage` says where each old storage now begins. The `symbols` are put in for good."""

    def size(old: Size) -> Size:
        if isinstance(old, tuple):
            return (old[0], *map(size, old[1:]))
        return symbols.get(old, old) if isinstance(old, str) else old

    def pointer(old: Pointer) -> Pointer:
        start, offset = storage(old.storage), size(old.offset)
        return Pointer(start.storage, ("add", start.offset, offset) if start.offset else offset)

    def moved(item: Any) -> Any:
        match item:
            case Launch(number, arguments):
                given = tuple(pointer(x) if isinstance(x, Pointer) else size(x) for x in arguments)
                return replace(item, kernel=kernel(number), arguments=given)
            case Copy(destination, source, nbytes):
                return Copy(pointer(destination), pointer(source), size(nbytes))
            case Repeat():
                return replace(item, count=size(item.count), body=tuple(map(moved, item.body)))
            case PythonCall():
                return replace(item, arguments=tuple(map(moved, item.arguments)))
            case LibraryCall():
                return replace(item, arrays=tuple(map(moved, item.arrays)))
            case View():
                return replace(item, start=pointer(item.start), shape=tuple(map(size, item.shape)))
            case Scalar():
                return replace(item, word=size(item.word))
        return item

    return tuple(map(moved, items))


def each_once(launches: Iterable[Any]) -> Iterator[Any]:
    """The launches, with the body of a `Repeat` in its place."""
    for launch in launches:
        yield from each_once(launch.body) if isinstance(launch, Repeat) else [launch]


def storages_of(launches: Iterable[Any]) -> Iterator[int]:
    """Those that a model's step launches kernels on, or gives to a library."""
    for launch in each_once(launches):
        arguments = [x.start for x in launch.arrays] if isinstance(launch, LibraryCall) else launch.arguments
        yield from (x.storage for x in arguments if isinstance(x, Pointer))
