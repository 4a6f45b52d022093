"""The family that follows an operator's definition: maps, row reductions, pooling, and whatever has no family."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tilewright.dtype import DType
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, Load, Var, as_dim, as_index, minimum, substitute
from tilewright.ir.expr import Select
from tilewright.ir.shapes import ceil_div, is_one, product, unravel
from tilewright.ir.traverse import nodes
from tilewright.kernels.fused import Fused, Piece
from tilewright.kernels.gpu import grid
from tilewright.kernels.gpu.grid import Team
from tilewright.kernels.gpu.spread import spread
from tilewright.kernels.gpu.tiles import core_of
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import memory_steps
from tilewright.kernels.stages import pieces
from tilewright.target import GpuTarget
from tilewright.te.reduction import Reduce, can_regroup
from tilewright.te.serial import accumulate, has_reductions, in_blocks, outer_reductions, reduce_serially, resolve

_SHORTEST_SHARED = 32
"""A reduction of fewer elements is left to one thread."""
_COALESCED = 32
"""How many threads side by side should read neighbouring elements."""
_WARP_SHARE = 32
"""Up to this many elements a thread, a warp takes a row alone, and needs no barrier."""


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    for piece in pieces(fused, recorder):
        launch(recorder, target, piece)


def launch(recorder: Recorder, target: GpuTarget, piece: Piece, *, may_spread: bool = True) -> None:
    b, axes = Builder(), [Var(f"i{n}") for n in range(len(piece.shape))]
    value = piece.element([0 if is_one(size) else axis for axis, size in zip(axes, piece.shape, strict=True)])
    if may_spread and has_reductions(value) and _can_share(value):
        plainly = functools.partial(launch, recorder, target, may_spread=False)
        if rest := spread(recorder, target, piece, axes, value, plainly):
            return plainly(rest)
    if has_reductions(value):
        _reduce(b, target, piece, axes, value)
    else:
        _map(b, target, piece, grid.vector_width(product(piece.shape), value.dtype))
    recorder.launch(b, "reduce" if has_reductions(value) else "map")


def _map(b: Builder, target: GpuTarget, piece: Piece, width: int) -> None:
    """Each thread computes `width` elements that lie side by side."""
    with grid.each_thread(b, target, as_dim(product(piece.shape) // width)) as number, b.vectorize(width) as lane:
        at = _indices(piece, _place(piece, piece.order, number * width + lane))
        piece.store(b, at, resolve(b, piece.element(at), reduce_serially))


def _place(piece: Piece, axes: Sequence[int], position: Expr) -> dict[int, Expr]:
    return dict(zip(axes, unravel(position, [piece.shape[axis] for axis in axes]), strict=True))


def _indices(piece: Piece, known: Mapping[int, Expr]) -> list[Expr]:
    return [known.get(axis, as_index(0)) for axis in range(len(piece.shape))]


def _reduce(b: Builder, target: GpuTarget, piece: Piece, axes: Sequence[Var], value: Expr) -> None:
    """A team of threads computes each row's reductions once, and then the elements that share them."""
    shape, reductions = piece.shape, outer_reductions(value)
    looped = [axis for axis in piece.order if not is_one(shape[axis])]
    rows = [axis for axis in looped if any(axes[axis] in reduction.free_vars for reduction in reductions)]
    within = [axis for axis in looped if axis not in rows]
    row_count, row_length = product(shape[axis] for axis in rows), product(shape[axis] for axis in within)
    steps = memory_steps(reductions[0], {axes[axis]: shape[axis] for axis in rows})
    along = min((steps[axis] for axis in reductions[0].axes), default=0)
    adjacent = all(along <= steps[axes[axis]] for axis in rows[-1:])
    length = max(typical(row_length), *(typical(_length(reduction)) for reduction in reductions))
    size = _team_size(target, max(1, typical(row_count)), length, adjacent) if _can_share(value) else 1
    if size == 1 and not within:
        # Vectors leave fewer threads, but a texture can't be written without them.
        wide = (target.texture_limit or typical(row_count) >= grid.saturating_threads(target)) and not adjacent
        _map(b, target, piece, grid.vector_width(shape[rows[-1]], value.dtype, 4) if wide else 1)
        return

    def located(expr: Expr, known: Mapping[int, Expr]) -> Expr:
        return substitute(expr, {axes[axis]: index for axis, index in known.items()})

    count = max(grid.block_threads(target) // size, 1 if adjacent else min(_COALESCED, _most(target) // size))
    with grid.blocks(b, target, ceil_div(row_count, count), size * count) as (block, thread):
        team = Team(target, thread, size, count, adjacent)
        # A spare team repeats the last row, since all threads must reach each barrier.
        row = _place(piece, rows, minimum(block * count + team.number, row_count - 1))
        emit = functools.partial(_reduce_together, team) if size > 1 else reduce_serially
        shared = resolve(b, located(value, row), emit, frozenset(axes[axis] for axis in within))
        width = _width(team, row_length, value.dtype)
        with b.if_(block * count + team.number < row_count):
            with team.share(b, as_dim(row_length // width)) as item, b.vectorize(width) as lane:
                known = _place(piece, within, item * width + lane)
                piece.store(b, _indices(piece, row | known), resolve(b, located(shared, known), reduce_serially))


def _most(target: GpuTarget) -> int:
    return grid.power_of_two(core_of(target).most_threads)


def _team_size(target: GpuTarget, rows: int, length: int, adjacent: bool) -> int:
    """Enough threads to read whole lines of memory, and more while the device has idle ones."""
    if length < _SHORTEST_SHARED:
        return 1
    if adjacent and target.warp_size > 1 and 4 <= length // target.warp_size <= _WARP_SHARE:
        return min(target.warp_size, _most(target))
    wanted = max(grid.saturating_threads(target) // rows, _COALESCED if adjacent else 1)
    most = _most(target) if adjacent else _most(target) // min(grid.power_of_two(rows), 8)
    return grid.power_of_two(min(wanted, length // 4, most))


def _length(reduction: Reduce) -> Dim:
    return product(as_dim(extent) for _, extent in reduction.ranges)


def _width(team: Team, length: Dim, dtype: DType) -> int:
    return grid.vector_width(length, dtype, typical(length) // team.size) if team.adjacent else 1


def _can_share(value: Expr) -> bool:
    """A reduction under a guard can't be shared, since a barrier can't be."""
    lazy = (node for node in nodes(value) if isinstance(node, Select) and node.lazy)
    return not any(has_reductions(branch) for node in lazy for branch in node.operands[1:])


def _reduce_together(team: Team, b: Builder, reduction: Reduce) -> Sequence[Expr]:
    reducer, ranges = reduction.reducer, dict(zip(reduction.axes, reduction.ranges, strict=True))
    nested = any(not bound.free_vars.isdisjoint(ranges) or bound.is_data for pair in ranges.values() for bound in pair)
    if nested or not can_regroup(reducer):
        return reduce_serially(b, reduction)
    steps = memory_steps(reduction, {})
    axes, length = sorted(ranges, key=lambda axis: -steps[axis]), _length(reduction)
    loaded = next((node.dtype for node in nodes(*reduction.sources) if isinstance(node, Load)), reduction.dtype)
    width = _width(team, length, loaded)
    partials = [b.allocate("partial", identity.dtype, [width]) for identity in reducer.identity]
    with b.unroll(width) as lane:
        for partial, identity in zip(partials, reducer.identity, strict=True):
            b.store(partial[lane], identity)
    items = as_dim(length // width)
    with in_blocks(b, reduction, partials[0], ceil_div(items, team.size)) as end_step, team.share(b, items) as item:
        with b.vectorize(width) as lane:
            offsets = unravel(item * width + lane, [as_dim(ranges[axis][1]) for axis in axes])
            at: dict[Var, Expr] = {axis: ranges[axis][0] + offset for axis, offset in zip(axes, offsets, strict=True)}
            accumulate(b, reduction, [partial[lane] for partial in partials], at, reduce_serially)
        end_step(item // team.size)
    values = [b.let(partial[0]) for partial in partials]
    for other in range(1, width):
        values = [b.let(x) for x in reducer.combine(values, [partial[other] for partial in partials])]
    return team.combine(b, reducer, values)
