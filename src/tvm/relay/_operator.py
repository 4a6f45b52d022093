"""A Relay operator is a function on the values of Tilewright's graph, under its classic name and signature."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from tilewright.graph import Value
from tvm._views import plain
from tvm.error import InvalidValue, OpNotImplemented, TVMError
from tvm.relay.expr import Attrs, Call, Expr, Tuple, TupleWrapper, const
from tvm.runtime.ndarray import NDArray

_OPERATORS: dict[str, Op] = {}

Values: TypeAlias = tuple[Value, ...]
Sizes: TypeAlias = Any
"""An attribute that may come from data. The integers of such a one arrive as formulas of symbols."""
Numbers: TypeAlias = Any
"""An attribute that may come from data, and then arrives as the tensor itself."""
Rule: TypeAlias = Callable[[Any], Any]
"""A function of a call's arguments, which it gets as the attributes of one object."""


@dataclass(frozen=True)
class Argument:
    """Stands for an attribute that was given as an expression, and so is among the call's arguments."""

    position: int


class Op(Expr):
    """The parameters of `definition` that are annotated as `Value` or `Values` come first, and are the operands.

    A later one annotated with `Value` is an operand too if it is given an expression. Any other parameter is an
    attribute; if it is given an expression, lowering finds that expression's elements. Only `Sizes` and `Numbers`
    may depend on data.

    `weights` gives the shapes of the operands after the first, for variables that were declared without one.
    `outputs` gives the number of results, or None for one that is not in a tuple.
    `in_full` gives the attributes as a pass reads them, from those that a caller may have abbreviated.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        weights: Rule | None = None,
        outputs: Rule | None = None,
        in_full: Rule | None = None,
    ) -> None:
        self.name, self.definition, self.weights, self.outputs = name, definition, weights, outputs
        self.in_full = in_full or dict
        self.signature = inspect.signature(definition)
        parameters = self.signature.parameters.values()
        self.operands = [p.name for p in itertools.takewhile(lambda p: p.annotation in ("Value", "Values"), parameters)]
        self.tensors = {p.name for p in parameters if "Value" in p.annotation}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    @property
    def num_inputs(self) -> int:
        return len(self.operands)

    def call(self, /, *positional: Any, **named: Any) -> Any:
        try:
            given = self.signature.bind(*positional, **named).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        args = [self._operand(name, given.pop(name)) for name in self.operands]
        for name, value in given.items():
            if isinstance(value, Expr):
                given[name] = Argument(len(args))
                args.append(value)
            else:
                given[name] = plain(value.numpy() if isinstance(value, NDArray) else value)
        call = Call(self, args, Attrs(self.in_full(given), self.in_full(self.defaults)))
        count = self.outputs and self.outputs(SimpleNamespace(**call.attrs))
        return call if count is None else TupleWrapper(call, count)

    def _operand(self, name: str, value: Any) -> Expr:
        if isinstance(value, Expr):
            return value
        if self.signature.parameters[name].annotation == "Values":
            return Tuple(value)
        try:
            return const(value)
        except InvalidValue as error:
            advice = "index it, or call its astuple()" if isinstance(value, TupleWrapper) else error
            raise TVMError(
                f"{self.name}: {name} must be a Relay expression, not a {type(value).__name__}; {advice}"
            ) from None

    def arguments(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments and attributes, by the names of the parameters."""
        extra = {name: args[at.position] for name, at in attrs.items() if isinstance(at, Argument)}
        if len(args) != len(self.operands) + len(extra):
            raise TVMError(f"it takes {len(self.operands)} operands")
        return {**self.defaults, **attrs, **dict(zip(self.operands, args, strict=False)), **extra}

    def __deepcopy__(self, memo: Any) -> Op:
        """Passes tell operators by identity."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self.name,)

    def __repr__(self) -> str:
        return f"Op({self.name})"

    @staticmethod
    def get(op_name: str) -> Op:
        return get(op_name)


def get(op_name: str) -> Op:
    if op_name not in _OPERATORS:
        raise OpNotImplemented(f"there is no operator {op_name!r}; docs/relay.md lists those that are left out")
    return _OPERATORS[op_name]


def define(name: str, definition: Callable[..., Any], **rules: Rule | None) -> Callable[..., Any]:
    """The function that makes calls of a new operator."""
    op = _OPERATORS[name] = Op(name, definition, **rules)

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Any:
        return op.call(*args, **kwargs)

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    return call


def operator(prefix: str = "", **rules: Rule | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines the operator that is named after the decorated function."""
    return lambda definition: define(f"{prefix}.{definition.__name__}".lstrip("."), definition, **rules)


def operator_names() -> list[str]:
    return sorted(_OPERATORS)


def out_of_scope(feature: str) -> OpNotImplemented:
    return OpNotImplemented(
        f"{feature} out of scope: Tilewright's Relay builds dataflow graphs for inference (see docs/relay.md)"
    )


def refused(feature: str) -> Callable[..., Any]:
    """Stands for a name that can be imported, so that the rest of a program runs, but not used."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise out_of_scope(feature)

    return refuse
