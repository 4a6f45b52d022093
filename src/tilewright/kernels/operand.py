"""A tensor as a kernel reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from tilewright.dtype import DType
from tilewright.graph import Value
from tilewright.ir import Analyzer, Buffer, Dim, Expr, Load, Var, as_dim, as_index
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.shapes import Shape
from tilewright.te import Tensor, placeholder
from tilewright.te.inline import inliner

Indices: TypeAlias = Sequence[Expr | int]
Array = TypeVar("Array", Tensor, Value)
"""What operators take: a tensor, which a kernel computes, or a constant, which is folded."""


class Arrange(Protocol):
    """Operators that serve for either."""

    def __call__(self, x: Array, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Operand:
    """An element may be a load, or any expression of loads."""

    dtype: DType
    shape: Shape
    read: Callable[[Sequence[Expr]], Expr]
    value: Value | None = None
    """What it is in the graph."""

    @staticmethod
    def of(buffer: Buffer) -> Operand:
        return Operand(buffer.dtype, buffer.shape, lambda indices: buffer[tuple(indices)])

    def __getitem__(self, indices: Indices) -> Expr:
        return self.read(tuple(map(as_index, indices)))

    @property
    def is_constant(self) -> bool:
        return self.value is not None and self.value.is_constant

    @property
    def is_fixed(self) -> bool:
        """Whether its elements are known when the model is compiled, so that no kernel ever writes them."""
        return self.value is not None and self.value.is_constant and not self.value.is_late

    def through(self, operators: Callable[[Tensor], Tensor]) -> Operand:
        """What some operators make of this operand, computed where it is read."""
        source = placeholder(self.shape, self.dtype)
        result = operators(source)
        return Operand(result.dtype, result.shape, functools.partial(inline, result, {source: self}))

    def strides(self) -> tuple[Dim, ...] | None:
        """If each element is one load at a fixed step along each axis, those steps. An axis of size 1 has 0."""
        analyzer, axes = Analyzer(), [Var(f"i{n}") for n in range(len(self.shape))]
        for axis, size in zip(axes, self.shape, strict=True):
            analyzer.bind(axis, size)
        element = analyzer.simplify(self[axes])
        return linear_steps(element.index, axes, analyzer) if isinstance(element, Load) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Rearranged(Operand):
    """What some operators make of an operand. It is constant if that is."""

    source: Operand
    operators: Callable[[Value], Value]


def rearrange(source: Operand, operators: Arrange) -> Rearranged:
    assert source.value is not None
    result = source.through(operators)
    value = operators(source.value)
    return Rearranged(result.dtype, result.shape, result.read, value, source=source, operators=operators)


def linear_steps(index: Expr, axes: Sequence[Var], analyzer: Analyzer) -> tuple[Dim, ...] | None:
    """How much an index grows with each of `axes`, if it is linear in all of them."""
    rest, steps = analyzer.polynomial(index), []
    for axis in axes:
        step, rest = rest.divide(Polynomial.of(axis))
        steps.append(step.to_expr(index.dtype))
    if any(not part.free_vars.isdisjoint(axes) for part in (*steps, *rest.atoms())):
        return None
    return tuple(map(as_dim, steps))


def inline(tensor: Tensor, given: Mapping[Tensor | None, Operand | None], indices: Indices) -> Expr:
    """An element of a tensor, with operands in the places of the `given` tensors."""

    def read(source: Tensor, at: Sequence[Expr]) -> Expr | None:
        operand = given.get(source)
        return operand[at] if operand else None

    return inliner(read)(tensor[tuple(indices)])
