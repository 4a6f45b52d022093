"""What the kernel families make of a group: launches, and where their buffers come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.graph import Symbol, Value
from tilewright.ir import Buffer, Dim, Function, Var
from tilewright.ir.shapes import Shape


@dataclass(frozen=True)
class Source:
    """Which of a group's inputs and outputs, counted in that order, a buffer is. `prepare` rearranges a constant."""

    slot: int
    prepare: Callable[[Value], Value] | None = None


@dataclass(frozen=True)
class Dense:
    """The start of a buffer, seen as a row-major array."""

    buffer: Buffer
    shape: Shape


@dataclass(frozen=True)
class Routine:
    """A call to a vendor's library. The last of the arrays is its result."""

    library: str
    name: str
    arrays: tuple[Dense, ...]
    options: tuple[int, ...]

    @property
    def params(self) -> tuple[Buffer, ...]:
        return tuple(array.buffer for array in self.arrays)


@dataclass(frozen=True)
class Repeated:
    """Launches that run `count` times, with `symbol` counting from zero. Only GPUs' kernels are repeated."""

    symbol: Symbol
    count: Dim
    body: tuple[Function, ...]

    @property
    def name(self) -> str:
        return self.body[-1].name

    @property
    def params(self) -> tuple[Buffer | Var, ...]:
        return tuple(param for function in self.body for param in function.params)


Launched: TypeAlias = Function | Routine | Repeated


def rewritten(launches: Sequence[Launched], change: Callable[[Function], Function]) -> list[Launched]:
    return [
        replace(each, body=tuple(map(change, each.body)))
        if isinstance(each, Repeated)
        else change(each)
        if isinstance(each, Function)
        else each
        for each in launches
    ]


@dataclass(frozen=True)
class Recipe:
    """How to run any group with the same `group_key`. A buffer with no source is a temporary."""

    family: str
    launches: tuple[Launched, ...]
    sources: dict[Buffer, Source]
    spared_flops: Dim = 0
    """Those of the operators' definitions that a faster algorithm does without."""

    @property
    def functions(self) -> list[Function]:
        parts = (part for each in self.launches for part in (each.body if isinstance(each, Repeated) else [each]))
        return [part for part in parts if isinstance(part, Function)]
