"""Which of an ONNX graph's nodes are needed, and in what order."""

from __future__ import annotations

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.functions import subgraphs


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


def outer_names(node: onnx.NodeProto) -> list[str]:
    """The values that a node's subgraphs take from around it."""
    names: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {
            *(x.name for x in (*graph.input, *graph.initializer)),
            *(y for inner in graph.node for y in inner.output),
        }
        used = [
            *(x for inner in graph.node for x in (*inner.input, *outer_names(inner))),
            *(y.name for y in graph.output),
        ]
        names.update(dict.fromkeys(name for name in used if name and name not in own))
    return list(names)


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, producers first, in whatever order the file has them."""
    nodes = list(graph.node)
    given = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise Error(f"the model defines the value {name!r} twice")
            makers[name] = number
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = [(makers[y.name], False) for y in reversed(graph.output) if y.name in makers]
    while stack:
        number, inputs_done = stack.pop()
        if inputs_done:
            order[number] = None
        elif number not in order:
            if number in entered:
                raise Error(f"node {node_name(nodes[number])!r} depends on its own result")
            entered.add(number)
            stack.append((number, True))
            names = [*nodes[number].input, *outer_names(nodes[number])]
            stack.extend((makers[name], False) for name in reversed(names) if name in makers)
    return [nodes[number] for number in order]
