"""Where a model's kernel families have a choice, and which candidate each is to take instead of its first."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

from tilewright.graph import Value
from tilewright.graph.fusion import Group
from tilewright.graph.layout import Layout, order_of
from tilewright.kernels.recorder import Candidate, Chooser
from tilewright.target import CpuTarget, Target
from tilewright.target.cpu import NARROW_FEATURES


class Key(NamedTuple):
    """The same in every process, and for every group that poses the same problem to the same machine."""

    operator: str
    shapes: str
    digest: str
    """Of the attributes, of what is fused, and of the layouts."""
    machine: str


@dataclass(eq=False)
class Site:
    """The first group that has a key."""

    key: Key
    group: Group
    layout: Layout
    target: Target
    threads: int
    offered: Sequence[Any]
    taken: str
    steps: set[tuple[str, ...]] = field(default_factory=set)
    """The user's nodes in each group with this key, as a Plan's steps list them."""

    @functools.cached_property
    def candidates(self) -> list[str]:
        """Their names, best predicted first."""
        return list(dict.fromkeys(map(_name, self.offered)))


class Choices:
    """`wanted` names the candidate for a key. A name that no candidate has counts for nothing."""

    def __init__(self, wanted: Callable[[Key], str | None] = lambda _: None) -> None:
        self.wanted = wanted
        self.sites: dict[Key, Site] = {}

    def chooser(self, group: Group, layout: Layout, target: Target, threads: int) -> Chooser:
        def choose(candidates: Sequence[Candidate]) -> Candidate:
            key = _key(group, layout, target, threads)
            wanted = self.wanted(key)
            taken, name = _find(candidates, wanted) if wanted else (candidates[0], _name(candidates[0]))
            self.sites.setdefault(key, Site(key, group, layout, target, threads, candidates, name))
            return taken

        return choose

    def note(self, group: Group, layout: Layout, target: Target, threads: int) -> None:
        """To be told of every group, also of one that shares the kernels of another."""
        if site := self.sites.get(_key(group, layout, target, threads)):
            site.steps.add(tuple(dict.fromkeys(name for node in group.nodes for name in node.origin)))


def _find(candidates: Sequence[Candidate], wanted: str) -> tuple[Candidate, str]:
    """With its name, or else the first. A stored name lacks the settings that later releases added."""
    named = (each for each in candidates if _name(each) == wanted)
    extended = (each for each in candidates if _name(each).startswith(f"{wanted} "))
    found = next(itertools.chain(named, extended), None)
    return (candidates[0], _name(candidates[0])) if found is None else (found, wanted)


def _machine(target: Target, threads: int) -> str:
    if isinstance(target, CpuTarget):
        target = replace(target, features=target.features - NARROW_FEATURES)  # candidates' names tell those apart
        return f"{target}, {threads} thread{'s' * (threads != 1)}"
    target = replace(target, index=0)  # like GPUs share their records
    return f"{target}, {target.multiprocessors} multiprocessors{', tf32' * target.tf32}{', emulated' * target.emulated}"


def _key(group: Group, layout: Layout, target: Target, threads: int) -> Key:
    def shape(value: Value) -> str:
        return "x".join(str(size) if isinstance(size, int) else f"({size})" for size in value.shape)

    anchors = [part.anchor for part in (group.lead, group) if part]
    details = (
        [sorted(anchor.attrs.items()) for anchor in anchors],
        [node.op.name for node in group.nodes],
        [(str(x.dtype), shape(x), x.is_constant, order_of(layout.place(x).strides)) for x in group.inputs],
        [(str(y.dtype), shape(y), order_of(layout.place(y).strides)) for y in group.outputs],
    )
    operands, result = anchors[0].operands[:2], group.anchor.output
    return Key(
        "+".join(anchor.op.name for anchor in anchors),
        f"{result.dtype} {', '.join(map(shape, operands))} -> {shape(result)}",
        hashlib.sha256(repr(details).encode()).hexdigest()[:12],
        _machine(target, threads),
    )


def _name(candidate: Any) -> str:
    return " ".join(_settings(candidate))


def _settings(candidate: Any) -> Iterator[str]:
    """Such as "tile=6x2x8" and "column_splits=1". What the cost model says of a candidate is no part of its name."""
    for name in (each.name for each in fields(candidate) if each.name != "cycles"):
        value = getattr(candidate, name)
        parts = [getattr(value, each.name) for each in fields(value)] if is_dataclass(value) else [value]
        if any(map(is_dataclass, parts)):
            yield from _settings(value)
        else:
            yield f"{name}={'x'.join(str(int(part) if isinstance(part, bool) else part) for part in parts)}"
