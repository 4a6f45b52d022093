"""Spreads a graph over devices. A copy stands on each edge between two, and no rewrite or fusion looks past it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from tilewright import ops
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.passes.matching import New
from tilewright.ops.definition import Kind, operator
from tilewright.te import Tensor


@operator(Kind.HEAVY)
def device_copy(x: Tensor, *, source: str, destination: str) -> Tensor:
    return ops.copy(x)


def insert_copies(graph: Graph, device_of: Callable[[Node], str], *, shared: bool) -> tuple[Graph, dict[Value, str]]:
    """The graph with its copies, and the device of each input that is read: that of its last reader.

    Unless copies are `shared`, each of the user's operators gets its own. Constants need none: each device holds them.
    """
    homes = {x: device_of(graph.users[x][-1]) for x in graph.inputs if graph.users[x]}
    copies: dict[Hashable, Value] = {}

    def fetch(x: Value, reader: Node, new: New) -> Value:
        if x.is_constant:
            return x
        source, destination = device_of(x.node) if x.node else homes[x], device_of(reader)
        if source == destination:
            return new(x)
        key = (x, destination, shared or reader.origin)
        if key not in copies:
            copies[key] = device_copy(new(x), source=source, destination=destination)
        return copies[key]

    def rule(node: Node, new: New) -> tuple[Value, ...] | None:
        inputs = tuple(x and fetch(x, node, new) for x in node.inputs)
        return None if inputs == node.inputs else Node(node.op, inputs, node.attrs).outputs

    return graph.rewrite(rule), homes


def find_devices(graph: Graph, homes: Mapping[Value, str]) -> dict[Value, str]:
    """The device of each value that is joined to an input or a copy, however the graph has been rewritten since."""
    devices = dict(homes)
    for node in graph.nodes:
        if node.op is device_copy:
            devices[node.operands[0]], devices[node.output] = node.attrs["source"], node.attrs["destination"]
    pending = list(devices)
    while pending:
        value = pending.pop()
        for node in filter(None, (value.node, *graph.users[value])):
            if node.op is device_copy:
                continue
            reached = [x for x in (*node.operands, *node.outputs) if x not in devices and not x.is_constant]
            devices.update(dict.fromkeys(reached, devices[value]))
            pending += reached
    return devices
