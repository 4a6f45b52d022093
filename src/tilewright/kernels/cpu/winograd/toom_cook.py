"""The matrices of Winograd's minimal filtering, F(outputs, taps), derived from interpolation points."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import Expr
from tilewright.ir.intrinsics import multiply_add

# Beside 0 and infinity, each of these is a point with both signs. Reciprocal pairs keep the rounding error at the level
# of a direct convolution's.
_POINTS = {4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2.0))}


def supported(outputs: int, taps: int) -> bool:
    return outputs > 1 and taps > 1 and outputs + taps - 1 in _POINTS


@dataclass(frozen=True)
class Filtering:
    """outputs = interpolate(spread(inputs) * (filter_matrix @ taps)), for `size` inputs."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in _POINTS[self.size] for sign in (1, -1))]

    def _vanishing(self, but: int | None) -> np.ndarray:
        """The coefficients, lowest first, of the monic polynomial that is zero at every finite point but one."""
        roots = [point for n, point in enumerate(self._points) if n != but]
        return np.round(np.polynomial.polynomial.polyfromroots(roots), 14)

    @functools.cached_property
    def filter_matrix(self) -> np.ndarray:
        rows = [
            point ** np.arange(self.taps) / np.polynomial.polynomial.polyval(point, self._vanishing(n))
            for n, point in enumerate(self._points)
        ]
        return np.array([*rows, np.arange(self.taps) == self.taps - 1])

    def transform(self, taps: Sequence[Expr]) -> list[Expr]:
        return [_weighted(row, taps) for row in self.filter_matrix]

    def spread(self, inputs: Sequence[Expr]) -> list[Expr]:
        """Opposite points share their even and their odd terms."""
        results = [_weighted(self._vanishing(0), inputs)]
        for pair, point in enumerate(_POINTS[self.size]):
            coefficients = self._vanishing(1 + 2 * pair)
            even = _weighted(coefficients[::2], inputs[::2])
            odd = _weighted(np.round(coefficients[1::2] / point, 12), inputs[1::2])
            results += [_plus(even, point, odd), _plus(even, -point, odd)]
        return [*results, _weighted(self._vanishing(None), inputs)]

    def interpolate(self, products: Sequence[Expr]) -> list[Expr]:
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        results = []
        for power in range(self.outputs):
            terms = [plus - minus if power % 2 else plus + minus for plus, minus in pairs]
            ends = [products[0]] * (power == 0) + [products[-1]] * (power == self.outputs - 1)
            weights = [point**power for point in _POINTS[self.size]]
            results.append(_weighted([*weights, *[1.0] * len(ends)], [*terms, *ends]))
        return results


def _weighted(weights: Sequence[float] | np.ndarray, values: Sequence[Expr]) -> Expr:
    """A sum that starts from its last term, whose weight is usually one, so that each other takes one instruction."""
    terms = [(float(weight), value) for weight, value in zip(weights, values, strict=False) if weight]
    total = terms[-1][1] * terms[-1][0]
    for weight, value in reversed(terms[:-1]):
        total = _plus(total, weight, value)
    return total


def _plus(total: Expr, weight: float, value: Expr) -> Expr:
    if abs(weight) == 1:
        return total + value if weight == 1 else total - value
    return multiply_add(value, weight, total)
