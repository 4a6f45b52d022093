"""Draws a Relay module: a parser makes nodes and edges of its expressions, and a plotter shows them."""

from __future__ import annotations

from collections.abc import Mapping

from tvm.contrib.relay_viz.dot import DotPlotter as DotPlotter
from tvm.contrib.relay_viz.dot import DotVizParser as DotVizParser
from tvm.contrib.relay_viz.interface import Plotter, VizParser
from tvm.contrib.relay_viz.terminal import TermPlotter, TermVizParser
from tvm.ir import IRModule
from tvm.relay.analysis import post_order_visit
from tvm.relay.expr import Expr


class RelayVisualizer:
    """One graph for each function, "main" first. By default they are drawn as text."""

    def __init__(
        self,
        relay_mod: IRModule,
        relay_param: Mapping[str, object] | None = None,
        plotter: Plotter | None = None,
        parser: VizParser | None = None,
    ) -> None:
        self._plotter, parser = plotter or TermPlotter(), parser or TermVizParser()
        count = 0
        for name in sorted(relay_mod.by_name, key=lambda name: name != "main"):
            nodes: list[Expr] = []
            post_order_visit(relay_mod[name], nodes.append)
            ids = {node: str(number) for number, node in enumerate(nodes, count)}
            count += len(nodes)
            graph = self._plotter.create_graph(name)
            for node in ids:
                shown, edges = parser.get_node_edges(node, relay_param or {}, ids)
                if shown is not None:
                    graph.node(shown)
                for edge in edges:
                    graph.edge(edge)

    def render(self, filename: str | None = None) -> None:
        self._plotter.render(filename=filename)
