"""Branches and loops. What is known of their course while importing leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import BOOL, INT64, DType
from tilewright.errors import Error
from tilewright.graph.constants import elements
from tilewright.graph.dependence import in_order
from tilewright.graph.nodes import Node, Value, constant
from tilewright.graph.statements import Opaque, Region, Statement, Type, is_tensor, type_of

_MOST_TURNS_UNROLLED = 16
_MOST_NODES_UNROLLED = 4096
_NODES_IN_A_REGION = 256
"""What a region counts as. Each copy of one is compiled apart, and holds its own weights."""


def scalar(value: Value, dtype: DType, what: str) -> Value:
    if not is_tensor(value) or not (value.dtype is dtype or (value.dtype.is_integer and dtype.is_integer)):
        raise Error(f"{what} must be one {dtype} value, not {type_of(value)}")
    value = ops.reshape(value, shape=()) if value.ndim else value
    return value if value.dtype is dtype else ops.cast(value, dtype=dtype)


def known_scalar(value: Value) -> int | None:
    found = elements(value) or []
    return int(found[0]) if len(found) == 1 and isinstance(found[0], int) else None


Branch: TypeAlias = Callable[[], Sequence[Value]]


def branch(condition: Value, then: Branch, otherwise: Branch, captured: Sequence[Value] = ()) -> Sequence[Value]:
    """The results of one of two functions. A condition that is known already leaves no trace."""
    condition = scalar(condition, BOOL, "the condition")
    if (known := known_scalar(condition)) is not None:
        return then() if known else otherwise()
    first, second = regions = [Region((), tuple(build())) for build in (then, otherwise)]
    if len(first.results) != len(second.results):
        raise Error(f"one branch has {len(first.results)} results, and the other {len(second.results)}")
    types = [type_of(a).join(type_of(b)).outside(captured) for a, b in zip(first.results, second.results, strict=True)]
    return Statement("branch", [condition], types, regions=regions, captured=captured).outputs


def either_of(
    condition: Value, first: Sequence[Value], second: Sequence[Value], inputs: Sequence[Value]
) -> Sequence[Value]:
    """A model's outputs, from one of two whole graphs. Unlike a branch's results, they may differ in rank."""

    def joined(a: Value, b: Value) -> Type:
        has_one_rank = is_tensor(a) and is_tensor(b) and a.ndim == b.ndim
        if has_one_rank or a.dtype is not b.dtype:
            return type_of(a).join(type_of(b)).outside(inputs)
        return Type(a.dtype, None, any_rank=True)

    regions = [Region((), tuple(first)), Region((), tuple(second))]
    return Statement("branch", [condition], map(joined, first, second), regions=regions).outputs


Body: TypeAlias = Callable[[Value, Sequence[Value]], tuple[Value | None, Sequence[Value]]]
"""From the number of the turn and the state, to whether to go on (None for yes), the next state, and more results."""


def loop(
    body: Body, state: Sequence[Value], count: Value | None, start: Value | None, captured: Sequence[Value] = ()
) -> Sequence[Value]:
    """The last state, and then a sequence for each further result. It takes at most `count` turns, and none if `start`
    is false. A few turns that are certain are written out, so that the graph stays in one piece."""
    count = scalar(count, INT64, "the number of turns") if count else constant(2**63 - 1, INT64)
    start = scalar(start, BOOL, "the condition") if start else constant(True)
    turns = known_scalar(count)
    is_short = turns is not None and 0 < turns <= _MOST_TURNS_UNROLLED and known_scalar(start)
    if is_short and (unrolled := _unroll(body, state, turns or 0, captured)) is not None:
        return unrolled
    types = list(map(type_of, state))
    while True:  # until the state's types also hold what the body makes of it
        turn, *held = parameters = tuple(map(Opaque, [Type(INT64, ()), *types]))
        goes_on, results = _turn(body, turn, held)
        made = [type_of(result).outside([*captured, *state]) for result in results]
        joined = [kind.join(other) for kind, other in zip(types, made, strict=False)]
        if all(a is b for a, b in zip(joined, types, strict=True)):
            break
        types = joined
    types += [replace(kind, sequence=True) for kind in made[len(state) :]]
    region = Region(parameters, (goes_on, *results))
    return Statement("loop", [count, start, *state], types, regions=[region], captured=captured).outputs


def _turn(body: Body, turn: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    goes_on, results = body(turn, state)
    if len(results) < len(state) or not all(map(is_tensor, results[len(state) :])):
        raise Error(f"the body must give the {len(state)} values that it carries, and after them only tensors")
    return scalar(goes_on, BOOL, "the body's condition") if goes_on else constant(True), results


def _unroll(body: Body, state: Sequence[Value], turns: int, captured: Sequence[Value]) -> list[Value] | None:
    rows = []
    for turn in range(turns):
        goes_on, results = _turn(body, constant(turn, INT64), state)
        if not known_scalar(goes_on) and turn + 1 < turns:
            return None
        if turn == 0 and (turns - 1) * _bulk(results, [*state, *captured]) > _MOST_NODES_UNROLLED:
            return None
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *(sequence_of(column, column[0].dtype) for column in zip(*rows, strict=True))]


def _bulk(results: Sequence[Value], given: Sequence[Value]) -> int:
    """About how many nodes there are to compile between some values and their results."""
    added = set(in_order(results)) - set(in_order(given))
    return sum(not x.is_constant if isinstance(x, Node) else len(x.regions) * _NODES_IN_A_REGION for x in added)


def sequence_of(tensors: Sequence[Value], dtype: DType) -> Value:
    kind = Type(dtype, None, sequence=True, empty=True)
    for tensor in tensors:
        if not is_tensor(tensor) or tensor.dtype is not dtype:
            raise Error(f"a sequence of {dtype} tensors can't hold {type_of(tensor)}")
        kind = kind.join(replace(type_of(tensor), sequence=True))
    return Statement("sequence", tensors, [kind]).outputs[0]
