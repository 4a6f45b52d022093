"""A Plan's items as lines of text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.runtime.inputs import describe
from tilewright.runtime.plan import Branch, Item, Loop, Step
from tilewright.runtime.sizes import format_size


def listing(items: Iterable[Item], depth: int = 1) -> Iterator[str]:
    indent = "  " * depth
    for item in items:
        match item:
            case Step():
                reads, writes = (", ".join(map(describe, ports)) for ports in (item.reads, item.writes))
                yield f"{indent}{item.name}({reads}) -> {writes}"
            case Branch():
                yield f"{indent}if {format_size(item.condition)}:"
                yield from listing(item.then, depth + 1)
                yield f"{indent}else:"
                yield from listing(item.otherwise, depth + 1)
            case Loop():
                yield f"{indent}for {item.symbol} < {format_size(item.count)} while {format_size(item.condition)}:"
                yield from listing(item.body, depth + 1)
            case _:
                yield f"{indent}{item}"
