"""Relay's expressions. They only record a program: its meaning comes from lowering it to Tilewright's graph."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import graph
from tilewright.graph.constants import constant_array
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.ir._node import Identity, Node
from tvm.ir.attrs import Attrs as Attrs
from tvm.ir.attrs import DictAttrs
from tvm.ir.base import Span
from tvm.ir.expr import GlobalVar as GlobalVar
from tvm.ir.expr import RelayExpr
from tvm.ir.function import BaseFunc
from tvm.relay.ty import TensorType, Type, TypeVar
from tvm.runtime.ndarray import NDArray, array, as_numpy

Expr = RelayExpr
ExprWithOp = RelayExpr
RelayNode = Node


def require_expr(value: Any) -> Expr:
    if not isinstance(value, Expr):
        advice = "; index it, or call its astuple()" if isinstance(value, TupleWrapper) else ""
        raise TVMError(f"expected a Relay expression, not a {type(value).__name__}{advice}")
    return value


@dataclass(eq=False)
class Id(Node):
    name_hint: str


class Var(Expr):
    _fields = ("name_hint", "type_annotation")
    _identity = Identity.VARIABLE

    def __init__(self, name_hint: str, type_annotation: Type | None = None, span: Span | None = None) -> None:
        if not isinstance(type_annotation, Type | None):
            raise TVMError(f"the type of {name_hint!r} must be a Relay type, not {type_annotation!r}")
        self.name_hint, self.type_annotation, self.span = name_hint, type_annotation, span
        self.vid = Id(name_hint)

    def _compared(self) -> Iterable[tuple[str, object]]:
        return [("type_annotation", self.type_annotation)]


class _ConstantData(NDArray):
    """A copy of a constant's elements. What is copied into it changes the constant too."""

    def __init__(self, owner: Constant) -> None:
        super().__init__(array(constant_array(owner.value)).native)
        self._owner = owner

    def copyfrom(self, source_array: Any) -> NDArray:
        super().copyfrom(source_array)
        self._owner.value = graph.constant(np.array(self), name=self._owner.value.name)
        return self


