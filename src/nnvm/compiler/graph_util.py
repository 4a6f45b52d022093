"""Questions about graphs."""

from __future__ import annotations

from typing import Any

from nnvm._gradient import Symbols, gradients
from nnvm._lower import Lowered, as_symbol
from nnvm.graph import Graph, create
from nnvm.symbol import Group, Symbol
from tvm._graph.description import read_description
from tvm._modules import missing_attribute


def infer_shape(graph: Graph | Symbol, /, **shape: Any) -> tuple[list[list[Any]], list[list[Any]]]:
    """The shapes of the inputs and of the outputs. A graph that has been built knows them all."""
    if isinstance(graph, Graph) and graph.json_attr("storage_id") is not None:
        built = read_description(graph.json())
        shapes = [list(entry.shape) for entry in built.entries]
        return [shapes[built.nodes[n].outputs[0]] for n in built.arguments], [shapes[head] for head in built.heads]
    lowered = Lowered(as_symbol(graph), shape, {})
    return [list(x.shape) for x in lowered.inputs], [list(y.shape) for _, y in lowered.outputs]


def get_gradient_graph(ys: Symbols, xs: Symbols, grad_ys: Symbols | None = None) -> Graph:
    """The graph whose outputs are the `gradients`."""
    return create(Group(gradients(ys, xs, grad_ys)))


__getattr__ = missing_attribute(__name__)
