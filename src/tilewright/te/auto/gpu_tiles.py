"""The tiles of a contraction on a GPU, ranked by a cost model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.shapes import ceil_div
from tilewright.target import GpuTarget
from tilewright.te.auto.loops import Access, Loops, length
from tilewright.te.tensor import Axis

_MOST_TILES = 40
_MOST_THREADS = 512
_MOST_SHARED_BYTES = 48 << 10


class Cut(NamedTuple):
    """Of one axis: how many threads of a block lie along it, and how many elements each takes."""

    threads: int
    each: int

    @property
    def size(self) -> int:
        return self.threads * self.each


@dataclass(frozen=True, eq=False)
class Tile:
    cuts: dict[Axis, Cut]

    @property
    def threads(self) -> int:
        return math.prod(cut.threads for cut in self.cuts.values())

    @property
    def each(self) -> int:
        return math.prod(cut.each for cut in self.cuts.values())

    @property
    def sizes(self) -> dict[Axis, int]:
        return {axis: cut.size for axis, cut in self.cuts.items()}

    def name(self, loops: Loops) -> str:
        """Such as "16*4,16*8": for each axis, the threads and the elements of each."""
        return ",".join("{}*{}".format(*self.cuts.get(axis, Cut(1, 1))) for axis in loops.spatial)

    def overhang(self) -> float:
        """The elements that its blocks compute, for each that is wanted."""
        return math.prod(ceil_div(length(axis), size) * size / length(axis) for axis, size in self.sizes.items())


def staged(loops: Loops) -> list[Access]:
    """The operands that a block's threads share."""
    return [each for each in loops.operands if loops.sharing(each) and not each.axes.isdisjoint(loops.reduced)]


def depth_step(loops: Loops, tile: Tile, steps: int, target: GpuTarget) -> dict[Axis, int] | None:
    """How much of each reduction axis is in shared memory at once: about `steps` in all, or fewer if need be."""
    extents, room = {}, steps
    for axis in reversed(loops.reduced):
        is_window = length(axis) <= 7 and room * 2 >= length(axis)
        fitting = [n for n in range(min(length(axis), max(room, 1)), 0, -1) if length(axis) % n == 0 or n == room]
        exact = next(n for n in fitting if length(axis) % n == 0)
        extents[axis] = length(axis) if is_window else exact if 2 * exact > room else fitting[0]
        room = max(round(room / extents[axis]), 1)
    boxes = [(operand, operand.box(tile.sizes | extents)) for operand in staged(loops)]
    # A transposed operand is padded by a word in each row.
    needed = sum(math.prod(box) * (1 + 1 / tile.threads**0.5) * operand.tensor.dtype.bytes for operand, box in boxes)
    if 2 * needed <= min(target.max_shared_bytes, _MOST_SHARED_BYTES):
        return extents
    return depth_step(loops, tile, steps // 2, target) if steps > 1 else None


def ranked_tiles(loops: Loops, target: GpuTarget) -> list[Tile]:
    """The best predicted first. There are none unless two operands can be staged."""
    operands = staged(loops)
    if not loops.is_static or len(operands) < 2:
        return []
    one, other = (loops.sharing(operand) for operand in operands[:2])
    sides = [[axis for axis in own if axis not in rest] for own, rest in ((one, other), (other, one))]
    pairs = itertools.product(*map(_side_tiles, sides))
    kinds = {Tile(rows.cuts | columns.cuts): (rows.each, columns.each) for rows, columns in pairs}
    fitting = [tile for tile in kinds if tile.threads <= min(target.max_threads, _MOST_THREADS)]
    # Tiles that differ only in where their threads lie run much alike, so the best stands for all.
    best: dict[tuple[int, ...], Tile] = {}
    for tile in sorted(fitting, key=lambda tile: _cycles(loops, tile, operands, target)):
        kind = (*kinds[tile], (tile.threads - 1).bit_length())
        if len(best) < _MOST_TILES and kind not in best and depth_step(loops, tile, 1, target):
            best[kind] = tile
    return list(best.values())


def _cuts(axis: Axis) -> Iterator[Cut]:
    for threads, each in itertools.product((1, 2, 4, 7, 8, 14, 16, 32), (1, 2, 4, 7, 8)):
        size = threads * each
        if size <= length(axis) and (size % 7 != 0 or length(axis) % size == 0):
            yield Cut(threads, each)


def _side_tiles(axes: Sequence[Axis]) -> list[Tile]:
    """For each count of threads and of elements, the way to spread them over the last two axes that wastes least."""
    best: dict[tuple[int, int], Tile] = {}
    tiles = (Tile(dict(zip(axes[-2:], cuts, strict=True))) for cuts in itertools.product(*map(_cuts, axes[-2:])))
    for tile in sorted(tiles, key=lambda tile: (tile.overhang(), -tile.cuts[axes[-1]].threads if axes else 0)):
        if tile.threads <= 64 and tile.each <= 8:
            best.setdefault((tile.threads, tile.each), tile)
    return list(best.values())


def _cycles(loops: Loops, tile: Tile, operands: Sequence[Access], target: GpuTarget) -> float:
    """Of one step of the reduction, on the busiest multiprocessor. The weights were fitted to an H100."""
    sizes = tile.sizes
    blocks = math.prod(ceil_div(length(axis), sizes.get(axis, 1)) for axis in loops.spatial)
    warps, rounds = ceil_div(tile.threads, 32), ceil_div(blocks, target.multiprocessors)
    depth = {axis: length(axis) for axis in loops.reduced}
    reads = sum(math.prod(cut.each for axis, cut in tile.cuts.items() if axis in x.axes) for x in operands)
    fetches = sum(math.prod(operand.box(sizes | depth)) for operand in operands) / loops.depth / tile.threads
    instructions = tile.each + 5 * reads + 10 * fetches
    # A multiprocessor needs several warps to hide the waits of one.
    resident = min(warps * rounds, 2048 // (tile.each + 32))
    return rounds * warps * instructions * (1 + 4 / resident)
