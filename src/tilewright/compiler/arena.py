"""Lets temporaries whose lives don't overlap share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tilewright.graph.nodes import typical
from tilewright.ir import Dim
from tilewright.ir.shapes import larger


@dataclass
class Life:
    """A temporary's size, and the first and the last step that touch it."""

    owner: Hashable
    nbytes: Dim
    first: int
    last: int


def share_slots(lives: Iterable[Life]) -> tuple[dict[Hashable, int], list[Dim]]:
    """Each temporary's slot, and each slot's size: the largest of its users', whatever the symbols turn out to be.

    A temporary takes the free slot that fits it best, and of equals the one freed last, which is likely to be cached.
    """
    slots: dict[Hashable, int] = {}
    sizes: list[Dim] = []
    typical_sizes: list[int] = []
    free: dict[int, list[int]] = {}  # by their typical size, of which there are few
    freed_after: defaultdict[int, list[int]] = defaultdict(list)
    step = 0
    for life in sorted(lives, key=lambda life: life.first):
        for past in range(step, life.first):
            for slot in reversed(freed_after.pop(past, [])):
                free.setdefault(typical_sizes[slot], []).append(slot)
        step, needed = life.first, typical(life.nbytes)
        if free:
            best = min(free, key=lambda size: (size < needed, abs(size - needed)))
            slot = free[best].pop()
            if not free[best]:
                del free[best]
            sizes[slot], typical_sizes[slot] = larger(sizes[slot], life.nbytes), max(typical_sizes[slot], needed)
        else:
            slot = len(sizes)
            sizes.append(life.nbytes)
            typical_sizes.append(needed)
        slots[life.owner] = slot
        freed_after[life.last].append(slot)
    return slots, sizes
