"""What passes and patterns share: ways to read a program and to change parts of it. None recurses on its depth."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import numpy as np

from tilewright.graph.constants import constant_array
from tvm.relay._infer import infer_function
from tvm.relay._kinds import unboxed
from tvm.relay._operator import Op, get
from tvm.relay.expr import Call, Constant, Expr, Function, as_function
from tvm.relay.ty import TensorType, is_dynamic

_Result = TypeVar("_Result")
_Kind = TypeVar("_Kind", bound=Expr)
Steps: TypeAlias = Generator["Steps[Any]", Any, _Result]
"""A recursive function as a generator. It yields each call that it makes, and is sent that call's result."""


def run(steps: Steps[_Result]) -> _Result:
    stack: list[Steps[Any]] = [steps]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result


def is_call(expr: object, *names: str) -> TypeGuard[Call]:
    """Whether it calls one of these operators, or with no names, any."""
    return isinstance(expr, Call) and isinstance(expr.op, Op) and (not names or expr.op.name in names)


def attrs_of(call: Call) -> dict[str, Any]:
    """As Python's own numbers, strings and tuples."""
    return {name: unboxed(value) for name, value in call.attrs.items()}


def call_of(name: str, *args: Any, **attrs: Any) -> Any:
    return get(name).call(*args, **attrs)


def remade(call: Call, args: Iterable[Expr], /, **changes: object) -> Call:
    """The call with other arguments, and some other attributes."""
    if not changes:
        return Call(call.op, args, call.attrs, call.type_args, call.span)
    given = {name: unboxed(value) for name, value in call.attrs.given.items()}
    return Call(call.op, args, call.op.attributes(given | changes), call.type_args, call.span)


def array_of(constant: Constant) -> np.ndarray:
    return constant_array(constant.value)


def rebuilt(expr: _Kind, children: Sequence[Expr]) -> _Kind:
    """`expr` itself, with its type, if these are its parts already."""
    is_same = all(new is old for new, old in zip(children, expr.children, strict=True))
    return expr if is_same else expr.with_children(children)  # type: ignore[return-value]


def replaced(expr: Expr, rule: Callable[[Any, Any], Expr]) -> Any:
    """Replaces each part with `rule(the part, the same with its own parts replaced)`, and copies only what changes.

    Primitive functions are final, so they stay as they are.
    """
    new: dict[Expr, Expr] = {}
    for part in open_parts(expr):
        new[part] = rule(part, rebuilt(part, [new.get(child, child) for child in part.children]))
    return new[expr]


def simplified(expr: Expr, rule: Callable[[Call], Expr | None]) -> Any:
    """Replaces each operator's call with what `rule` gives, if anything. That has the same type, so all keep theirs."""

    def keeping_types(old: Expr, new: Expr) -> Expr:
        if not isinstance(new, Function):
            new._checked_type_ = old._checked_type_
        result = rule(new) if is_call(new) and has_types(new) else None
        if result is not None and result._checked_type_ is None:
            result._checked_type_ = old._checked_type_
        return new if result is None else result

    return replaced(expr, keeping_types)


def has_types(call: Call) -> bool:
    """Inference passes over a branch that is never taken."""
    return all(part._checked_type_ is not None for part in (call, *call.args))


def is_primitive(expr: Expr) -> bool:
    return isinstance(expr, Function) and bool(expr.attrs.get("Primitive"))


class _Primitives(Container[Expr]):
    def __init__(self, but: Expr) -> None:
        self._but = but

    def __contains__(self, expr: object) -> bool:
        return expr is not self._but and isinstance(expr, Function) and is_primitive(expr)


_Order: TypeAlias = Callable[[Expr], Sequence[Expr]]
_CHILDREN: _Order = operator.attrgetter("children")


def open_parts(expr: Expr, in_order: _Order = _CHILDREN) -> list[Expr]:
    """In post-order, without primitive functions."""
    return region(expr, _Primitives(but=expr), in_order)


def fixed_shape(expr: Expr) -> tuple[int, ...] | None:
    """None unless it is known to be a tensor of fixed sizes."""
    kind = expr._checked_type_
    return kind.concrete_shape if isinstance(kind, TensorType) and not is_dynamic(kind) else None


def rank_of(expr: Expr) -> int:
    return len(expr.checked_type.dims)


def along_axis(vector: Expr, axis: int, rank: int) -> Expr:
    """A vector that broadcasts along that axis."""
    trailing = rank - 1 - axis % rank
    return call_of("expand_dims", vector, axis=1, num_newaxis=trailing) if trailing else vector


def region(expr: Expr, bounds: Container[Expr], in_order: _Order = _CHILDREN) -> list[Expr]:
    """The parts in post-order, without the bounds and what lies behind them."""
    order: dict[Expr, None] = {}
    stack = [(expr, False)]
    while stack:
        part, children_done = stack.pop()
        if children_done:
            order[part] = None
        elif part not in order and part not in bounds:
            stack.append((part, True))
            stack.extend((child, False) for child in reversed(in_order(part)))
    return list(order)


def substituted(expr: Expr, values: Mapping[Expr, Expr]) -> Any:
    """It takes time only for the parts that lie before those to replace."""
    new = dict(values)
    for part in region(expr, values):
        new[part] = rebuilt(part, [new[child] for child in part.children])
    return new[expr]


def users_of(parts: Iterable[Expr]) -> defaultdict[Expr, list[Expr]]:
    """A user is listed once for each use."""
    users: defaultdict[Expr, list[Expr]] = defaultdict(list)
    for part in parts:
        for child in part.children:
            users[child].append(part)
    return users


def with_types(expr: Expr, functions: Mapping[str, Function] | None = None) -> Any:
    """A copy that has types, unless it has them already. Its variables may be free."""
    if expr._checked_type_ is not None:
        return expr
    function = infer_function(as_function(expr), functions or {})
    return function if isinstance(expr, Function) else function.body
