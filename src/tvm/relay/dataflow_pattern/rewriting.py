"""Chooses matches that can be taken out of a program, and replaces them, or makes functions of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm.error import TVMError
from tvm.ir import IRModule, structural_equal
from tvm.relay._normal_forms import may_act, order_dependent
from tvm.relay._operator import Op
from tvm.relay._rewriting import rebuilt, region, substituted, with_types
from tvm.relay.dataflow_pattern import patterns as p
from tvm.relay.dataflow_pattern.matching import Bindings, Matcher
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    Tuple,
    TupleGetItem,
    TupleWrapper,
    Var,
    post_order,
    require_expr,
)

_PARTITIONED = "PartitionedFromPattern"
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class _Match:
    number: int
    bindings: Bindings
    inputs: list[Expr]
    body: list[Expr]


def _matches(pattern: p.DFPattern, matcher: Matcher) -> dict[Expr, _Match]:
    """By their results. They don't overlap, and nothing else uses what lies within one. The last is taken first."""
    parts = p.parts_of(p.require_pattern(pattern))
    found: dict[Expr, _Match] = {}
    taken: set[Expr] = set()
    numbers = itertools.count()
    for root in reversed(matcher.order):
        if root in taken:
            continue
        if isinstance(root, Function) and _PARTITIONED in root.attrs:
            taken.update(part for part in post_order(root.body) if part.children)
        if (bindings := matcher.match(pattern, root)) is None:
            continue
        number = next(numbers)
        if root in (inputs := _inputs(parts, bindings)):
            continue  # as in TVM, a pattern that is only a wildcard or a variable selects nothing
        body = region(root, inputs)
        callees = {part for each in body if isinstance(each, Function) for part in post_order(each)}
        inner = [part for part in body if part.children and part not in callees and part is not root]
        within = set(body)
        others = (user for part in inner for user in matcher.users[part] if user not in within)
        if taken.isdisjoint(inner) and all(matcher.dominates(root, user) for user in others):
            found[root] = _Match(number, bindings, list(inputs), body)
            taken.update(body)
    return found


def _inputs(parts: Sequence[p.DFPattern], bindings: Bindings) -> dict[Expr, None]:
    """What the pattern's leaves matched, but for operators, functions, and constants that it asked for."""
    inner: set[Expr] = set()
    for part in parts:
        if isinstance(part, p.DominatorPattern):
            inner.update(bindings.get(part.parent, ()), bindings.get(part.path, ()))
        elif isinstance(part, p.FunctionPattern):
            inner.update(each for function in bindings.get(part, ()) for each in post_order(function))
        elif isinstance(part, p.LetPattern):
            inner.update(bindings.get(part.var, ()))
    leaves = (leaf for part in parts for expr in bindings.get(part, ()) for leaf in _leaves(part, expr))
    return {leaf: None for leaf in leaves if leaf not in inner and not isinstance(leaf, Op | Function | GlobalVar)}


def _leaves(part: p.DFPattern, expr: Expr) -> Iterator[Expr]:
    match part, expr:
        case p.CallPattern(args=None), Call():
            yield from expr.args
        case p.TuplePattern(fields=None), Tuple():
            yield from expr.fields
        case p.ConstantPattern() | p.ExprPattern(), Constant():
            pass
        case p.WildcardPattern(_target=None) | p.VarPattern() | p.ExprPattern(), _:
            yield expr


def _label(part: Expr) -> str:
    match part:
        case Call():
            return f"{part.op.name}_" if isinstance(part.op, Op) else "Call_"
        case TupleGetItem():
            return f"TupleGetItem{part.index}_"
        case Function():
            return "Function"
    return f"{type(part).__name__}_" if isinstance(part, Tuple | If | Let) else ""


def _can_be_called(match: _Match, effects: Container[Expr]) -> bool:
    """Its inputs would be computed first, in the pattern's order, and outside any `Let` or branch within it."""
    bound = {part.var for part in match.body if isinstance(part, Let)}
    if bound and any(not bound.isdisjoint(post_order(each)) for each in match.inputs):
        return False
    has_order = any(may_act(part) or isinstance(part, If) for part in match.body)
    return has_order + sum(each in effects for each in match.inputs) <= 1


