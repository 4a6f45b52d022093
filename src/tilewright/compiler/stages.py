"""Turns a graph into stages: each group with its kernels, its device, and where each of its buffers is."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilewright import kernels, ops
from tilewright.compiler.choices import Choices
from tilewright.graph import Graph, Value
from tilewright.graph.chaining import chain
from tilewright.graph.devices import device_copy
from tilewright.graph.fusion import Group, fuse, separate_storage
from tilewright.graph.layout import Layout, order_of
from tilewright.graph.nodes import typical
from tilewright.graph.passes import optimise
from tilewright.graph.weights import preparation
from tilewright.ir import Buffer, Dim, as_dim
from tilewright.ir.shapes import Shape, is_one, product, size_vars
from tilewright.kernels.group import group_key
from tilewright.kernels.recipe import Recipe, Source
from tilewright.runtime.plan import Image
from tilewright.runtime.textures import image_of
from tilewright.target import GpuTarget
from tilewright.target.placement import Placement

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told the name of a part of the work, how much of it is done, and how much there is."""


@dataclass(frozen=True, eq=False)
class Location:
    """`offset` bytes into the memory of `owner`: a value, or a temporary of one stage.

    That memory holds a row-major tensor of this type and shape, so the shape is the value's in the order of its layout.
    """

    owner: Hashable
    dtype: str
    shape: Shape
    nbytes: Dim
    offset: Dim = 0
    scope: str = "global"

    @property
    def image(self) -> Image | None:
        return image_of(self.scope, self.dtype, list(map(typical, self.shape)))


@dataclass(eq=False)
class Stage:
    """With no recipe, it copies its one input to its one result, which is on `device`."""

    group: Group
    device: str
    recipe: Recipe | None
    locations: dict[Buffer | Value, Location]
    results: list[Location]
    preparation: list[Stage] = field(default_factory=list)
    """What computes the late constants that it reads, such as packed weights."""


class Stager:
    """Groups that differ only in their names share their kernels."""

    def __init__(self, placement: Placement, threads: int, choices: Choices | None = None) -> None:
        self._placement, self._threads, self._choices = placement, threads, choices
        self._recipes: dict[Hashable, Recipe] = {}
        self._prepared: dict[tuple[Source, Value], Value] = {}

    def stages(
        self, graph: Graph, device_of: Callable[[Value], str], apart: bool = False, report: Progress | None = None
    ) -> list[Stage]:
        groups, layout, stages = fuse(graph, self._most_values(graph), apart=apart), Layout(graph), []

        def pays(lead: Group, follower: Group) -> bool:
            target = self._placement.targets[device_of(follower.anchor.output)]
            return kernels.chains(lead, follower, target, self._threads)

        groups = groups if apart else chain(graph, groups, pays)
        for number, group in enumerate(groups):
            if report:
                report("choosing kernels", number, len(groups))
            stages.append(self._stage(group, layout, device_of(group.anchor.output)))
            self._prepare(stages[-1])
        return stages

    def _most_values(self, graph: Graph) -> float:
        """How many tensors a kernel may take, beside the symbols, a temporary and the word that reports a bad index."""
        limits = [target.max_arguments for target in self._placement.targets.values() if isinstance(target, GpuTarget)]
        return min(limits, default=math.inf) - len(size_vars(size for x in graph.inputs for size in x.shape)) - 2

    def _stage(self, group: Group, layout: Layout, device: str) -> Stage:
        results = [_location(y, layout) for y in group.outputs]
        if group.anchor.op is device_copy:
            return Stage(group, device, None, {x: _location(x, layout) for x in group.inputs}, results)
        key, target = (device, group_key(group, layout)), self._placement.targets[device]
        if key not in self._recipes:
            chooser = self._choices.chooser(group, layout, target, self._threads) if self._choices else None
            self._recipes[key] = kernels.recipe_for(group, layout, target, self._threads, chooser)
        if self._choices:
            self._choices.note(group, layout, target, self._threads)
        return Stage(
            group, device, self._recipes[key], _locate(group, self._recipes[key], layout, self._prepared), results
        )

    def _prepare(self, stage: Stage) -> None:
        owners = dict.fromkeys(location.owner for location in stage.locations.values())
        late = [owner for owner in owners if isinstance(owner, Value) and owner.is_late and owner.node]
        if not late:
            return
        graph, weights = preparation(late)
        graph = separate_storage(optimise(graph))
        private = {value: (stage, value) for value in late}
        stage.preparation = self.stages(graph, lambda _: stage.device)
        moved = {**weights, **dict(zip(graph.outputs, private.values(), strict=True)), **private}
        for each in (*stage.preparation, stage):
            each.locations = {key: _moved(location, moved) for key, location in each.locations.items()}


def _moved(location: Location, owners: Mapping[Value, Hashable]) -> Location:
    return replace(location, owner=owners.get(location.owner, location.owner))  # type: ignore[call-overload]


def _location(value: Value, layout: Layout) -> Location:
    while value.is_late and value.node and value.node.op is ops.reshape:
        value = value.node.operands[0]  # constants are row-major, so these are the same bytes
    place = layout.place(value)
    base, dtype = place.base, value.dtype
    order = range(base.ndim) if base.is_constant else _memory_order(base, layout)
    shape = tuple(base.shape[axis] for axis in order)
    return Location(base, dtype, shape, product([*shape, dtype.bytes]), as_dim(place.offset * dtype.bytes))


def _memory_order(value: Value, layout: Layout) -> tuple[int, ...]:
    """Axes of size one could be anywhere, so they keep their places."""
    moved = iter(axis for axis in order_of(layout.place(value).strides) if not is_one(value.shape[axis]))
    return tuple(axis if is_one(size) else next(moved) for axis, size in enumerate(value.shape))


def _locate(
    group: Group, recipe: Recipe, layout: Layout, prepared: dict[tuple[Source, Value], Value]
) -> dict[Buffer | Value, Location]:
    """Where each buffer of a recipe is, for this group. Groups that pack a weight alike share it, in `prepared`."""
    values = group.inputs + group.outputs
    located: dict[Buffer | Value, Location] = {}
    for buffer in dict.fromkeys(p for launch in recipe.launches for p in launch.params if isinstance(p, Buffer)):
        source = recipe.sources.get(buffer)
        if source is None:
            span = as_dim(buffer.span)
            located[buffer] = Location((group, buffer), buffer.dtype, (span,), as_dim(span * buffer.dtype.bytes))
        else:
            value = values[source.slot]
            if source.prepare:
                packed = source.prepare(value)
                value = packed if value.is_late else prepared.setdefault((source, value), packed)
            located[buffer] = _location(value, layout)
    return located
