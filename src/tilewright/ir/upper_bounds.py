"""Upper bounds of sizes: those that conditions imply for variables, and those that follow for expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    """The most that each size may be where all `conditions` hold, as far as their linear parts show."""
    clauses = _clauses(conditions)
    certain = [fact for clause in clauses if len(clause) == 1 for fact in clause[0]]
    bounds = _solve(certain)
    for clause in clauses:
        if len(clause) > 1 and all(clause):
            cases = [_solve(certain + facts) for facts in clause]
            for var in cases[0]:
                if all(var in case for case in cases):
                    most = max(case[var] for case in cases)
                    bounds[var] = min(most, bounds.get(var, most))
    return bounds


def limited_by(sizes: Collection[Var], conditions: Iterable[Expr]) -> list[Var]:
    """The variables that a condition lets grow with one of `sizes`, as it does `total` in total = past + new."""
    limited: list[Var] = []
    for fact in (fact for clause in _clauses(conditions) for facts in clause for fact in facts):
        factors = _factors(fact)
        smaller_side = [var for var, factor in factors.items() if factor < 0]
        if len(smaller_side) == 1 and any(factors.get(size, 0) > 0 for size in sizes):
            limited += smaller_side
    return list(dict.fromkeys(limited))


def _clauses(conditions: Iterable[Expr]) -> list[list[list[Polynomial]]]:
    """All clauses hold. In each, one of the alternatives does, which is a list of facts."""
    parts = (part for condition in conditions for part in _joined_by("and", condition))
    return [[list(_facts(alternative)) for alternative in _joined_by("or", part)] for part in parts]


def _joined_by(op: str, condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary) and condition.op == op:
        return _joined_by(op, condition.a) + _joined_by(op, condition.b)
    return [condition]


def _facts(condition: Expr) -> Iterator[Polynomial]:
    """Sums of multiples of sizes, each of which is at least zero."""
    for part in _joined_by("and", condition):
        if isinstance(part, Binary) and part.op in ("eq", "le", "lt") and part.a.dtype is INT64:
            analyzer = Analyzer()
            gap = analyzer.polynomial(part.b) - analyzer.polynomial(part.a)
            if len(_factors(gap)) == len(gap.terms.keys() - {()}):
                yield gap - 1 if part.op == "lt" else gap
                if part.op == "eq":
                    yield gap * -1


def _solve(facts: Sequence[Polynomial]) -> dict[Var, int]:
    """From each fact, and from the sum of each two, in which a variable may cancel."""
    sums = [(fact.offset, _factors(fact)) for fact in (*facts, *(a + b for a, b in itertools.combinations(facts, 2)))]
    bounds: dict[Var, int] = {}
    while True:
        known = len(bounds)
        for offset, factors in sums:
            gains = {var: factor for var, factor in factors.items() if factor > 0}
            if gains.keys() <= bounds.keys():
                room = offset + sum(factor * bounds[var] for var, factor in gains.items())
                for var in (var for var in factors if var not in gains):
                    most = max(room // -factors[var], 0)
                    bounds[var] = min(most, bounds.get(var, most))
        if len(bounds) == known:
            return bounds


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