class Constant(Expr):
    _fields = ("value",)

    def __init__(self, data: Any, span: Span | None = None) -> None:
        self.value = data if isinstance(data, graph.Value) else graph.constant(np.array(data))
        self.span = span

    @property
    def data(self) -> NDArray:
        return _ConstantData(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"value": (constant_array(self.value), self.value.name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values, name = state["value"]
        vars(self).update(state, value=graph.constant(values, name=name))


class Tuple(Expr):
    _fields = ("fields",)
    _identity = Identity.SHARED

    def __init__(self, fields: Iterable[Expr], span: Span | None = None) -> None:
        self.fields, self.span = [require_expr(field) for field in fields], span

    @property
    def children(self) -> Sequence[Expr]:
        return self.fields

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Tuple(children, self.span)

    def __getitem__(self, index: int) -> Expr:
        return self.fields[index]

    def __len__(self) -> int:
        return len(self.fields)

    def astype(self, _: str) -> Call:
        raise TypeError("a tuple has no dtype; cast its fields")


class TupleGetItem(Expr):
    _fields = ("tuple_value", "index")

    def __init__(self, tuple_value: Expr, index: int, span: Span | None = None) -> None:
        self.tuple_value, self.index, self.span = require_expr(tuple_value), int(index), span

    @property
    def children(self) -> Sequence[Expr]:
        return (self.tuple_value,)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return TupleGetItem(children[0], self.index, self.span)


class Call(Expr):
    _fields = ("op", "args", "attrs", "type_args")
    _identity = Identity.SHARED

    def __init__(
        self,
        op: Expr,
        args: Iterable[Expr],
        attrs: Mapping[str, object] | None = None,
        type_args: Iterable[Type] | None = None,
        span: Span | None = None,
    ) -> None:
        self.op: Any = require_expr(op)
        self.args = [require_expr(arg) for arg in args]
        self.attrs = attrs if isinstance(attrs, Attrs) else Attrs(attrs or {})
        self.type_args, self.span = list(type_args or ()), span

    def _compared(self) -> Iterable[tuple[str, object]]:
        return [("op", self.op), ("args", self.args), ("attrs", self.attrs)]

    @property
    def children(self) -> Sequence[Expr]:
        return (self.op, *self.args)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Call(children[0], children[1:], self.attrs, self.type_args, self.span)


class _OfExpressions(Expr):
    """All of its fields are expressions."""

    _identity = Identity.SHARED

    @property
    def children(self) -> Sequence[Expr]:
        return [getattr(self, name) for name in self._fields]

    def with_children(self, children: Sequence[Any]) -> Expr:
        made = type(self)(*children)
        made.span = self.span
        return made


class Let(_OfExpressions):
    """A function that it binds may call itself by the variable."""

    _fields = ("var", "value", "body")
    _binds = ("var",)

    def __init__(self, variable: Var, value: Expr, body: Expr, span: Span | None = None) -> None:
        if not isinstance(variable, Var):
            raise TVMError(f"a let binds a variable, made with relay.var, not a {type(variable).__name__}")
        self.var, self.value, self.body, self.span = variable, require_expr(value), require_expr(body), span


class If(_OfExpressions):
    _fields = ("cond", "true_branch", "false_branch")

    def __init__(self, cond: Expr, true_branch: Expr, false_branch: Expr, span: Span | None = None) -> None:
        self.cond, self.true_branch, self.false_branch = map(require_expr, (cond, true_branch, false_branch))
        self.span = span


class RefCreate(_OfExpressions):
    _fields = ("value",)

    def __init__(self, value: Expr, span: Span | None = None) -> None:
        self.value, self.span = require_expr(value), span


class RefRead(_OfExpressions):
    _fields = ("ref",)

    def __init__(self, ref: Expr, span: Span | None = None) -> None:
        self.ref, self.span = require_expr(ref), span


class RefWrite(_OfExpressions):
    """Its own value is the empty tuple."""

    _fields = ("ref", "value")

    def __init__(self, ref: Expr, value: Expr, span: Span | None = None) -> None:
        self.ref, self.value, self.span = require_expr(ref), require_expr(value), span


class Function(BaseFunc):
    _fields = ("params", "body", "ret_type", "type_params", "attrs")
    _binds = ("params", "type_params")
    _identity = Identity.SHARED

    def __init__(
        self,
        params: Iterable[Var],
        body: Expr | TupleWrapper,
        ret_type: Type | None = None,
        type_params: Iterable[TypeVar] | None = None,
        attrs: Mapping[str, object] | None = None,
        span: Span | None = None,
    ) -> None:
        self.params, self.body = list(params), require_expr(body.astuple() if isinstance(body, TupleWrapper) else body)
        self.ret_type, self.type_params, self.span = ret_type, list(type_params or ()), span
        self.attrs = attrs if isinstance(attrs, DictAttrs) else DictAttrs(attrs)
        if not all(isinstance(param, Var) for param in self.params):
            raise TVMError("a function's parameters must be variables, made with relay.var")

    def _compared(self) -> Iterable[tuple[str, object]]:
        return ((name, getattr(self, name)) for name in ("type_params", "params", "ret_type", "attrs", "body"))

    @property
    def children(self) -> Sequence[Expr]:
        return (*self.params, self.body)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Function(children[:-1], children[-1], self.ret_type, self.type_params, self.attrs, self.span)


class TupleWrapper(Sequence[Expr]):
    """The results of an operator that has several."""

    def __init__(self, tuple_value: Expr, size: int) -> None:
        self.tuple_value, self.size = tuple_value, size

    def astuple(self) -> Expr:
        return self.tuple_value

    def astext(self, show_meta_data: bool = True) -> str:
        return self.tuple_value.astext(show_meta_data)

    def astype(self, _: str) -> Call:
        raise TypeError("a tuple has no dtype; cast its fields")

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.size)[index]
        return TupleGetItem(self.tuple_value, chosen) if isinstance(chosen, int) else [self[n] for n in chosen]

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"TupleWrapper({self.tuple_value}, {self.size})"


def var(
    name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: str = "float32", span: Span | None = None
) -> Var:
    """With neither a type nor a shape, it takes the type that the operator which uses it needs."""
    if type_annotation is not None and shape is not None:
        raise InvalidValue(f"give the variable {name_hint!r} a type or a shape, not both")
    if shape is not None:
        return Var(name_hint, TensorType(shape, dtype), span)
    return Var(
        name_hint, TensorType((), type_annotation) if isinstance(type_annotation, str) else type_annotation, span
    )


def const(value: Any, dtype: str | None = None, span: Span | None = None) -> Constant:
    """With no `dtype`, 64-bit numbers become 32-bit ones, unless they come in an NDArray."""
    data = np.array(as_numpy(value))
    narrowed = None if isinstance(value, NDArray) else {"int64": "int32", "float64": "float32"}.get(data.dtype.name)
    if not dtype and narrowed == "int32" and (data != data.astype("int32")).any():
        raise InvalidValue(f'the constant {value!r} does not fit in int32; use relay.const(..., "int64")')
    return Constant(graph.constant(data, dtype or narrowed), span)


_Kind = typing.TypeVar("_Kind", bound=Expr)


def with_fields(expr: _Kind, *fields: object, span: Span | None = None) -> _Kind:
    """A copy with those of the constructor's arguments that are not None. With nothing new, it is `expr` itself."""
    old = [*(getattr(expr, name) for name in expr._fields), expr.span]
    new = [own if given is None else given for own, given in zip(old, [*fields, span], strict=True)]
    is_same = all(a is b or (isinstance(b, list | tuple) and a == list(b)) for a, b in zip(old, new, strict=True))
    return expr if is_same else type(expr)(*new)


def _with_classic_fields(expr: _Kind, *fields: Any) -> _Kind:
    """Takes the constructor's arguments, then a virtual device, then a span. None, or nothing, leaves one as it is."""
    *own, virtual_device, span = list(fields) + [None] * (len(expr._fields) + 2 - len(fields))
    refuse_options(f"{type(expr).__name__}WithFields", virtual_device=virtual_device)
    return with_fields(expr, *(each.name_hint if isinstance(each, Id) else each for each in own), span=span)


CallWithFields = ConstantWithFields = IfWithFields = LetWithFields = VarWithFields = _with_classic_fields
RefCreateWithFields = RefReadWithFields = RefWriteWithFields = _with_classic_fields
TupleWithFields = TupleGetItemWithFields = _with_classic_fields


def post_order(expr: Expr) -> list[Expr]:
    """Each part once, after its own parts. Networks nest deeper than Python's stack reaches."""
    order: dict[Expr, None] = {}
    stack = [(require_expr(expr), False)]
    while stack:
        part, children_done = stack.pop()
        if children_done:
            order[part] = None
        elif part not in order:
            stack.append((part, True))
            stack.extend((child, False) for child in reversed(part.children))
    return list(order)


def rewrite(expr: Expr, rule: Callable[[Any, Any], Expr]) -> Any:
    """Replaces each part with `rule(the part, a copy of it whose own parts have been replaced)`."""
    new: dict[Expr, Expr] = {}
    for part in post_order(expr):
        new[part] = rule(part, part.with_children([new[child] for child in part.children]))
    return new[expr]


def bind(expr: Expr, binds: Mapping[Var, Expr]) -> Any:
    """Puts expressions in the place of variables. A function loses the parameters that are bound."""
    if isinstance(expr, Function):
        params = [param for param in expr.params if param not in binds]
        return Function(params, bind(expr.body, binds), expr.ret_type, expr.type_params, expr.attrs, expr.span)
    return rewrite(expr, lambda old, new: require_expr(binds.get(old, new)))


def free_vars(expr: Expr) -> list[Var]:
    """In the order of their first use."""
    parts = post_order(expr)
    bound = set(bound_vars(expr))
    return [part for part in parts if isinstance(part, Var) and part not in bound]


def bound_vars(expr: Expr) -> list[Var]:
    binders = [part for part in post_order(expr) if isinstance(part, Function | Let)]
    return [name for part in binders for name in (part.params if isinstance(part, Function) else [part.var])]


def as_function(expr: Any) -> Function:
    """An expression as a function of its free variables."""
    expr = expr.astuple() if isinstance(expr, TupleWrapper) else expr
    return expr if isinstance(expr, Function) else Function(free_vars(expr), expr)


def require_function(value: Any, what: str) -> Function:
    if not isinstance(value, Function):
        raise TVMError(f"{what} must be a Relay function, not a {type(value).__name__}")
    return value
