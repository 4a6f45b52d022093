"""Evaluates a Relay program on the values of Tilewright's graph. That builds the graph, and finds every type."""

from __future__ import annotations

import enum
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright import ir, ops
from tilewright.graph import Graph, Node, Value, constant, effects, flow, recursion
from tilewright.graph.dependence import in_order, name_items, used_from
from tilewright.ir.intrinsics import CHECKED_INDEX
from tilewright.ir.traverse import nodes
from tilewright.te.tensor import ComputeOp, operations
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._calls import arguments_of, layer_of, place_of
from tvm.relay._operator import Op
from tvm.relay._recursion import Calls, Diverges
from tvm.relay._sharing import computed_before
from tvm.relay._typing import Typing, alike
from tvm.relay._values import (
    Abstract,
    Cell,
    Choice,
    Closure,
    Result,
    Scope,
    Signal,
    Steps,
    Unsupported,
    tensors,
)
from tvm.relay._values import leaves as leaves
from tvm.relay._values import settled as settled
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


class Purpose(enum.Enum):
    TYPES = enum.auto()
    EXECUTOR = enum.auto()
    """A branch that doesn't fit the sizes fails only if it is taken."""
    GRAPH_EXECUTOR = enum.auto()
    """A list of calls on tensors of fixed sizes, with no control flow."""


