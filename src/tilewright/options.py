"""Everything but the model that decides what a compilation gives. It can be known without importing the compiler."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.target.placement import Placement


@dataclass(frozen=True)
class Options:
    placement: Placement
    threads: int
    level: int = 2
    """At 0 nothing is rewritten or fused."""
    late_weights: bool = False
    """Whether inputs that look like weights are packed too."""
    narrow: DType | None = None
    """The 16-bit type that stands in for float32 where it safely can."""
    state: tuple[tuple[str, str], ...] = ()
    """The name of each input that is state, with the name of the output that replaces it."""
    max_sizes: tuple[tuple[str, int], ...] = ()
    """The name of each bounded size, with the most that it may be."""


def parse_state(state: object) -> tuple[tuple[str, str], ...]:
    if state is None:
        return ()
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise Error(f"state must map the name of an input to the name of the output that replaces it, not be {state!r}")
    return tuple(state.items())


def parse_max_sizes(max_sizes: object) -> tuple[tuple[str, int], ...]:
    if max_sizes is None:
        return ()
    if not isinstance(max_sizes, Mapping) or not all(isinstance(name, str) for name in max_sizes):
        raise Error(f"max_sizes must map the name of a size to the most that it may be, not be {max_sizes!r}")
    for name, bound in max_sizes.items():
        if isinstance(bound, bool) or not hasattr(bound, "__index__") or not 1 <= operator.index(bound) < 2**63:
            raise Error(f"the bound of {name!r} in max_sizes must be a positive whole number, not {bound!r}")
    return tuple(sorted((name, operator.index(bound)) for name, bound in max_sizes.items()))
