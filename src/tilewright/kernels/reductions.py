"""How the loads of an operator's definition move through memory, by which its loops are ordered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.ir import Analyzer, Dim, Expr, Load, Var
from tilewright.ir.traverse import nodes
from tilewright.te.reduction import Reduce

FAR = 1 << 62
"""The step in memory of a variable that a load doesn't depend on."""


def memory_steps(reduction: Reduce, rows: dict[Var, Dim]) -> dict[Var, int]:
    """`load_steps` of what is reduced, for the rows and the reduction's own axes."""
    extents: dict[Var, Dim] = {axis: size for axis, (_, size) in zip(reduction.axes, reduction.ranges, strict=True)}
    return load_steps(reduction.sources, {**rows, **extents})


def load_steps(values: Sequence[Expr], extents: Mapping[Var, Dim]) -> dict[Var, int]:
    """How far the first load in `values` moves in memory for a step of each variable."""
    analyzer = Analyzer()
    for var, extent in extents.items():
        analyzer.bind(var, extent)
    load = next((node for node in nodes(*values) if isinstance(node, Load)), None)
    steps = dict.fromkeys(extents, FAR)
    for monomial, coefficient in analyzer.polynomial(load.index).terms.items() if load is not None else ():
        for var in steps:
            if any(atom is var for atom in monomial):
                steps[var] = min(steps[var], abs(coefficient) << 20 * (len(monomial) - 1))
    return steps
