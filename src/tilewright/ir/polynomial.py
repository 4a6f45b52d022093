"""The normal form of integer expressions: a sum of products of atoms, with integer coefficients.

An atom is a variable, a floor division, a remainder, or any other expression that is not a sum or a product.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from tilewright.dtype import DType
from tilewright.ir.expr import Expr, cast, const

Monomial: TypeAlias = tuple[Expr, ...]


def _sorted(atoms: Monomial) -> Monomial:
    return atoms if len(atoms) < 2 else tuple(sorted(atoms, key=lambda atom: atom.order))


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, if it has them all."""
    for factor in factors:
        for position, atom in enumerate(monomial):
            if atom is factor:
                monomial = monomial[:position] + monomial[position + 1 :]
                break
        else:
            return None
    return monomial


class Polynomial:
    """Immutable. The constant is the coefficient of the empty monomial, and no coefficient is zero."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @staticmethod
    def of(value: int | Expr) -> Polynomial:
        """A constant, or a single atom."""
        if isinstance(value, int):
            return Polynomial({(): value} if value else {})
        return Polynomial({(value,): 1})

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        """The value, if there are no atoms."""
        return self.offset if len(self.terms) == (() in self.terms) else None

    @property
    def atom(self) -> Expr | None:
        """The atom, if the polynomial is nothing more."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> Iterator[Expr]:
        return (atom for monomial in self.terms for atom in monomial)

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return self._plus(other, 1)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self._plus(other, -1)

    def _plus(self, other: Polynomial | int, sign: int) -> Polynomial:
        added = (Polynomial.of(other) if isinstance(other, int) else other).terms
        if not added:
            return self
        terms = self.terms.copy()
        for monomial, coefficient in added.items():
            total = terms.get(monomial, 0) + sign * coefficient
            if total:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Polynomial(terms)

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        factor = other if isinstance(other, int) else other.constant
        if factor == 1:
            return self
        if factor is not None:
            return Polynomial({monomial: c * factor for monomial, c in self.terms.items()} if factor else {})
        assert isinstance(other, Polynomial)
        product = Polynomial({})
        for left, a in self.terms.items():
            product = product + Polynomial({_sorted(left + right): a * b for right, b in other.terms.items()})
        return product

    def partition(self, test: Callable[[Monomial, int], bool]) -> tuple[Polynomial, Polynomial]:
        """The terms that pass `test`, and the others."""
        passed: dict[Monomial, int] = {}
        failed: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            (passed if test(monomial, coefficient) else failed)[monomial] = coefficient
        return Polynomial(passed), Polynomial(failed)

    def divide(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """A quotient and a rest with `self == quotient * divisor + rest`, moving only what divides exactly."""
        if len(divisor.terms) == 1:
            return self._divide_by_term(*next(iter(divisor.terms.items())))
        leading = max(divisor.terms, key=lambda monomial: (len(monomial), [atom.order for atom in monomial]))
        quotient, _ = self._divide_by_term(leading, divisor.terms[leading])
        rest = self - quotient * divisor
        return (quotient, rest) if len(rest.terms) <= len(self.terms) else (Polynomial({}), self)

    def _divide_by_term(self, atoms: Monomial, scale: int) -> tuple[Polynomial, Polynomial]:
        quotient: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            factors = None if coefficient % scale else without(monomial, atoms)
            if factors is None:
                rest[monomial] = coefficient
            else:
                quotient[factors] = coefficient // scale
        return Polynomial(quotient), Polynomial(rest)

    def to_expr(self, dtype: DType) -> Expr:
        """The canonical expression: older variables first, the constant last."""
        total: Expr | None = None
        offset = self.offset
        for monomial in sorted(filter(None, self.terms), key=lambda atoms: [atom.order for atom in reversed(atoms)]):
            coefficient = self.terms[monomial]
            term = cast(monomial[0], dtype)
            for atom in monomial[1:]:
                term = term * cast(atom, dtype)
            if total is None and coefficient < 0:
                total, offset = const(offset, dtype), 0
            term = term if abs(coefficient) == 1 else term * const(abs(coefficient), dtype)
            total = term if total is None else total + term if coefficient > 0 else total - term
        if total is None:
            return const(offset, dtype)
        if offset == 0:
            return total
        return total + const(offset, dtype) if offset > 0 else total - const(-offset, dtype)
