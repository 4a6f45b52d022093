"""The register tiles of a reduction on a CPU, ranked by a cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.ir.shapes import ceil_div
from tilewright.target import CpuTarget
from tilewright.te.auto.loops import Access, Loops, arithmetic, length, points
from tilewright.te.tensor import Axis

_MOST_TILES = 24
_LATENCY = 4.5
"""Cycles from one step of a sum to the next."""
_WORTH_PACKING = 8
"""How many results must share an operand."""


@dataclass(frozen=True, eq=False)
class Tile:
    """`vectors` of `lanes` along one axis, for each point of a box of others. Along a reduction axis, each lane holds
    a partial result."""

    along: Axis
    lanes: int
    vectors: int
    rows: dict[Axis, int]

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def sizes(self) -> dict[Axis, int]:
        return {**self.rows, self.along: self.width}

    @property
    def registers(self) -> int:
        return self.vectors * math.prod(self.rows.values())

    def name(self, loops: Loops) -> str:
        """Such as "6x16v" for 6 rows of 16 lanes, or "1x4/1x8v" with the lanes along a second reduction axis."""
        sizes = self.sizes
        parts = ["x".join(f"{sizes.get(a, 1)}{'v' * (a is self.along)}" for a in axes) for axes in loops.axes]
        return "/".join(parts) if self.along.is_reduction else parts[0]


def lanes_of(loops: Loops, target: CpuTarget) -> int:
    """Narrow floats are computed as float32."""
    dtype = loops.op.body[0].dtype if loops.reduction is None else loops.reduction.dtype
    return max(target.vector_bits // (8 * max(dtype.bytes, 4)), 1)


def packable(loops: Loops, along: Axis) -> list[Access]:
    """The operands that could be copied so that a task's vectors lie one after another."""
    return [
        operand
        for operand in loops.operands
        if operand.dimension(along) is not None and points(loops.sharing(operand)) >= _WORTH_PACKING
        if loops.is_contraction and not along.is_reduction
    ]


def ranked_tiles(loops: Loops, target: CpuTarget, *, in_one_row: bool = False) -> list[Tile]:
    """The best predicted first. There are none if no axis is long enough for a vector."""
    cycles = {}
    for along in _vector_axes(loops):
        packed = packable(loops, along)
        loads = [(load, load.stride(along)) for load in loops.loads(packed)] + [(operand, 1) for operand in packed]
        operations = max(arithmetic(*loops.terms), 1)
        for tile in _tiles(loops, along, target, in_one_row):
            # Each vector of a factor stays in a register while the rows pass by.
            if tile.registers + (tile.vectors + 1 if tile.rows else 2) <= target.registers:
                cycles[tile] = _cycles(loops, tile, loads, operations) + _packing_cycles(loops, along, packed)
    return sorted(cycles, key=cycles.__getitem__)[:_MOST_TILES]


def _vector_axes(loops: Loops) -> list[Axis]:
    depth = [axis for axis in loops.reduced if loops.can_regroup and length(axis) >= 8]
    return [*(axis for axis in reversed(loops.spatial) if length(axis) > 1), *depth]


def _tiles(loops: Loops, along: Axis, target: CpuTarget, in_one_row: bool) -> Iterator[Tile]:
    lanes = min(lanes_of(loops, target), 1 << length(along).bit_length() - 1)
    others = [axis for axis in reversed(loops.spatial) if axis is not along and length(axis) > 1 and not in_one_row]
    boxes = [{}, *({axis: size} for axis in others for size in range(2, min(length(axis), 14) + 1))]
    if along.is_reduction and len(others) > 1:
        sizes = [range(2, min(length(axis), 5) + 1) for axis in others]
        boxes += [{others[1]: rows, others[0]: columns} for rows in sizes[1] for columns in sizes[0]]
    for vectors in range(1, min(length(along) // lanes, 4) + 1):
        yield from (Tile(along, lanes, vectors, box) for box in boxes)


def _cycles(loops: Loops, tile: Tile, loads: Sequence[tuple[Access, float]], operations: int) -> float:
    """Two vector operations and two loads a cycle, and then the tile's way to memory."""
    sizes = tile.sizes
    tiles = math.prod(ceil_div(length(axis), sizes.get(axis, 1)) for axis in loops.spatial)
    steps = math.prod(ceil_div(length(axis), sizes.get(axis, 1)) for axis in loops.reduced)
    loading = 0.0
    for load, stride in loads:
        count = math.prod(size for axis, size in tile.rows.items() if axis in load.axes)
        # A strided vector is shuffled together from several, or gathered lane by lane.
        loading += count * (tile.vectors * min(6 * stride - 5, 2 * tile.lanes) if stride else 1)
    step = max(tile.registers * operations / 2, loading / 2, _LATENCY) + 0.1 * loading + 0.25
    if not loops.is_contraction:
        step *= 1 + 0.03 * math.prod(tile.rows.values())  # each row is one more stream from memory
    if tile.along.is_reduction:
        tail = length(tile.along) % tile.width != 0
        return tiles * (steps * step * (1 + 0.3 * tail) + tile.registers * tile.lanes * (2 + 2 * tail))
    is_contiguous = tile.along is next(axis for axis in reversed(loops.spatial) if length(axis) > 1)
    return tiles * (steps * step + tile.registers * (2 if is_contiguous else 2 * tile.lanes))


def _packing_cycles(loops: Loops, along: Axis, packed: Sequence[Access]) -> float:
    extents = {axis: length(axis) for axis in (*loops.spatial, *loops.reduced)}
    return sum(math.prod(operand.box(extents)) * (0.5 if operand.stride(along) == 1 else 2) for operand in packed)
