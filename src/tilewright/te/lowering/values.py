"""Reductions that stand inside an expression, as loops of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tilewright.ir import Builder, Expr, Var, as_index
from tilewright.ir.expr import Select
from tilewright.ir.traverse import map_operands, nodes, rewriter, substituter
from tilewright.te.inline import rename_axes
from tilewright.te.reduction import Reduce, Reducer


def has_reduction(*values: Expr) -> bool:
    return any(isinstance(node, Reduce) for node in nodes(*values))


def unshadowed(reduction: Reduce) -> Reduce:
    """The reduction, with none inside it that uses the same axes."""
    inside = (node for node in nodes(*reduction.operands) if isinstance(node, Reduce))
    if all(set(node.axes).isdisjoint(reduction.axes) for node in inside):
        return reduction
    renamed = map_operands(reduction, rewriter(rename_axes))
    assert isinstance(renamed, Reduce)
    return renamed


def materialize(b: Builder, values: Sequence[Expr]) -> list[Expr]:
    """Emits the loops that the values need, and gives expressions for them that hold no reduction."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Reduce):
                done.update((node.sibling(n), result) for n, result in enumerate(_reduce(b, unshadowed(node))))
            elif isinstance(node, Select) and node.lazy and has_reduction(*node.operands[1:]):
                done[node] = _choose(b, visit(node.operands[0]), *node.operands[1:])
            else:
                done[node] = map_operands(node, visit) if node.is_data else node
        return done[node]

    return list(map(visit, values))


def accumulate(b: Builder, reducer: Reducer, totals: Sequence[Expr], sources: Sequence[Expr], where: Expr) -> None:
    """Combines `sources` into the elements `totals`, if `where` holds."""
    with b.if_(*materialize(b, [where])):
        combined = reducer.combine(totals, materialize(b, sources))
        # Each new value may depend on all the old ones.
        for total, value in zip(totals, list(map(b.let, combined)) if len(totals) > 1 else combined, strict=True):
            b.store(total, value)


def _reduce(b: Builder, reduction: Reduce) -> list[Expr]:
    totals = [b.variable(reduction.reducer.name, start) for start in reduction.reducer.identity]
    point: dict[Var, Expr] = {}
    with contextlib.ExitStack() as loops:
        for axis, bounds in zip(reduction.axes, reduction.ranges, strict=True):
            begin, extent = materialize(b, list(map(substituter(point), bounds)))
            point[axis] = as_index(begin) + loops.enter_context(b.loop(extent, axis.name))
        where, *sources = map(substituter(point), (reduction.condition, *reduction.sources))
        accumulate(b, reduction.reducer, totals, sources, where)
    return totals


def _choose(b: Builder, condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    chosen = b.allocate("chosen", if_true.dtype)[()]
    with b.if_(condition):
        b.store(chosen, *materialize(b, [if_true]))
    with b.else_():
        b.store(chosen, *materialize(b, [if_false]))
    return chosen
