"""Evaluates a Relay program on the values of Tilewright's graph. That builds the graph, and finds every type."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tilewright import ir, ops
from tilewright.graph import Graph, Node, Symbol, Value, effects, flow, graph_input
from tilewright.graph.constants import elements
from tilewright.graph.dependence import in_order, name_items
from tilewright.graph.measuring import comes_from_data, integers
from tilewright.graph.statements import Found
from tilewright.ir.shapes import same_size, size_vars
from tvm._views import plain
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._operator import Op, out_of_scope
from tvm.relay._sharing import computed_before
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    RefCreate,
    RefRead,
    RefWrite,
    Tuple,
    TupleGetItem,
    Var,
)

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


@dataclasses.dataclass(eq=False)
class Choice:
    """One of two functions. The branch is taken where it is called."""

    condition: Value
    then: Any
    otherwise: Any


class Purpose(enum.Enum):
    TYPES = enum.auto()
    EXECUTOR = enum.auto()
    """Sizes declared as `Any` are known by now, and a branch that doesn't fit them fails only if it is taken."""
    GRAPH_EXECUTOR = enum.auto()
    """A list of calls on tensors of fixed sizes, with no control flow."""


class Lowering:
    """A result is a graph's value, a tuple of results, a closure, a choice or an operator."""

    def __init__(self, functions: Mapping[str, Any], purpose: Purpose = Purpose.TYPES) -> None:
        self._functions, self._purpose = functions, purpose
        self.results: dict[Expr, Any] = {}
        self.sizes: dict[ir.Var, ir.Dim] = {}
        """What the variables in the parameters' shapes stand for."""
        self.placement: dict[str, Any] = {}
        self._entered: list[Function] = []
        self._calls = 0
        self._computed: set[Value] = set()
        """The results so far, but for those within branches that have been left."""
        self._computed_before = functools.cache(computed_before)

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
                expr, scope = stack[-1].throw(result) if isinstance(result, TVMError) else stack[-1].send(result)
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            except TVMError as error:
                stack.pop()
                if not stack:
                    raise
                result = error.with_traceback(None)  # which would grow as deep as the network
            else:
                stack.append(self._remembered(expr, scope))
                result = None
        return result

    def _remembered(self, expr: Expr, scope: Scope) -> Steps:
        if expr not in scope:
            scope[expr] = self.results[expr] = yield from self._evaluate(expr, scope)
            self._computed.update(_tensors(scope[expr]))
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
                return (yield from self._if(expr, scope))
            case RefCreate() | RefRead() | RefWrite():
                raise out_of_scope("references are")
            case Call():
                callee, *args = yield from _each(expr.children, scope)
                return (yield from self._invoke(callee, args, expr))
        return expr

    def _invoke(self, callee: Any, args: Sequence[Any], call: Call) -> Steps:
        if isinstance(callee, Closure):
            return (yield from self._enter(callee, args))
        if isinstance(callee, Choice):
            then, otherwise = (self._invoke(each, args, call) for each in (callee.then, callee.otherwise))
            return (yield from self._branch(callee.condition, then, otherwise))
        if not isinstance(callee, Op):
            raise TVMError(f"can't call a value of type {self.type_of(callee)}")
        return self._call(callee, args, call)

    def _enter(self, closure: Closure, args: Sequence[Any]) -> Steps:
        function, scope = closure.function, closure.scope.new_child()
        if function in self._entered:
            raise out_of_scope("recursion is")
        if len(args) != len(function.params):
            raise TVMError(f"a function of {len(function.params)} parameters is called with {len(args)} arguments")
        for param, arg in zip(function.params, args, strict=True):
            self._bind(param, arg, scope)
        self._entered.append(function)
        try:
            result = yield function.body, scope
        finally:
            self._entered.pop()
        self.require(result, function.ret_type, "the function's result")
        return result

    def _bind(self, var: Var, result: Any, scope: MutableMapping[Expr, Any]) -> None:
        if isinstance(result, Unshaped) and result.value is None and isinstance(var.type_annotation, ty.TensorType):
            result.value = self._inputs(result.name, var.type_annotation)
        self.require(result, var.type_annotation, repr(var.name_hint))
        scope[var] = self.results[var] = result
        self._computed.update(_tensors(result))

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

    def _if(self, expr: If, scope: Scope) -> Steps:
        condition = settled((yield expr.cond, scope))
        if not isinstance(condition, Value) or condition.shape or not condition.dtype.is_bool:
            raise TVMError(f"the condition of an if must be a bool, not {self.type_of(condition)}")
        types_both = self._purpose is Purpose.TYPES and not condition.is_constant
        if not types_both and (known := flow.known_scalar(condition)) is not None:
            return (yield expr.true_branch if known else expr.false_branch, scope)
        if self._purpose is Purpose.GRAPH_EXECUTOR:
            a, b = settled((yield from _each(expr.children[1:], scope)))
            self._require_alike(a, b)
            return _selected(condition, a, b)
        yield from _each(self._computed_before(self._entered[-1].body).get(expr, ()), scope)
        then, otherwise = (_one(each, scope.new_child()) for each in (expr.true_branch, expr.false_branch))
        return (yield from self._branch(condition, then, otherwise))

    def _branch(self, condition: Value, then: Steps, otherwise: Steps) -> Steps:
        a = yield from self._region(then)
        b = yield from self._region(otherwise)
        if isinstance(a, TVMError):
            return _unless(condition, a, b)
        if isinstance(b, TVMError):
            return _unless(ops.logical_not(condition), b, a)
        self._require_alike(a, b)
        firsts, seconds = list(_tensors(a)), list(_tensors(b))
        captured = _used(self._computed, [*firsts, *seconds])
        return _merged(condition, a, b, iter(flow.branch(condition, lambda: firsts, lambda: seconds, captured)))

    def _region(self, steps: Steps) -> Steps:
        """The result of a branch, or the error that taking it must raise."""
        around, self._computed = self._computed, set(self._computed)
        try:
            return settled((yield from steps))
        except TVMError as error:
            if self._purpose is not Purpose.EXECUTOR:
                raise
            return error
        finally:
            self._computed = around

    def _require_alike(self, a: Any, b: Any) -> None:
        first, second = self.type_of(a), self.type_of(b)
        if not _alike(first, second, sizes_may_differ=self._purpose is Purpose.EXECUTOR):
            raise TVMError(f"the branches of an if have different types: {first} and {second}")

    def _call(self, op: Op, args: Sequence[Any], call: Call) -> Any:
        try:
            attrs = {name: self._with_sizes(value) for name, value in call.attrs.items()} if self.sizes else call.attrs
            given = op.arguments(args, attrs)
            _shape_weights(op, given)
            for name, value in given.items():
                if isinstance(value, Value | Unshaped) and name not in op.tensors:
                    given[name] = self._attribute(op, name, settled(value))
            self._require_tensors(op, given)
            result = op.definition(**{name: settled(value) for name, value in given.items()})
        except (TVMError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            kind = type(error) if isinstance(error, TVMError) else TVMError
            raise kind(
                f"{op.name}({', '.join(str(self.type_of(arg)) for arg in args)}){_where(call)}: {error}"
            ) from error
        result = tuple(result) if isinstance(result, list) else result
        self._calls += 1
        name = _layer(call) or f"{op.name}_{self._calls}"
        name_items(list(leaves(result)), name, op.name)
        if op.name in ("on_device", "device_copy"):
            device = given.get("device", given.get("dst_device"))
            self.placement.update((name, device) for x in leaves(result) if x.node for name in x.node.origin)
        return result

    def _require_tensors(self, op: Op, given: Mapping[str, Any]) -> None:
        for name in op.operands:
            several = op.signature.parameters[name].annotation == "Values"
            if op.name != "on_device" and not isinstance(settled(given[name]), tuple if several else Value):
                raise TVMError(f"{name} must be {'a tuple of tensors' if several else 'a tensor'}")

    def _attribute(self, op: Op, name: str, value: Value) -> Any:
        """As a number, or as nested tuples."""
        found, kind = elements(value), op.signature.parameters[name].annotation
        if found is None and kind not in ("Sizes", "Numbers"):
            raise TVMError(f"{name} can't depend on the inputs' values")
        if found is None and self._purpose is Purpose.GRAPH_EXECUTOR:
            raise TVMError(f"{name} depends on the inputs' values, which only create_executor can compile")
        if found is None or comes_from_data(*found):
            if kind == "Numbers":
                return value
            found = list(integers(value))
        nested = np.empty(len(found), object)
        nested[:] = [ir.as_dim(item) if isinstance(item, ir.Expr) and item.dtype.is_integer else item for item in found]
        return plain(nested.reshape(value.shape))  # type: ignore[arg-type]

    def type_of(self, result: Any) -> ty.Type:
        if isinstance(result, Unshaped):
            return self.type_of(result.value)
        if isinstance(result, tuple):
            return ty.TupleType(map(self.type_of, result))
        if isinstance(result, Choice):
            return self.type_of(result.then)
        if isinstance(result, Closure):
            *params, body = (self.type_of(self.results.get(part)) for part in result.function.children)
            return ty.FuncType(params, body)
        if not isinstance(result, Value):
            return ty.IncompleteType()
        unknown = [any(isinstance(var, Unknown | Found) for var in size_vars([size])) for size in result.shape]
        return ty.TensorType(
            [ty.Any() if hide else n for hide, n in zip(unknown, result.shape, strict=True)], result.dtype
        )


def _layer(call: Call) -> str | None:
    """The name that it had in an imported model."""
    return call.span.source_name.name if call.span and call.span.source_name and not call.span.line else None


def _where(call: Call) -> str:
    if call.span and call.span.line:
        return f" at line {call.span.line}, column {call.span.column}"
    return f" at {_layer(call)!r}" if _layer(call) else ""


def _one(expr: Expr, scope: Scope) -> Steps:
    return (yield expr, scope)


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


def _alike(a: ty.Type, b: ty.Type, *, sizes_may_differ: bool) -> bool:
    if isinstance(a, ty.TupleType) and isinstance(b, ty.TupleType) and len(a.fields) == len(b.fields):
        return all(_alike(x, y, sizes_may_differ=sizes_may_differ) for x, y in zip(a.fields, b.fields, strict=True))
    if isinstance(a, ty.TensorType) and isinstance(b, ty.TensorType):
        fixed = [(x, y) for x, y in zip(a.dims, b.dims, strict=False) if isinstance(x, int) and isinstance(y, int)]
        sizes_fit = sizes_may_differ or all(x == y for x, y in fixed)
        return (a.dtype, len(a.dims)) == (b.dtype, len(b.dims)) and sizes_fit
    return not any(isinstance(kind, ty.TupleType | ty.TensorType) for kind in (a, b))


def _selected(condition: Value, a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        return tuple(_selected(condition, x, y) for x, y in zip(a, b, strict=True))
    if not isinstance(a, Value):
        raise TVMError("an if that chooses between functions by the inputs' values needs create_executor")
    return ops.where(condition, a, b)


def _merged(condition: Value, a: Any, b: Any, tensors: Iterator[Value]) -> Any:
    """The result of an if, given that of each branch, and the tensors of the statement that chooses."""
    if isinstance(a, tuple):
        return tuple(_merged(condition, x, y, tensors) for x, y in zip(a, b, strict=True))
    return next(tensors) if isinstance(a, Value) else Choice(condition, a, b)


def _unless(fails: Value, error: TVMError, result: Any) -> Any:
    """The result of the one branch that can run."""
    if isinstance(result, tuple):
        return tuple(_unless(fails, error, field) for field in result)
    if not isinstance(result, Value):
        raise error
    return effects.checked(result, ops.logical_not(fails), str(error))


def _used(outer: set[Value], results: Sequence[Value]) -> list[Value]:
    """Those of the `outer` values that the results are computed from."""
    used = list(results)
    for item in in_order(results, outer):
        used += item.operands if isinstance(item, Node) else (*item.inputs, *item.captured)
    return [value for value in dict.fromkeys(used) if value in outer]


def _tensors(result: Any) -> Iterator[Value]:
    """Like `leaves`, but it passes over anything else."""
    if isinstance(result, tuple):
        for field in result:
            yield from _tensors(field)
    elif isinstance(result, Value):
        yield result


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
