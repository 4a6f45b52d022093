"""Rewrites of the graph that keep its meaning."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.graph.nodes import Graph
from tilewright.graph.passes.canonical import canonicalise
from tilewright.graph.passes.composites import recover_composites
from tilewright.graph.passes.integers import (
    IntegerUnits,
    recover_integer_products,
    remove_zero_points,
    skip_round_trips,
)
from tilewright.graph.passes.masks import simplify_masks
from tilewright.graph.passes.quantise_weights import keep_codes_packed
from tilewright.graph.passes.scales import fold_scales
from tilewright.graph.passes.sizes import unify_sizes

_NO_UNITS = IntegerUnits()


def optimise(graph: Graph, units: IntegerUnits = _NO_UNITS) -> Graph:
    """The passes, in their order."""
    graph = _settled(canonicalise, unify_sizes(graph))
    graph = skip_round_trips(remove_zero_points(recover_integer_products(graph, units), units))
    for rewrite in (canonicalise, recover_composites, simplify_masks, canonicalise):
        graph = _settled(rewrite, graph)
    return fold_scales(keep_codes_packed(graph))


def fold_into_weights(graph: Graph) -> Graph:
    """Only what gives each layer its final weights. The inputs and their sizes stay as they are."""
    return fold_scales(_settled(canonicalise, graph))


def _settled(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    while (changed := rewrite(graph)) is not graph:
        graph = changed
    return graph
