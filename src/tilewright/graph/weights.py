"""Weights that arrive as inputs. They count as constants whose elements come late, and so get the same kernels.

A wrong guess of what is a weight costs time, never a wrong result: all that follows from one is redone when it changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright import ops
from tilewright.graph.nodes import Graph, Node, Value, graph_input, producers
from tilewright.graph.passes.matching import New
from tilewright.ir.shapes import is_static, same_shape


def defer_weights(graph: Graph) -> Graph:
    """The graph with a late constant for each input that is read, but never as the data that flows through it."""
    data = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op.kind is ops.Kind.HEAVY or not data.isdisjoint(node.outputs):
            data.update(_data_operands(node))
    # Kernels and passes count on a constant's shape being known.
    weights = [x for x in graph.inputs if graph.users[x] and x not in data and is_static(x.shape)]
    late = {x: graph_input(x.name, x.dtype, x.shape) for x in weights}
    for weight in late.values():
        weight.is_constant = weight.is_late = True

    def rule(node: Node, new: New) -> Sequence[Value] | None:
        if late.keys().isdisjoint(node.operands):
            return None
        return Node(node.op, [x and late.get(x, new(x)) for x in node.inputs], node.attrs).outputs

    changed = graph.rewrite(rule)
    outputs = list(zip(changed.output_names, changed.outputs, strict=True))
    return Graph([late.get(x, x) for x in graph.inputs], outputs, changed.requires)


def _data_operands(node: Node) -> Sequence[Value]:
    operands = node.operands
    if node.op.kind is ops.Kind.HEAVY:
        return operands[:1] if node.op.properties.takes_weights(node) else operands
    if node.op.kind is ops.Kind.ELEMENTWISE:
        return [x for x in operands if same_shape(x.shape, node.output.shape) and not x.is_constant] or operands
    return operands


def preparation(values: Sequence[Value]) -> tuple[Graph, Mapping[Value, Value]]:
    """The graph that computes late constants, and the weight that each of its inputs stands for."""
    twins: dict[Value, Value] = {}
    weights: dict[Value, Value] = {}
    for node in producers(values, lambda value: not value.is_late):
        for x in node.operands:
            if x.is_late and x not in twins:
                twins[x] = graph_input(x.name, x.dtype, x.shape)
                weights[twins[x]] = x
        twin = Node(node.op, [x and twins.get(x, x) for x in node.inputs], node.attrs)
        twins.update(zip(node.outputs, twin.outputs, strict=True))
    return Graph(list(weights), [("", twins[value]) for value in values]), weights
