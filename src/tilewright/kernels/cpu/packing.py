"""Puts weights in the order in which a micro-kernel reads them: constants once, and live ones at each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import ops
from tilewright.ir import Buffer, Builder, Dim, Expr, Load, Var, as_index, minimum, select
from tilewright.ir.expr import address
from tilewright.ir.intrinsics import prefetch
from tilewright.ir.shapes import ceil_div, is_one, product, round_up, unravel
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.arithmetic import Words
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.cpu.tile import CACHE_LINE
from tilewright.kernels.operand import Arrange, Array, Operand
from tilewright.kernels.recorder import Recorder
from tilewright.kernels.reductions import load_steps
from tilewright.te import Tensor, compute

Place: TypeAlias = Callable[[Sequence[Expr], Expr, Expr], Expr]
"""The element that holds a point of the depth, for a vector and a lane."""
_STEPS_AHEAD = 16
# For each vector that is packed.
_COPY_CYCLES = 4
_TRANSPOSE_CYCLES = 6
_GATHER_CYCLES_PER_LANE = 2


def rearranged(recorder: Recorder, machine: Machine, operand: Operand, arrange: Arrange) -> Buffer:
    """What operators make of an operand: once for a constant, and otherwise by a launch of its own."""
    if operand.is_constant:
        return recorder.prepared(operand, arrange)
    result = operand.through(arrange)
    first = nest.stored(recorder, machine, result, tuple(range(len(result.shape))))[[0] * len(result.shape)]
    assert isinstance(first, Load)
    return first.buffer


def pack_columns(x: Array, depth_axes: int, vectors: int, lanes: int, terms: int = 1) -> Array:
    """From (*batch, *depth, columns) to (*batch, panels, *steps, vectors, lanes, terms).

    A step is `terms` neighbours along the last axis of the depth, which is padded with zeros to whole steps.
    """
    padding = round_up(x.shape[-2], terms) - x.shape[-2]
    padded = ops.pad(x, widths=[*[(0, 0)] * (x.ndim - 2), (0, padding), (0, 0)]) if padding else x
    return _panels(padded, depth_axes=depth_axes, vectors=vectors, lanes=lanes, terms=terms)


@ops.operator(ops.Kind.MOVEMENT)
def _panels(x: Tensor, *, depth_axes: int, vectors: int, lanes: int, terms: int) -> Tensor:
    spans, split = Spans(x.shape[-1], lanes), x.ndim - 1 - depth_axes

    def element(*i: Expr) -> Expr:
        panel, *outer, step, vector, lane, term = i[split:]
        return x[(*i[:split], *outer, step * terms + term, spans.start(panel * vectors + vector) + lane)]

    steps = (*x.shape[split:-2], x.shape[-2] // terms)
    return compute((*x.shape[:split], ceil_div(spans.count, vectors), *steps, vectors, lanes, terms), element, "panels")


class LiveColumns:
    """Reads an operand of the shape (columns, *depth) as vectors of `lanes` columns, in the order of its memory.

    PyTorch's weights lie column by column. They are read along the depth, and transposed in registers.
    An element may be a word of several terms.
    """

    def __init__(self, source: Operand, lanes: int) -> None:
        self._terms = terms = source.terms if isinstance(source, Words) else 1
        self._source, self._spans = source, Spans(source.shape[0], lanes)
        axes = [Var(f"i{n}") for n in range(len(source.shape))]
        found = load_steps([source[axes]], dict(zip(axes, source.shape, strict=True)))
        self._column_step, *steps = (found[axis] for axis in axes)
        depth = source.shape[1:]
        self._outer = sorted(range(len(depth)), key=lambda axis: 0 if is_one(depth[axis]) else -steps[axis])
        self._run: list[int] = []
        """The axes of the depth along which a column's elements are neighbours."""
        length = 1
        while self._outer and isinstance(size := depth[self._outer[-1]], int):
            if size != 1 and steps[self._outer[-1]] != length * terms:
                break
            self._run, length = [self._outer.pop(), *self._run], length * size
        is_power_of_two = lanes & (lanes - 1) == 0
        self.transposes = is_power_of_two and 1 < lanes <= length
        self.is_dense = not self._outer and self._column_step == length * terms
        """Whether the columns follow each other in memory."""

    @property
    def cycles(self) -> int:
        """For each vector."""
        if self.transposes:
            return _TRANSPOSE_CYCLES
        return _COPY_CYCLES if self._column_step == 1 else _GATHER_CYCLES_PER_LANE * self._spans.width

    def copy(self, b: Builder, first: Expr, vectors: int, place: Place, *, is_fetched: bool = False) -> None:
        """Stores so many vectors of columns, from the vector `first` on. They may have been fetched into the cache."""
        if self.transposes:
            with b.loop(vectors, "vector") as vector:
                ahead = None if is_fetched else self.start(first + vector + 1)
                self._transpose(b, first + vector, lambda point, lane: place(point, vector, lane), ahead)
            return
        spans = self._spans
        with b.loops(self._source.shape[1:], "k") as point, b.unroll(vectors) as vector:
            later = self._fetchable(spans.start(first + vector), point[0] + _STEPS_AHEAD, *point[1:])
            if self._column_step == 1 and later is not None:
                b.evaluate(prefetch(address(later.buffer, later.index), 2))
            if not isinstance(spans.extent, int):
                with b.vectorize(spans.width) as lane:
                    b.store(place(point, vector, lane), 0)  # whatever was here could be a denormal, which is slow
            with spans.vector(b, first + vector) as (column, offset):
                element = place(point, vector, offset)
                b.store(element, self._source[(column, *point)].astype(element.dtype))

    def _transpose(
        self, b: Builder, span: Expr, place: Callable[[Sequence[Expr], Expr], Expr], ahead: Load | None
    ) -> None:
        source, spans, lanes = self._source, self._spans, self._spans.width
        outer, run = ([source.shape[1 + axis] for axis in axes] for axes in (self._outer, self._run))
        along = Spans(product(run), lanes)
        with b.loops(outer, "k") as at, b.loop(along.count, "span") as number:

            def point(offset: Expr) -> list[Expr]:
                indices = [*at, *unravel(along.start(number) + offset, run)]
                return [indices[[*self._outer, *self._run].index(axis)] for axis in range(len(indices))]

            if ahead is not None:
                line, size = CACHE_LINE // ahead.dtype.bytes, lanes * lanes * self._terms
                with b.unroll(math.ceil(size / line), "line") as offset:
                    b.evaluate(prefetch(address(ahead.buffer, ahead.index + number * size + offset * line), 2))
            dtype = place(point(as_index(0)), as_index(0)).dtype
            block = b.allocate("block", dtype, [lanes, lanes])
            with b.unroll(lanes, "row") as row:
                column = spans.start(span) + row
                column = column if isinstance(spans.extent, int) else minimum(column, spans.extent - 1)
                self._read_run(b, block, row, lambda lane: (column, *point(lane)))
            block = transposed(b, block, lanes)
            with b.unroll(lanes, "row") as row, b.vectorize(lanes) as lane:
                b.store(place(point(row), lane), block[row, lane])

    def _read_run(self, b: Builder, block: Buffer, row: Expr, indices: Callable[[Expr], Sequence[Expr]]) -> None:
        """The terms of words are moved as they lie, rather than being parted and joined again."""
        source, lanes = self._source, self._spans.width
        if not isinstance(source, Words):
            with b.vectorize(lanes) as lane:
                b.store(block[row, lane], source[indices(lane)].astype(block.dtype))
            return
        dtype = source.part(indices(as_index(0)), 0).dtype
        parts = b.alias("parts", dtype, [lanes * source.terms], block.address(row, 0))
        with b.vectorize(lanes * source.terms) as lane:
            b.store(parts[lane], source.part(indices(lane // source.terms), lane % source.terms))

    def start(self, span: Expr) -> Load | None:
        """The first element of a vector of columns, if the later ones follow it in memory."""
        return self._fetchable(span * self._spans.width, *[0] * len(self._source.shape[1:])) if self.is_dense else None

    def _fetchable(self, *indices: Dim) -> Load | None:
        """An element that may lie past the end, unless finding its address would itself read memory."""
        source = self._source
        element = source.part(list(map(as_index, indices)), 0) if isinstance(source, Words) else source[indices]
        return element if isinstance(element, Load) and not element.index.is_data else None


def transposed(b: Builder, block: Buffer, lanes: int) -> Buffer:
    """Of a square block whose side is a power of two, by rounds of shuffles that each take two rows."""
    side = min(lanes, max(16 // block.dtype.bytes, 2), 4)

    def interleave(block: Buffer, row: int, lane: Expr) -> Expr:
        """Enough rounds of this transpose each small square, whose rows every processor can interleave at once."""
        first = row - row % side + row % side // 2
        source = lane - lane % side + row % 2 * (side // 2) + lane % side // 2
        return select((lane % 2).equal(0), block[first, source], block[first + side // 2, source])

    def swap(bit: int, block: Buffer, row: int, lane: Expr) -> Expr:
        """One bit of the row with that of the lane."""
        return select((lane & bit).equal(row & bit), block[row, lane], block[row ^ bit, lane ^ bit])

    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        shuffled = b.allocate("block", block.dtype, block.shape)
        for row in range(lanes):
            with b.vectorize(lanes) as lane:
                b.store(
                    shuffled[row, lane], interleave(block, row, lane) if bit < side else swap(bit, block, row, lane)
                )
        block = shuffled
    return block
