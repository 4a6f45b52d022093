"""How a stage's loops derive from its operation's axes: by splits and fusions, each counted from zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir import Dim, Expr, as_dim, as_index, minimum
from tilewright.ir.shapes import ceil_div, is_one, larger, product
from tilewright.te.tensor import Axis


@dataclass(frozen=True, eq=False)
class Split:
    """`count` is the extent of the inner axis, or if `counts_parts`, of the outer.

    If it `shifts`, a last part that would overhang is moved back to fit, and repeats some of the one before it.
    """

    parent: Axis
    outer: Axis
    inner: Axis
    count: Dim
    counts_parts: bool
    shifts: bool = False

    @property
    def parents(self) -> tuple[Axis, ...]:
        return (self.parent,)

    @property
    def children(self) -> tuple[Axis, ...]:
        return self.outer, self.inner


@dataclass(frozen=True, eq=False)
class Fuse:
    parents: tuple[Axis, ...]
    fused: Axis

    @property
    def children(self) -> tuple[Axis, ...]:
        return (self.fused,)


Relation: TypeAlias = Split | Fuse


def wide(size: Dim) -> Dim:
    """A size in 64 bits, so that sums and products of sizes don't wrap."""
    return size if isinstance(size, int) else as_dim(as_index(size))


def split_extents(extent: Dim, count: Dim, counts_parts: bool) -> tuple[Dim, Dim]:
    other = ceil_div(wide(extent), count)
    return (count, other) if counts_parts else (other, count)


def fused_extent(extents: Sequence[Dim]) -> Dim:
    # Two empty ranges must not multiply to a positive count.
    return product(larger(wide(extent), 0) for extent in extents)


def extents_of(relations: Sequence[Relation], roots: Mapping[Axis, Dim]) -> dict[Axis, Dim]:
    """The extent of every axis, given those of the operation's own."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            parts = split_extents(extents[relation.parent], relation.count, relation.counts_parts)
            extents[relation.outer], extents[relation.inner] = parts
        else:
            extents[relation.fused] = fused_extent([extents[parent] for parent in relation.parents])
    return extents


def positions_of(
    relations: Sequence[Relation], extents: Mapping[Axis, Dim], leaves: Mapping[Axis, Expr], *, once: bool = True
) -> tuple[dict[Axis, Expr], list[Expr]]:
    """Every axis's position given those of the loops, and for each axis that was split, when it is within range.

    With `once`, the guards also skip what a shifted part would repeat.
    """
    positions, guards = dict(leaves), []
    for relation in reversed(relations):
        if isinstance(relation, Split):
            start = positions[relation.outer] * extents[relation.inner]
            position = start + positions[relation.inner]
            if relation.shifts:
                last = larger(wide(extents[relation.parent]) - extents[relation.inner], 0)
                position = minimum(start, last) + positions[relation.inner]
                guards += [start <= position] if once else []
            positions[relation.parent] = as_index(0) if is_one(extents[relation.parent]) else position
            guards.append(position < extents[relation.parent])
            continue
        rest = positions[relation.fused]
        for parent in reversed(relation.parents):
            positions[parent] = rest if parent is relation.parents[0] else rest % extents[parent]
            rest = rest // extents[parent]
    return positions, guards


def derived_from(axis: Axis, relations: Sequence[Relation]) -> set[Axis]:
    """The axis, and all that were made from it."""
    family = {axis}
    for relation in relations:
        if not family.isdisjoint(relation.parents):
            family.update(relation.children)
    return family
