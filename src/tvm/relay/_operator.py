"""A Relay operator is a function on the values of Tilewright's graph, under its classic name and signature."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tilewright.graph import Value
from tvm import ir
from tvm._views import plain
from tvm.error import OpNotImplemented, TVMError
from tvm.relay._kinds import attrs_class, boxed, pattern_of, unboxed
from tvm.relay.expr import Attrs, Call, Constant, Expr, Tuple, TupleWrapper, const
from tvm.runtime.ndarray import NDArray

_OPERATORS: dict[str, Op] = {}
GRADIENT_SUFFIX = ".grad"
"""It names an operator's companion, which is made on demand."""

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


class Op(ir.Op):
    """The parameters of `definition` that are annotated as `Value` or `Values` come first, and are the operands.

    A later one annotated with `Value` is an operand too if it is given an expression. Any other parameter is an
    attribute; if it is given an expression, lowering finds that expression's elements. Only `Sizes` and `Numbers`
    may depend on data.

    `inputs` names the parameters that are a call's arguments in TVM, in order, if they are not just the operands.
    `dynamic` names those of the operator "dyn.<name>", which a call becomes when one of them is computed.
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
        inputs: str = "",
        dynamic: str = "",
    ) -> None:
        self.name, self.own_definition, self.weights, self.outputs = name, definition, weights, outputs
        self.in_full = in_full or dict
        self.signature = inspect.signature(definition)
        parameters = self.signature.parameters.values()
        self.operands = [p.name for p in itertools.takewhile(lambda p: p.annotation in ("Value", "Values"), parameters)]
        self.inputs = inputs.split() or self.operands
        self.tensors = {p.name for p in parameters if "Value" in p.annotation}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.dynamic = Op(f"dyn.{name}", definition, weights, outputs, in_full, dynamic) if dynamic else None

        self.description, self.support_level, self.num_inputs = definition.__doc__ or "", 10, len(self.inputs)
        self._attrs_class = attrs_class(name)
        self.attrs_type_key = "" if self._attrs_class is Attrs else f"relay.attrs.{self._attrs_class.__name__}"
        self.type_relation: Callable[..., Any] | None = None
        self._registered: dict[str, tuple[int, Any]] = {}
        """What `set_attr` was given, with its level."""
        if (pattern := pattern_of(name)) is not None:
            self.set_attr("TOpPattern", pattern)

    @property
    def definition(self) -> Callable[..., Any]:
        """A computation that a program has registered takes the place of ours."""
        if self.has_attr("FTVMCompute") or self.has_attr("FTVMStrategy"):
            from tvm.relay._custom import overridden

            return overridden(self)
        return self.own_definition

    def call(self, /, *positional: Any, **named: Any) -> Any:
        try:
            given = self.signature.bind(*positional, **named).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        for name, value in given.items():
            is_attribute = name not in self.tensors and name not in self.inputs
            if is_attribute and isinstance(value, Constant):
                is_size = self.signature.parameters[name].annotation == "Sizes"
                given[name] = value.data.numpy().astype("int64") if is_size else value.data
        is_computed = self.dynamic and any(
            isinstance(given.get(name), Expr) for name in self.dynamic.inputs if name not in self.inputs
        )
        return (self.dynamic if self.dynamic and is_computed else self)._call(given)

    def _call(self, given: dict[str, Any]) -> Any:
        defaults = dict(self.defaults)
        args = [self._input(name, given.pop(name, defaults.pop(name, None))) for name in self.inputs]
        for name, value in given.items():
            if isinstance(value, Expr):
                given[name] = Argument(len(args))
                args.append(value)
            else:
                given[name] = unboxed(plain(value.numpy() if isinstance(value, NDArray) else value))
        call = Call(self, args, self.attributes(given, defaults))
        count = self.outputs and self.outputs(SimpleNamespace(**call.attrs))
        return call if count is None else TupleWrapper(call, count)

    def attributes(self, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Attrs:
        """A call's attributes as TVM has them, from plain values."""

        def typed(attrs: Mapping[str, Any]) -> dict[str, Any]:
            return {name: self._typed(name, x) for name, x in self.in_full(attrs).items() if name not in self.inputs}

        return self._attrs_class(typed(given), typed(self.defaults if defaults is None else defaults))

    def _typed(self, name: str, value: Any) -> Any:
        declared = self.signature.parameters[name].annotation if name in self.signature.parameters else ""
        if declared == "float" and isinstance(value, int) and float(value) == value:
            return boxed(float(value))
        if declared == "bool" and isinstance(value, int):
            return bool(value)
        return "" if value is None and name.endswith("dtype") else boxed(value)

    def _input(self, name: str, value: Any) -> Expr:
        """An optional one that is not given is an empty tuple."""
        if isinstance(value, Expr):
            return value
        if value is None and name not in self.operands:
            return Tuple([])
        if self.signature.parameters[name].annotation == "Values":
            return Tuple(value)
        try:
            if name in self.tensors:
                return const(value if isinstance(value, NDArray | np.ndarray | np.generic) else plain(value))
            return Constant(value.numpy() if isinstance(value, NDArray) else plain(value))
        except TVMError as error:
            advice = "index it, or call its astuple()" if isinstance(value, TupleWrapper) else error
            raise TVMError(
                f"{self.name}: {name} must be a Relay expression, not a {type(value).__name__}; {advice}"
            ) from None

    def arguments(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments and attributes, by the names of the parameters."""
        extra = {name: args[at.position] for name, at in attrs.items() if isinstance(at, Argument)}
        if len(args) != len(self.inputs) + len(extra):
            raise TVMError(f"it takes {len(self.inputs)} operands")
        inputs = {
            name: None if name not in self.operands and isinstance(arg, tuple | Tuple) and not len(arg) else arg
            for name, arg in zip(self.inputs, args, strict=False)
        }
        return {**self.defaults, **{name: unboxed(value) for name, value in attrs.items()}, **inputs, **extra}

    def kept_as_tensors(self, given: Mapping[str, object]) -> set[str]:
        """Of a call's `arguments`, those that are not to be read as numbers, even if they are constant."""
        return self.tensors

    def get_attr(self, attr_name: str) -> Any:
        return self._registered.get(attr_name, (0, None))[1]

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self._registered

    def set_attr(self, attr_name: str, value: Any, plevel: int = 10) -> None:
        """The value with the highest level holds."""
        level = self._registered.get(attr_name, (0, None))[0]
        if plevel <= 0 or value is None:
            raise TVMError(f"the attribute {attr_name} of {self.name} needs a value, and a level above 0")
        if plevel == level:
            raise TVMError(f"{self.name} has {attr_name} at level {level} already; give a higher level to replace it")
        if plevel > level:
            self._registered[attr_name] = plevel, boxed(value) if type(value) is int else value

    def reset_attr(self, attr_name: str) -> None:
        self._registered.pop(attr_name, None)

    def add_type_rel(self, rel_name: str, type_rel_func: Callable[..., Any] | None = None) -> None:
        """The function gives the result's type from the arguments' types and the attributes."""
        from tvm.relay._custom import known_relation

        self.type_relation = type_rel_func or known_relation(rel_name)

    def add_argument(self, name: str, type: str, description: str) -> None:
        self.description += f"\n{name} ({type}): {description}"

    def set_support_level(self, level: int) -> None:
        self.support_level = level

    def set_num_inputs(self, n: int) -> None:
        self.num_inputs = n

    def set_attrs_type_key(self, key: str) -> None:
        self.attrs_type_key = key

    @staticmethod
    def list_op_names() -> list[str]:
        return operator_names()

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
    if op_name not in _OPERATORS and op_name.endswith(GRADIENT_SUFFIX):
        from tvm.relay._autodiff.backward_op import named

        return named(op_name)
    if op_name not in _OPERATORS:
        raise OpNotImplemented(f"there is no operator {op_name!r}; docs/relay.md lists those that are left out")
    return _OPERATORS[op_name]


def register(op: Op) -> Op:
    if op.name in _OPERATORS:
        raise TVMError(f"there is an operator {op.name!r} already")
    _OPERATORS.update((each.name, each) for each in (op, op.dynamic) if each)
    return op


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> Any:
    """Without a value, it is a decorator. As in TVM, an operator that is not there yet is made."""

    def set_to(given: Any) -> Any:
        if op_name not in _OPERATORS:
            from tvm.relay._custom import CustomOp

            register(CustomOp(op_name))
        get(op_name).set_attr(attr_key, given, level)
        return given

    return set_to if value is None else set_to(value)


def define(name: str, definition: Callable[..., Any], **rules: Any) -> Callable[..., Any]:
    """The function that makes calls of a new operator. The rules are those of `Op`."""
    op = register(Op(name, definition, **rules))

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Any:
        return op.call(*args, **kwargs)

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    return call


def operator(prefix: str = "", **rules: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines the operator that is named after the decorated function."""
    return lambda definition: define(f"{prefix}.{definition.__name__}".lstrip("."), definition, **rules)


def lists(*names: str) -> Rule:
    """An `in_full` rule for attributes that are lists, but may be given as their one number."""
    return lambda attrs: {name: (x,) if name in names and isinstance(x, int) else x for name, x in attrs.items()}


def operator_names() -> list[str]:
    return sorted(_OPERATORS)
