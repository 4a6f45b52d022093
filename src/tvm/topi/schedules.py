"""Schedules for any computation. They go by what each stage does, so one serves every operator of a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.ir import Dim
from tilewright.ir.shapes import product
from tilewright.ir.traverse import nodes
from tilewright.te.reduction import Reduce, principal_reduction
from tilewright.te.tensor import Axis, ComputeOp, Read
from tvm._views import native
from tvm.target import Target
from tvm.te import Schedule

_LANES = 8
_ROWS = 4
_WORTH_THREADS = 1 << 15
"""The operations below which waking a CPU's other threads costs more than it saves."""
_LONG_REDUCTION = 128


def _inlined(outs: Any, *, keep_padding: bool) -> tuple[te.Schedule, list[te.Stage]]:
    """A schedule with the cheap stages inlined, and the computed stages that are left."""
    schedule = te.create_schedule(native(outs))
    stages = [stage for stage in schedule.stages if isinstance(stage.op, ComputeOp)]
    stored = {x.op for stage in schedule.stages if stage not in stages for x in stage.op.input_tensors}
    reads = Counter(node.tensor.op for stage in stages for node in nodes(*_body(stage)) if isinstance(node, Read))
    for stage in stages:
        heavy = any(isinstance(node, Reduce) for node in nodes(*_body(stage)))
        padding = keep_padding and stage.op.tag.endswith(",pad") and _pads(stage)
        if not (stage.is_output or heavy or padding or stage.op in stored or reads[stage.op] > 1):
            stage.compute_inline()
    return schedule, [stage for stage in stages if not stage.inlined]


def _body(stage: te.Stage) -> Any:
    return stage.require_compute("schedule").body


def _pads(stage: te.Stage) -> bool:
    return not isinstance(_body(stage)[0], Read)


def _loops(stage: te.Stage) -> tuple[list[Axis], list[Axis]]:
    """The spatial loops, and the reduction loops."""
    return [a for a in stage.leaves if not a.is_reduction], [a for a in stage.leaves if a.is_reduction]


def _at_least(size: Dim, count: int) -> bool:
    """A symbolic size is taken to be large."""
    return not isinstance(size, int) or size >= count


def _strides_by_one(stage: te.Stage, axis: Axis) -> bool:
    """Whether each read that depends on `axis` does so in its last index alone, as vector loads need."""
    reads = [node for node in nodes(*_body(stage)) if isinstance(node, Read)]
    return all(axis not in index.free_vars for read in reads for index in read.operands[:-1])


def for_cpu(outs: Any, *_: Any) -> Schedule:
    """Threads over the outer loops. A reduction keeps a small tile of results in vector registers where it can."""
    schedule, stages = _inlined(outs, keep_padding=True)
    for stage in stages:
        spatial, reduced = _loops(stage)
        large = _at_least(product(axis.extent for axis in stage.leaves), _WORTH_THREADS)
        if not (spatial and large):
            continue
        outer = spatial[:-1] or spatial
        if reduced and _at_least(spatial[-1].extent, _LANES) and _strides_by_one(stage, spatial[-1]):
            outer = _tile_in_registers(schedule, stage)
        elif len(reduced) == 1 and _is_dot_product(stage, reduced[0]):
            outer = _dot_products_in_registers(schedule, stage)
        elif not reduced and len(spatial) == 1:
            outer = [stage.split(spatial[0], 4096)[0]]
        stage.parallel(stage.fuse(*outer))
    return Schedule(schedule)


def _divisor(size: Dim, most: int) -> int:
    return next(n for n in range(most, 0, -1) if size % n == 0) if isinstance(size, int) else 1


def _tile_in_registers(schedule: te.Schedule, stage: te.Stage) -> list[Axis]:
    """Gives the loops around the tile. Its rows are along the axis that most reads don't depend on."""
    spatial, _ = _loops(stage)
    reads = [node for node in nodes(*_body(stage)) if isinstance(node, Read) and spatial[-1] in node.free_vars]
    shared = [axis for axis in spatial[:-1] if not any(axis in read.free_vars for read in reads)]
    tile = schedule[schedule.cache_write(stage.op.outputs[0], "local")]
    width = 2 * _LANES if _at_least(spatial[-1].extent, 2 * _LANES) else _LANES
    outer, inner = list(spatial), []
    for axis, factor in [*((axis, _divisor(axis.extent, _ROWS)) for axis in shared[-1:]), (spatial[-1], width)]:
        outer[spatial.index(axis)], part = stage.split(axis, factor)
        inner.append(part)
    stage.reorder(*outer, *inner)
    stage.vectorize(inner[-1])
    _accumulate(tile, stage, outer[-1])
    return outer[:-1] or outer


