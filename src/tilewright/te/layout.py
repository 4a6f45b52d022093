"""A tensor's storage in another order: its axes are cut into digits, which are then regrouped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir import Const, Dim, Expr, ExprLike, Var, as_dim, as_index
from tilewright.ir.expr import Binary
from tilewright.ir.shapes import ceil_div, is_one, product, ravel, same_size


@dataclass(frozen=True)
class Digit:
    """`index // step % count` of an axis. With no count, it is the highest."""

    axis: int
    step: int
    count: int | None

    def extent(self, shape: Sequence[Dim]) -> Dim:
        return ceil_div(shape[self.axis], self.step) if self.count is None else self.count

    def of(self, indices: Sequence[Expr]) -> Expr:
        high = indices[self.axis] // self.step
        return high if self.count is None else high % self.count


@dataclass(frozen=True)
class Layout:
    """For each new axis, its digits from the highest to the lowest."""

    axes: tuple[tuple[Digit, ...], ...]

    def shape(self, before: Sequence[Dim]) -> list[Dim]:
        return [product(digit.extent(before) for digit in digits) for digits in self.axes]

    def indices(self, indices: Sequence[Expr], before: Sequence[Dim]) -> list[Expr]:
        return [ravel([d.of(indices) for d in digits], [d.extent(before) for d in digits]) for digits in self.axes]

    def digits_of(self, axis: int) -> list[Digit]:
        """From the lowest."""
        own = [digit for digits in self.axes for digit in digits if digit.axis == axis]
        return sorted(own, key=lambda digit: (digit.step, digit.count is None))


def laid_out(layouts: Sequence[Layout], shape: Sequence[Dim]) -> list[Dim]:
    for layout in layouts:
        shape = layout.shape(shape)
    return list(shape)


def relocated(layouts: Sequence[Layout], indices: Sequence[Expr], shape: Sequence[Dim]) -> list[Expr]:
    for layout in layouts:
        indices, shape = layout.indices(indices, shape), layout.shape(shape)
    return list(indices)


def find_layout(mapping: Callable[..., Sequence[ExprLike]], shape: Sequence[Dim]) -> Layout:
    """From a function that gives an element's new indices."""
    variables = [Var(f"i{n}", is_size=True) for n in range(len(shape))]
    results = [as_index(result) for result in mapping(*variables)]
    refusal = Error(
        f"the layout [{', '.join(map(str, results))}] must use each part of each index once. "
        "Cut indices with // and % by constants, and join the parts as in i * columns + j"
    )

    def digits(expr: Expr) -> list[Digit]:
        """From the lowest."""
        if isinstance(expr, Var) and expr in set(variables):
            return [Digit(next(n for n, var in enumerate(variables) if var is expr), 1, None)]
        if not isinstance(expr, Binary):
            raise refusal
        if expr.op in ("floordiv", "div", "floormod", "mod") and isinstance(expr.b, Const) and expr.b.value > 0:
            low, high = cut(digits(expr.a), int(expr.b.value))
            return high if expr.op.endswith("div") else low
        terms = [(weight, digits(part)) for weight, part in _terms(expr, set(variables)) if part is not expr]
        found: list[Digit] = []
        while terms:
            below = product(digit.extent(shape) for digit in found)
            fitting = [term for term in terms if same_size(term[0], below)]
            if not fitting:
                raise refusal
            term = min(fitting, key=lambda term: not all(is_one(digit.extent(shape)) for digit in term[1]))
            terms = [each for each in terms if each is not term]
            found += term[1]
        if not found:
            raise refusal
        return found

    def cut(whole: list[Digit], divisor: int) -> tuple[list[Digit], list[Digit]]:
        for n, digit in enumerate(whole):
            extent, is_last = digit.extent(shape), n == len(whole) - 1
            divides = isinstance(extent, int) and extent % divisor == 0
            if divides or (digit.count is None and is_last):
                rest = None if digit.count is None else digit.count // divisor
                high = replace(digit, step=digit.step * divisor, count=rest)
                return [*whole[:n], replace(digit, count=divisor)], [high, *whole[n + 1 :]]
            if not isinstance(extent, int) or extent == 0 or divisor % extent:
                break
            divisor //= extent
        raise refusal

    layout = Layout(tuple(tuple(reversed(digits(result))) for result in results))
    for axis, size in enumerate(shape):
        own, step = layout.digits_of(axis), 1
        for digit in own:
            if digit.step != step or (digit.count is None) != (digit is own[-1]):
                raise refusal
            step *= digit.count or 1
        if not own and not is_one(size):
            raise refusal
    return layout


def _terms(expr: Expr, variables: set[Var], weight: Dim = 1) -> list[tuple[Dim, Expr]]:
    """A sum as its parts, each with the size that it is multiplied by."""
    if isinstance(expr, Binary) and expr.op == "add":
        return _terms(expr.a, variables, weight) + _terms(expr.b, variables, weight)
    if isinstance(expr, Binary) and expr.op == "mul":
        for part, factor in ((expr.a, expr.b), (expr.b, expr.a)):
            if factor.free_vars.isdisjoint(variables):
                return _terms(part, variables, as_dim(factor * weight))
    return [(weight, expr)]
