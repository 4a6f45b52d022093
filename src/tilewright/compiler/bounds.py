"""Keeps bounded sizes in a GPU's memory, so that the same launches, and so one CUDA graph, serve all their values.

Kernels read such a size, and their grids and temporaries are made for its bound. That wastes blocks and memory while
the size is small, so a size stays on the host if the waste would be large. Any bound narrows the kernels' indices.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.compiler.stages import Location, Stage
from tilewright.dtype import INT32
from tilewright.graph import Graph, Value
from tilewright.ir import Analyzer, Buffer, Builder, Dim, Function, Var, gpu
from tilewright.ir.passes.device_sizes import Reading, read_sizes
from tilewright.ir.shapes import product, size_vars
from tilewright.ir.upper_bounds import implied_bounds, sums_of, upper_bound
from tilewright.kernels.nvidia.instructions import wait_for_earlier_kernels
from tilewright.kernels.recipe import rewritten

_MOST_SPARE_BLOCKS = 1024
"""In one launch. A large GPU starts about this many at once."""
_MOST_SPARE_BLOCKS_OF_STATE = 65535
"""A size of state changes at each call, so on the host it would cost new launches at each."""
_MOST_SPARE_BYTES = 256 << 20
"""In one temporary."""


@dataclass(frozen=True, eq=False)
class DeviceSizes:
    """The sizes that GPUs hold, in their order there. It is also the owner of the memory that holds them."""

    bounds: dict[Var, int] = field(default_factory=dict)

    @property
    def location(self) -> Location:
        return Location(self, INT32, (len(self.bounds),), len(self.bounds) * INT32.bytes)

    def room(self, nbytes: Dim) -> Dim:
        """For a temporary, so that neither it nor its neighbours move when these sizes change."""
        most = upper_bound(nbytes, self.bounds)
        return nbytes if most is None else most


def apply_bounds(
    graph: Graph, stages: Sequence[Stage], max_sizes: Mapping[str, int], growing: Collection[str] = ()
) -> DeviceSizes:
    """Changes the stages that run on GPUs. `growing` names the sizes along which state grows.

    The Plan must check `max_sizes` and `graph.requires` before it runs them.
    """
    ours = [part for stage in stages for part in (*stage.preparation, stage) if part.device != "cpu" and part.recipe]
    if not max_sizes or not ours:
        return DeviceSizes()
    conditions = [each.condition for each in graph.requires]
    symbols = size_vars([*conditions, *(size for stage in ours for size in _sizes_in(stage))])
    named = [var for var in symbols if var.name in max_sizes]
    bounds = implied_bounds([*conditions, *(var <= max_sizes[var.name] for var in named)])
    bounds = {var: bound for var, bound in bounds.items() if bound <= INT32.highest}

    of_state = [var for var in symbols if var.name in growing]
    of_state += sums_of(of_state, conditions)
    demands, held = _Demands(ours), {}
    for var in dict.fromkeys([*of_state, *named]):
        most_blocks = _MOST_SPARE_BLOCKS_OF_STATE if var in of_state else _MOST_SPARE_BLOCKS
        if var in bounds and demands.grow_modestly(held, held | {var: bounds[var]}, most_blocks):
            held[var] = bounds[var]

    rewriter = _Rewriter(DeviceSizes(held), bounds)
    for stage in ours:
        rewriter.rewrite(stage)
    return rewriter.sizes


def _sizes_in(stage: Stage) -> Iterator[Dim]:
    assert stage.recipe is not None
    yield from (param for function in stage.recipe.functions for param in function.params if isinstance(param, Var))
    yield from (size for location in stage.locations.values() for size in (location.offset, location.nbytes))


class _Demands:
    """The blocks of each launch, and the bytes of each tensor."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        functions = {function for stage in stages if stage.recipe for function in stage.recipe.functions}
        grids = (gpu.split_launch(function)[0] for function in functions)
        self._blocks = {product(grid[axis].extent for axis in gpu.BLOCK_AXES if axis in grid) for grid in grids}
        self._bytes = {location.nbytes for stage in stages for location in stage.locations.values()}

    def grow_modestly(self, before: Mapping[Var, int], after: Mapping[Var, int], most_blocks: int) -> bool:
        """From one set of bounds to another. The smallest call suffers most, so other sizes are taken to be 1."""
        limits = ((self._blocks, most_blocks), (self._bytes, _MOST_SPARE_BYTES))
        return all(_most(size, after) - _most(size, before) <= limit for sizes, limit in limits for size in sizes)


def _most(size: Dim, bounds: Mapping[Var, int]) -> float:
    analyzer = Analyzer()
    for var in size_vars([size]):
        if var in bounds:
            analyzer.bind(var, bounds[var] + 1)
        else:
            analyzer.bind(var, 1, begin=1)
    return analyzer.bounds(size)[1]


class _Rewriter:
    """Stages that shared a kernel still do, if they add the same offsets."""

    def __init__(self, sizes: DeviceSizes, bounds: Mapping[Var, int]) -> None:
        self.sizes, self._bounds = sizes, bounds
        self._read = functools.cache(self._read_sizes)
        self._narrowed = functools.cache(self._with_bounds)

    def rewrite(self, stage: Stage) -> None:
        assert stage.recipe is not None
        locations = dict(stage.locations)
        launches = rewritten(stage.recipe.launches, lambda function: self._narrowed(self._convert(function, locations)))
        stage.recipe, stage.locations = replace(stage.recipe, launches=tuple(launches)), locations

    def _convert(self, function: Function, locations: dict[Buffer | Value, Location]) -> Function:
        """Adds its new parameters to `locations`."""
        buffers = [param for param in function.params if isinstance(param, Buffer)]
        offsets = tuple((x, locations[x].offset) for x in buffers if self._is_held(locations[x].offset))
        is_affected = offsets or any(isinstance(param, Var) and self._is_held(param) for param in function.params)
        reading = self._read(function, offsets) if is_affected else None
        if reading is None:
            return function
        locations[reading.sizes] = self.sizes.location
        locations.update((whole, replace(locations[part], offset=0)) for part, whole in reading.wholes.items())
        return reading.function

    def _is_held(self, size: Dim) -> bool:
        return not self.sizes.bounds.keys().isdisjoint(size_vars([size]))

    def _read_sizes(self, function: Function, offsets: tuple[tuple[Buffer, Dim], ...]) -> Reading | None:
        # The next kernel waits only for this one. So this one must outlast the one before it, even if it has no work.
        leaving = Builder()
        if function.attributes.starts_early:
            wait_for_earlier_kernels(leaving)
        return read_sizes(function, self.sizes.bounds, dict(offsets), leaving.block())

    def _with_bounds(self, function: Function) -> Function:
        bounds = tuple(self._bounds.get(param) if isinstance(param, Var) else None for param in function.params)
        if all(bound is None for bound in bounds):
            return function
        return replace(function, attributes=replace(function.attributes, bounds=bounds))