def _accumulate(tile: te.Stage, stage: te.Stage, place: Axis) -> None:
    """Computes a tile at that loop of its reader, with the reduction outermost and the last axis in vectors."""
    tile.compute_at(stage, place)
    own, reduced = _loops(tile)
    tile.reorder(*reduced, *own)
    for axis in own[:-1]:
        tile.unroll(axis)
    tile.vectorize(own[-1])


def _is_dot_product(stage: te.Stage, axis: Axis) -> bool:
    reduction = principal_reduction(_body(stage))
    whole = isinstance(axis.extent, int) and axis.extent >= 4 * _LANES
    return whole and reduction is not None and reduction.reducer.op is not None and _strides_by_one(stage, axis)


def _dot_products_in_registers(schedule: te.Schedule, stage: te.Stage) -> list[Axis]:
    """Gives the loops around a few results, each of which is summed in the lanes of a vector."""
    spatial, (depth,) = _loops(stage)
    partial = schedule[schedule.rfactor(stage.op.outputs[0], stage.split(depth, _LANES)[1], -1)]
    tiled = [
        stage.split(axis, _divisor(axis.extent, most)) for axis, most in zip(spatial[::-1], (_ROWS, 2), strict=False)
    ]
    outer = [*spatial[: -len(tiled)], *(parts[0] for parts in tiled[::-1])]
    stage.reorder(*outer, *(parts[1] for parts in tiled[::-1]))
    _accumulate(partial, stage, outer[-1])
    return outer


def _threads() -> int:
    target = Target.current()
    return min(256, target.max_num_threads) if target and "gpu" in target.keys else 256


def _bind(stage: te.Stage, blocks: Axis, lanes: Axis) -> None:
    stage.bind(blocks, te.thread_axis("blockIdx.x"))
    stage.bind(lanes, te.thread_axis("threadIdx.x"))


def for_gpu(outs: Any, *_: Any) -> Schedule:
    """A thread for each result or, for a few long reductions, a block for each."""
    schedule, stages = _inlined(outs, keep_padding=False)
    threads = _threads()
    for stage in stages:
        spatial, reduced = _loops(stage)
        few = not _at_least(product(axis.extent for axis in spatial), 8 * threads)
        depth = product(axis.extent for axis in reduced)
        blocks = stage.fuse(*spatial)
        if few and isinstance(depth, int) and depth >= _LONG_REDUCTION:
            lanes = stage.split(stage.fuse(*reduced), min(threads, 64))[1]
        else:
            blocks, lanes = stage.split(blocks, threads)
        _bind(stage, blocks, lanes)
    return Schedule(schedule)


def for_target(target: Any) -> Callable[..., Schedule]:
    return for_gpu if "gpu" in Target(target).keys else for_cpu


def generic(outs: Any, *_: Any) -> Schedule:
    """For the enclosing target. Outside any, a schedule that builds for all."""
    target = Target.current()
    return for_target(target)(outs) if target else Schedule(_inlined(outs, keep_padding=True)[0])


def from_existing(schedule: Callable[..., Schedule]) -> Callable[..., Any]:
    """Spreads one injective stage of a schedule over the threads of the device that `schedule` is for."""

    def schedule_injective_from_existing(sch: Any, out: Any) -> Any:
        stage, target = native(sch[out]), Target.current()
        spatial, _ = _loops(stage)
        if (for_target(target) if schedule is generic and target else schedule) is for_gpu:
            _bind(stage, *stage.split(stage.fuse(*spatial), _threads()))
        elif spatial:
            stage.parallel(stage.fuse(*spatial[:-1] or spatial))
        return sch

    return schedule_injective_from_existing
