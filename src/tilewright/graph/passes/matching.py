"""Small questions from which patterns are written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tilewright import ops
from tilewright.graph.constants import scalar_value
from tilewright.graph.nodes import Node, Value
from tilewright.ir.shapes import same_shape
from tilewright.ops.rules import accumulator

New: TypeAlias = Callable[[Value], Value]

_LARGEST_FACTOR = 2.0**20


def made_by(value: Value, *operators: ops.Operator) -> Node | None:
    """The node behind a value, if it runs one of these operators."""
    node = value.node
    return node if node is not None and node.op in operators and not value.is_constant else None


def unbroadcast(value: Value) -> Value:
    while inner := made_by(value, ops.broadcast_to):
        value = inner.operands[0]
    return value


def either_order(node: Node) -> Iterator[tuple[Value, Value]]:
    a, b = node.operands
    yield a, b
    yield b, a


def with_scalar(value: Value, op: ops.Operator) -> tuple[Value, Any] | None:
    """`value` as `op(x, number)`, where x has the value's own shape and type. Only a divisor can't come first.

    A narrow float may be widened for the one step, as PyTorch does with a number that it can't hold.
    """
    rounding = made_by(value, ops.cast)
    is_widened = rounding is not None and rounding.operands[0].dtype is accumulator(value.dtype)
    node = made_by(rounding.operands[0] if rounding and is_widened else value, op)
    if node is None:
        return None
    for x, other in [node.operands] if op is ops.divide else either_order(node):
        widening = made_by(x, ops.cast) if is_widened else None
        source, number = widening.operands[0] if widening else x, scalar_value(other)
        if number is not None and source.dtype is value.dtype and same_shape(source.shape, value.shape):
            return source, number
    return None


def without_scale(value: Value) -> tuple[Value, float]:
    """`value` as a factor times what is left once multiplications and divisions by numbers are peeled off.

    The factor stays moderate. An extreme one may overflow or underflow, and must then do so where it stands.
    """
    factor = 1.0
    while True:
        scaled, quotient = with_scalar(value, ops.multiply), with_scalar(value, ops.divide)
        if quotient is not None and quotient[1] != 0:
            scaled = quotient[0], 1 / quotient[1]
        if scaled is None or not 1 / _LARGEST_FACTOR <= abs(factor * scaled[1]) <= _LARGEST_FACTOR:
            return value, factor
        value, factor = scaled[0], factor * scaled[1]
