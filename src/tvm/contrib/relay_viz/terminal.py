"""Draws a function as a tree of text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tilewright.files import write_atomically
from tvm.contrib.relay_viz.interface import DefaultVizParser, Parsed, Plotter, VizEdge, VizGraph, VizNode, VizParser
from tvm.relay._operator import Op
from tvm.relay.expr import Call, Expr, Function, GlobalVar

_DEEPEST = 100
"""Deeper nodes are not indented further, so that the text grows only as the network does."""


class TermVizParser(VizParser):
    """What a call calls is its first child."""

    def get_node_edges(self, node: Expr, relay_param: Mapping[str, object], node_to_id: Mapping[Expr, str]) -> Parsed:
        identity = node_to_id[node]
        match node:
            case Op():
                return VizNode(identity, node.name, ""), []
            case GlobalVar():
                return VizNode(identity, "GlobalVar", node.name_hint), []
            case Call():
                return VizNode(identity, "Call", ""), [VizEdge(node_to_id[x], identity) for x in node.children]
            case Function():
                names = ", ".join(param.name_hint for param in node.params)
                return VizNode(identity, "Func", names), [VizEdge(node_to_id[node.body], identity)]
        return DefaultVizParser().get_node_edges(node, relay_param, node_to_id)


class TermNode:
    def __init__(self, viz_node: VizNode) -> None:
        self.type, self.other_info = viz_node.type_name, viz_node.detail.replace("\n", ", ")


class TermGraph(VizGraph):
    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: dict[str, TermNode] = {}
        self._sources: defaultdict[str, list[str]] = defaultdict(list)

    def node(self, viz_node: VizNode) -> None:
        self._nodes[viz_node.identity] = TermNode(viz_node)

    def edge(self, viz_edge: VizEdge) -> None:
        self._sources[viz_edge.end].append(viz_edge.start)

    def _below(self, identity: str, indent: str) -> list[tuple[str, str, bool]]:
        """The last first, as a stack wants them."""
        sources = [each for each in self._sources[identity] if each in self._nodes]
        return [(source, indent, n == 0) for n, source in enumerate(reversed(sources))]

    def render(self) -> str:
        """A node that is used again is drawn in full only the first time."""
        root = next(reversed(self._nodes))
        lines, drawn, waiting = [f"@{self._name}({self._nodes[root].other_info})"], set(), self._below(root, "")
        while waiting:
            identity, indent, is_last = waiting.pop()
            node, is_repeat = self._nodes[identity], identity in drawn and self._sources[identity]
            detail = "(as above)" if is_repeat else node.other_info
            lines.append(f"{indent}{'`' if is_last else '|'}--{node.type} {detail}")
            drawn.add(identity)
            if not is_repeat:
                waiting += self._below(identity, (indent + ("   " if is_last else "|  "))[: 3 * _DEEPEST])
        return "\n".join(lines)


class TermPlotter(Plotter):
    def __init__(self) -> None:
        self._graphs: dict[str, TermGraph] = {}

    def create_graph(self, name: str) -> TermGraph:
        self._graphs[name] = TermGraph(name)
        return self._graphs[name]

    def render(self, filename: str | None) -> None:
        """With no file, it prints."""
        text = "\n".join(graph.render() for graph in self._graphs.values())
        if filename is None:
            print(text)
        else:
            write_atomically(filename, text.encode())
