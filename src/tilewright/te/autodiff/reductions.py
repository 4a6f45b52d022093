"""The adjoints of a reduction's terms, given those of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.dtype import INT64
from tilewright.ir import Expr, Var, all_of, as_index, cast, const, equal, intrinsics, select
from tilewright.ir.expr import Binary
from tilewright.ir.shapes import ravel
from tilewright.ir.traverse import substitute
from tilewright.te.autodiff.scalars import Adjoint, leaf_adjoints, merged, wide, wide_type
from tilewright.te.autodiff.stages import with_own_axes
from tilewright.te.reduction import Reduce, Reducer, operator_reducer

Store = Callable[[str, Expr], Expr]
"""Computes an expression once for each element of the result, under a name, and gives the read of it."""


def term_adjoints(
    reduction: Reduce, results: Sequence[Expr], cotangents: Sequence[Expr | None], store: Store, *, shares_ties: bool
) -> list[tuple[Expr, Adjoint]]:
    """Each source that has an adjoint, with that adjoint at one point of the reduction's axes."""
    op, g = _operator(reduction.reducer), cotangents[0]
    if op is None or g is None:
        return _of_any_reducer(reduction, cotangents)
    (term,), adjoint = reduction.sources, Adjoint(g).where(reduction.condition, lazy=True)

    def over_terms(name: str, combine: str, value: Expr) -> Expr:
        reducer = operator_reducer(combine, value.dtype)
        operands = (reduction.condition, value, *reduction.operands[2:])
        return store(name, Reduce.intern(value.dtype, operands, (reducer, 0, reduction.axes), is_data=True))

    if op == "mul":
        adjoint = adjoint.times(_product_of_others(wide(term), over_terms))
    elif op in ("max", "min"):
        wins = equal(term, results[0]) | intrinsics.isnan(term)
        if shares_ties:
            adjoint = adjoint.over(cast(over_terms("ties", "add", cast(wins, INT64)), g.dtype)).where(wins)
        else:
            offsets = [
                as_index(axis - begin) for axis, (begin, _) in zip(reduction.axes, reduction.ranges, strict=True)
            ]
            place = ravel(offsets, [extent for _, extent in reduction.ranges])
            first = over_terms("winner", "min", select(wins, place, const(INT64.highest, INT64)))
            adjoint = adjoint.where(equal(place, first))
    return [(term, adjoint)]


def _operator(reducer: Reducer) -> str | None:
    """The binary operator that a reducer amounts to, if it starts from that operator's identity."""
    combined = reducer.combined[0]
    is_binary = isinstance(combined, Binary) and set(combined.operands) == {*reducer.left, *reducer.right}
    if not is_binary or combined.detail not in ("add", "mul", "max", "min"):
        return None
    return combined.detail if reducer.identity == operator_reducer(combined.detail, combined.dtype).identity else None


def _product_of_others(term: Expr, over_terms: Callable[[str, str, Expr], Expr]) -> Expr:
    """With no division by zero. A lone zero among the others is kept as a factor, for the second derivative's sake."""
    is_zero = equal(term, 0)
    factor, zero, count = select(is_zero, const(1, term.dtype), term), select(is_zero, term, 0), cast(is_zero, INT64)
    other_zeros = over_terms("zeros", "add", count) - count
    lone_zero = over_terms("zero", "add", zero) - zero
    rest = over_terms("nonzero", "mul", factor) / factor
    return select(equal(other_zeros, 0), rest, select(equal(other_zeros, 1), rest * lone_zero, 0))


def _of_any_reducer(reduction: Reduce, cotangents: Sequence[Expr | None]) -> list[tuple[Expr, Adjoint]]:
    """Runs the reduction again for each term, on dual numbers, so it takes time that is quadratic in the length."""
    floats = [n for n, source in enumerate(reduction.sources) if source.dtype.is_float]
    reducer, again = _dual(reduction.reducer, floats), with_own_axes(reduction)
    assert isinstance(again, Reduce)
    here = all_of(*map(equal, again.axes, reduction.axes))
    found = []
    for varied in floats:
        tangents = [cast(here & (n == varied), wide_type(again.sources[n].dtype)) for n in floats]
        operands = (again.condition, *again.sources, *tangents, *again.operands[1 + len(again.sources) :])
        duals = Reduce.intern(again.sources[0].dtype, operands, (reducer, 0, again.axes), is_data=True)
        terms = [
            Adjoint(cast(g * duals.sibling(len(again.sources) + place), wide_type(again.sources[varied].dtype)))
            for place, n in enumerate(floats)
            if (g := cotangents[n]) is not None
        ]
        found.append((reduction.sources[varied], merged(terms).where(reduction.condition, lazy=True)))
    return found


def _dual(reducer: Reducer, floats: Sequence[int]) -> Reducer:
    """It combines the values as `reducer` does, and after them the tangents of those that are floats."""
    tangents = {
        side[n]: Var(f"d{side[n].name}", wide_type(side[n].dtype), is_data=True)
        for side in (reducer.left, reducer.right)
        for n in floats
    }
    seed = {n: Var("seed", wide_type(reducer.identity[n].dtype), is_data=True) for n in floats}
    zeros = [const(0, seed[n].dtype) for n in floats]
    combined = []
    for n, zero in zip(floats, zeros, strict=True):
        # An adjoint is linear in its seed, so with a tangent for the seed, it is that tangent's effect.
        adjoints = leaf_adjoints(reducer.combined[n], Adjoint(seed[n]), lambda leaf: leaf in tangents)
        effects = [substitute(adjoint.as_expr(), {seed[n]: tangents[var]}) for var, adjoint in adjoints.items()]  # type: ignore[index]
        combined.append(sum((cast(effect, zero.dtype) for effect in effects), zero))
    return replace(
        reducer,
        left=(*reducer.left, *(tangents[reducer.left[n]] for n in floats)),
        right=(*reducer.right, *(tangents[reducer.right[n]] for n in floats)),
        combined=(*reducer.combined, *combined),
        identity=(*reducer.identity, *zeros),
    )
