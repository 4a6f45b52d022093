"""Loops for a GPU: blocks, threads, and operands that a block stages in shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.target import GpuTarget
from tilewright.te.auto import structure
from tilewright.te.auto.gpu_tiles import Tile, depth_step, ranked_tiles, staged
from tilewright.te.auto.loops import Access, Loops, length, points
from tilewright.te.auto.script import Script
from tilewright.te.auto.structure import Appetite, Map, Reduction, Rows
from tilewright.te.stage import Stage
from tilewright.te.tensor import Axis

_BLOCKS, _THREADS = "blockIdx.x", "threadIdx.x"
_WORTH_SHARING = 32
"""The steps of a reduction that is worth a warp."""
_WORD = 4
"""Elements that a thread keeps side by side, so that one instruction reads them."""


def schedule(script: Script, target: GpuTarget) -> None:
    appetite = Appetite(recomputing=24, row_bytes=min(target.max_shared_bytes // 4, 8 << 10), results=256)
    for kernel in structure.kernels(script, appetite):
        if isinstance(kernel, Map):
            _thread_for_each(script, kernel.root, target)
        elif isinstance(kernel, Rows):
            _rows(script, kernel, target)
        elif kernel.body.is_contraction and (tiles := ranked_tiles(kernel.body, target)):
            _contraction(script, kernel, tiles, target)
        elif _is_better_shared(kernel.body, target):
            members = [] if kernel.body is kernel.root else [kernel.body]
            _rows(script, Rows(kernel.root, len(kernel.root.spatial), members), target)
        else:
            thread = _thread_for_each(script, kernel.root, target)
            if kernel.body is not kernel.root:
                script.compute_at(kernel.body.stage, kernel.root.stage, thread)


def _thread_count(script: Script, stage: Stage, best: int, target: GpuTarget) -> int:
    counts = sorted((32, 64, 128, 256, 512, 1024), key=lambda count: max(count / best, best / count))
    return script.choose(stage, "threads", [min(count, target.max_threads) for count in counts])


def _thread_for_each(script: Script, loops: Loops, target: GpuTarget) -> Axis:
    stage = loops.stage
    threads = _thread_count(script, stage, min(points(loops.spatial), 256), target)
    block, thread = script.split(stage, script.fuse(stage, loops.spatial), threads)
    script.bind(stage, block, _BLOCKS)
    script.bind(stage, thread, _THREADS)
    return thread


def _is_better_shared(loops: Loops, target: GpuTarget) -> bool:
    """Whether a block should reduce each result: if those are too few to fill the device, or if each reads a row."""
    reads_rows = all(load.stride(loops.reduced[-1]) <= 1 for load in loops.loads())
    is_few = points(loops.spatial) < 32 * target.multiprocessors
    return (
        loops.can_regroup and loops.depth >= 2 * _WORTH_SHARING and (reads_rows or is_few) and not loops.is_contraction
    )


def _rows(script: Script, kernel: Rows, target: GpuTarget) -> None:
    """A block for each row. Its threads share a long reduction, and otherwise the row's elements."""
    root, everything = kernel.root, [*kernel.members, kernel.root]
    longest = max(loops.work for loops in everything) // points(root.spatial[: kernel.rank])
    threads = _thread_count(script, root.stage, min(max(longest // 8, 1), 256), target)
    rows = script.fuse(root.stage, root.spatial[: kernel.rank])
    script.bind(root.stage, rows, _BLOCKS)
    for loops in everything:
        stage, within = loops.stage, loops.spatial[kernel.rank :]
        if loops is not root:
            script.compute_at(stage, root.stage, rows)
            script.set_scope(stage, "shared")
        shares = loops.can_regroup and loops.depth >= _WORTH_SHARING and points(within) < _WORTH_SHARING
        if axes := loops.reduced if shares else within:
            script.bind(stage, script.split(stage, script.fuse(stage, axes), threads)[1], _THREADS)


def _contraction(script: Script, kernel: Reduction, tiles: Sequence[Tile], target: GpuTarget) -> None:
    body, root = kernel.body, kernel.root.stage
    by_name = {tile.name(body): tile for tile in tiles}
    tile = by_name[script.choose(body.stage, "tile", by_name)]
    step = depth_step(body, tile, script.choose(body.stage, "depth", (32, 16, 64, 8)), target)
    assert step is not None
    alternates = script.choose(body.stage, "buffers", (1, 2)) == 2
    unrolls = script.choose(body.stage, "unroll", ("steps", "tile")) == "steps"

    operands, sums = staged(body), script.cache_write(root, "local") if kernel.root is body else body.stage
    script.compute_at(sums, root, _spread(script, kernel, tile))
    outer, inner = zip(*(script.split(sums, axis, step[axis]) for axis in body.reduced), strict=True)
    own = sums.require_compute("schedule").axis
    script.reorder(sums, [*outer, *inner, *own] if body.can_regroup else [*sums.leaves[len(own) :], *own])
    script.unroll(sums, *(inner if unrolls else ()), *own)
    for operand in operands:
        cache = script.cache_read(operand.tensor, "shared", sums)
        script.compute_at(cache, sums, outer[-1])
        _fetch(script, cache, operand, tile)
        if alternates:
            script.double_buffer(cache)


def _spread(script: Script, kernel: Reduction, tile: Tile) -> Axis:
    """Cuts the results among blocks and threads. Gives the loop of the threads."""
    root, last = kernel.root.stage, max(tile.cuts, key=kernel.body.spatial.index)
    blocks, threads, elements, strides = list[Axis](), list[Axis](), list[Axis](), list[Axis]()
    for axis, own in zip(kernel.body.spatial, kernel.root.spatial, strict=True):
        if axis not in tile.cuts:
            blocks.append(own)
            continue
        cut = tile.cuts[axis]
        block, own = script.split(root, own, cut.size, shift=True)
        # Neighbouring threads take neighbouring words of the last axis, so a thread's words lie apart.
        together = cut.each if axis is not last else _WORD if cut.each % _WORD == 0 else 1
        if together < cut.each:
            stride, own = script.split(root, own, cut.threads * together)
            strides.append(stride)
        thread, own = script.split(root, own, together)
        blocks.append(block)
        threads.append(thread)
        elements.append(own)
    script.reorder(root, [*blocks, *strides, *threads, *elements])
    script.bind(root, script.fuse(root, blocks), _BLOCKS)
    for stride in strides:
        script.bind(root, stride, "vthread")
    script.unroll(root, *elements)
    thread = script.fuse(root, threads)
    script.bind(root, thread, _THREADS)
    return thread


def _fetch(script: Script, cache: Stage, operand: Access, tile: Tile) -> None:
    """The block's threads copy an operand together, in the order of its memory.

    It is kept with an axis of the tile last, so that the threads' reads of it don't meet in one bank.
    """
    axes = cache.require_compute("schedule").axis
    moving = [n for axis, cut in tile.cuts.items() if cut.size > 1 and (n := operand.dimension(axis)) is not None]
    if moving and any(length(axis) > 1 for axis in axes[max(moving) + 1 :]):
        script.reorder_storage(cache, axes[max(moving)])
        script.storage_align(cache, axes[-1], 2 * _WORD, _WORD)
    rounds, thread = script.split(cache, script.fuse(cache, axes), tile.threads)
    script.bind(cache, thread, _THREADS)
    script.unroll(cache, rounds)
