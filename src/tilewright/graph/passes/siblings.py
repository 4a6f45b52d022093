"""Merges dense layers that read the same input, such as attention's three, into one wider product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from tilewright import ops
from tilewright.graph.nodes import Graph, Node, Value, name_nodes
from tilewright.graph.passes.matching import New, either_order
from tilewright.ir.shapes import same_shape

_COLUMN_MULTIPLE = 8
"""So that each layer's part of a row stays aligned for the widest loads."""


@dataclass(frozen=True)
class _Layer:
    """A product by weights, and the nodes that add its bias and narrow its result, if it has them."""

    product: Node
    bias: Value | None
    last: Node

    @property
    def form(self) -> tuple[object, ...]:
        return self.product.output.dtype, self.bias is None, self.last.output.dtype


def merge_siblings(graph: Graph) -> Graph:
    families: dict[Node, list[_Layer]] = {}
    for x, users in graph.users.items():
        by_form: defaultdict[tuple[object, ...], list[_Layer]] = defaultdict(list)
        for layer in filter(None, (_layer(graph, user, x) for user in users)):
            by_form[layer.form].append(layer)
        families.update((layer.last, family) for family in by_form.values() if len(family) > 1 for layer in family)
    parts: dict[Node, Value] = {}

    def rule(node: Node, new: New) -> Value | None:
        if node in families and node not in parts:
            family = families[node]
            weights, first = [layer.product.operands[1] for layer in family], family[0].product
            merged = ops.matmul(new(first.operands[0]), ops.concatenate(*weights, axis=1), **first.attrs)
            if family[0].bias is not None:
                merged = ops.add(merged, ops.concatenate(*(layer.bias for layer in family), axis=0))
            if node.op is ops.cast:
                merged = ops.cast(merged, **node.attrs)
            origins = (name for layer in family for each in (layer.last, layer.product) for name in each.origin)
            name_nodes([merged], list(dict.fromkeys(origins)))
            columns = ops.split(merged, -1, [w.shape[1] for w in weights])
            parts.update(zip((layer.last for layer in family), columns, strict=True))
        return parts.get(node)

    return graph.rewrite(rule)


def _layer(graph: Graph, node: Node, x: Value) -> _Layer | None:
    """A layer that goes on with an activation is left alone, as that would no longer be in its epilogue."""
    if node.op is not ops.matmul or node.operands[0] is not x or not x.dtype.is_float:
        return None
    weights, last, bias = node.operands[1], node, None
    if not weights.is_constant or weights.dtype is not x.dtype:
        return None
    if weights.ndim != 2 or weights.shape[1] % _COLUMN_MULTIPLE:
        return None
    if addition := _only_user(graph, last, ops.add):
        vectors = (y for _, y in either_order(addition) if y.is_constant and y.dtype is node.output.dtype)
        bias = next((y for y in vectors if same_shape(y.shape, weights.shape[1:])), None)
        last = last if bias is None else addition
    last = _only_user(graph, last, ops.cast) or last
    readers = graph.users.get(last.output, [])
    viewed = all(user.op.kind is not ops.Kind.ELEMENTWISE and user.op is not ops.concatenate for user in readers)
    return _Layer(node, bias, last) if viewed and last.output not in graph.outputs else None


def _only_user(graph: Graph, node: Node, op: ops.Operator) -> Node | None:
    users = graph.users.get(node.output, [])
    return users[0] if graph.use_count(node.output) == len(users) == 1 and users[0].op is op else None
