"""Moves activations and weights into images, on a GPU that reads those faster than buffers.

An image holds the same bytes as the buffer, so no kernel is written for it: a tensor qualifies if its innermost axis
fills whole pixels, and every kernel that writes it does so a pixel at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright.codegen.gpu.images import image_parameters
from tilewright.compiler.stages import Location, Stage
from tilewright.dtype import FLOAT16, FLOAT32
from tilewright.graph import Graph, Value
from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Function
from tilewright.ir.shapes import is_static
from tilewright.ir.traverse import written_buffers
from tilewright.kernels.recipe import rewritten
from tilewright.runtime.textures import CHANNELS, RANK, best_scope
from tilewright.target import GpuTarget


def use_textures(graph: Graph, stages: Sequence[Stage], target: GpuTarget) -> None:
    """Changes the stages that run on the target. The graph's inputs and outputs stay in buffers."""
    ours = [part for stage in stages for part in (*stage.preparation, stage) if part.device == target.kind]
    copied = [x.owner for stage in stages if not stage.recipe for x in (*stage.locations.values(), *stage.results)]
    plain = {*graph.inputs, *graph.outputs, *copied, *_unfit(ours), *_seen_two_ways(ours)}

    def moved(location: Location) -> Location:
        return location if location.owner in plain else _as_texture(location, target.texture_limit)

    for stage in ours:
        stage.locations = {key: moved(location) for key, location in stage.locations.items()}
        stage.results = list(map(moved, stage.results))
        if stage.recipe:
            launches = rewritten(stage.recipe.launches, functools.partial(_with_images, locations=stage.locations))
            stage.recipe = replace(stage.recipe, launches=tuple(launches))


def _unfit(stages: Sequence[Stage]) -> Iterable[Hashable]:
    """The owners that some kernel can't take as an image. One that reads a part of an image can't write another."""
    fitting = functools.cache(image_parameters)
    for stage in stages:
        for function in stage.recipe.functions if stage.recipe else ():
            owners = {param: stage.locations[param].owner for param in function.params if isinstance(param, Buffer)}
            written = written_buffers(function.body)
            read = {owner for param, owner in owners.items() if param not in written}
            for param, owner in owners.items():
                if param not in fitting(function) or (param in written and owner in read):
                    yield owner


def _seen_two_ways(stages: Sequence[Stage]) -> Iterable[Hashable]:
    shapes: dict[Hashable, Location] = {}
    for location in (location for stage in stages for location in stage.locations.values()):
        if shapes.setdefault(location.owner, location).shape != location.shape:
            yield location.owner


def _as_texture(location: Location, limit: int) -> Location:
    """A tensor of four axes has its innermost cut into pixels. One of five must have been cut already."""
    if location.dtype not in (FLOAT32, FLOAT16) or not is_static(location.shape):
        return location
    shape = tuple(map(typical, location.shape))
    if len(shape) == RANK - 1 and shape[-1] % CHANNELS == 0:
        shape = (*shape[:-1], shape[-1] // CHANNELS, CHANNELS)
    scope = best_scope(shape, limit) if shape[RANK - 1 :] == (CHANNELS,) else "global"
    return location if scope == "global" else replace(location, shape=shape, scope=scope)


def _with_images(function: Function, locations: Mapping[Buffer | Value, Location]) -> Function:
    images = [locations[param].image if isinstance(param, Buffer) else None for param in function.params]
    widths = tuple(image.width if image else 0 for image in images)
    return replace(function, attributes=replace(function.attributes, image_widths=widths)) if any(widths) else function
