"""What Relay's expressions evaluate to while they are lowered: graph values, tuples, operators, and these classes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilewright.graph import Symbol, Value
from tilewright.graph.recursion import Event
from tilewright.graph.statements import Found
from tilewright.ir import Dim
from tilewright.ir.shapes import size_vars
from tvm.error import OpNotImplemented, TVMError
from tvm.relay import ty
from tvm.relay.expr import Expr, Function

Result: TypeAlias = Any
Scope: TypeAlias = "ChainMap[Expr, Result]"
Steps: TypeAlias = Generator[tuple[Expr, Scope], Result, Result]
"""Yields each expression whose result it needs, is sent that result, and returns its own."""


class Unknown(Symbol):
    """A size that Relay's types show as `Any`."""

    __slots__ = ()


def is_any(size: Dim) -> bool:
    return any(isinstance(var, Unknown | Found) for var in size_vars([size]))


@dataclass(eq=False)
class Unshaped:
    """A parameter with no type. The first operator that uses it gives it one."""

    name: str
    value: Value | None = None


@dataclass(eq=False)
class Closure:
    function: Function
    scope: Scope


class Cell:
    """A reference. What it holds is in the path's store."""


@dataclass(eq=False)
class Choice:
    """One of two functions or references. The branch is taken where it is used."""

    condition: Value
    then: Result
    otherwise: Result


@dataclass(eq=False)
class Abstract:
    """A parameter of which only the type is known: a function, or a value of a type variable."""

    type: ty.Type


@dataclass
class Path:
    """What has happened on the way to an expression, through the branches that it lies in."""

    computed: set[Value] = field(default_factory=set)
    store: dict[Cell, Result] = field(default_factory=dict)
    """It is replaced at each write, so an earlier one can be kept."""
    events: list[Event] = field(default_factory=list)
    """The recursive calls since the innermost branch began."""

    conditions: tuple[Value, ...] = ()
    """All hold if it is taken."""

    def branched(self, *conditions: Value) -> Path:
        return Path(set(self.computed), self.store, conditions=self.conditions + conditions)


class Signal(Exception):
    """It unwinds the evaluation, but is no error."""


class Unsupported(OpNotImplemented):
    """Unlike a mismatch of shapes, it can't be put off until a branch is taken."""


def tensors(result: Result) -> Iterator[Value]:
    """Like `leaves`, but it passes over anything else."""
    if isinstance(result, tuple):
        for part in result:
            yield from tensors(part)
    elif isinstance(result, Value):
        yield result


def with_tensors(result: Result, values: Iterator[Value]) -> Result:
    """The same tuples, with the next of the values for each tensor."""
    if isinstance(result, tuple):
        return tuple(with_tensors(part, values) for part in result)
    return next(values) if isinstance(result, Value) else result


def settled(result: Result) -> Result:
    """With the value that each parameter without a type has been given."""
    if isinstance(result, Unshaped):
        if result.value is None:
            raise TVMError(f"can't infer the type of {result.name!r}; give it a shape")
        return result.value
    return tuple(map(settled, result)) if isinstance(result, tuple) else result


def leaves(result: Result) -> Iterator[Value]:
    """The tensors in a result, in order."""
    if isinstance(result, tuple):
        for part in result:
            yield from leaves(part)
    elif isinstance(value := settled(result), Value):
        yield value
    else:
        raise TVMError("a compiled program can give tensors and tuples of them, but not functions or references")
