"""Relay's expressions. They only record a program: its meaning comes from lowering it to Tilewright's graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright import graph
from tilewright.graph.constants import constant_array
from tvm.error import InvalidValue, TVMError, refuse_options
from tvm.relay.ty import TensorType, Type
from tvm.runtime.ndarray import NDArray, array, as_numpy


class Expr:
    """Expressions compare by identity."""

    _checked_type_: Type | None = None
    span: Any = None

    @property
    def children(self) -> Sequence[Expr]:
        return ()

    def with_children(self, children: Sequence[Any]) -> Expr:
        """A copy without a type. What has no children stays itself."""
        return self

    @property
    def checked_type(self) -> Any:
        if self._checked_type_ is None:
            raise InvalidValue("this expression has no type yet; run relay.transform.InferType on its module")
        return self._checked_type_

    def astext(self, show_meta_data: bool = True, annotate: Any = None) -> str:
        from tvm.relay._text import format_expr

        refuse_options("astext", annotate=annotate)
        return format_expr(self)

    def same_as(self, other: object) -> bool:
        return self == other

    def __repr__(self) -> str:
        return self.astext()

    def __call__(self, *args: Expr) -> Call:
        return Call(self, args)

    def astype(self, dtype: str) -> Call:
        return _operator("cast")(self, dtype)

    def __neg__(self) -> Call:
        return _operator("negative")(self)


def _operator(name: str) -> Any:
    from tvm.relay._operator import get

    return get(name).call


def _infix(name: str, *, swapped: bool = False) -> Callable[[Expr, Any], Call]:
    def method(self: Expr, other: Any) -> Call:
        if not isinstance(other, Expr):
            raise TypeError(f"can't {name} an expression and a {type(other).__name__}; wrap that in relay.const()")
        return _operator(name)(other, self) if swapped else _operator(name)(self, other)

    return method


for _method, _name in {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}.items():
    setattr(Expr, f"__{_method}__", _infix(_name))
    setattr(Expr, f"__r{_method}__", _infix(_name, swapped=True))
for _method, _name in {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}.items():
    setattr(Expr, f"__{_method}__", _infix(_name))


def require_expr(value: Any) -> Expr:
    if not isinstance(value, Expr):
        advice = "; index it, or call its astuple()" if isinstance(value, TupleWrapper) else ""
        raise TVMError(f"expected a Relay expression, not a {type(value).__name__}{advice}")
    return value


class Var(Expr):
    def __init__(self, name_hint: str, type_annotation: Type | None = None) -> None:
        if not isinstance(type_annotation, Type | None):
            raise TVMError(f"the type of {name_hint!r} must be a Relay type, not {type_annotation!r}")
        self.name_hint, self.type_annotation = name_hint, type_annotation


class GlobalVar(Expr):
    """It stands for a module's function of that name, so two of one name are equal."""

    def __init__(self, name_hint: str) -> None:
        self.name_hint = name_hint

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalVar) and other.name_hint == self.name_hint

    def __hash__(self) -> int:
        return hash(self.name_hint)


