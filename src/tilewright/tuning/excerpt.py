"""One group of a model as a model of its own, so that another process can build its candidates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.compiler.choices import Choices, Site
from tilewright.compiler.model import compile_graph
from tilewright.dtype import DType
from tilewright.graph import Graph, Node, Value, constant
from tilewright.graph.constants import constant_array
from tilewright.graph.layout import Order, order_of
from tilewright.graph.nodes import graph_input, typical
from tilewright.ir import Var
from tilewright.ir.shapes import Shape, size_vars
from tilewright.ops.definition import Operator
from tilewright.options import Options
from tilewright.runtime.module import Module
from tilewright.target import Target
from tilewright.target.placement import Placement
from tilewright.tuning.measure import InvalidCandidate
from tilewright.tuning.samples import made_up

_SMALL = 4096
"""Constants of up to this many elements keep their values. Larger weights are made up, and so need not be sent."""


@dataclass(frozen=True)
class _Input:
    dtype: DType
    shape: Shape
    order: Order
    is_constant: bool
    values: np.ndarray | None

    @property
    def size(self) -> int:
        return math.prod(map(typical, self.shape))


@dataclass(frozen=True)
class Excerpt:
    """Values go by number: first the inputs, then the results of each node."""

    inputs: tuple[_Input, ...]
    nodes: tuple[tuple[str | Operator, tuple[int | None, ...], dict[str, Any]], ...]
    """Families know operators by identity, so those travel by their names."""
    outputs: tuple[tuple[int, Order], ...]
    symbols: tuple[Var, ...]
    target: Target
    threads: int

    @staticmethod
    def of(site: Site) -> Excerpt:
        group, names = site.group, {id(op): name for name, op in vars(ops).items()}
        values = [*group.inputs, *(y for node in group.nodes for y in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}

        def order(value: Value) -> Order:
            return order_of(site.layout.place(value).strides)

        return Excerpt(
            tuple(_Input(x.dtype, x.shape, order(x), x.is_constant, _telling_values(x)) for x in group.inputs),
            tuple(
                (names.get(id(node.op), node.op), tuple(numbers[x] if x else None for x in node.inputs), node.attrs)
                for node in group.nodes
            ),
            tuple((numbers[y], order(y)) for y in group.outputs),
            tuple(size_vars(size for value in values for size in value.shape)),
            site.target,
            site.threads,
        )

    @property
    def weight_bytes(self) -> int:
        return sum(x.size * x.dtype.bytes for x in self.inputs if x.is_constant)

    def graph(self) -> Graph:
        """Its inputs and outputs have their axes in the order in which they lie in the model's memory."""
        inputs = [graph_input(f"size {symbol.name}", "uint8", [symbol]) for symbol in self.symbols]
        values: list[Value] = []
        for number, x in enumerate(self.inputs):
            if x.is_constant:
                values.append(constant(_weights(x, number) if x.values is None else x.values))
            else:
                inputs.append(graph_input(f"x{number}", x.dtype, [x.shape[axis] for axis in x.order]))
                values.append(_transposed(inputs[-1], tuple(map(x.order.index, range(len(x.order))))))
        for op, operands, attrs in self.nodes:
            given = [None if number is None else values[number] for number in operands]
            values += Node(getattr(ops, op) if isinstance(op, str) else op, given, attrs).outputs
        return Graph(inputs, [(f"y{number}", _transposed(values[number], order)) for number, order in self.outputs])

    def build(self, candidate: str | None) -> Module:
        """None stands for the default."""
        choices = Choices(lambda _: candidate)
        plan = compile_graph(self.graph(), Options(Placement.on(self.target), self.threads), choices=choices)
        if candidate is not None and all(site.taken != candidate for site in choices.sites.values()):
            raise InvalidCandidate(f"the kernel has no candidate '{candidate}'")
        return Module("kernel", plan, self.target.kind, ())

    def build_in_place(self, candidate: str | None) -> Module:
        """As a function that takes its outputs after its inputs, as a built schedule does."""
        plan = self.build(candidate).plan
        storages = tuple(replace(each, kind="input") if each.kind == "output" else each for each in plan.storages)
        whole = replace(plan, inputs=plan.inputs + plan.outputs, outputs=(), storages=storages)
        return Module("kernel", whole, self.target.kind, [port.storage for port in plan.outputs])


def _transposed(value: Value, axes: Order) -> Value:
    return value if axes == tuple(range(value.ndim)) else ops.transpose(value, axes=axes)


def _telling_values(value: Value) -> np.ndarray | None:
    """Those of scales, biases and tables of indices, which random numbers can't stand in for."""
    if not value.is_constant or value.is_late:
        return None
    is_table = value.dtype.is_integer and value.dtype.bits > 8
    return np.array(constant_array(value)) if is_table or math.prod(map(typical, value.shape)) <= _SMALL else None


def _weights(x: _Input, seed: int) -> np.ndarray:
    """Floats are small enough for their sums not to saturate what follows."""
    shape = tuple(map(typical, x.shape))
    return made_up(shape, x.dtype, seed, scale=math.sqrt(max(shape[:2], default=1) / max(x.size, 1)))
