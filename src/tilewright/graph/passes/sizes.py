"""Gives equal symbolic sizes one spelling, using what the Plan will check of them before it runs anything.

Exporters name a mask's length apart from the past and the tokens that it covers, and restate a convolution's result
with divisions that round the other way at zero. Patterns and fusion need to see that such sizes are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from tilewright import ops
from tilewright.dtype import INT64
from tilewright.errors import Error
from tilewright.graph.broadcasting import broadcast_size, is_broadcast_size, members_of
from tilewright.graph.constants import scalar_value
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.passes.matching import New
from tilewright.ir import Analyzer, Expr, Var, all_of, as_dim, as_index, equal, logical_not, prove, simplify, substitute
from tilewright.ir.expr import Binary
from tilewright.ir.shapes import Shape, is_one, same_shape, same_size, size_vars
from tilewright.ir.traverse import nodes, rewriter, substituter
from tilewright.te.tensor import Requirement

_MOST_STEPS = 4


def unify_sizes(graph: Graph) -> Graph:
    if not graph.requires:
        return graph
    try:
        return _unified(graph)
    except Error:  # No sizes will do, which the checks will say if this graph is ever run.
        return graph


def _unified(graph: Graph) -> Graph:
    settled, added = _settled_broadcasts(graph)
    settle = _settler(settled)
    conditions = [settle(each.condition) for each in graph.requires]
    definitions, analyzer = _definitions(conditions), Analyzer()
    positive = [var > 0 for var in size_vars(conditions) if var.is_size and _excludes_zero(conditions, var)]
    define = substituter(definitions)

    def unified(size: Expr) -> Any:
        simple = analyzer.simplify(define(settle(size)))
        return as_dim(simple) if size.dtype.is_integer else simple

    def resized(x: Value) -> Value:
        for axis, size in enumerate(_mapped(x.shape, unified)):
            x = x if same_size(size, x.shape[axis]) else ops.strided_view(x, axis=axis, start=0, size=size)
        return x

    def rule(node: Node, new: New) -> Value | Sequence[Value] | None:
        operands = [x and inputs.get(x, new(x)) for x in node.inputs]
        attrs = {name: _mapped(value, unified) for name, value in node.attrs.items()} if node.symbols else node.attrs
        if node.op is ops.stretch and operands[0] is not None:
            return _stretched_early(operands[0], attrs["shape"], node.operands[0], graph)
        if operands == list(node.inputs) and attrs == node.attrs:
            return None
        return Node(node.op, operands, attrs).outputs

    with analyzer.assuming(all_of(*positive)):
        inputs = {x: resized(x) for x in graph.inputs}
        result = graph.rewrite(rule)
    outputs = list(zip(result.output_names, result.outputs, strict=True))
    return Graph(result.inputs, outputs, [*result.requires, *added]) if added else result


def _settled_broadcasts(graph: Graph) -> tuple[dict[Expr, Expr], list[Requirement]]:
    """The broadcast sizes that later nodes need to be one of their members, and the conditions that they are.

    A mask could stretch the scores of attention, say, but then they wouldn't fit the values.
    """
    settled: dict[Expr, Expr] = {}
    added: list[Requirement] = []
    # What a reshape with a -1 requires is that sizes divide, which unequal ones may.
    strict = (node for node in graph.nodes if not (node.op is ops.reshape and -1 in node.attrs["shape"]))
    for each in {each.condition: each for node in strict for each in node.requires}.values():
        if not (isinstance(each.condition, Binary) and each.condition.op == "eq"):
            continue
        condition = _settler(settled)(each.condition)
        parts = sorted(nodes(condition), key=lambda part: part.order)
        broadcasts = [part for part in parts if is_broadcast_size(part)]
        if not broadcasts or prove(condition):
            continue
        # The simpler side of the equation may itself be a broadcast of some of the members.
        pairs = (
            (whole, part)
            for whole in broadcasts
            for part in parts
            if part is not whole and set(members_of(part)) <= set(members_of(whole))
        )
        for whole, part in pairs:
            if prove(_settler({whole: part})(condition)):
                settled = {old: _settler({whole: part})(new) for old, new in settled.items()} | {whole: part}
                added.append(Requirement(equal(whole, part), each.message))
                break
    return settled, added


def _settler(settled: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces those broadcast sizes, and respells any others whose members have become equal."""
    analyzer = Analyzer()

    def rule(part: Expr) -> Expr:
        if not is_broadcast_size(part):
            return part
        whole = as_index(broadcast_size([as_dim(analyzer.simplify(part))]))
        return settled.get(whole, whole)

    replace_all = rewriter(rule)
    return lambda size: analyzer.simplify(replace_all(size)) if settled else size


