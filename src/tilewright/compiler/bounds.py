"""Keeps bounded sizes in a GPU's memory, so that the same launches, and so one CUDA graph, serve all their values.

Kernels read such a size, and their grids and temporaries are made for its bound. That wastes blocks and memory while
the size is small, so a size stays on the host if the waste would be large. Any bound narrows the kernels' indices.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.compiler.stages import Location, Stage
from tilewright.dtype import INT32, INT64
from tilewright.graph import Graph, Symbol, Value
from tilewright.graph.broadcasting import members_of
from tilewright.graph.layout import Cache
from tilewright.graph.state import Tie
from tilewright.ir import Analyzer, Buffer, Dim, Expr, Function, Var, gpu
from tilewright.ir.passes.device_sizes import Reading, read_sizes
from tilewright.ir.shapes import ceil_div, product, same_size, size_vars
from tilewright.ir.upper_bounds import implied_bounds, limited_by, upper_bound
from tilewright.kernels.nvidia import overlap
from tilewright.kernels.recipe import rewritten

_MOST_SPARE_BLOCKS = 1024
"""In one launch. A large GPU starts about this many at once."""
_MOST_SPARE_BLOCKS_OF_STATE = 65535
"""A size of state changes at each call, so on the host it would cost new launches at each."""
_MOST_SPARE_BYTES = 256 << 20
"""In one tensor."""
_TYPICAL_GROWTH = 32
"""Tiles of so many rows leave one token's matmuls bound by memory. Smaller ones only slow a prompt down."""


@dataclass(frozen=True, eq=False)
class DeviceSizes:
    """The sizes that GPUs hold, in their order there. It is also the owner of the memory that holds them."""

    bounds: dict[Var, int] = field(default_factory=dict)
    unbounded: Sequence[Var] = ()
    """No grid and no temporary depends on these."""

    @property
    def held(self) -> dict[Var, int]:
        """All of them, each with the most that it may be."""
        return self.bounds | dict.fromkeys(self.unbounded, int(INT64.highest))

    @property
    def location(self) -> Location:
        return Location(self, INT64, (len(self.held),), len(self.held) * INT64.bytes)

    def room(self, nbytes: Dim) -> Dim:
        """For a tensor, so that neither it nor its neighbours move when these sizes change."""
        most = upper_bound(nbytes, self.bounds)
        return nbytes if most is None else most


def expect_decoding(graph: Graph, ties: Sequence[Tie], max_sizes: Mapping[str, int]) -> None:
    """Has kernels chosen for a half-full state that grows by a little at each run."""
    if not ties or not max_sizes:
        return
    conditions = [each.condition for each in graph.requires]
    bounds = _usable_bounds(conditions)
    for size, after in _changing(ties).items():
        if size in bounds and size in size_vars([after]):
            for added in _symbols(size_vars([after])):
                added.typical = min(added.typical, _TYPICAL_GROWTH)
            for length in _symbols([size, *limited_by([size], conditions)]):
                length.typical = ceil_div(bounds[size] + 1, 2)


def _usable_bounds(conditions: Sequence[Expr]) -> dict[Var, int]:
    """A larger one would narrow no index."""
    return {var: bound for var, bound in implied_bounds(conditions).items() if bound <= INT32.highest}


def _symbols(variables: Sequence[Var]) -> list[Symbol]:
    return [var for var in variables if isinstance(var, Symbol)]


def _changing(ties: Sequence[Tie]) -> dict[Symbol, Dim]:
    """The sizes of state that differ from run to run, each with its next value. A batch is only broadcast."""
    pairs = (pair for tie in ties for pair in zip(tie.input.shape, tie.next_shape, strict=True))
    return {
        size: after
        for size, after in pairs
        if isinstance(size, Symbol) and not any(same_size(size, member) for member in members_of(after))
    }


def apply_bounds(
    graph: Graph, stages: Sequence[Stage], ties: Sequence[Tie], max_sizes: Mapping[str, int]
) -> DeviceSizes:
    """Changes the stages that run on GPUs. The Plan must check `max_sizes` and `graph.requires` before it runs them."""
    ours = [part for stage in stages for part in (*stage.preparation, stage) if part.device != "cpu" and part.recipe]
    if not max_sizes or not ours:
        return DeviceSizes()
    conditions = [each.condition for each in graph.requires]
    symbols = size_vars([*conditions, *(size for stage in ours for size in _sizes_in(stage))])
    named = [var for var in symbols if var.name in max_sizes]
    bounds = _usable_bounds([*conditions, *(var <= max_sizes[var.name] for var in named)])

    changing = _changing(ties)
    of_state, demands = [*changing, *limited_by(changing, conditions)], _Demands(ours, graph.inputs)
    held: dict[Var, int] = {}
    for var in dict.fromkeys([*of_state, *named]):
        most_blocks = _MOST_SPARE_BLOCKS_OF_STATE if var in of_state else _MOST_SPARE_BLOCKS
        if var in bounds and demands.grow_modestly(held, held | {var: bounds[var]}, most_blocks):
            held[var] = bounds[var]

    # A decoder's mask grows with its cache, though the model may not say so. Kernels only look things up in it.
    is_decoder = not held.keys().isdisjoint(changing)
    given = set(size_vars(size for x in graph.inputs for size in x.shape))
    unbounded = [var for var in symbols if var in given - held.keys() - demands.variables] if is_decoder else []

    rewriter = _Rewriter(DeviceSizes(held, unbounded), bounds)
    for stage in ours:
        rewriter.rewrite(stage)
    return rewriter.sizes


def _sizes_in(stage: Stage) -> Iterator[Dim]:
    assert stage.recipe is not None
    yield from (param for function in stage.recipe.functions for param in function.params if isinstance(param, Var))
    yield from (size for location in stage.locations.values() for size in (location.offset, location.nbytes))


class _Demands:
    """The blocks of each launch, and the bytes of each tensor."""

    def __init__(self, stages: Sequence[Stage], inputs: Sequence[Value]) -> None:
        functions = {function for stage in stages if stage.recipe for function in stage.recipe.functions}
        grids = (gpu.split_launch(function)[0] for function in functions)
        self._blocks = {product(grid[axis].extent for axis in gpu.BLOCK_AXES if axis in grid) for grid in grids}
        locations, given = [location for stage in stages for location in stage.locations.values()], set(inputs)
        # A cache has the memory for its bound in any case.
        self._bytes = {location.nbytes for location in locations if not isinstance(location.owner, Cache)}
        made = [location.nbytes for location in locations if location.owner not in given]
        self.variables = set(size_vars([*self._blocks, *made]))
        """Those of the grids, and of the tensors that are no inputs."""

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
        return not self.sizes.held.keys().isdisjoint(size_vars([size]))

    def _read_sizes(self, function: Function, offsets: tuple[tuple[Buffer, Dim], ...]) -> Reading | None:
        leaving = overlap.leaving(function) if function.attributes.starts_early else ()
        return read_sizes(function, self.sizes.held, dict(offsets), leaving)

    def _with_bounds(self, function: Function) -> Function:
        bounds = tuple(self._bounds.get(param) if isinstance(param, Var) else None for param in function.params)
        if all(bound is None for bound in bounds):
            return function
        return replace(function, attributes=replace(function.attributes, bounds=bounds))
