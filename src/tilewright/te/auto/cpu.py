"""Loops for a CPU: tasks for its threads, blocks for its caches, and tiles for its vector registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.shapes import ceil_div, is_static
from tilewright.runtime.cpu.host import available_cores
from tilewright.target import CpuTarget
from tilewright.te.auto import structure
from tilewright.te.auto.cpu_tiles import Tile, lanes_of, packable, ranked_tiles
from tilewright.te.auto.loops import Access, Loops, length, points
from tilewright.te.auto.script import Script
from tilewright.te.auto.structure import Appetite, Reduction, Rows
from tilewright.te.stage import Stage
from tilewright.te.tensor import Axis

_WORTH_THREADS = 1 << 15
"""The operations below which waking the other threads costs more than it saves."""
_TASKS_PER_CORE = 8
_LONGEST_RUN = 4096
"""Elements of a row that one task of a map takes."""
_SPANS = (1024, 256, 128, 64, 32, 16, 8, 4, 1)
_SHORTEST_SPAN = 16
"""Fewer tiles don't repay the packing."""


def schedule(script: Script, target: CpuTarget) -> None:
    for kernel in structure.kernels(script, Appetite(recomputing=3, row_bytes=target.l2_bytes // 2, results=16)):
        if isinstance(kernel, Rows):
            _rows(script, kernel, target)
        elif isinstance(kernel, Reduction) and (tiles := ranked_tiles(kernel.body, target)):
            _Tiling(script, kernel, tiles, target).apply()
        else:
            if isinstance(kernel, Reduction) and kernel.body is not kernel.root:
                _map(script, kernel.body, target)
            _map(script, kernel.root, target)


def _part(whole: int, most: int) -> int:
    """From half of `most` up to it, the largest size among those whose parts overhang the whole least."""
    return min(range(most, most // 2, -1), key=lambda size: -whole % size)


def _tasks(script: Script, stage: Stage, axes: Sequence[Axis], work: int) -> Axis:
    tasks = script.fuse(stage, axes)
    if work >= _WORTH_THREADS:
        script.parallel(stage, tasks)
    return tasks


def _vectors(script: Script, loops: Loops, axis: Axis, target: CpuTarget, extent: int) -> tuple[Axis, Axis]:
    """Vectorizes a loop of a stage that has no reduction. Gives the loops over its vectors and over their lanes."""
    lanes = lanes_of(loops, target)
    widths = [min(lanes * count, 1 << extent.bit_length() - 1) for count in (2, 1, 4)]
    outer, inner = script.split(loops.stage, axis, script.choose(loops.stage, "width", widths), shift=True)
    script.vectorize(loops.stage, inner)
    return outer, inner


def _map(script: Script, loops: Loops, target: CpuTarget) -> None:
    stage, axes = loops.stage, [axis for axis in loops.spatial if length(axis) > 1]
    if not axes:
        return
    *outer, last = loops.spatial[: loops.spatial.index(axes[-1]) + 1]
    if loops.reduces:
        _tasks(script, stage, [*outer, last], loops.work)
        return
    # A transposition goes in strips, so that the cache lines that it reads are used up.
    strided = [access for access in loops.accesses if access.stride(last) > 4]
    across = next((axis for axis in axes[:-1] if any(access.stride(axis) == 1 for access in strided)), None)
    strip: list[Axis] = []
    if across is not None:
        height = script.choose(stage, "strip", [min(size, length(across)) for size in (32, 16, 8, 1)])
        outer[outer.index(across)], *strip = script.split(stage, across, height, shift=True)
    if length(last) > 2 * _LONGEST_RUN or (not outer and not is_static([last.extent])):
        runs, last = script.split(stage, last, _LONGEST_RUN, shift=True)
        outer.append(runs)
    vectors, lanes = _vectors(script, loops, last, target, length(last))
    script.reorder(stage, [*outer, vectors, *strip, lanes])
    _tasks(script, stage, outer or [vectors], loops.work)


def _rows(script: Script, kernel: Rows, target: CpuTarget) -> None:
    root, everything = kernel.root, [*kernel.members, kernel.root]
    rows = _tasks(script, root.stage, root.spatial[: kernel.rank], sum(loops.work for loops in everything))
    for member in kernel.members:
        script.compute_at(member.stage, root.stage, rows)
    for loops in everything:
        within = loops.spatial[kernel.rank :]
        last = next((axis for axis in reversed(within) if length(axis) > 1), None)
        if not loops.reduces and last is not None:
            _vectors(script, loops, last, target, length(last))
        elif loops.is_regular:
            tiles = ranked_tiles(loops, target, in_one_row=True)
            if tiles := [tile for tile in tiles if tile.along.is_reduction or tile.along in within]:
                place = (loops.stage, within[-1]) if within else (root.stage, rows)
                _reduce_in_row(script, loops, _choose_tile(script, loops, tiles), place)


def _reduce_in_row(script: Script, loops: Loops, tile: Tile, place: tuple[Stage, Axis]) -> None:
    """`place` is the innermost loop around one result."""
    stage = loops.stage
    if tile.along.is_reduction:
        script.compute_at(_partial_sums(script, stage, tile, loops.spatial), *place)
    else:
        lanes = script.split(stage, tile.along, tile.width)[1]
        script.reorder(stage, [*(leaf for leaf in stage.leaves if leaf is not lanes), lanes])
        script.vectorize(stage, lanes)


def _choose_tile(script: Script, loops: Loops, tiles: Sequence[Tile]) -> Tile:
    by_name = {tile.name(loops): tile for tile in tiles}
    return by_name[script.choose(loops.stage, "tile", by_name)]


def _partial_sums(script: Script, stage: Stage, tile: Tile, spatial: Sequence[Axis]) -> Stage:
    """A stage that holds a tile whose lanes lie along a reduction axis. `spatial` are the axes that the tile names."""
    partial = script.rfactor(stage, script.split(stage, tile.along, tile.width)[1], -1)
    *own, lanes = partial.require_compute("schedule").axis
    _hold_in_registers(script, partial, tile, [own[spatial.index(axis)] for axis in tile.rows], lanes)
    return partial


def _hold_in_registers(script: Script, stage: Stage, tile: Tile, rows: Sequence[Axis], along: Axis) -> None:
    """For a stage that is computed a tile at a time: its reduction goes around the unrolled tile."""
    script.reorder_storage(stage, along)
    vectors, lanes = script.split(stage, along, tile.lanes)
    inner = [*rows, vectors, lanes]
    script.reorder(stage, [*(leaf for leaf in stage.leaves if leaf not in inner), *inner])
    script.unroll(stage, *rows, vectors)
    script.vectorize(stage, lanes)


class _Tiling:
    """A task takes a block of tiles that share the packed operands. A long sum goes through the block part by part."""

    def __init__(self, script: Script, kernel: Reduction, tiles: Sequence[Tile], target: CpuTarget) -> None:
        self.script, self.root, self.body, self.target = script, kernel.root, kernel.body, target
        body, stage = kernel.body, kernel.body.stage
        self.tile = tile = _choose_tile(script, body, tiles)
        # The knobs' options follow the first tile alone, so that they are the same whichever is chosen.
        self.depth = script.choose(stage, "depth", self._depths(tiles[0]))
        self.span = script.choose(stage, "span", self._spans(tiles[0]))
        self.unrolling = script.choose(stage, "unroll", (4, 1, 9))
        always_packs = script.choose(stage, "pack", ("auto", "always") if body.is_contraction else ("auto",)) != "auto"
        self.packed = [each for each in packable(body, tile.along) if always_packs or self._needs_packing(each, tile)]
        if tile.along.is_reduction:
            self.depth = 0

    def _bytes(self, operand: Access, extents: dict[Axis, int]) -> int:
        """Of what the whole reduction reads, for a box of results."""
        depth = {axis: length(axis) for axis in self.body.reduced}
        return math.prod(operand.box(depth | extents)) * operand.tensor.dtype.bytes

    def _needs_packing(self, operand: Access, tile: Tile) -> bool:
        """It doesn't if it is contiguous and stays in the first cache, or if the taps of a window overlap in it."""
        whole = self._bytes(operand, {tile.along: length(tile.along)})
        is_window = len(operand.steps[operand.dimension(tile.along) or 0] or ()) > 1
        return operand.stride(tile.along) != 1 or (whole > self.target.l1_bytes and not is_window)

    def _depths(self, tile: Tile) -> list[int]:
        """How much of the longest reduction axis goes into a part. Zero is all of it."""
        body = self.body
        if not (body.is_contraction and body.can_regroup and body.is_static):
            return [0]
        longest = length(max(body.reduced, key=length))
        wanted = [steps * longest // body.depth for steps in (640, 320, 1280, 160)]
        depths = [_part(longest, most) for most in wanted if 0 < most < longest]
        panel = sum(self._bytes(operand, tile.sizes) for operand in packable(body, tile.along))
        return [*depths, 0] if panel > self.target.l2_bytes // 4 else [0, *depths]

    def _spans(self, tile: Tile) -> list[int]:
        """The most tiles in a task. First comes the longest span that leaves each core enough tasks."""
        if not self.body.is_contraction:
            return [1, 16]
        tiles = math.prod(ceil_div(length(axis), tile.sizes.get(axis, 1)) for axis in self.body.spatial)
        longest = max(tiles // (_TASKS_PER_CORE * available_cores()), _SHORTEST_SPAN)
        best = next(span for span in _SPANS if span <= longest)
        return sorted(_SPANS, key=lambda span: abs(math.log2(span / best)))

    def _block(self) -> dict[Axis, int]:
        """The extents of a task along the axes where it has more than a tile, from the innermost."""
        body, block, room = self.body, {}, self.span
        for axis in reversed(body.spatial):
            size = self.tile.sizes.get(axis, 1)
            tiles = ceil_div(length(axis), size)
            if min(tiles, room) > 1 and not any(axis in operand.axes for operand in self.packed):
                # Parts of a sum add to the block, whose tiles then may not overlap.
                overlaps = self.depth > 0 and length(axis) % size != 0
                count = _part(tiles, min(room, tiles - overlaps))
                block[axis], room = count * size, room // count
        return block

    def apply(self) -> None:
        script, body, tile, root = self.script, self.body, self.tile, self.root.stage
        sums = script.cache_write(root, "local") if self.root is body else body.stage
        sizes, block = tile.sizes, self._block()
        # The root's loops: over tasks, over the tiles of a task, and within what `sums` holds at a time.
        tasks, tiles, inner = dict[Axis, Axis](), list[Axis](), list[Axis]()
        for axis, own in zip(body.spatial, self.root.spatial, strict=True):
            if axis in block and (block[axis] < length(axis) or not is_static([axis.extent])):
                tasks[axis], own = script.split(root, own, block[axis], shift=True)
            if axis in sizes and not (self.depth and axis in block):
                own, elements = script.split(root, own, sizes[axis], shift=True)
                inner.append(elements)
            if axis not in block:
                tasks[axis] = own
            else:
                (inner if self.depth else tiles).append(own)
        if inner and length(inner[-1]) > 1:
            self._vectorize_stores(inner)
        # Tasks that follow one another read the same block of the operands that aren't packed.
        outer = [tasks[axis] for axis in sorted(tasks, key=lambda axis: bool(self.packed) and axis is tile.along)]
        script.reorder(root, [*outer, *tiles, *inner])
        task = _tasks(script, root, outer, body.work)
        script.compute_at(sums, root, tiles[-1] if tiles else task)
        if tile.along.is_reduction:
            partial = _partial_sums(script, sums, tile, body.spatial)
            script.compute_at(partial, root, tiles[-1] if tiles else task)
        elif self.depth:
            self._sum_in_parts(sums, block)
        else:
            self._sum_tile(sums, (root, task))

    def _vectorize_stores(self, inner: list[Axis]) -> None:
        script, root = self.script, self.root.stage
        # One vector may span up to four registers, if their number is a power of two.
        if length(inner[-1]) > 4 * self.tile.lanes or self.tile.vectors == 3:
            inner[-1:] = script.split(root, inner[-1], min(self.tile.lanes, length(inner[-1])), shift=True)
        script.vectorize(root, inner[-1])

    def _sum_in_parts(self, sums: Stage, block: dict[Axis, int]) -> None:
        script, tile = self.script, self.tile
        own = dict(zip(self.body.spatial, sums.require_compute("schedule").axis, strict=True))
        partial = script.rfactor(sums, script.split(sums, max(self.body.reduced, key=length), self.depth)[0], 0)
        parts, tiles, inner = sums.leaves[-1], list[Axis](), dict[Axis, Axis]()
        script.reorder_storage(sums, own[tile.along])
        for axis, loop in own.items():
            if axis in tile.sizes:
                loop, inner[axis] = script.split(sums, loop, tile.sizes[axis])
            tiles.append(loop)
        rows, (vectors, lanes) = [inner[axis] for axis in tile.rows], script.split(sums, inner[tile.along], tile.lanes)
        script.reorder(sums, [parts, *tiles, *rows, vectors, lanes])
        script.unroll(sums, *rows, vectors)
        script.vectorize(sums, lanes)
        script.compute_at(partial, sums, tiles[-1])
        self._sum_tile(partial, (sums, parts))

    def _sum_tile(self, stage: Stage, packing_place: tuple[Stage, Axis]) -> None:
        script, tile, op = self.script, self.tile, stage.require_compute("schedule")
        own = dict(zip(reversed(self.body.spatial), reversed(op.axis), strict=False))
        _hold_in_registers(script, stage, tile, [own[axis] for axis in tile.rows], own[tile.along])
        self._unroll_steps(stage, op.reduce_axis)
        for operand in self.packed:
            panel = script.cache_read(operand.tensor, "local", stage)
            script.compute_at(panel, *packing_place)
            along = panel.require_compute("schedule").axis[operand.dimension(tile.along) or 0]
            script.reorder_storage(panel, along)
            vectors, lanes = script.split(panel, along, tile.lanes)
            script.reorder(panel, [*(leaf for leaf in panel.leaves if leaf not in (vectors, lanes)), vectors, lanes])
            script.vectorize(panel, lanes)

    def _unroll_steps(self, stage: Stage, axes: Sequence[Axis]) -> None:
        """The innermost loops of the reduction, as far as they are short, or else a part of the last."""
        short = [axis for n, axis in enumerate(axes) if points(axes[n:]) <= self.unrolling]
        if points(short) > 1 and is_static(axis.extent for axis in short):
            self.script.unroll(stage, *short)
        elif self.unrolling > 1 and is_static([axes[-1].extent]) and length(axes[-1]) % 4 == 0:
            factor = math.gcd(length(axes[-1]), 1 << self.unrolling.bit_length() - 1)
            self.script.unroll(stage, self.script.split(stage, axes[-1], factor)[1])
