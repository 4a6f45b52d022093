"""Evaluates a Relay program on the values of Tilewright's graph. That builds the graph, and finds every type."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tilewright import ir, ops
from tilewright.graph import Graph, Symbol, Value, graph_input
from tilewright.graph.constants import elements
from tilewright.graph.nodes import name_nodes
from tilewright.ir.shapes import same_size, size_vars
from tvm._views import plain
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._operator import Op, out_of_scope
from tvm.relay.expr import Call, Constant, Expr, Function, GlobalVar, If, Let, Tuple, TupleGetItem, Var

Scope: TypeAlias = "ChainMap[Expr, Any]"
Steps: TypeAlias = Generator[tuple[Expr, Scope], Any, Any]
"""Yields each expression whose result it needs, is sent that result, and returns its own."""


class Unknown(Symbol):
    """A size that Relay's types show as `Any`."""

    __slots__ = ()


@dataclasses.dataclass(eq=False)
class Unshaped:
    """A parameter with no type. The first operator that uses it gives it one."""

    name: str
    value: Value | None = None


@dataclasses.dataclass(eq=False)
class Closure:
    function: Function
    scope: Scope


class Lowering:
    """A result is a graph's value, a tuple of results, a closure or an operator.

    `ask` is for what decides a shape or a branch but depends on data. It gives that value's elements, or None.
    """

    def __init__(self, functions: Mapping[str, Any], ask: Callable[[Value], Any] = lambda _: None) -> None:
        self._functions, self._ask = functions, ask
        self.results: dict[Expr, Any] = {}
        self.sizes: dict[ir.Var, ir.Dim] = {}
        """What the variables in the parameters' shapes stand for."""
        self.placement: dict[str, Any] = {}
        self._entered: list[Function] = []
        self._calls = 0

    def parameter(self, var: Var) -> Any:
        """New inputs of the graph, of the variable's type."""
        return self._inputs(var.name_hint, var.type_annotation)

    def _inputs(self, name: str, kind: ty.Type | None) -> Any:
        if isinstance(kind, ty.TupleType):
            return tuple(self._inputs(f"{name}.{n}", field) for n, field in enumerate(kind.fields))
        if isinstance(kind, ty.FuncType):
            raise TVMError(f"the parameter {name!r} is a function, which a compiled program can't be given")
        if not isinstance(kind, ty.TensorType):
            return Unshaped(name)
        return graph_input(name, kind.dtype, [Unknown("?", 1) if isinstance(n, ty.Any) else n for n in kind.dims])

    def apply(self, function: Function, args: Sequence[Any]) -> Any:
        """The function's result. A stack of generators stands in for Python's own, which networks would overflow."""
        stack, result = [self._enter(Closure(function, ChainMap()), args)], None
        while stack:
            try:
                expr, scope = stack[-1].send(result)
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            else:
                stack.append(self._remembered(expr, scope))
                result = None
        return result

    def _remembered(self, expr: Expr, scope: Scope) -> Steps:
        if expr not in scope:
            scope[expr] = self.results[expr] = yield from self._evaluate(expr, scope)
        return scope[expr]

    def _evaluate(self, expr: Expr, scope: Scope) -> Steps:
        match expr:
            case Var():
                raise TVMError(f"the variable {expr.name_hint!r} is not a parameter of the function that uses it")
            case GlobalVar():
                if expr.name_hint not in self._functions:
                    raise TVMError(f"the module has no function {expr.name_hint!r}")
                return Closure(self._functions[expr.name_hint], ChainMap())
            case Constant():
                return expr.value
            case Function():
                return Closure(expr, scope)
            case Tuple():
                return (yield from _each(expr.fields, scope))
            case TupleGetItem():
                fields = yield expr.tuple_value, scope
                if not isinstance(fields, tuple) or not 0 <= expr.index < len(fields):
                    raise TVMError(f"{self.type_of(fields)} has no field {expr.index}")
                return fields[expr.index]
            case Let():
                self._bind(expr.var, (yield expr.value, scope), scope)
                return (yield expr.body, scope)
            case If():
                return (yield from self._branch(expr, scope))
            case Call():
                callee, *args = yield from _each(expr.children, scope)
                if isinstance(callee, Closure):
                    return (yield from self._enter(callee, args))
                if not isinstance(callee, Op):
                    raise TVMError(f"can't call a value of type {self.type_of(callee)}")
                return self._call(callee, args, expr)
        return expr

    def _enter(self, closure: Closure, args: Sequence[Any]) -> Steps:
        function, scope = closure.function, closure.scope.new_child()
        if function in self._entered:
            raise out_of_scope("recursion is")
        if len(args) != len(function.params):
            raise TVMError(f"a function of {len(function.params)} parameters is called with {len(args)} arguments")
        for param, arg in zip(function.params, args, strict=True):
            self._bind(param, arg, scope)
        self._entered.append(function)
        result = yield function.body, scope
        self._entered.pop()
        self.require(result, function.ret_type, "the function's result")
        return result

    def _bind(self, var: Var, result: Any, scope: MutableMapping[Expr, Any]) -> None:
        if isinstance(result, Unshaped) and result.value is None and isinstance(var.type_annotation, ty.TensorType):
            result.value = self._inputs(result.name, var.type_annotation)
        self.require(result, var.type_annotation, repr(var.name_hint))
        scope[var] = self.results[var] = result

    def require(self, result: Any, declared: ty.Type | None, what: str) -> None:
        if not self._fits(result, declared):
            raise TVMError(f"{what} is declared as {declared}, but is {self.type_of(result)}")

    def _fits(self, result: Any, declared: ty.Type | None) -> bool:
        if isinstance(declared, ty.TupleType):
            same_length = isinstance(result, tuple) and len(result) == len(declared.fields)
            return same_length and all(map(self._fits, result, declared.fields))
        if not isinstance(declared, ty.TensorType):
            return True
        value = settled(result)
        if not isinstance(value, Value) or (value.dtype, value.ndim) != (declared.dtype, len(declared.dims)):
            return False
        for size, wanted in zip(value.shape, declared.dims, strict=True):
            named = size_vars([wanted])
            if len(named) == 1 and same_size(ir.as_dim(named[0]), wanted):  # type: ignore[arg-type]
                self.sizes.setdefault(named[0], size)
            expected = self._with_sizes(wanted)
            if isinstance(size, int) and isinstance(expected, int) and size != expected:
                return False
        return True

    def _with_sizes(self, thing: Any) -> Any:
        """An attribute, with what the variables in it stand for."""
        if isinstance(thing, ir.Expr):
            sizes = {var: ir.cast(size, var.dtype) for var, size in self.sizes.items()}
            return thing if thing.dtype.is_float else ir.as_dim(ir.substitute(thing, sizes))
        if isinstance(thing, tuple | list):
            return tuple(map(self._with_sizes, thing))
        if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            return dataclasses.replace(thing, **{name: self._with_sizes(part) for name, part in vars(thing).items()})
        return thing

    def _branch(self, expr: If, scope: Scope) -> Steps:
        condition = settled((yield expr.cond, scope))
        if not isinstance(condition, Value) or condition.shape or not condition.dtype.is_bool:
            raise TVMError(f"the condition of an if must be a bool, not {self.type_of(condition)}")
        known = elements(condition) if condition.is_constant else self._ask(condition)
        if known is not None:
            return (yield expr.true_branch if known[0] else expr.false_branch, scope)
        a, b = settled((yield from _each(expr.children[1:], scope)))
        if self.type_of(a) != self.type_of(b):
            raise TVMError(f"the branches of an if have different types: {self.type_of(a)} and {self.type_of(b)}")
        return _chosen(condition, a, b)

    def _call(self, op: Op, args: Sequence[Any], call: Call) -> Any:
        try:
            attrs = {name: self._with_sizes(value) for name, value in call.attrs.items()} if self.sizes else call.attrs
            given = op.arguments(args, attrs)
            _shape_weights(op, given)
            for name, value in given.items():
                if isinstance(value, Value | Unshaped) and name not in op.tensors:
                    given[name] = self._elements(settled(value), name)
            self._require_tensors(op, given)
            result = op.definition(**{name: settled(value) for name, value in given.items()})
        except (TVMError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            where = f" at {call.span!r}" if isinstance(call.span, str) else ""
            kind = type(error) if isinstance(error, TVMError) else TVMError
            raise kind(f"{op.name}({', '.join(str(self.type_of(arg)) for arg in args)}){where}: {error}") from error
        result = tuple(result) if isinstance(result, list) else result
        self._calls += 1
        name = call.span if isinstance(call.span, str) else f"{op.name}_{self._calls}"
        name_nodes(list(leaves(result)), [name], kind=op.name)
        if op.name in ("on_device", "device_copy"):
            device = given.get("device", given.get("dst_device"))
            self.placement.update((name, device) for x in leaves(result) if x.node for name in x.node.origin)
        return result

    def _require_tensors(self, op: Op, given: Mapping[str, Any]) -> None:
        for name in op.operands:
            several = op.signature.parameters[name].annotation == "Values"
            if op.name != "on_device" and not isinstance(settled(given[name]), tuple if several else Value):
                raise TVMError(f"{name} must be {'a tuple of tensors' if several else 'a tensor'}")

    def _elements(self, value: Value, name: str) -> Any:
        """As a number, or as nested tuples."""
        found = elements(value)
        found = self._ask(value) if found is None else found
        if found is None:
            raise TVMError(f"{name} depends on the inputs' values, which only create_executor can compile")
        nested = np.empty(len(found), object)
        nested[:] = [ir.as_dim(item) if isinstance(item, ir.Expr) and item.dtype.is_integer else item for item in found]
        return plain(nested.reshape(value.shape))  # type: ignore[arg-type]

    def type_of(self, result: Any) -> ty.Type:
        if isinstance(result, Unshaped):
            return self.type_of(result.value)
        if isinstance(result, tuple):
            return ty.TupleType(map(self.type_of, result))
        if isinstance(result, Closure):
            *params, body = (self.type_of(self.results.get(part)) for part in result.function.children)
            return ty.FuncType(params, body)
        if not isinstance(result, Value):
            return ty.IncompleteType()
        unknown = [any(isinstance(var, Unknown) for var in size_vars([size])) for size in result.shape]
        return ty.TensorType(
            [ty.Any() if hide else n for hide, n in zip(unknown, result.shape, strict=True)], result.dtype
        )


def _each(exprs: Sequence[Expr], scope: Scope) -> Steps:
    results = []
    for expr in exprs:
        results.append((yield expr, scope))
    return tuple(results)


def _shape_weights(op: Op, given: Mapping[str, Any]) -> None:
    operands = [given[name] for name in op.operands]
    if op.weights is None or not any(isinstance(x, Unshaped) and x.value is None for x in operands[1:]):
        return
    data = settled(operands[0])
    shapes = op.weights(SimpleNamespace(**{**given, op.operands[0]: data}))
    for weight, shape in zip(operands[1:], shapes, strict=False):
        if isinstance(weight, Unshaped) and weight.value is None:
            if any(size is None for size in shape):
                raise TVMError(f"give {weight.name!r} a shape, or the operator the attributes that decide it")
            weight.value = graph_input(weight.name, data.dtype, shape)


def _chosen(condition: Value, a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        return tuple(_chosen(condition, x, y) for x, y in zip(a, b, strict=True))
    if not isinstance(a, Value):
        raise TVMError("an if that depends on the inputs can choose between tensors, but not between functions")
    return ops.where(condition, a, b)


def settled(result: Any) -> Any:
    """With the value that each parameter without a type has been given."""
    if isinstance(result, Unshaped):
        if result.value is None:
            raise TVMError(f"can't infer the type of {result.name!r}; give it a shape")
        return result.value
    return tuple(map(settled, result)) if isinstance(result, tuple) else result


def leaves(result: Any) -> Iterator[Value]:
    """The tensors in a result, in order."""
    if isinstance(result, tuple):
        for field in result:
            yield from leaves(field)
    elif isinstance(value := settled(result), Value):
        yield value
    else:
        raise TVMError("a compiled program can give tensors and tuples of them, but not functions")


def as_graph(args: Sequence[Any], result: Any) -> Graph:
    inputs = [value for value in leaves(tuple(args)) if not value.is_constant]
    return Graph(inputs, [(f"output_{n}", value) for n, value in enumerate(leaves(result))])