class Constant(Expr):
    def __init__(self, data: Any) -> None:
        self.value = data if isinstance(data, graph.Value) else graph.constant(np.array(data))

    @property
    def data(self) -> NDArray:
        return array(constant_array(self.value))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"value": (constant_array(self.value), self.value.name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values, name = state["value"]
        vars(self).update(state, value=graph.constant(values, name=name))


class Tuple(Expr):
    def __init__(self, fields: Iterable[Expr]) -> None:
        self.fields = [require_expr(field) for field in fields]

    @property
    def children(self) -> Sequence[Expr]:
        return self.fields

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Tuple(children)

    def __getitem__(self, index: int) -> Expr:
        return self.fields[index]

    def __len__(self) -> int:
        return len(self.fields)


class TupleGetItem(Expr):
    def __init__(self, tuple_value: Expr, index: int) -> None:
        self.tuple_value, self.index = require_expr(tuple_value), int(index)

    @property
    def children(self) -> Sequence[Expr]:
        return (self.tuple_value,)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return TupleGetItem(children[0], self.index)


class Attrs(Mapping[str, Any]):
    """A call's attributes, by item or by attribute. `given` leaves out those that took their default."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.given = dict(given)
        self._all = {**(defaults or {}), **given}

    def __getitem__(self, name: str) -> Any:
        return self._all[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_all", ()):
            raise AttributeError(f"there is no attribute {name!r}")
        return self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def get_int(self, key: str) -> int:
        return int(self[key])

    def get_int_tuple(self, key: str) -> tuple[int, ...]:
        return tuple(map(int, self[key]))

    def get_str(self, key: str) -> str:
        return str(self[key])


def _attrs(attrs: Mapping[str, Any] | None) -> Attrs:
    return attrs if isinstance(attrs, Attrs) else Attrs(attrs or {})


class Call(Expr):
    """`span` is the name that the call had in an imported model."""

    def __init__(self, op: Any, args: Iterable[Expr], attrs: Any = None, type_args: Any = None, span: Any = None):
        self.op: Any = require_expr(op)
        self.args, self.attrs = [require_expr(arg) for arg in args], _attrs(attrs)
        self.type_args, self.span = list(type_args or ()), span

    @property
    def children(self) -> Sequence[Expr]:
        return (self.op, *self.args)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Call(children[0], children[1:], self.attrs, self.type_args, self.span)


class Let(Expr):
    def __init__(self, variable: Var, value: Expr, body: Expr) -> None:
        self.var, self.value, self.body = variable, require_expr(value), require_expr(body)

    @property
    def children(self) -> Sequence[Expr]:
        return (self.var, self.value, self.body)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Let(*children)


class If(Expr):
    def __init__(self, cond: Expr, true_branch: Expr, false_branch: Expr) -> None:
        self.cond, self.true_branch, self.false_branch = map(require_expr, (cond, true_branch, false_branch))

    @property
    def children(self) -> Sequence[Expr]:
        return (self.cond, self.true_branch, self.false_branch)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return If(*children)


class Function(Expr):
    def __init__(
        self, params: Iterable[Var], body: Any, ret_type: Type | None = None, type_params: Any = None, attrs: Any = None
    ) -> None:
        self.params, self.body = list(params), require_expr(body.astuple() if isinstance(body, TupleWrapper) else body)
        self.ret_type, self.type_params, self.attrs = ret_type, list(type_params or ()), _attrs(attrs)
        if not all(isinstance(param, Var) for param in self.params):
            raise TVMError("a function's parameters must be variables, made with relay.var")

    @property
    def children(self) -> Sequence[Expr]:
        return (*self.params, self.body)

    def with_children(self, children: Sequence[Any]) -> Expr:
        return Function(children[:-1], children[-1], self.ret_type, self.type_params, self.attrs)

    def with_attr(self, attr_key_or_dict: Any, attr_value: Any = None) -> Function:
        more = attr_key_or_dict if isinstance(attr_key_or_dict, Mapping) else {attr_key_or_dict: attr_value}
        result = copy.copy(self)
        result.attrs = Attrs({**self.attrs, **more})
        return result


class TupleWrapper(Sequence[Expr]):
    """The results of an operator that has several."""

    def __init__(self, tuple_value: Expr, size: int) -> None:
        self.tuple_value, self.size = tuple_value, size

    def astuple(self) -> Expr:
        return self.tuple_value

    def astext(self, show_meta_data: bool = True) -> str:
        return self.tuple_value.astext()

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.size)[index]
        return TupleGetItem(self.tuple_value, chosen) if isinstance(chosen, int) else [self[n] for n in chosen]

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"TupleWrapper({self.tuple_value}, {self.size})"


def var(name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: str = "float32") -> Var:
    """With neither a type nor a shape, it takes the type that the operator which uses it needs."""
    if type_annotation is not None and shape is not None:
        raise InvalidValue(f"give the variable {name_hint!r} a type or a shape, not both")
    if shape is not None:
        return Var(name_hint, TensorType(shape, dtype))
    return Var(name_hint, TensorType((), type_annotation) if isinstance(type_annotation, str) else type_annotation)


def const(value: Any, dtype: str | None = None) -> Constant:
    """With no `dtype`, 64-bit numbers become 32-bit ones, unless they come in an NDArray."""
    data = np.array(as_numpy(value))
    narrowed = None if isinstance(value, NDArray) else {"int64": "int32", "float64": "float32"}.get(data.dtype.name)
    if not dtype and narrowed == "int32" and (data != data.astype("int32")).any():
        raise InvalidValue(f'the constant {value!r} does not fit in int32; use relay.const(..., "int64")')
    return Constant(graph.constant(data, dtype or narrowed))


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
        return Function(params, bind(expr.body, binds), expr.ret_type, expr.type_params, expr.attrs)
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
