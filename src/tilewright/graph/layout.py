"""Chooses how each value lies in memory. Shapes keep their meaning; only strides differ, so no node is added.

Images are channels-last. Other values follow their operands, which makes most transposes free.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph.devices import device_copy
from tilewright.graph.nodes import Graph, Node, Value, typical
from tilewright.ir import Analyzer, Dim, as_dim, as_index
from tilewright.ir.shapes import Shape, product
from tilewright.ops.properties import Arrangement
from tilewright.ops.rules import normal_axis

Order: TypeAlias = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""
ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Place:
    """Where a value lies within the memory of `base`, in elements."""

    base: Value
    offset: Dim
    strides: tuple[Dim, ...]

    @property
    def alignment(self) -> int:
        """The bytes, up to the most that a load can need, that the address is sure to be a multiple of."""
        return math.gcd(ALIGNMENT, *Analyzer().polynomial(as_index(self.offset * self.base.dtype.bytes)).terms.values())


def dense_strides(shape: Sequence[Dim], order: Order) -> tuple[Dim, ...]:
    return tuple(product(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def order_of(strides: Sequence[Dim]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -typical(strides[axis])))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


class Cache(Value):
    """State that is appended to in place. Its memory is laid out for the shape `capacity`, with its axes in `order`."""

    __slots__ = ("capacity", "order", "strides")

    def __init__(self, name: str, dtype: DType, shape: Shape, capacity: Shape, order: Order) -> None:
        super().__init__(dtype, shape, name)
        self.capacity, self.order, self.strides = capacity, order, dense_strides(capacity, order)

    def retyped(self, dtype: DType) -> Cache:
        return Cache(self.name, dtype, self.shape, self.capacity, self.order)


class Prefix(Value):
    """The first part of a concatenation that extends a cache. It lies in its place already, so the result does too."""

    __slots__ = ("place",)

    def __init__(self, shape: Shape, place: Place) -> None:
        super().__init__(place.base.dtype, shape)
        self.place = place


def _is_of_constants(value: Value) -> bool:
    """Whether it is a constant, or one that kernels compute where they read it. Neither has an order to follow."""
    node = value.node
    return value.is_constant or (
        node is not None and node.is_constant and bool(node.operands) and node.op is not ops.copy
    )


class Layout:
    """For a graph that has been through `separate_storage`."""

    def __init__(self, graph: Graph) -> None:
        self._orders: dict[Value, Order] = {}
        for node in graph.nodes:
            self._orders.update((value, self._choose(node, value)) for value in node.outputs)
        self._places = {y: Place(y, 0, dense_strides(y.shape, tuple(range(y.ndim)))) for y in graph.outputs}
        self._places.update((x, Place(x, 0, x.strides)) for x in graph.inputs if isinstance(x, Cache))
        for node in reversed(graph.nodes):
            if node.op is ops.concatenate:
                if isinstance(node.operands[0], Prefix):
                    self._places[node.output] = node.operands[0].place
                whole, axis = self.place(node.output), normal_axis(node.attrs["axis"], node.output.ndim)
                offset = whole.offset
                for part in node.operands:
                    self._places[part] = Place(whole.base, offset, whole.strides)
                    offset = as_dim(offset + part.shape[axis] * whole.strides[axis])
        for node in graph.nodes:
            if node.op is device_copy:
                self._places[node.output] = Place(node.output, 0, self.place(node.operands[0]).strides)

    def order(self, value: Value) -> Order:
        """The order in which a value is best computed."""
        return self._orders.get(value) or tuple(range(value.ndim))

    def place(self, value: Value) -> Place:
        if value not in self._places:
            self._places[value] = Place(value, 0, dense_strides(value.shape, self.order(value)))
        return self._places[value]

    def _choose(self, node: Node, value: Value) -> Order:
        arrangement = node.op.properties.arrangement
        if arrangement is Arrangement.CHANNELS_LAST:
            return channels_last(value.ndim)
        if node.op is ops.transpose:
            axes = [normal_axis(axis, value.ndim) for axis in node.attrs["axes"]]
            return tuple(axes.index(axis) for axis in self.order(node.operands[0]))
        if node.op is ops.reshape:
            return self._after_reshape(node.operands[0], value)
        peers = [x for x in node.operands if x.ndim == value.ndim and not _is_of_constants(x)]
        if arrangement is Arrangement.ROW_MAJOR or not peers:
            return tuple(range(value.ndim))
        if arrangement is Arrangement.LIKE_FIRST:
            peers = peers[:1]
        # The largest operand leads, and of equals one whose order was chosen rather than given.
        return self.order(max(peers, key=lambda x: (typical(product(x.shape)), x in self._orders)))

    def _after_reshape(self, x: Value, y: Value) -> Order:
        """Sorts the new axes by how far one step along each moves in the old layout."""
        old_shape = [max(typical(size), 1 if isinstance(size, int) else 2) for size in x.shape]
        old_strides = dense_strides(old_shape, self.order(x))

        def stride(axis: int) -> Dim:
            rest, distance = 1, 0
            for size in y.shape[axis + 1 :]:
                rest *= max(typical(size), 1 if isinstance(size, int) else 2)
            for size, step in reversed(list(zip(old_shape, old_strides, strict=True))):
                rest, distance = rest // size, distance + rest % size * typical(step)
            return distance if not rest else product(old_shape)

        return order_of([stride(axis) for axis in range(y.ndim)])