def partition(
    pattern: p.DFPattern,
    expr: Expr,
    attrs: Mapping[str, object] | None = None,
    check: Callable[[Expr], bool] | None = None,
) -> Expr:
    """Makes each match for which `check` holds the call of a new function, which has these attributes."""
    return partition_among(pattern, require_expr(expr), attrs or {}, check, None)


def partition_among(
    pattern: p.DFPattern,
    expr: Expr,
    attrs: Mapping[str, object],
    check: Callable[[Expr], bool] | None,
    functions: Mapping[str, Function] | None,
) -> Expr:
    """For an expression that may call a module's functions."""
    matcher = Matcher(expr, functions)
    effects = order_dependent(expr, IRModule(functions))
    found = {root: match for root, match in _matches(pattern, matcher).items() if _can_be_called(match, effects)}
    new: dict[Expr, Expr] = {}
    for part in matcher.order:
        match = found.get(part)
        if match is None or isinstance(part, Op) or (check is not None and not check(part)):
            new[part] = rebuilt(part, [new[child] for child in part.children])
            continue
        params = [Var(f"FunctionVar_{match.number}_{n}") for n in range(len(match.inputs))]
        function = Function(params, substituted(part, dict(zip(match.inputs, params, strict=True))))
        function = function.with_attr({_PARTITIONED: "".join(map(_label, match.body)), **attrs})
        new[part] = Call(function, [new[each] for each in match.inputs])
    return new[expr]


class DFPatternCallback:
    """A subclass sets `self.pattern`, and has a `callback` that gives the replacement for a match.

    With `require_type`, matches have types. With `rewrite_once`, replacements are not searched for more matches.
    """

    pattern: p.DFPattern
    require_type = False
    rewrite_once = False

    def __init__(self, require_type: bool = False, rewrite_once: bool = False) -> None:
        self.require_type, self.rewrite_once = require_type, rewrite_once

    def rewrite(self, expr: Expr) -> Expr:
        return rewrite(self, expr)

    def callback(self, pre: Expr, post: Expr, node_map: Bindings) -> Expr:
        """`pre` is the match as it was found. `post` and `node_map` have what is before it rewritten already."""
        raise NotImplementedError(f"{type(self).__name__} needs a method callback(pre, post, node_map)")


def rewrite(
    callbacks: DFPatternCallback | Sequence[DFPatternCallback], expr: Expr, mod: IRModule | None = None
) -> Expr:
    """Applies the callbacks in turn, until they change nothing. `mod` has the functions that `expr` calls."""
    active = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in active:
        if not isinstance(callback, DFPatternCallback) or not hasattr(callback, "pattern"):
            raise TVMError(f"rewrite takes instances of DFPatternCallback that have a pattern, not {callback!r}")
    expr, functions = require_expr(expr), None if mod is None else mod.by_name
    for _ in range(_MOST_ROUNDS):
        start = expr
        for callback in list(active):
            before = with_types(expr, functions) if callback.require_type else expr
            expr = _rewritten(callback, before, functions)
            if callback.rewrite_once and not _is_same(before, expr):
                active.remove(callback)
        if _is_same(start, expr):
            return expr
    names = ", ".join(type(callback).__name__ for callback in active)
    raise TVMError(f"the program still changes after {_MOST_ROUNDS} rounds of {names}; is rewrite_once=True missing?")


def _is_same(a: Expr, b: Expr) -> bool:
    return a is b or structural_equal(a, b, map_free_vars=True)


def _rewritten(callback: DFPatternCallback, expr: Expr, functions: Mapping[str, Function] | None) -> Expr:
    matcher = Matcher(expr, functions)
    found = _matches(callback.pattern, matcher)
    new: dict[Expr, Expr] = {}
    for part in matcher.order:
        new[part] = rebuilt(part, [new[child] for child in part.children])
        if part in found:
            node_map = {pattern: [new[each] for each in exprs] for pattern, exprs in found[part].bindings.items()}
            result = callback.callback(part, new[part], node_map)
            if not isinstance(result, Expr | TupleWrapper):
                raise TVMError(f"{type(callback).__name__}.callback must return an expression, not {result!r}")
            new[part] = result.astuple() if isinstance(result, TupleWrapper) else result
    return new[expr]
