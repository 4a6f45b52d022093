"""Inverts an index map: which points of a loop nest read a given element of a tensor?

Each step is an exact change of variables, and an equation that can't be solved stays as a condition. So the answer is
always right, and solving only leaves fewer points to try.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.dtype import INT64
from tilewright.ir import Analyzer, Dim, Expr, Var, all_of, as_dim, as_index, equal, if_then_else
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import Binary
from tilewright.ir.polynomial import Polynomial
from tilewright.ir.shapes import ceil_div, larger, ravel, same_size
from tilewright.ir.traverse import rewriter, substitute, substituter
from tilewright.te.autodiff.scalars import ALWAYS, Adjoint, and_then
from tilewright.te.reduction import reduce_axis, reduce_by
from tilewright.te.tensor import Axis

_LIKELY_SIZE = 256
"""What a symbolic size counts for, when costs are compared."""
_MOST_POINTS_TRIED = 1 << 20


def likely_count(sizes: Iterable[Dim]) -> int:
    """About how many points there are in a box."""

    def likely(size: Dim) -> int:
        if isinstance(size, int):
            return size
        return _LIKELY_SIZE if size.is_data else int(evaluate(size, dict.fromkeys(size.free_vars, _LIKELY_SIZE)))

    return math.prod(map(likely, sizes))


@dataclass(frozen=True)
class Nest:
    """The points of some loops, as those of a `box` from zero at which `condition` holds.

    `loose` are further loops, whose ranges vary with no known bound. `values` gives the original variables.
    """

    box: tuple[Axis, ...]
    loose: tuple[Axis, ...]
    condition: Expr
    values: dict[Var, Expr]

    @staticmethod
    def of(loops: Sequence[tuple[Axis, Expr, Expr]]) -> Nest:
        """From each loop's variable, begin and extent. A range may depend on the loops before it."""
        box: list[Axis] = []
        loose: list[Axis] = []
        values: dict[Var, Expr] = {}
        condition = ALWAYS
        for axis, *bounds in loops:
            begin, extent = (as_index(as_dim(substitute(bound, values))) for bound in bounds)
            varies = extent.is_data or not extent.free_vars.isdisjoint([*box, *loose])
            most = _greatest(extent, box) if varies else as_dim(extent)
            if most is None or begin.is_data:
                loose.append(reduce_axis(extent, axis.name, begin))
                values[axis] = loose[-1]
            elif same_size(most, 1) and not varies:
                values[axis] = begin
            else:
                box.append(reduce_axis(most, axis.name))
                values[axis] = begin + box[-1]
                condition &= box[-1] < extent if varies else ALWAYS
        return Nest(tuple(box), tuple(loose), condition, values)


def _greatest(extent: Expr, box: Sequence[Axis]) -> int | None:
    """By trying each point. Interval arithmetic is far too loose for a difference such as end(i) - start(i)."""
    used = [axis for axis in box if axis in extent.free_vars]
    sizes = [axis.extent for axis in used if isinstance(axis.extent, int)]
    if extent.is_data or len(sizes) < len(extent.free_vars) or math.prod(sizes) > _MOST_POINTS_TRIED:
        return None
    return int(np.max(evaluate(extent, dict(zip(used, np.ix_(*map(np.arange, sizes)), strict=True))), initial=0))


def preimage(nest: Nest, indices: Sequence[Expr], point: Sequence[Axis]) -> Preimage:
    """The points of `nest` at which `indices`, which are in the range of `point`, equal it."""
    by_axis = Preimage(nest, list(zip(indices, point, strict=True)), point)
    if by_axis.count <= 1 or not by_axis.has_divisions:
        return by_axis
    # The quotients and remainders of a reshape cancel in the row-major position.
    shape = [axis.extent for axis in point]
    by_position = Preimage(nest, [(ravel(indices, shape), ravel(point, shape))], point)
    return min(by_axis, by_position, key=lambda each: each.count)