def _stretched_early(x: Value, shape: Shape, old: Value, graph: Graph, steps: int = _MOST_STEPS) -> Value:
    """Stretches the factors of a batch of products rather than its result, so that attention stays in one piece.

    `x` is what `old` has become.
    """
    if same_shape(x.shape, shape):
        return x
    node, before = x.node, old.node
    along_batch = x.ndim > 2 and same_shape(x.shape[-2:], shape[-2:])
    if node is None or before is None or node.op is not before.op or not (along_batch and steps):
        return ops.stretch(x, shape=shape)
    is_product = node.op is ops.matmul and all(each.ndim == x.ndim for each in node.operands)
    is_scaling = node.op in (ops.multiply, ops.divide) and any(scalar_value(y) is not None for y in node.operands)
    if graph.use_count(old) > 1 or not (is_product or is_scaling):
        return ops.stretch(x, shape=shape)

    def factor(each: Value, was: Value) -> Value:
        pairs = zip(each.shape[:-2], shape[x.ndim - each.ndim :], strict=False)
        wanted = (*(own if is_one(own) else size for own, size in pairs), *each.shape[-2:])
        return _stretched_early(each, wanted, was, graph, steps - 1)

    return node.op(*map(factor, node.operands, before.operands), **node.attrs)


def _definitions(conditions: Sequence[Expr]) -> dict[Var, Expr]:
    """The symbols that must equal a sum or a product of others, each in terms of those that remain."""
    found: dict[Var, Expr] = {}
    for condition in conditions:
        if not (isinstance(condition, Binary) and condition.op == "eq"):
            continue
        for var, size in _solutions(*(substitute(side, found) for side in (condition.a, condition.b))):
            if isinstance(var, Var) and var not in size.free_vars and prove(size >= 0):
                found = {**{other: substitute(old, {var: size}) for other, old in found.items()}, var: size}
                break
    return found


def _solutions(a: Expr, b: Expr) -> Iterator[Sequence[Expr]]:
    """Ways to write a == b, the newest side first. Each layer's cache may have a length of its own, plus the same."""
    sides = sorted((a, b), key=lambda side: side.order)
    yield from (sides[::-1], sides)
    for var in sorted(a.free_vars ^ b.free_vars, key=lambda var: var.order, reverse=True):
        other = simplify(var + b - a if var in a.free_vars else var + a - b) if var.dtype is a.dtype is INT64 else None
        if isinstance(other, Var):
            yield var, other


def _excludes_zero(conditions: Sequence[Expr], var: Var) -> bool:
    return any(var in each.free_vars and prove(logical_not(substitute(each, {var: 0}))) for each in conditions)


def _mapped(attribute: Any, change: Callable[[Expr], Any]) -> Any:
    if isinstance(attribute, tuple | list):
        return type(attribute)(_mapped(each, change) for each in attribute)
    if is_dataclass(attribute) and not isinstance(attribute, type):
        return replace(attribute, **{name: _mapped(each, change) for name, each in vars(attribute).items()})
    return change(attribute) if isinstance(attribute, Expr) else attribute
