"""What a model or a session takes and gives, as users see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilewright.errors import Error
from tilewright.runtime.inputs import describe
from tilewright.runtime.plan import ANY_SIZE, Plan, Port, State
from tilewright.runtime.sizes import format_size, symbols_in

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model. A size that is not an integer is symbolic, or computed from some that are.

    A size of "?" may be any, and the shape ("...",) too. A `sequence` is a list of such tensors, and an `optional` may
    be None.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    sequence: bool = False
    optional: bool = False


def spec(port: Port) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else format_size(size) for size in port.shape)
    return TensorSpec(port.name, str.__str__(port.dtype), shape, port.sequence, port.optional)


def as_declared(state: State, port: Port) -> Port:
    """A state's input or output, with the model's own type and order of axes."""
    order = state.declaration.order
    return replace(
        port, dtype=state.declaration.dtype, shape=tuple(port.shape[order.index(n)] for n in range(len(order)))
    )


def all_inputs(plan: Plan) -> list[Port]:
    """With the state among them."""
    return merged(plan.inputs, {state.declaration.input: as_declared(state, state.current) for state in plan.states})


def all_outputs(plan: Plan) -> list[Port]:
    given = set(symbols_in(size for port in all_inputs(plan) for size in port.shape))

    def shown(port: Port) -> Port:
        return replace(port, shape=tuple(x if given.issuperset(symbols_in([x])) else ANY_SIZE for x in port.shape))

    return merged(
        plan.outputs, {state.declaration.output: shown(as_declared(state, state.next)) for state in plan.states}
    )


def merged(others: Sequence[_T], by_position: Mapping[int, _T]) -> list[_T]:
    whole = list(others)
    for position in sorted(by_position):
        whole.insert(position, by_position[position])
    return whole


def by_name(ports: Sequence[Port], positional: Sequence[_T], named: Mapping[str, _T]) -> dict[str, _T]:
    """The inputs of a call."""
    if len(positional) > len(ports):
        raise Error(
            f"{len(positional)} inputs were given, but the model takes {', '.join(map(describe, ports)) or 'none'}"
        )
    inputs = dict(named)
    for port, value in zip(ports, positional, strict=False):
        if port.name in inputs:
            raise Error(f"input {port.name!r} was given both by position and by name")
        inputs[port.name] = value
    return inputs
