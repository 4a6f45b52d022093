"""Small questions from which patterns are written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tilewright import ops
from tilewright.graph.constants import scalar_value
from tilewright.graph.nodes import Node, Value
from tilewright.ir.shapes import same_shape

New: TypeAlias = Callable[[Value], Value]


def made_by(value: Value, *operators: ops.Operator) -> Node | None:
    """The node behind a value, if it runs one of these operators."""
    node = value.node
    return node if node is not None and node.op in operators and not value.is_constant else None


def either_order(node: Node) -> Iterator[tuple[Value, Value]]:
    a, b = node.operands
    yield a, b
    yield b, a


def with_scalar(value: Value, op: ops.Operator) -> tuple[Value, Any] | None:
    """`value` as `op(x, number)`, for a commutative `op`, where x has the value's own shape."""
    node = made_by(value, op)
    for x, other in either_order(node) if node else ():
        number = scalar_value(other)
        if number is not None and same_shape(x.shape, value.shape):
            return x, number
    return None


def without_scale(value: Value) -> tuple[Value, float]:
    """`value` as a factor times what is left once multiplications and divisions by numbers are peeled off."""
    factor = 1.0
    while True:
        scaled, quotient = with_scalar(value, ops.multiply), made_by(value, ops.divide)
        divisor = quotient and scalar_value(quotient.operands[1])
        if scaled:
            value, factor = scaled[0], factor * scaled[1]
        elif quotient and divisor and same_shape(quotient.operands[0].shape, value.shape):
            value, factor = quotient.operands[0], factor / divisor
        else:
            return value, factor
