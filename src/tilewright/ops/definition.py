"""What an operator is: a function from tensors to a tensor expression, and its properties."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, overload

from tilewright.dtype import FLOAT32
from tilewright.ir import ExprLike
from tilewright.ops.properties import (
    PLAIN,
    Properties,
    TensorLike,
)
from tilewright.te.tensor import Tensor, scalar


class Kind(enum.Enum):
    ELEMENTWISE = "elementwise"
    """Each element depends on the inputs at its own position, with NumPy's broadcasting."""
    MOVEMENT = "movement"
    """Each element is copied from somewhere or made from its position, so it costs nothing to compute where read."""
    HEAVY = "heavy"
    """Anything else. A kernel is built around it."""


AnyTensor = TypeVar("AnyTensor", bound=TensorLike)
"""What an operator is given, it gives back: tensors, or the values of a graph."""
Attribute: TypeAlias = "Hashable | Sequence[Attribute]"
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...], covariant=True)


class Traced:
    """An operand that records what is applied to it, as a value of a graph does."""

    __slots__ = ()

    def trace(self, op: Operator, inputs: Sequence[object], attrs: Mapping[str, Attribute]) -> object:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Generic[Result]):
    """Operands come by position, and attributes by keyword.

    On tensors it gives a tensor (or a tuple of them); on a graph's values it adds a node. A Python number stands for a
    scalar of the type of the last operand that is a tensor. An optional operand may be None.
    """

    name: str
    kind: Kind
    definition: Callable[..., Result]
    properties: Properties = PLAIN

    @overload
    def __call__(self: Operator[Tensor], *inputs: AnyTensor | ExprLike | None, **attrs: Attribute) -> AnyTensor: ...

    @overload
    def __call__(
        self: Operator[tuple[Tensor, ...]], *inputs: AnyTensor | ExprLike | None, **attrs: Attribute
    ) -> tuple[AnyTensor, ...]: ...

    def __call__(self, *inputs: Any, **attrs: Attribute) -> object:
        for operand in inputs:
            if isinstance(operand, Traced):
                return operand.trace(self, inputs, attrs)
        dtype = next((operand.dtype for operand in reversed(inputs) if isinstance(operand, Tensor)), FLOAT32)
        tensors = [x if x is None or isinstance(x, Tensor) else scalar(x, dtype) for x in inputs]
        return self.definition(*tensors, **attrs)

    def __repr__(self) -> str:
        return self.name


def operator(kind: Kind, properties: Properties = PLAIN) -> Callable[[Callable[..., Result]], Operator[Result]]:
    return lambda definition: Operator(definition.__name__, kind, definition, properties)
