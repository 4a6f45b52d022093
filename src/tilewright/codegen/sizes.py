"""Integer expressions as the sizes that the runtime evaluates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.errors import Error
from tilewright.ir.expr import Binary, Cast, Const, Dim, Expr, Select, Var
from tilewright.ir.stmt import Function
from tilewright.ir.traverse import nodes
from tilewright.runtime.sizes import OPERATORS, Size

_LARGEST_TREE = 64
"""A size with more operators is written in parts. As a tree, one whose operands are shared could be exponential."""


def to_size(dim: Dim, symbols: Mapping[Var, str]) -> Size:
    if isinstance(dim, int):
        return int(dim)
    # Variables come first by force, since one from another process brings that one's order along.
    operands_first = sorted(nodes(dim), key=lambda node: (bool(node.operands), node.order))
    operators: dict[Expr, int] = {}
    for node in operands_first:
        operators[node] = bool(node.operands) + sum(operators[operand] for operand in node.operands)
    in_parts = operators[dim] > _LARGEST_TREE
    sizes: dict[Expr, Size] = {}
    parts: list[Size] = []
    for node in operands_first:
        size = _spelled(node, [sizes[operand] for operand in node.operands], symbols)
        if size is None:
            raise Error(f"the size {dim} can't be computed from the shapes of the inputs")
        if in_parts and node.operands:
            parts.append(size)
            size = ("part", len(parts) - 1)
        sizes[node] = size
    return ("let", *parts) if in_parts else sizes[dim]


def _spelled(node: Expr, operands: Sequence[Size], symbols: Mapping[Var, str]) -> Size | None:
    if any(operand.dtype.is_float for operand in node.operands):
        return None
    if isinstance(node, Const):
        return int(node)
    if isinstance(node, Var):
        return symbols.get(node)
    if isinstance(node, Cast):
        return ("ne", operands[0], 0) if node.dtype.is_bool else operands[0]
    op = "select" if isinstance(node, Select) else node.op if isinstance(node, Binary) else None
    return (op, *operands) if op in OPERATORS else None


def kernel_size(dim: Dim, function: Function) -> Size:
    """A size in terms of the kernel's arguments, as `Kernel` holds it."""
    return to_size(dim, {param: str(n) for n, param in enumerate(function.params) if isinstance(param, Var)})
