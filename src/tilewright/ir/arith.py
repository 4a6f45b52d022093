"""Integer arithmetic: simplifying, bounding and proving, over the normal form in `polynomial`.

Sums and products are rewritten freely, which is exact even if they wrap. Divisions and comparisons are rewritten only
when their operands can't have wrapped: when their bounds fit the type, or when they are index arithmetic with no known
bound. A divisor that can't be negative is taken to be positive.
"""

from __future__ import annotations

import contextlib
import copy
import math
import threading
from collections.abc import Hashable, Iterator
from typing import TypeAlias

from tilewright.dtype import INT32, INT64, DType
from tilewright.ir.expr import (
    Binary,
    Call,
    Cast,
    Const,
    Dim,
    Expr,
    ExprLike,
    Select,
    Var,
    as_expr,
    as_index,
    binary,
    const,
    logical_not,
    select,
)
from tilewright.ir.intrinsics import CHECKED_INDEX
from tilewright.ir.polynomial import Monomial, Polynomial, without
from tilewright.ir.traverse import map_operands

Interval: TypeAlias = tuple[float, float]
"""Inclusive bounds: Python integers, or an infinity where there is none."""

_PROOF_DEPTH = 5
_MOST_TERMS = 64
_HEADROOM = 16
_MOST_REMEMBERED = 8192


def _is_index(dtype: DType) -> bool:
    return dtype is INT64 or dtype is INT32


def _multiply(a: Interval, b: Interval) -> Interval:
    if a[0] > 0 and b[0] > 0:
        return a[0] * b[0], a[1] * b[1]
    products = [0 if x == 0 or y == 0 else x * y for x in a for y in b]
    return min(products), max(products)


def _floor_divide(a: float, b: float) -> float:
    if a in (math.inf, -math.inf):
        return a
    return (-1 if a < 0 else 0) if b == math.inf else a // b


