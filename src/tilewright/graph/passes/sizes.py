"""Gives equal symbolic sizes one spelling, using what the Plan will check of them before it runs anything.

Exporters name a mask's length apart from the past and the tokens that it covers, and restate a convolution's result
with divisions that round the other way at zero. Patterns and fusion need to see that such sizes are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.passes.matching import New
from tilewright.ir import Analyzer, Expr, Var, all_of, as_dim, logical_not, prove, substitute
from tilewright.ir.expr import Binary
from tilewright.ir.shapes import same_size, size_vars


def unify_sizes(graph: Graph) -> Graph:
    conditions = [requirement.condition for requirement in graph.requires]
    if not conditions:
        return graph
    definitions, analyzer = _definitions(conditions), Analyzer()
    positive = [var > 0 for var in size_vars(conditions) if var.is_size and _excludes_zero(conditions, var)]

    def unified(size: Expr) -> Any:
        simple = analyzer.simplify(substitute(size, definitions))
        return as_dim(simple) if size.dtype.is_integer else simple

    def resized(x: Value) -> Value:
        for axis, size in enumerate(_mapped(x.shape, unified)):
            x = x if same_size(size, x.shape[axis]) else ops.strided_view(x, axis=axis, start=0, size=size)
        return x

    def rule(node: Node, new: New) -> Sequence[Value] | None:
        operands = [x and inputs.get(x, new(x)) for x in node.inputs]
        attrs = {name: _mapped(value, unified) for name, value in node.attrs.items()} if node.symbols else node.attrs
        if operands == list(node.inputs) and attrs == node.attrs:
            return None
        return Node(node.op, operands, attrs).outputs

    try:
        with analyzer.assuming(all_of(*positive)):
            inputs = {x: resized(x) for x in graph.inputs}
            return graph.rewrite(rule)
    except Error:  # No sizes will do, which the checks will say if this graph is ever run.
        return graph


def _definitions(conditions: Sequence[Expr]) -> dict[Var, Expr]:
    """The symbols that must equal a sum or a product of others, each in terms of those that remain."""
    found: dict[Var, Expr] = {}
    for condition in conditions:
        if not (isinstance(condition, Binary) and condition.op == "eq"):
            continue
        sides = sorted((substitute(side, found) for side in (condition.a, condition.b)), key=lambda side: side.order)
        for var, size in (sides[::-1], sides):
            if isinstance(var, Var) and var not in size.free_vars and prove(size >= 0):
                found = {**{other: substitute(old, {var: size}) for other, old in found.items()}, var: size}
                break
    return found


def _excludes_zero(conditions: Sequence[Expr], var: Var) -> bool:
    return any(var in each.free_vars and prove(logical_not(substitute(each, {var: 0}))) for each in conditions)


def _mapped(attribute: Any, change: Callable[[Expr], Any]) -> Any:
    if isinstance(attribute, tuple | list):
        return type(attribute)(_mapped(each, change) for each in attribute)
    if is_dataclass(attribute) and not isinstance(attribute, type):
        return replace(attribute, **{name: _mapped(each, change) for name, each in vars(attribute).items()})
    return change(attribute) if isinstance(attribute, Expr) else attribute
