"""The values that an index takes while some loops run and the others stand still."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from tilewright.dtype import INT64
from tilewright.ir import Analyzer, Dim, Expr, Var, as_dim, as_index, binary, maximum
from tilewright.ir.expr import Binary, Select
from tilewright.ir.polynomial import Polynomial


class Span(NamedTuple):
    """From `first` to `first + width`, both included. The width depends on no loop, so that it can size a buffer."""

    first: Expr
    width: Expr


class Spans:
    """`moving` gives the begin and extent of each variable that runs. `loops` holds all loop variables.

    A span may be too wide, never too narrow. None stands for one that is unknown.
    """

    def __init__(self, analyzer: Analyzer, moving: Mapping[Var, tuple[Dim, Dim]], loops: Set[Var]) -> None:
        self.analyzer, self.moving, self.loops = analyzer, moving, loops
        self._known: dict[Expr, Span | None] = {}

    def is_invariant(self, value: Expr) -> bool:
        return not value.is_data and value.free_vars.isdisjoint(self.loops) and value.free_vars.isdisjoint(self.moving)

    def of(self, index: Expr) -> Span | None:
        if index not in self._known:
            self._known[index] = self._sum(index)
        return self._known[index]

    def _sum(self, index: Expr) -> Span | None:
        first = width = as_index(0)
        for atoms, coefficient in self.analyzer.polynomial(as_index(index)).terms.items():
            term = self._term(atoms, coefficient)
            if term is None:
                return None
            first, width = first + term.first, width + term.width
        return Span(self.analyzer.simplify(first), self.analyzer.simplify(width))

    def hull(self, spans: Iterable[Span | None]) -> Span | None:
        total, *others = spans
        for span in others:
            if total is None or span is None:
                return None
            gap = self.analyzer.simplify(span.first - total.first)
            if not self.is_invariant(gap):
                return None
            back = maximum(-gap, 0)
            first, width = total.first - back, maximum(total.width, gap + span.width) + back
            total = Span(self.analyzer.simplify(first), self.analyzer.simplify(width))
        return total

    def _term(self, atoms: tuple[Expr, ...], coefficient: int) -> Span | None:
        whole = Polynomial({atoms: coefficient}).to_expr(INT64)
        if not whole.is_data and whole.free_vars.isdisjoint(self.moving):
            return Span(whole, as_index(0))
        varying = [atom for atom in atoms if not self.is_invariant(atom)]
        scale = Polynomial({tuple(filter(self.is_invariant, atoms)): abs(coefficient)}).to_expr(INT64)
        span = self._atom(varying[0]) if len(varying) == 1 and self.analyzer.prove(scale >= 0) else None
        if span is None:
            return self._constant(whole)
        return Span(span.first * scale if coefficient > 0 else -(span.first + span.width) * scale, span.width * scale)

    def _atom(self, atom: Expr) -> Span | None:
        if isinstance(atom, Var) and atom in self.moving:
            begin, extent = map(as_index, self.moving[atom])
            start = self.of(begin)
            if start is not None and self.is_invariant(extent):
                return Span(start.first, start.width + maximum(extent - 1, 0))
            return self.hull([start, self.of(begin + extent - 1)])
        if isinstance(atom, Select):
            return self.hull(map(self.of, atom.operands[1:]))
        if not isinstance(atom, Binary) or atom.op not in ("min", "max", "floordiv", "floormod"):
            return None
        a, b = self.of(atom.a), self.of(atom.b)
        if a is None or b is None:
            return None
        if atom.op in ("min", "max"):
            return Span(binary(atom.op, a.first, b.first), maximum(a.width, b.width))
        divisor = as_index(atom.b)
        if not (self.is_invariant(divisor) and self.analyzer.prove(divisor >= 0)):
            return None
        highest = self.analyzer.bounds(a.first % divisor)[1]
        steps = ((int(highest) if highest < 2**31 else divisor - 1) + a.width) // divisor
        if atom.op == "floordiv":
            return Span(a.first // divisor, steps)
        return Span(a.first % divisor, a.width) if self.analyzer.prove(steps <= 0) else Span(as_index(0), divisor - 1)

    def _constant(self, value: Expr) -> Span | None:
        low, high = self.analyzer.bounds(value)
        return None if high - low >= 2**31 else Span(*map(as_index, (low, high - low)))

    def upper_bound(self, value: Expr) -> Dim | None:
        """A bound on a value whose variables all move."""
        span = self.of(value)
        return None if span is None or not self.is_invariant(span.first) else as_dim(span.first + span.width)
