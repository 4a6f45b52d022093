"""Runs a function on its own parameters, which leaves a typed dataflow graph of operators, tuples and ifs.

Lets, calls, closures and references are gone from it, and recursion is unrolled.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.graph.flow import known_scalar
from tvm.error import OpNotImplemented, TVMError
from tvm.relay._lower import Lowering, leaves
from tvm.relay._operator import Op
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

_DEEPEST_RECURSION = 10_000

Scope: TypeAlias = "ChainMap[Expr, Result]"
Result: TypeAlias = "Expr | tuple[Result, ...] | _Closure | _Choice | _Reference"
Steps: TypeAlias = "Generator[Steps, Any, Any]"
"""Yields the steps of each result that it needs, is sent that result, and returns its own."""


@dataclass(eq=False)
class _Closure:
    function: Function
    scope: Scope


@dataclass(eq=False)
class _Choice:
    """One of two functions."""

    condition: Expr
    then: Result
    otherwise: Result


class _Reference:
    pass


def inlined(function: Function, functions: Mapping[str, Function]) -> Function:
    return _Inliner(functions).run(function)


class _Inliner:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions, self._lowering = functions, Lowering({})
        self._lowered: dict[Expr, Any] = {}
        """The graph's values for each expression that has been made. They give its type, and tell if it is constant."""
        self._memory: dict[_Reference, Result] = {}
        self._entered: Counter[Function] = Counter()
        self._around_branch: set[Function] = set()
        """The functions in which an if with an unknown condition is open."""

    def run(self, function: Function) -> Function:
        params = [Var(param.name_hint, param.type_annotation, param.span) for param in function.params]
        self._lowered.update((param, self._lowering.parameter(param)) for param in params)
        stack, result = [self._call(_Closure(function, ChainMap()), params, None)], None
        while stack:  # in the place of Python's own, which networks would overflow
            try:
                stack.append(stack[-1].send(result))
                result = None
            except StopIteration as finished:
                stack.pop()
                result = finished.value
        body = self._as_expr(result)
        for expr, lowered in self._lowered.items():
            expr._checked_type_ = self._lowering.type_of(lowered)
        for param in params:
            list(leaves(self._lowered[param]))  # which refuses one that nothing has given a type
            param.type_annotation = param.checked_type
        return Function(params, body)

    def _made(self, build: Callable[[Sequence[Expr]], Expr], parts: Sequence[Result]) -> Expr:
        """`build(parts)`, once it has been lowered."""
        exprs = list(map(self._as_expr, parts))
        holes, made = [Var(f"part{n}") for n in range(len(exprs))], build(exprs)
        self._lowered[made] = self._lowering.apply(Function(holes, build(holes)), [self._lowered[x] for x in exprs])
        return made

    def _as_expr(self, result: Result | None) -> Expr:
        if isinstance(result, tuple):
            return self._made(Tuple, result)
        if not isinstance(result, Expr) or isinstance(result, Op):
            raise TVMError("a function or a reference can't be the result that is differentiated, nor an operand")
        return result

    def _field(self, whole: Result, index: int) -> Result:
        if isinstance(whole, tuple) and 0 <= index < len(whole):
            return whole[index]
        return self._made(lambda parts: TupleGetItem(parts[0], index), [whole])

    def _each(self, exprs: Sequence[Expr], scope: Scope) -> Steps:
        results = []
        for expr in exprs:
            results.append((yield self._remembered(expr, scope)))
        return tuple(results)

    def _remembered(self, expr: Expr, scope: Scope) -> Steps:
        if expr not in scope:
            scope[expr] = yield from self._evaluate(expr, scope)
        return scope[expr]

    def _evaluate(self, expr: Expr, scope: Scope) -> Steps:
        match expr:
            case Var():
                raise TVMError(f"the variable {expr.name_hint!r} is not a parameter of the function that uses it")
            case GlobalVar():
                if expr.name_hint not in self._functions:
                    raise TVMError(f"the gradient needs the function {expr.name_hint!r}; give its module as `mod`")
                return _Closure(self._functions[expr.name_hint], ChainMap())
            case Function():
                return _Closure(expr, scope)
            case Constant():
                return self._made(lambda _: Constant(expr.value, expr.span), [])
            case Let():
                scope[expr.var] = yield self._remembered(expr.value, scope)
                return (yield self._remembered(expr.body, scope))
            case If():
                condition = self._as_expr((yield self._remembered(expr.cond, scope)))
                branches = (self._remembered(each, scope) for each in (expr.true_branch, expr.false_branch))
                return (yield self._branch(condition, *branches))
        parts = yield self._each(expr.children, scope)
        match expr:
            case Tuple():
                return parts
            case TupleGetItem():
                return self._field(parts[0], expr.index)
            case Call():
                return (yield self._call(parts[0], parts[1:], expr))
            case RefCreate():
                self._memory[reference := _Reference()] = parts[0]
                return reference
            case RefRead() | RefWrite() if not isinstance(parts[0], _Reference):
                raise TVMError("a gradient needs to know which reference is read or written, whatever the inputs are")
            case RefRead():
                return self._memory[parts[0]]
            case RefWrite():
                self._memory[parts[0]] = parts[1]
                return ()
        return expr

    def _call(self, callee: Result, args: Sequence[Result], call: Call | None) -> Steps:
        if isinstance(callee, _Choice):
            branches = (self._call(each, args, call) for each in (callee.then, callee.otherwise))
            return (yield self._branch(callee.condition, *branches))
        if isinstance(callee, Op) and call is not None:
            return self._made(lambda parts: Call(callee, parts, call.attrs, span=call.span), args)
        if not isinstance(callee, _Closure) or len(args) != len(callee.function.params):
            raise TVMError(f"what is called is not a function of {len(args)} parameters")
        function = callee.function
        if function in self._around_branch or self._entered[function] == _DEEPEST_RECURSION:
            raise OpNotImplemented(
                f"a gradient unrolls recursion, so constants and shapes must end it within {_DEEPEST_RECURSION} calls"
            )
        self._entered[function] += 1
        scope = callee.scope.new_child(dict(zip(function.params, args, strict=True)))
        result = yield self._remembered(function.body, scope)
        self._entered[function] -= 1
        return result

    def _branch(self, condition: Expr, then: Steps, otherwise: Steps) -> Steps:
        tested = next(leaves(self._lowered[condition]), None)
        if tested is not None and tested.is_constant and (known := known_scalar(tested)) is not None:
            return (yield then if known else otherwise)
        before, around = self._memory, self._around_branch
        self._around_branch, self._memory = set(+self._entered), dict(before)
        a = yield then
        memory_a, self._memory = self._memory, dict(before)
        b = yield otherwise
        memory_b, self._around_branch = self._memory, around
        first, second = (a, *(memory_a[each] for each in before)), (b, *(memory_b[each] for each in before))
        result, *held = self._merged(condition, first, second)
        self._memory = memory_a | memory_b | dict(zip(before, held, strict=True))
        return result

    def _merged(self, condition: Expr, first: tuple[Result, ...], second: tuple[Result, ...]) -> list[Result]:
        """One if chooses all the tensors that differ."""

        def pairs(a: Result, b: Result) -> Iterator[tuple[Result, Result]]:
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                for pair in zip(a, b, strict=True):
                    yield from pairs(*pair)
            elif a is not b and _is_data(a):
                yield a, b

        def merge(a: Result, b: Result) -> Result:
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                return tuple(map(merge, a, b))
            if a is b:
                return a
            return next(chosen) if _is_data(a) else _Choice(condition, a, b)

        differing = list(pairs(first, second))
        sides = differing[0] if len(differing) == 1 else [tuple(pair[n] for pair in differing) for n in (0, 1)]
        choice = self._made(lambda parts: If(parts[0], parts[1], parts[2]), [condition, *sides])
        chosen = iter([choice] if len(differing) == 1 else [self._field(choice, n) for n in range(len(differing))])
        return list(map(merge, first, second))


def _is_data(result: Result) -> bool:
    return isinstance(result, Expr | tuple) and not isinstance(result, Op)
