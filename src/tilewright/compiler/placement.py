"""Which of a model's operators run on which device."""

from __future__ import annotations

from tilewright.errors import Error
from tilewright.graph import Graph, Node
from tilewright.graph.dependence import everything
from tilewright.target.placement import Placement


def device_of_node(placement: Placement, node: Node) -> str:
    return placement.device_for((*node.origin, node.kind))


def check_rules(placement: Placement, graph: Graph) -> None:
    """Refuses a rule for something that the graph lacks."""
    nodes = [item for item in everything(graph.outputs) if isinstance(item, Node)] if placement.rules else []
    kinds = sorted({node.kind for node in nodes} - {""})
    unknown = set(placement.rules) - {name for node in nodes for name in node.origin} - set(kinds)
    if unknown:
        raise Error(
            f"placement names {', '.join(sorted(map(repr, unknown)))}, but the model computes no node or operator "
            f"so called. Its operators are {', '.join(kinds)}"
        )
