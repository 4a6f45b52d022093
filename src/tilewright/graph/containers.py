"""Sequences and optionals. Where their contents are known while importing, no trace of them is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.dtype import BOOL, INT64
from tilewright.errors import Error
from tilewright.graph.flow import known_scalar, loop, scalar, sequence_of
from tilewright.graph.nodes import Value, constant
from tilewright.graph.statements import Opaque, Statement, Type, type_of
from tilewright.ir import Dim
from tilewright.ops.rules import normal_axis


def _made_of(value: Value, kind: str) -> Sequence[Value] | None:
    statement = value.statement if isinstance(value, Opaque) else None
    return statement.inputs if statement and statement.kind == kind else None


def optional(value: Value) -> Value:
    return Statement("optional", [value], [replace(type_of(value), optional=True)]).outputs[0]


def nothing(kind: Type) -> Value:
    return Statement("optional", [], [replace(kind, optional=True, empty=True)]).outputs[0]


def expecting(value: Value, shape: tuple[Dim | None, ...] | None) -> Value:
    """A sequence that is known to be empty, as one of tensors of that shape. Any other value is itself."""
    if _made_of(value, "sequence") != ():
        return value
    return Statement("sequence", [], [replace(type_of(value), shape=shape)]).outputs[0]


def is_present(value: Value) -> Value:
    if not type_of(value).optional:
        return constant(True)
    if (contents := _made_of(value, "optional")) is not None:
        return constant(bool(contents))
    return Statement("is_present", [value], [Type(BOOL, ())]).outputs[0]


def unwrap(value: Value) -> Value:
    """What an optional holds. Any other value is itself."""
    if not type_of(value).optional:
        return value
    if contents := _made_of(value, "optional"):
        return contents[0]
    return Statement("unwrap", [value], [replace(type_of(value), optional=False)]).outputs[0]


def _sequence(value: Value) -> tuple[Type, list[Value] | None]:
    """Its type, and its tensors if they are known."""
    if not type_of(value).sequence:
        raise Error(f"expected a sequence, not {type_of(value)}")
    tensors = _made_of(value, "sequence")
    return type_of(value), None if tensors is None else list(tensors)


def _place(position: Value | None, tensors: Sequence[Value] | None, extra: int = 0) -> int | None:
    """The index of a position, by default the last one, if it is known and exists."""
    if tensors is None:
        return None
    index = len(tensors) + extra - 1 if position is None else known_scalar(position)
    return index if index is not None and -len(tensors) <= index < len(tensors) + extra else None


def _position(position: Value | None) -> list[Value]:
    return [scalar(position, INT64, "the position")] if position else []


def length(sequence: Value) -> Value:
    _, tensors = _sequence(sequence)
    if tensors is not None:
        return constant(len(tensors), INT64)
    return Statement("length", [sequence], [Type(INT64, ())]).outputs[0]


def element(sequence: Value, position: Value) -> Value:
    kind, tensors = _sequence(sequence)
    if tensors and (index := _place(position, tensors)) is not None:
        return tensors[index]
    return Statement("element", [sequence, *_position(position)], [Type(kind.dtype, kind.shape)]).outputs[0]


def insert(sequence: Value, tensor: Value, position: Value | None = None) -> Value:
    kind, tensors = _sequence(sequence)
    joined = kind.join(type_of(sequence_of([tensor], kind.dtype)))
    if tensors is not None and (index := _place(position, tensors, extra=1)) is not None:
        return sequence_of([*tensors[:index], tensor, *tensors[index:]], kind.dtype)
    return Statement("insert", [sequence, tensor, *_position(position)], [joined]).outputs[0]


def erase(sequence: Value, position: Value | None = None) -> Value:
    kind, tensors = _sequence(sequence)
    if tensors and (index := _place(position, tensors)) is not None:
        del tensors[index]
        return sequence_of(tensors, kind.dtype)
    return Statement("erase", [sequence, *_position(position)], [kind]).outputs[0]


def stack(sequence: Value, axis: int = 0) -> Value:
    """The tensors along a new axis."""
    kind, tensors = _sequence(sequence)
    if tensors:
        return ops.stack(tensors, axis)
    return _first_axis_to(_joined("stack", sequence, _shape(kind)), axis)


def concatenate(sequence: Value, axis: int) -> Value:
    kind, tensors = _sequence(sequence)
    if tensors:
        return ops.concatenate(*tensors, axis=axis)
    axis = normal_axis(axis, len(_shape(kind)))
    if axis:  # Only along the first axis is joining a matter of copying bytes.
        order, given = (axis, *(n for n in range(len(_shape(kind))) if n != axis)), sequence
        (sequence,) = loop(
            lambda turn, _: (None, [ops.transpose(element(given, turn), axes=order)]), [], length(given), None, [given]
        )
    return _first_axis_to(_joined("concatenate", sequence, _shape(type_of(sequence))[1:]), axis)


def _shape(kind: Type) -> tuple[Dim | None, ...]:
    if kind.shape is None:
        raise Error("the tensors of the sequence must have one known rank")
    return kind.shape


def _joined(how: str, sequence: Value, rest: tuple[Dim | None, ...]) -> Value:
    when_empty = [0, *(0 if size is None else size for size in rest)]
    return Statement(how, [sequence], [Type(sequence.dtype, (None, *rest))], sizes=when_empty).outputs[0]


def _first_axis_to(x: Value, axis: int) -> Value:
    order = list(range(1, x.ndim))
    order.insert(normal_axis(axis, x.ndim), 0)
    return ops.transpose(x, axes=tuple(order)) if order[0] else x
