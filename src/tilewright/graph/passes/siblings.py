"""Merges dense layers that read the same input, such as attention's three, into one wider product."""

from __future__ import annotations

from tilewright import ops
from tilewright.graph.nodes import Graph, Node, Value, name_nodes
from tilewright.graph.passes.matching import New, either_order
from tilewright.ir.shapes import same_shape

_COLUMN_MULTIPLE = 8
"""So that each layer's part of a row stays aligned for the widest loads."""


def merge_siblings(graph: Graph) -> Graph:
    families: dict[Node, dict[Node, Node]] = {}
    for x, users in graph.users.items():
        layers = {last: user for user in users if (last := _last_of_layer(graph, user, x))}
        for biased in (False, True):
            family = {last: product for last, product in layers.items() if (last is not product) == biased}
            families.update(dict.fromkeys(family if len(family) > 1 else (), family))
    parts: dict[Node, Value] = {}

    def rule(node: Node, new: New) -> Value | None:
        if node in families and node not in parts:
            family = families[node]
            weights = [product.operands[1] for product in family.values()]
            merged = ops.matmul(new(family[node].operands[0]), ops.concatenate(*weights, axis=1))
            if node.op is ops.add:
                merged = ops.add(merged, ops.concatenate(*map(_bias, family), axis=0))
            name_nodes(
                [merged], list(dict.fromkeys(n for pair in family.items() for each in pair for n in each.origin))
            )
            parts.update(zip(family, ops.split(merged, -1, [w.shape[1] for w in weights]), strict=True))
        return parts.get(node)

    return graph.rewrite(rule)


def _bias(addition: Node) -> Value:
    return next(x for x in addition.operands if x.is_constant)


def _last_of_layer(graph: Graph, node: Node, x: Value) -> Node | None:
    """If `node` multiplies `x` by weights: the addition of its bias, or else itself.

    A layer that goes on with an activation is left alone, as that would no longer be in its epilogue.
    """
    if node.op is not ops.matmul or node.attrs or node.operands[0] is not x or not x.dtype.is_float:
        return None
    weights, last = node.operands[1], node
    if not weights.is_constant or weights.ndim != 2 or weights.shape[1] % _COLUMN_MULTIPLE:
        return None
    users = graph.users.get(node.output, [])
    if graph.use_count(node.output) == len(users) == 1 and users[0].op is ops.add:
        biases = (y for _, y in either_order(users[0]) if y.is_constant and y.dtype is x.dtype)
        last = users[0] if any(same_shape(y.shape, weights.shape[1:]) for y in biases) else node
    readers = graph.users.get(last.output, [])
    viewed = all(user.op.kind is not ops.Kind.ELEMENTWISE and user.op is not ops.concatenate for user in readers)
    return last if viewed and last.output not in graph.outputs else None
