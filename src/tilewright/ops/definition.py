"""What an operator is: a function from tensors to a tensor expression, and its properties."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.dtype import FLOAT32
from tilewright.ops.properties import PLAIN, Properties
from tilewright.te.tensor import Tensor, scalar


class Kind(enum.Enum):
    ELEMENTWISE = "elementwise"
    """Each element depends on the inputs at its own position, with NumPy's broadcasting."""
    MOVEMENT = "movement"
    """Each element is copied from somewhere or made from its position, so it costs nothing to compute where read."""
    HEAVY = "heavy"
    """Anything else. A kernel is built around it."""


class Traced:
    """An operand that records what is applied to it, as a value of a graph does."""

    __slots__ = ()

    def trace(self, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Operator:
    """Operands come by position, and attributes, which are hashable, by keyword.

    On tensors it gives a tensor (or a tuple of them); on a graph's values it adds a node. A Python number stands for a
    scalar of the type of the last operand that is a tensor. An optional operand may be None.
    """

    def __init__(self, name: str, kind: Kind, definition: Callable[..., Any], properties: Properties = PLAIN) -> None:
        self.name, self.kind, self.definition, self.properties = name, kind, definition, properties
        self.__doc__ = definition.__doc__

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        for operand in inputs:
            if isinstance(operand, Traced):
                return operand.trace(self, inputs, attrs)
        dtype = next((operand.dtype for operand in reversed(inputs) if isinstance(operand, Tensor)), FLOAT32)
        tensors = [x if x is None or isinstance(x, Tensor) else scalar(x, dtype) for x in inputs]
        return self.definition(*tensors, **attrs)

    def __repr__(self) -> str:
        return self.name


def operator(kind: Kind, properties: Properties = PLAIN) -> Callable[[Callable[..., Any]], Operator]:
    return lambda definition: Operator(definition.__name__, kind, definition, properties)
