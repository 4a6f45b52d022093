"""Rewrites of the graph that keep its meaning."""

from __future__ import annotations

from tilewright.graph.nodes import Graph
from tilewright.graph.passes.canonical import canonicalise
from tilewright.graph.passes.composites import recover_composites
from tilewright.graph.passes.scales import fold_scales


def optimise(graph: Graph) -> Graph:
    """The passes, in their order."""
    for rewrite in (canonicalise, recover_composites, fold_scales):
        while (changed := rewrite(graph)) is not graph:
            graph = changed
    return graph
