"""Draws functions with Graphviz."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.runtime.device import import_extra
from tvm.contrib.relay_viz.interface import DefaultVizParser, Plotter, VizEdge, VizGraph, VizNode

Style = Mapping[str, str]
DotVizParser = DefaultVizParser


class DotGraph(VizGraph):
    def __init__(
        self,
        name: str,
        graph_attr: Style | None = None,
        node_attr: Style | None = None,
        edge_attr: Style | None = None,
        get_node_attr: Callable[[VizNode], Style] | None = None,
    ) -> None:
        self._graphviz, self._style_of = import_extra("graphviz", "viz"), get_node_attr
        style = {"label": self._graphviz.escape(name), **(graph_attr or {})}
        self.digraph = self._graphviz.Digraph(
            f"cluster_{name}", graph_attr=style, node_attr=node_attr, edge_attr=edge_attr
        )

    def node(self, viz_node: VizNode) -> None:
        label = self._graphviz.escape(f"{viz_node.type_name}\n{viz_node.detail}")
        self.digraph.node(viz_node.identity, **{"label": label, **(self._style_of(viz_node) if self._style_of else {})})

    def edge(self, viz_edge: VizEdge) -> None:
        self.digraph.edge(viz_edge.start, viz_edge.end)


class DotPlotter(Plotter):
    def __init__(
        self,
        graph_attr: Style | None = None,
        node_attr: Style | None = None,
        edge_attr: Style | None = None,
        get_node_attr: Callable[[VizNode], Style] | None = None,
        render_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._styles, self._render_options = (graph_attr, node_attr, edge_attr, get_node_attr), render_kwargs or {}
        self._graphs: dict[str, DotGraph] = {}

    def create_graph(self, name: str) -> DotGraph:
        self._graphs[name] = DotGraph(name, *self._styles)
        return self._graphs[name]

    def render(self, filename: str | None = None) -> None:
        whole = import_extra("graphviz", "viz").Digraph()
        for graph in self._graphs.values():
            whole.subgraph(graph.digraph)
        whole.render(**{**self._render_options, **({"filename": filename} if filename else {})})