class Preimage:
    """The points of `nest` at which each index equals its target. They are among those of `axes` and `loose`."""

    def __init__(self, nest: Nest, equations: Sequence[tuple[Expr, Expr]], point: Sequence[Axis]) -> None:
        self.axes, self.loose = list(nest.box), list(nest.loose)
        self._solved: dict[Var, Expr] = {}
        self._in_range = [nest.condition]
        """What the solutions must satisfy, in an order in which it is safe to evaluate."""
        self._in_loose_range: list[Expr] = []
        self._unsolved: list[Expr] = []
        self._analyzer = Analyzer()
        for axis in (*point, *nest.box):
            self._analyzer.bind(axis, axis.extent)
        self._equations: list[Expr] = []
        """Each must be zero."""
        self._quotients: dict[tuple[Expr, Expr], tuple[Expr, Expr]] = {}
        without_division = rewriter(self._name_division)
        for index, at in equations:
            simple = self._analyzer.simplify(index)
            self._equations.append((simple if simple.is_data else without_division(simple)) - at)
        while self._equations:
            self._equations = sorted(map(self._current, self._equations), key=lambda each: -len(self._unknowns(each)))
            self._solve(self._equations.pop())

    @property
    def count(self) -> int:
        """About how many points are left to try."""
        return likely_count(axis.extent for axis in (*self.axes, *self.loose))

    @property
    def has_divisions(self) -> bool:
        return bool(self._quotients)

    def total(self, adjoint: Adjoint) -> Expr:
        """The sum of an adjoint over the points."""
        put = substituter(self._solved)
        inner = ALWAYS
        for condition in (adjoint.guard if adjoint.lazy else ALWAYS, *self._unsolved):
            inner = and_then(inner, put(condition))
        value = put(adjoint.value if adjoint.lazy else adjoint.as_expr())
        ranges = put(all_of(*self._in_range))
        if not self.loose:
            for condition in self._in_loose_range:
                ranges = and_then(ranges, put(condition))
            if not inner.is_data:
                ranges, inner = ranges & inner, ALWAYS
        else:
            for condition in reversed(self._in_loose_range):
                inner = and_then(put(condition), inner)
        value = if_then_else(inner, value, 0)
        for axis in reversed(self.loose):
            value = put(reduce_by("add", value, axis))
        ranges, value = self._analyzer.simplify(ranges), self._analyzer.simplify(value)
        return reduce_by("add", value, self.axes, ranges) if self.axes else if_then_else(ranges, value, 0)

    def _unknowns(self, expr: Expr) -> list[Axis]:
        return [axis for axis in (*self.axes, *self.loose) if axis in expr.free_vars]

    def _current(self, expr: Expr) -> Expr:
        return substitute(expr, self._solved)

    def _new_axis(self, name: str, extent: Dim) -> Expr:
        if same_size(extent, 1):
            return as_index(0)
        self.axes.append(reduce_axis(extent, name))
        self._analyzer.bind(self.axes[-1], extent)
        return self.axes[-1]

    def _name_division(self, node: Expr) -> Expr:
        """x // d and x % d become new unknowns q and r, with the equation x = q * d + r."""
        if not (isinstance(node, Binary) and node.op in ("floordiv", "floormod") and node.dtype is INT64):
            return node
        x, d = node.a, node.b
        if (x, d) not in self._quotients:
            extremes = self._extremes(x)
            if extremes is None or not self._unknowns(x) or self._unknowns(d) or not self._analyzer.prove(d >= 0):
                return node
            first = as_dim(extremes[0] // d)
            exact, rest = self._analyzer.polynomial(extremes[1] + 1).divide(self._analyzer.polynomial(d))
            stop = ceil_div(extremes[1] + 1, d) if rest.terms else exact.to_expr(INT64)
            quotient = self._new_axis("quotient", larger(as_dim(stop - first), 0)) + first
            remainder = self._new_axis("remainder", as_dim(d))
            self._quotients[x, d] = quotient, remainder
            self._equations.append(x - quotient * d - remainder)
        return self._quotients[x, d][node.op == "floormod"]

    def _extremes(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """The least and the greatest value over the box, of an expression that is linear in its axes."""
        rest = self._analyzer.polynomial(expr)
        low = high = Polynomial.of(0)
        for axis in self._unknowns(expr):
            factor = self._coefficient(rest, axis)
            if factor is None or axis not in self.axes:
                return None
            rest, reach = (
                rest - factor * Polynomial.of(axis),
                factor * self._analyzer.polynomial(as_index(axis.extent) - 1),
            )
            if self._analyzer.prove(factor.to_expr(INT64) >= 0):
                high += reach
            elif self._analyzer.prove(factor.to_expr(INT64) <= 0):
                low += reach
            else:
                return None
        return (rest + low).to_expr(INT64), (rest + high).to_expr(INT64)

    def _coefficient(self, polynomial: Polynomial, axis: Axis) -> Polynomial | None:
        """None unless the axis appears only as a multiple of something that no unknown affects."""
        factor, rest = polynomial.divide(Polynomial.of(axis))
        is_linear = not self._unknowns(factor.to_expr(INT64)) and axis not in rest.to_expr(INT64).free_vars
        return factor if is_linear and factor.terms else None

    def _solve(self, equation: Expr) -> None:
        polynomial = self._analyzer.polynomial(equation)
        unknowns = self._unknowns(polynomial.to_expr(INT64))
        factors = {axis: factor for axis in unknowns if (factor := self._coefficient(polynomial, axis))}
        steps = {axis: factor.constant for axis, factor in factors.items() if factor.constant}
        loose = [axis for axis in unknowns if axis in self.loose]
        if loose:  # Its range may depend on the others, so they can't be put in terms of it.
            steps = {axis: step for axis, step in steps.items() if loose == [axis]}
        if equation.is_data or not steps:
            self._unsolved.append(equal(equation, 0))
        elif loose or len(factors) < len(unknowns) or not self._split_digits(polynomial, factors, steps):
            axis = max(steps, key=lambda axis: likely_count([axis.extent]))
            rest = (polynomial - Polynomial.of(axis) * steps[axis]) * (-1 if steps[axis] > 0 else 1)
            self._eliminate(axis, rest.to_expr(INT64), abs(steps[axis]))

    def _split_digits(self, equation: Polynomial, factors: dict[Axis, Polynomial], steps: dict[Axis, int]) -> bool:
        """If the equation is high * m + low = n, where 0 <= low < m, then low is n % m and high is n // m."""
        for axis, step in steps.items():
            sign = 1 if step > 0 else -1
            others, known = ((equation - Polynomial.of(axis) * step) * sign).partition(
                lambda atoms, _: not factors.keys().isdisjoint(atoms)
            )
            for radix in (factor * side for other, factor in factors.items() if other is not axis for side in (1, -1)):
                high, rest = others.divide(radix)
                m, n = radix.to_expr(INT64), (known * -1).to_expr(INT64)
                if not rest.terms and self._analyzer.prove((as_index(axis.extent) - 1) * abs(step) < m):
                    self._in_range.append(m > 0)  # or else the box is empty
                    self._eliminate(axis, n % m, abs(step))
                    self._equations.append(high.to_expr(INT64) - n // m)
                    return True
        return False

    def _eliminate(self, axis: Axis, multiple: Expr, step: int) -> None:
        """`axis * step` equals `multiple`."""
        value = self._analyzer.simplify(multiple // step)
        in_range = (value >= axis.begin) & (value < as_index(axis.begin) + axis.extent)
        self._in_range.append(equal(multiple % step, 0))
        (self._in_loose_range if axis in self.loose else self._in_range).append(in_range)
        self.axes, self.loose = ([each for each in axes if each is not axis] for axes in (self.axes, self.loose))
        self._solved = {var: substitute(old, {axis: value}) for var, old in self._solved.items()} | {axis: value}
