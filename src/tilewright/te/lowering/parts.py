"""What a schedule is lowered to: kernels, calls into Python, and the loops that the host runs around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir import Dim, Var, as_index
from tilewright.ir.expr import Call
from tilewright.ir.stmt import Block, Evaluate, For, Stmt


@dataclass(frozen=True, eq=False)
class KernelBody:
    name: str
    body: Block


@dataclass(frozen=True, eq=False)
class HostLoop:
    var: Var
    extent: Dim
    parts: Sequence[Part]


Part: TypeAlias = "KernelBody | HostLoop | Call"


def as_statements(parts: Sequence[Part]) -> Block:
    return tuple(_statements(parts))


def _statements(parts: Sequence[Part]) -> Iterator[Stmt]:
    for part in parts:
        if isinstance(part, KernelBody):
            yield from part.body
        elif isinstance(part, HostLoop):
            yield For(part.var, as_index(part.extent), as_statements(part.parts))
        else:
            yield Evaluate(part)