class Analyzer:
    """Reasons about expressions, given the ranges of variables and the conditions that hold.

    What is known of inner variables says next to nothing of outer ones. So under a condition, an expression of older
    variables is left to the analyzer as it was outside, which has probably met it before.
    """

    def __init__(self) -> None:
        self._ranges: dict[Expr, tuple[Polynomial, Polynomial]] = {}
        self._facts: list[Polynomial] = []  # each is at least zero
        self._deriving = 0
        self._outside: Analyzer | None = None
        self._first_inner = 0  # of the variables that `_outside` knows less about, by `Expr.order`
        self._forget()

    def _forget(self) -> None:
        self._simplified: dict[Expr, Expr] = {}
        self._polynomials: dict[Expr, Polynomial] = {}
        self._intervals: dict[Expr, Interval] = {}
        self._products: dict[Monomial, Interval] = {}
        self._signs: dict[Hashable, bool] = {}
        self._multiples: dict[Expr, Polynomial] = {}  # x // d * d, by x % d

    def bind(self, var: Var, extent: ExprLike, begin: ExprLike = 0) -> None:
        """Records that `var` lies in [begin, begin + extent)."""
        if not _is_index(var.dtype):
            return
        if var in self._ranges or var in self._polynomials or var in self._intervals:
            self._forget()
        self._first_inner = min(self._first_inner, var.order[0])
        low = self.polynomial(as_index(begin))
        self._ranges[var] = (low, low + self.polynomial(as_index(extent)) - 1)

    @contextlib.contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        """A scope in which `condition` holds."""
        facts = list(self._facts_in(condition))
        if not facts:
            yield
            return
        outside = copy.copy(self)
        self._outside, self._ranges, self._facts = outside, dict(self._ranges), self._facts + facts
        self._first_inner = min(max((atom.order[0] for atom in fact.atoms()), default=0) for fact in facts)
        self._forget()
        try:
            yield
        finally:
            vars(self).update(vars(outside))

    def _facts_in(self, condition: Expr) -> Iterator[Polynomial]:
        # Memory may change under a fact about it.
        if not isinstance(condition, Binary):
            return
        if condition.op == "and":
            yield from self._facts_in(condition.a)
            yield from self._facts_in(condition.b)
        elif condition.op in ("lt", "le", "eq") and _is_index(condition.a.dtype) and not condition.is_data:
            a, b = self.polynomial(condition.a), self.polynomial(condition.b)
            if self._is_exact(a, condition.a.dtype) and self._is_exact(b, condition.a.dtype):
                yield b - a - (condition.op == "lt") * 1
                if condition.op == "eq":
                    yield a - b

    def prove(self, condition: ExprLike) -> bool:
        """True if the condition is certain; False if it is false or unknown."""
        result = self.simplify(as_expr(condition))
        return isinstance(result, Const) and bool(result.value)

    def bounds(self, expr: ExprLike) -> Interval:
        """Constant bounds of an integer expression."""
        value = as_expr(expr, INT64)
        if _is_index(value.dtype):
            polynomial = self.polynomial(value)
            if self._is_exact(polynomial, value.dtype):
                return self._interval(polynomial)
        return value.dtype.lowest, value.dtype.highest

    def simplify(self, expr: Expr) -> Expr:
        result = self._simplified.get(expr)
        if result is None:
            if _is_index(expr.dtype):
                result = self.polynomial(expr).to_expr(expr.dtype)
            elif isinstance(expr, Binary) and _is_index(expr.a.dtype):
                result = self._compare(expr)
            else:
                result = self._simplify_operands(expr)
            self._simplified[expr] = result
        return result

    def _simplify_operands(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Select) and expr.lazy):
            return map_operands(expr, self.simplify)
        condition = self.simplify(expr.operands[0])
        if isinstance(condition, Const):
            return self.simplify(expr.operands[1 if condition.value else 2])
        with self.assuming(condition):
            if_true = self.simplify(expr.operands[1])
        with self.assuming(logical_not(condition)):
            if_false = self.simplify(expr.operands[2])
        return select(condition, if_true, if_false, lazy=True)

    def _compare(self, expr: Binary) -> Expr:
        dtype = expr.a.dtype
        a, b = self.polynomial(expr.a), self.polynomial(expr.b)
        if self._is_exact(a, dtype) and self._is_exact(b, dtype):
            gap = b - a
            if expr.op in ("lt", "le"):
                gap = gap - (expr.op == "lt") * 1
                if self._nonnegative(gap):
                    return const(True)
                if self._nonnegative(gap * -1 - 1):
                    return const(False)
            elif not gap.terms:
                return const(expr.op == "eq")
            elif self._nonnegative(gap - 1) or self._nonnegative(gap * -1 - 1):
                return const(expr.op == "ne")
        return binary(expr.op, a.to_expr(dtype), b.to_expr(dtype))

    # The normal form

    def polynomial(self, expr: Expr) -> Polynomial:
        """The normal form of a scalar int32 or int64 expression."""
        result = self._polynomials.get(expr)
        if result is None:
            outside = self._outside_for(expr)
            result = self._polynomials[expr] = outside.polynomial(expr) if outside else self._normalise(expr)
        return result

    def _outside_for(self, expr: Expr) -> Analyzer | None:
        return self._outside if expr.order[0] < self._first_inner else None

    def _normalise(self, expr: Expr) -> Polynomial:
        if isinstance(expr, Const):
            return Polynomial.of(expr.value)
        if isinstance(expr, Var):
            low, high = self._atom_interval(expr)
            return Polynomial.of(int(low) if low == high else expr)
        if isinstance(expr, Cast) and _is_index(expr.value.dtype):
            inner = self.polynomial(expr.value)
            if self._is_exact(inner, expr.value.dtype) and self._is_exact(inner, expr.dtype):
                return inner
        if isinstance(expr, Binary):
            result = self._combine(expr.op, self.polynomial(expr.a), self.polynomial(expr.b), expr.dtype)
            if result is not None:
                return result
        simple = self._simplify_operands(expr)
        if isinstance(simple, Const) or (isinstance(expr, Select) and not isinstance(simple, Select)):
            return self.polynomial(simple)
        return Polynomial.of(simple)

    def _combine(self, op: str, a: Polynomial, b: Polynomial, dtype: DType) -> Polynomial | None:
        if op in ("add", "sub"):
            return self._recombine(a + b if op == "add" else a - b, dtype)
        if op == "mul":
            return a * b if len(a.terms) * len(b.terms) <= _MOST_TERMS else None
        if not (self._is_exact(a, dtype) and self._is_exact(b, dtype)):
            return None
        if op in ("min", "max"):
            if self._nonnegative(b - a):
                return a if op == "min" else b
            if self._nonnegative(a - b):
                return b if op == "min" else a
            # A common factor stays outside, where divisions can see it.
            factor = Polynomial.of(math.gcd(*a.terms.values(), *b.terms.values()))
            x, y = (side.divide(factor)[0].to_expr(dtype) for side in (a, b))
            return Polynomial.of(binary(op, x, y)) * factor
        floors = op in ("floordiv", "floormod") or (op in ("div", "mod") and self._nonnegative(a))
        if floors and b.terms and self._nonnegative(b):
            return self._divmod(a, b, dtype)[op.endswith("mod")]
        return None

    def _divmod(self, a: Polynomial, b: Polynomial, dtype: DType) -> tuple[Polynomial, Polynomial]:
        """The floor quotient and the remainder, for a positive `b`."""
        quotient, rest = a.divide(b)
        divisor = b.constant
        if divisor is not None:
            quotient, rest = quotient + rest.offset // divisor, rest - rest.offset // divisor * divisor
            if not self._is_exact(rest, dtype):
                return self._divmod_atoms(a, b, dtype)
            whole, part = self._divmod_by_constant(rest, divisor, dtype)
            return quotient + whole, part
        if not rest.terms or (self._nonnegative(rest) and self._nonnegative(b - rest - 1)):
            return quotient, rest
        if not self._is_exact(rest, dtype):
            return self._divmod_atoms(a, b, dtype)
        whole, part = self._divmod_by_common_factor(rest, b, dtype) or self._divmod_atoms(rest, b, dtype)
        return quotient + whole, part

    def _divmod_by_constant(self, a: Polynomial, divisor: int, dtype: DType) -> tuple[Polynomial, Polynomial]:
        low, high = (_floor_divide(bound, divisor) for bound in self._interval(a))
        if low == high:
            return Polynomial.of(int(low)), a - int(low) * divisor
        b = Polynomial.of(divisor)
        factored = self._divmod_by_common_factor(a, b, dtype)
        if factored is not None:
            return factored
        quotient, remainder = self._divmod_atoms(a, b, dtype)
        inner = (a - a.offset).atom
        if isinstance(inner, Binary) and isinstance(inner.b, Const) and inner.b.value > 0 and inner.dtype is dtype:
            x, first = self.polynomial(inner.a), inner.b.value
            if not self._is_exact(x, dtype):
                return quotient, remainder
            if inner.op == "floordiv" and first * divisor <= dtype.highest:
                if self._is_exact(shifted := x + a.offset * first, dtype):
                    return self._divmod(shifted, b * first, dtype)[0], remainder
            elif inner.op == "floormod" and first % divisor == 0 and not a.offset:
                whole, part = self._divmod(x, b, dtype)
                return self._divmod(whole, Polynomial.of(first // divisor), dtype)[1], part
        return quotient, remainder

    def _divmod_by_common_factor(
        self, a: Polynomial, b: Polynomial, dtype: DType
    ) -> tuple[Polynomial, Polynomial] | None:
        """If a = g * u + v with 0 <= v < g, and g divides b, then a // b is u // (b / g)."""
        content = math.gcd(*b.terms.values())
        factors = {math.gcd(coefficient, content) for monomial, coefficient in a.terms.items() if monomial}
        for factor in sorted(factors - {1}, reverse=True):
            g = Polynomial.of(factor)
            u, v = a.divide(g)
            u, v = u + v.offset // factor, v - v.offset // factor * factor
            low, high = self._interval(v)
            if low >= 0 and high < factor:
                whole, part = self._divmod(u, b.divide(g)[0], dtype)
                return whole, part * factor + v
        return None

    @staticmethod
    def _divmod_atoms(a: Polynomial, b: Polynomial, dtype: DType) -> tuple[Polynomial, Polynomial]:
        x, y = a.to_expr(dtype), b.to_expr(dtype)
        whole, part = (result.value if isinstance(result, Const) else result for result in (x // y, x % y))
        return Polynomial.of(whole), Polynomial.of(part)

    def _recombine(self, total: Polynomial, dtype: DType) -> Polynomial:
        """Rewrites x // d * d + x % d as x, wherever it stands in a sum."""
        for monomial, coefficient in total.terms.items():
            for atom in monomial:
                if not (isinstance(atom, Binary) and atom.op == "floormod"):
                    continue
                x, d = self.polynomial(atom.a), self.polynomial(atom.b)
                if not (d.terms and self._nonnegative(d) and self._is_exact(x, atom.dtype)):
                    continue
                scale = Polynomial({without(monomial, (atom,)) or (): coefficient})
                if atom not in self._multiples:
                    self._multiples[atom] = self._divmod(x, d, atom.dtype)[0] * d
                whole = self._multiples[atom] * scale
                if whole.constant is None and all(total.terms.get(m) == c for m, c in whole.terms.items() if m):
                    return self._recombine(total - whole + (x - Polynomial.of(atom)) * scale, dtype)
        return total

    # Bounds and proofs

    def _is_exact(self, polynomial: Polynomial, dtype: DType) -> bool:
        """Whether computing the polynomial in `dtype` can be taken not to wrap."""
        low, high = self._interval(polynomial)
        highest = dtype.highest
        if high <= highest and dtype.lowest <= low:
            return True
        # The unbounded atoms need room too, or a rewrite could overflow where the original doesn't.
        room = highest / _HEADROOM
        if room < abs(low) < math.inf or room < abs(high) < math.inf:
            return False
        for monomial, coefficient in polynomial.terms.items():
            for atom in monomial:
                if atom.is_data:
                    return False
            if abs(coefficient) > room:
                return False
        return True

    def _interval(self, polynomial: Polynomial) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, coefficient in polynomial.terms.items():
            least, most = self._products.get(monomial) or self._product_interval(monomial)
            if coefficient < 0:
                least, most = most, least
            low, high = low + coefficient * least, high + coefficient * most
        return low, high

    def _product_interval(self, monomial: Monomial) -> Interval:
        interval: Interval = (1, 1)
        for atom in monomial:
            interval = _multiply(interval, self._atom_interval(atom))
        if not self._deriving:  # else an atom may not have its final bounds
            self._products[monomial] = interval
        return interval

    def _atom_interval(self, atom: Expr) -> Interval:
        interval = self._intervals.get(atom)
        if interval is None and (outside := self._outside_for(atom)):
            interval = self._intervals[atom] = outside._atom_interval(atom)
        elif interval is None:
            # Deriving the bounds may consult a fact that holds the atom itself.
            self._intervals[atom] = (0 if isinstance(atom, Var) and atom.is_size else -math.inf, math.inf)
            self._deriving += 1
            low, high = self._derive_interval(atom)
            self._deriving -= 1
            if atom.is_data:
                low, high = max(low, atom.dtype.lowest), min(high, atom.dtype.highest)
            for fact in self._facts:
                coefficient = fact.terms.get((atom,))
                if coefficient is not None and len(fact.terms) == 1 + (fact.offset != 0):
                    if coefficient > 0:
                        low = max(low, -(fact.offset // coefficient))
                    else:
                        high = min(high, fact.offset // -coefficient)
            # The bounds cross only in code that never runs.
            interval = self._intervals[atom] = (low, max(low, high))
        return interval

    def _derive_interval(self, atom: Expr) -> Interval:
        if isinstance(atom, Var):
            if atom in self._ranges:
                first, last = self._ranges[atom]
                return self._interval(first)[0], self._interval(last)[1]
            return (0 if atom.is_size else -math.inf), math.inf
        if isinstance(atom, Cast) and not atom.value.dtype.is_float and atom.value.dtype.bits < atom.dtype.bits:
            return self.bounds(atom.value)
        if isinstance(atom, Select):
            a, b = self.bounds(atom.operands[1]), self.bounds(atom.operands[2])
            return min(a[0], b[0]), max(a[1], b[1])
        if isinstance(atom, Call) and atom.intrinsic is CHECKED_INDEX:
            return 0, max(0, self.bounds(atom.operands[1])[1] - 1)
        if isinstance(atom, Binary):
            a, b = self.bounds(atom.a), self.bounds(atom.b)
            if atom.op in ("min", "max"):
                choose = min if atom.op == "min" else max
                return choose(a[0], b[0]), choose(a[1], b[1])
            if atom.op == "floordiv" and b[0] >= 0:
                quotients = [_floor_divide(x, max(y, 1)) for x in a for y in b]
                return min(quotients), max(quotients)
            if atom.op == "floormod" and b[0] >= 0:
                return 0, min(max(b[1] - 1, 0), a[1] if a[0] >= 0 else math.inf)
        return -math.inf, math.inf

    def _nonnegative(self, polynomial: Polynomial, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self._interval(polynomial)
        if low >= 0:
            return True
        if high < 0 or depth == 0:
            return False
        key = (depth, *polynomial.terms.items())
        if key not in self._signs:
            self._signs[key] = self._follows_from_facts_or_bounds(polynomial, depth)
        return self._signs[key]

    def _follows_from_facts_or_bounds(self, polynomial: Polynomial, depth: int) -> bool:
        if any(self._interval(polynomial - fact)[0] >= 0 for fact in self._facts):
            return True
        # Replace the innermost atom that has a symbolic bound by that bound, in the direction that can only lose.
        for atom in sorted(set(polynomial.atoms()), key=lambda atom: atom.order, reverse=True):
            factor, rest = polynomial.divide(Polynomial.of(atom))
            smallest, largest = self._interval(factor)
            if smallest < 0 < largest:
                continue
            choices = self._symbolic_bounds(atom, lower=smallest >= 0)
            if choices:
                return any(
                    all(self._nonnegative(factor * bound + rest * scale, depth - 1) for bound in bounds)
                    for scale, bounds in choices
                )
        return False

    def _symbolic_bounds(self, atom: Expr, *, lower: bool) -> list[tuple[int, list[Polynomial]]]:
        """Alternatives (scale, bounds), each saying that `atom * scale` is bounded by one of `bounds`."""
        if atom in self._ranges:
            return [(1, [self._ranges[atom][0 if lower else 1]])]
        if not isinstance(atom, Binary):
            return []
        a, b = self.polynomial(atom.a), self.polynomial(atom.b)
        if not (self._is_exact(a, atom.dtype) and self._is_exact(b, atom.dtype)):
            return []
        if atom.op in ("min", "max"):
            return [(1, [a, b])] if lower == (atom.op == "min") else [(1, [a]), (1, [b])]
        if atom.op == "floormod" and self._interval(b)[0] >= 0:
            return [(1, [Polynomial.of(0) if lower else b - 1])]
        if atom.op == "floordiv" and b.constant is not None and b.constant > 0:
            return [(b.constant, [a - b + 1 if lower else a])]
        return []


_shared = threading.local()


def _analyzer_for(expr: Expr) -> Analyzer:
    """One that knows no facts. Each size of a graph is made of earlier ones, so what was found of those is kept."""
    if expr.is_data:
        return Analyzer()
    if not hasattr(_shared, "analyzer") or len(_shared.analyzer._polynomials) > _MOST_REMEMBERED:
        _shared.analyzer = Analyzer()
    return _shared.analyzer


def simplify(expr: Expr) -> Expr:
    return _analyzer_for(expr).simplify(expr)


def prove(condition: ExprLike) -> bool:
    return _analyzer_for(as_expr(condition)).prove(condition)


def as_dim(size: ExprLike) -> Dim:
    """A size in its canonical form, so that equal sizes are one object."""
    if isinstance(size, int):
        return int(size)
    value = as_expr(size, INT64)
    value = simplify(value if _is_index(value.dtype) else as_index(value))
    return value.value if isinstance(value, Const) else value
