"""Runs a graph on calibration data: compiled for this machine's CPU, whatever the model's target."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.compiler.flow import compile_model
from tilewright.errors import Error
from tilewright.graph import Graph, Node, Value, constant, graph_input
from tilewright.graph.effects import RandomKey
from tilewright.graph.passes.matching import New
from tilewright.graph.state import OwnState
from tilewright.options import Options
from tilewright.runtime.cpu import available_cores
from tilewright.runtime.executor import Executor
from tilewright.runtime.inputs import as_host_array, bind_symbols, in_order
from tilewright.target import host_cpu
from tilewright.target.placement import Placement

Arrays: TypeAlias = Mapping[str, np.ndarray]


class Probe:
    """Computes any values of a graph. State is an input like any other, and random numbers are the same at each run."""

    def __init__(self, graph: Graph, values: Sequence[Value], threads: int, more_inputs: Sequence[Value] = ()) -> None:
        named = [(f"value {n}", value) for n, value in enumerate(values)]
        probed = _pure(Graph([*graph.inputs, *more_inputs], named, graph.requires))
        threads = min(threads, available_cores())
        self._executor = Executor(compile_model(probed, Options(Placement.on(host_cpu()), threads)), threads)

    def checked(self, feeds: Sequence[Mapping[str, object]]) -> list[Arrays]:
        """The feeds as arrays, if each is what a run takes."""
        plan, checked = self._executor.plan, list[Arrays]()
        for number, feed in enumerate(feeds):
            try:
                values = zip(plan.inputs, in_order(plan.inputs, feed), strict=True)
                arrays = {port.name: as_host_array(port, value) for port, value in values}
                bind_symbols(plan.inputs, plan.checks, [array.shape for array in arrays.values()])
            except Error as error:
                raise Error(f"calibration feed {number} doesn't fit the model: {error}") from None
            for name, array in arrays.items():
                if (array != array).any():
                    raise Error(f"input {name!r} of calibration feed {number} holds a NaN")
            checked.append(arrays)
        return checked

    def run(self, feed: Arrays) -> list[np.ndarray]:
        try:
            return self._executor.run(feed)
        except Error as error:
            raise Error(f"the model fails on its calibration data: {error}") from None


def count_samples(feeds: Sequence[Arrays]) -> int:
    """How many different slices along its first axis the most varied input has. A vector or a number is one sample."""
    seen: dict[str, set[bytes]] = {}
    for feed in feeds:
        for name, array in feed.items():
            samples = array if array.ndim > 1 else [array]
            seen.setdefault(name, set()).update(hashlib.sha256(x.tobytes()).digest() for x in samples if x.size)
    return max(map(len, seen.values()), default=0)


def _pure(graph: Graph) -> Graph:
    twins: dict[Value, Value] = {
        x: graph_input(x.name, x.dtype, x.shape) for x in graph.inputs if isinstance(x, OwnState)
    }
    for number, key in enumerate(x for x in graph.users if isinstance(x, RandomKey)):
        twins[key] = constant(np.full(key.shape, number), key.dtype)  # type: ignore[arg-type]

    def rule(node: Node, new: New) -> Sequence[Value] | None:
        if twins.keys().isdisjoint(node.operands):
            return None
        return Node(node.op, [x and twins.get(x, new(x)) for x in node.inputs], node.attrs).outputs

    graph = graph.rewrite(rule)
    outputs = [(name, twins.get(y, y)) for name, y in zip(graph.output_names, graph.outputs, strict=True)]
    return Graph([twins.get(x, x) for x in graph.inputs], outputs, graph.requires)
