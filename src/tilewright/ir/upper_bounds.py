"""Upper bounds of sizes: those that conditions imply for variables, and those that follow for expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from tilewright.dtype import INT64
from tilewright.ir.arith import Analyzer, as_dim, prove
from tilewright.ir.expr import Binary, Cast, Dim, Expr, Select, Var, as_index
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.shapes import larger, smaller

_Range: TypeAlias = "tuple[Dim, Dim]"
"""The least and the most that a value may be."""


class _NoRule(Exception):
    pass


def implied_bounds(conditions: Iterable[Expr]) -> dict[Var, int]:
    """The most that each size may be where all `conditions` hold, as far as the linear ones show, two at a time."""
    facts = [fact for condition in conditions for fact in _linear_facts(condition)]
    facts += [a + b for a, b in itertools.combinations(facts, 2)]
    bounds: dict[Var, int] = {}
    while True:
        known = len(bounds)
        for fact in facts:
            factors = _factors(fact)
            gains = {var: factor for var, factor in factors.items() if factor > 0}
            if gains.keys() <= bounds.keys():
                room = fact.offset + sum(factor * bounds[var] for var, factor in gains.items())
                for var in (var for var in factors if var not in gains):
                    most = max(room // -factors[var], 0)
                    bounds[var] = min(most, bounds.get(var, most))
        if len(bounds) == known:
            return bounds


def sums_of(sizes: Iterable[Var], conditions: Iterable[Expr]) -> list[Var]:
    """The variables that some condition equates to a sum with one of `sizes` in it, as in total = past + new."""
    sizes, sums = set(sizes), []
    for condition in conditions:
        for fact in _linear_facts(condition, only_equations=True):
            left = [var for var, factor in _factors(fact).items() if factor > 0]
            if len(left) == 1 and not sizes.isdisjoint(_factors(fact).keys() - left):
                sums += left
    return sums


def _linear_facts(condition: Expr, only_equations: bool = False) -> Iterator[Polynomial]:
    """Sums of multiples of sizes, each of which is at least zero."""
    if not isinstance(condition, Binary):
        return
    if condition.op == "and":
        for part in condition.operands:
            yield from _linear_facts(part, only_equations)
    elif condition.op in (["eq"] if only_equations else ["eq", "le", "lt"]) and condition.a.dtype is INT64:
        gap = Analyzer().polynomial(condition.b - condition.a)
        if len(_factors(gap)) == len(gap.terms.keys() - {()}):
            yield gap - 1 if condition.op == "lt" else gap
            if condition.op == "eq":
                yield gap * -1


def _factors(fact: Polynomial) -> dict[Var, int]:
    """Of the terms that are a multiple of one size."""
    single = {atoms[0]: factor for atoms, factor in fact.terms.items() if len(atoms) == 1}
    return {atom: factor for atom, factor in single.items() if isinstance(atom, Var) and atom.is_size}


def upper_bound(size: Dim, bounds: Mapping[Var, int]) -> Dim | None:
    """At least `size`, wherever each variable of `bounds` lies between zero and its bound. None if none is found.

    A size needn't grow with its variables, so putting the bounds in their places would not do.
    """

    @functools.cache
    def find(node: Expr) -> _Range:
        if node.free_vars.isdisjoint(bounds):
            return as_dim(node), as_dim(node)
        if isinstance(node, Var):
            return 0, bounds[node]
        if node.dtype.is_bool:
            return 0, 1
        if isinstance(node, Cast) and node.value.dtype.is_bool:
            return 0, 1
        if isinstance(node, Select):
            (a, b), (c, d) = map(find, node.operands[1:])
            return smaller(a, c), larger(b, d)
        if isinstance(node, Binary):
            low, high = _combine(node.op, find(node.a), find(node.b))
            return as_dim(low), as_dim(high)
        raise _NoRule

    try:
        return find(as_index(as_dim(size)))[1]
    except _NoRule:
        return None


def _combine(op: str, a: _Range, b: _Range) -> _Range:
    if op == "add":
        return a[0] + b[0], a[1] + b[1]
    if op == "sub":
        return a[0] - b[1], a[1] - b[0]
    if op in ("min", "max"):
        choose = smaller if op == "min" else larger
        return choose(a[0], b[0]), choose(a[1], b[1])
    if op == "mul":
        corners = [as_dim(x * y) for x in a for y in b]
        if prove(a[0] >= 0) and prove(b[0] >= 0):
            return corners[0], corners[-1]
        return functools.reduce(smaller, corners), functools.reduce(larger, corners)
    if op == "floordiv" and prove(b[0] >= 0):
        corners = [as_dim(x // larger(y, 1)) for x in a for y in b]
        corners += [] if prove(b[0] > 0) else [0]  # what a division by zero gives
        return functools.reduce(smaller, corners), functools.reduce(larger, corners)
    if op == "floormod" and prove(b[0] >= 0):
        return 0, larger(as_dim(b[1] - 1), 0)
    raise _NoRule
