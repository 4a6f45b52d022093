"""A fused group as a kernel family sees it: an operator, operands to index, and somewhere to put each result.

All that was fused is behind `operand[indices]` and `store`, so a family is written for its operator alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.dtype import DType
from tilewright.graph import Node
from tilewright.graph.layout import Order, channels_last
from tilewright.ir import Buffer, Builder, Expr, as_index
from tilewright.ir.shapes import Shape, is_empty
from tilewright.kernels.operand import Indices, Operand
from tilewright.ops import Operator

Store: TypeAlias = Callable[[Builder, Sequence[Expr], Expr], None]
"""Takes the indices of an element, and its value."""


@dataclass(frozen=True)
class Piece:
    """A tensor to compute by its definition. An element may hold reductions."""

    shape: Shape
    order: Order
    element: Callable[[Indices], Expr]
    store: Store


@dataclass(frozen=True)
class Result:
    """Where one of an operator's results goes."""

    order: Order
    store: Store
    is_wanted: bool = True
    memory: Operand | None = None
    """Where it lies, if there is no epilogue for `store` to compute."""


@dataclass(frozen=True, eq=False)
class Fused:
    """The problem that a family solves. `shape`, `dtype` and `order` are those of the anchor's first result."""

    anchor: Node
    inputs: tuple[Operand | None, ...]
    """With None for an optional operand that is left out."""
    results: tuple[Result, ...]
    lead: Callable[[Operand], Fused] | None = None
    """Gives the group that computes this one's first operand, storing it at the elements of some other operand."""

    @property
    def op(self) -> Operator:
        return self.anchor.op

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.anchor.attrs

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The inputs that are there."""
        return tuple(x for x in self.inputs if x is not None)

    @property
    def shape(self) -> Shape:
        return self.anchor.output.shape

    @property
    def dtype(self) -> DType:
        return self.anchor.output.dtype

    @property
    def order(self) -> Order:
        return self.results[0].order

    @property
    def has_empty_tensor(self) -> bool:
        return is_empty(self.shape) or any(is_empty(x.shape) for x in self.operands)

    def store(self, b: Builder, indices: Indices, value: Expr, result: int = 0) -> None:
        """Takes an element of the anchor's result through the epilogue, and writes whatever is wanted of it."""
        self.results[result].store(b, list(map(as_index, indices)), value)


def restated(op: Operator, operands: Sequence[Operand], attrs: Mapping[str, Any], store: Store) -> Fused:
    """A part of the image that a group computes, as another operator, so that it gets that one's family."""
    anchor = Node(op, [x.value for x in operands], attrs)
    return Fused(anchor, tuple(operands), (Result(channels_last(anchor.output.ndim), store),))


def store_into(buffer: Buffer, b: Builder, indices: Indices, value: Expr) -> None:
    b.store(buffer[tuple(indices)], value)