class Lowering(Typing):
    def __init__(self, functions: Mapping[str, Function], purpose: Purpose = Purpose.TYPES) -> None:
        super().__init__(finds_only_types=purpose is Purpose.TYPES)
        self._purpose = purpose
        self._globals = {name: Closure(function, ChainMap()) for name, function in functions.items()}
        self.placement: dict[str, Any] = {}
        self._calls, self._operator_count = Calls(self), 0
        self._bodies: list[Expr] = []
        self._computed_before = functools.cache(computed_before)

    def apply(self, function: Function, args: Sequence[Result]) -> Result:
        own = (closure for closure in self._globals.values() if closure.function is function)
        return self.call(next(own, Closure(function, ChainMap())), args)

    def call(self, closure: Closure, args: Sequence[Result]) -> Result:
        """A stack of generators stands in for Python's own, which networks would overflow."""
        stack: list[Steps] = [self._calls.enter(closure, args)]
        result: Result = None
        while stack:
            try:
                raised = isinstance(result, TVMError | Signal)
                expr, scope = stack[-1].throw(result) if raised else stack[-1].send(result)
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            except (TVMError, Signal) as error:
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
            self._remember(expr, (yield from self._evaluate(expr, scope)), scope)
        return scope[expr]

    def _remember(self, expr: Expr, result: Result, scope: Scope) -> None:
        if self.finds_only_types and expr in self.results:
            self.earlier_results[expr].append(self.results[expr])
        scope[expr] = self.results[expr] = result
        self.path.computed.update(tensors(result))

    def _evaluate(self, expr: Expr, scope: Scope) -> Steps:
        match expr:
            case Var():
                raise TVMError(f"the variable {expr.name_hint!r} is not a parameter of the function that uses it")
            case GlobalVar():
                if expr.name_hint not in self._globals:
                    raise TVMError(f"the module has no function {expr.name_hint!r}")
                return self._globals[expr.name_hint]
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
            case RefCreate():
                return self.new_cell((yield expr.value, scope))
            case RefRead():
                return (yield from self._access((yield expr.ref, scope), lambda cell: self.path.store[cell]))
            case RefWrite():
                ref, value = yield from _each(expr.children, scope)
                return (yield from self._access(ref, lambda cell: self._write(cell, value)))
            case Call():
                callee, *args = yield from _each(expr.children, scope)
                return (yield from self._invoke(callee, args, expr))
        return expr

    def _access(self, ref: Result, use: Callable[[Cell], Result]) -> Steps:
        if isinstance(ref, Choice):
            return (
                yield from self._branch(ref.condition, self._access(ref.then, use), self._access(ref.otherwise, use))
            )
        if not isinstance(ref, Cell):
            raise TVMError(f"expected a reference, not {self.type_of(ref)}")
        return use(ref)

    def _write(self, cell: Cell, value: Result) -> tuple[()]:
        held, given = self.type_of(self.path.store[cell]), self.type_of(value)
        if not alike(held, given, sizes_may_differ=not self.finds_only_types):
            raise TVMError(f"a reference to {held} can't be given {given}")
        self.path.store = self.path.store | {cell: value}
        return ()

    def _invoke(self, callee: Result, args: Sequence[Result], call: Call) -> Steps:
        if isinstance(callee, Closure):
            return (yield from self._calls.enter(callee, args))
        if isinstance(callee, Choice):
            then, otherwise = (self._invoke(each, args, call) for each in (callee.then, callee.otherwise))
            return (yield from self._branch(callee.condition, then, otherwise))
        if isinstance(callee, Abstract) and isinstance(callee.type, ty.FuncType):
            _require_count(callee.type.arg_types, args)
            for n, (arg, declared) in enumerate(zip(args, callee.type.arg_types, strict=True)):
                self.conformed(arg, declared, f"argument {n}")
            return self.inputs("result", callee.type.ret_type)
        if not isinstance(callee, Op):
            raise TVMError(f"can't call a value of type {self.type_of(callee)}")
        return self._operator(callee, args, call)

    def body(self, closure: Closure, args: Sequence[Result]) -> Steps:
        function, scope = closure.function, closure.scope.new_child()
        _require_count(function.params, args)
        for param, arg in zip(function.params, args, strict=True):
            self._bind(param, arg, scope)
        self._bodies.append(function.body)
        try:
            result = yield function.body, scope
        finally:
            self._bodies.pop()
        self.called.add(function)
        return self.conformed(result, function.ret_type, "the function's result")

    def _bind(self, var: Var, result: Result, scope: Scope) -> None:
        self._remember(var, self.conformed(result, var.type_annotation, repr(var.name_hint)), scope)

    def require_control_flow(self, feature: str) -> None:
        if self._purpose is Purpose.GRAPH_EXECUTOR:
            raise Unsupported(f"{feature} needs create_executor or relay.vm, since relay.build makes a list of calls")

    def _if(self, expr: If, scope: Scope) -> Steps:
        condition = settled((yield expr.cond, scope))
        if not isinstance(condition, Value) or condition.shape or not condition.dtype.is_bool:
            raise TVMError(f"the condition of an if must be a bool, not {self.type_of(condition)}")
        types_both = self.finds_only_types and not condition.is_constant
        if not types_both and (known := flow.known_scalar(condition)) is not None:
            return (yield expr.true_branch if known else expr.false_branch, scope)
        yield from _each(self._computed_before(self._bodies[-1]).get(expr, ()), scope)
        then, otherwise = (_one(each, scope.new_child()) for each in (expr.true_branch, expr.false_branch))
        return (yield from self._branch(condition, then, otherwise))

    def _branch(self, condition: Value, then: Steps, otherwise: Steps) -> Steps:
        a, first = yield from self._arm(then, condition)
        b, second = yield from self._arm(otherwise, ops.logical_not(condition))
        around = self.path
        if isinstance(a, Exception) or isinstance(b, Exception):
            fails, error, result, path = (condition, a, b, second)
            if not isinstance(a, Exception):
                fails, error, result, path = (ops.logical_not(condition), b, a, first)
            if isinstance(result, Exception):
                raise error
            around.store = path.store
            return result if isinstance(error, Diverges) else _unless(fails, error, result)
        cells = [cell for cell in around.store if first.store[cell] is not second.store[cell]]
        for x, y in [(a, b), *((first.store[cell], second.store[cell]) for cell in cells)]:
            self._require_alike(x, y)
        a, b = ((x, settled(tuple(map(path.store.get, cells)))) for x, path in ((a, first), (b, second)))
        firsts, seconds = list(tensors(a)), list(tensors(b))
        if self._purpose is Purpose.GRAPH_EXECUTOR:
            outputs: Sequence[Value] = [ops.where(condition, x, y) for x, y in zip(firsts, seconds, strict=True)]
        else:
            captured = used_from(around.computed, [*firsts, *seconds])
            outputs = flow.branch(condition, lambda: firsts, lambda: seconds, captured)
        if first.events or second.events:
            blocks = recursion.Block(first.events, firsts), recursion.Block(second.events, seconds)
            around.events.append(recursion.Fork(condition, *blocks, outputs, set(around.computed)))
        result, contents = _merged(condition, a, b, iter(outputs))
        around.store = first.store | second.store | dict(zip(cells, contents, strict=True))
        around.computed.update(outputs)
        return result

    def _arm(self, steps: Steps, condition: Value) -> Steps:
        """The result of a branch, or the error that taking it must raise, and the path through it."""
        around = self.path
        path = self.path = around.branched(condition)
        try:
            return settled((yield from steps)), path
        except Diverges as signal:
            return signal, path
        except TVMError as error:
            if self._purpose is not Purpose.EXECUTOR or self._calls.is_in_procedure or isinstance(error, Unsupported):
                raise
            return error, path
        finally:
            self.path = around

    def _require_alike(self, a: Result, b: Result) -> None:
        first, second = self.type_of(a), self.type_of(b)
        if not alike(first, second, sizes_may_differ=self._purpose is Purpose.EXECUTOR):
            raise TVMError(f"the branches of an if have different types: {first} and {second}")

    def _operator(self, op: Op, args: Sequence[Result], call: Call) -> Result:
        try:
            given = arguments_of(op, args, call, self.sizes, from_data=self._purpose is not Purpose.GRAPH_EXECUTOR)
            result = op.definition(**given)
            if self._purpose is Purpose.GRAPH_EXECUTOR and self.path.conditions and _checks_indices(result, args):
                result = op.definition(**{name: _if_taken(x, self.path.conditions) for name, x in given.items()})
        except (TVMError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            kind = type(error) if isinstance(error, TVMError) else TVMError
            operands = ", ".join(str(self.type_of(arg)) for arg in args)
            raise kind(f"{op.name}({operands}){place_of(call)}: {error}") from error
        result = tuple(result) if isinstance(result, list) else result
        self._operator_count += 1
        name_items(list(leaves(result)), layer_of(call) or f"{op.name}_{self._operator_count}", op.name)
        if op.name in ("on_device", "device_copy"):
            device = given.get("device", given.get("dst_device"))
            self.placement.update((name, device) for x in leaves(result) if x.node for name in x.node.origin)
        return result


def _checks_indices(result: Result, args: Sequence[Result]) -> bool:
    items = in_order(tensors(tuple(result) if isinstance(result, list) else result), set(tensors(tuple(args))))
    stages = (op for item in items if isinstance(item, Node) for op in operations(item.definition.outputs))
    calls = (node for op in stages if isinstance(op, ComputeOp) for node in nodes(*op.body))
    return any(isinstance(node, ir.expr.Call) and node.intrinsic is CHECKED_INDEX for node in calls)


def _if_taken(given: Any, conditions: Sequence[Value]) -> Any:
    """A list of calls runs both branches, so in the one that isn't taken, integers become an index that can't fail."""
    if isinstance(given, tuple):
        return tuple(_if_taken(each, conditions) for each in given)
    if not (isinstance(given, Value) and given.dtype.is_integer):
        return given
    return ops.where(functools.reduce(ops.bitwise_and, conditions), given, constant(0, given.dtype))


def _one(expr: Expr, scope: Scope) -> Steps:
    return (yield expr, scope)


def _each(exprs: Sequence[Expr], scope: Scope) -> Steps:
    results = []
    for expr in exprs:
        results.append((yield expr, scope))
    return tuple(results)


def _require_count(params: Sequence[object], args: Sequence[Result]) -> None:
    if len(args) != len(params):
        raise TVMError(f"a function of {len(params)} parameters is called with {len(args)} arguments")


def _merged(condition: Value, a: Result, b: Result, outputs: Iterator[Value]) -> Result:
    """The result of an if, given that of each branch, and the tensors of the statement that chooses."""
    if isinstance(a, tuple):
        return tuple(_merged(condition, x, y, outputs) for x, y in zip(a, b, strict=True))
    if isinstance(a, Value):
        return next(outputs)
    return a if a is b else Choice(condition, a, b)


def _unless(fails: Value, error: Exception, result: Result) -> Result:
    """The result of the one branch that can run."""
    if isinstance(result, tuple) and any(True for _ in tensors(result)):
        return tuple(_unless(fails, error, field) for field in result)
    if not isinstance(result, Value):
        raise error
    return effects.checked(result, ops.logical_not(fails), str(error))


def as_graph(args: Sequence[Result], result: Result) -> Graph:
    inputs = [value for value in leaves(tuple(args)) if not value.is_constant]
    return Graph(inputs, [(f"output_{n}", value) for n, value in enumerate(leaves(result))])
