"""Depthwise convolution and pooling: lanes run over channels, and a tile of neighbouring outputs shares its loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright import ops
from tilewright.graph import Node
from tilewright.graph.layout import channels_last
from tilewright.ir import Builder, Dim, Expr, as_index, binary, cast, const, if_then_else, maximum, minimum
from tilewright.ir.shapes import ceil_div, is_one, is_static, product, ravel, same_size
from tilewright.ir.summation import Blocks, blocked
from tilewright.kernels.cpu import nest
from tilewright.kernels.cpu.machine import TILED, Machine, Spans, parallel_loops, share
from tilewright.kernels.cpu.packing import pack_columns, rearranged
from tilewright.kernels.cpu.tile import CACHE_LINE
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Array, Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import Slide, averaged_count, inside

_WIDEST_WINDOW = 15
_WIDEST_TILE = 8
_TAPS_AT_ONCE = 4
"""Of a window that is too wide to write out."""
_SHARED_CHANNELS = 64
_BLOCKS = Blocks(size=16, plain=512)
"""A sum of more than 512 taps is carried after every 16 turns or lines of its window."""


def applies(node: Node) -> bool:
    if node.op is ops.conv:
        w = node.operands[1]
        if not (is_static(w.shape) and is_one(w.shape[1]) and same_size(w.shape[0], node.attrs.get("groups", 1))):
            return False
    elif node.op not in (ops.max_pool, ops.average_pool):
        return False
    return not is_one(node.output.shape[1]) and (node.op is ops.conv or node.attrs["window"][-1].size <= _WIDEST_WINDOW)


@dataclass(frozen=True)
class Patch:
    """The outputs that stay in registers: so many neighbours along a line, by so many vectors of channels."""

    width: int
    vectors: int


def candidates(fused: Fused, machine: Machine) -> list[Patch]:
    """The one that should be fastest, then the others by how like it they are."""
    (_, channels, *_, line), registers = fused.shape, machine.target.registers
    vectors = _vectors(fused, machine)
    best = Patch(_tile_width(line, fused.attrs["window"][-1], registers // vectors), vectors)
    most_vectors = channels // machine.lanes(accumulator(fused.dtype)) if isinstance(channels, int) else 1
    others = {
        Patch(_even_part(line, width), count)
        for count in range(1, min(max(most_vectors, 1), 4) + 1)
        for width in range(1, (registers - 2) // count + 1)
    }
    return sorted(
        {best, *others}, key=lambda p: (abs(p.width - best.width) + 2 * abs(p.vectors - vectors), *vars(p).values())
    )


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    x = fused.operands[0]
    if not is_one((x.strides() or (0, 0))[1]):
        x = nest.stored(recorder, machine, x, channels_last(len(x.shape)))
    b, lines = Builder(), Lines(fused, recorder, machine, recorder.choose(candidates(fused, machine)))
    if len(fused.shape) > 3:
        with parallel_loops(b, [fused.shape[0], *fused.shape[2:-1]], machine, lines.cycles) as (image, *line):
            lines.emit(b, x, image, line)
    else:  # there is one line, so threads share its channels
        parts = ceil_div(fused.shape[1], _SHARED_CHANNELS * 4 if machine.threads == 1 else _SHARED_CHANNELS)
        with parallel_loops(b, [fused.shape[0], parts], machine, ceil_div(lines.cycles, parts)) as (image, part):
            lines.emit(b, x, image, [], share(lines.channels.count, parts, part))
    recorder.launch(b, lines.name, TILED)


class Lines:
    """Computes the output a line at a time."""

    def __init__(self, fused: Fused, recorder: Recorder, machine: Machine, patch: Patch) -> None:
        self.fused, self.dtype, self.extents = fused, accumulator(fused.dtype), fused.operands[0].shape[2:]
        *self.leading, self.slide = fused.attrs["window"]
        self.channels = Spans.of(fused.shape[1], patch.vectors * machine.lanes(self.dtype))
        self.columns = Spans.of(fused.shape[-1], patch.width)
        self.weights = rearranged(recorder, machine, fused.operands[1], self._pack) if fused.op is ops.conv else None
        self.name = "pool" if self.weights is None else "depthwise"
        self.padding = const(self.dtype.lowest if fused.op is ops.max_pool else 0, self.dtype)
        self._terms = 0 if fused.op is ops.max_pool else product(slide.size for slide in fused.attrs["window"])
        self.cycles = product([*(slide.size for slide in fused.attrs["window"]), self.channels.count, fused.shape[-1]])

    def _pack(self, weights: Array) -> Array:
        """To (vectors of channels, *window, 1, lanes, 1)."""
        window = ops.squeeze(ops.transpose(ops.cast(weights, dtype=self.dtype), axes=(*range(1, weights.ndim), 0)), [0])
        return pack_columns(window, window.ndim - 1, 1, self.channels.width)

    def emit(
        self, b: Builder, x: Operand, image: Expr, line: Sequence[Expr], spans: tuple[Dim, Dim] | None = None
    ) -> None:
        """`spans` are the first and the number of the vectors of channels to compute, if not all."""
        first_span, span_count = spans or (0, self.channels.count)
        for first, checked in self._column_tiles(b):
            with b.loop(span_count, "span") as n, self.channels.vector(b, span := first_span + n) as (channel, lane):
                totals = b.allocate("totals", self.dtype, [self.columns.width])
                with b.unroll(self.columns.width) as column:
                    b.store(totals[column], self.padding)
                ranges = [_taps_inside(*each) for each in zip(self.leading, line, self.extents, strict=False)]
                counts = [count for _, count in ranges]
                with blocked(b, totals, self._terms, _BLOCKS) as end_term, b.loops(counts, "tap") as offsets:
                    taps = [start + offset for (start, _), offset in zip(ranges, offsets, strict=True)]
                    at = [slide.source(p, tap) for slide, p, tap in zip(self.leading, line, taps, strict=True)]
                    for step, uses in self._sources(b, end_term, ravel(offsets, counts)):
                        source = self.slide.source(first, 0) + step
                        valid = inside([source], self.extents[-1:]) if checked else True
                        value = b.let(
                            if_then_else(valid, cast(x[(image, channel, *at, source)], self.dtype), self.padding)
                        )
                        for offset, tap in uses:
                            b.store(
                                totals[offset], self._combine(totals[offset], value, (span, *taps, tap, 0, lane, 0))
                            )
                width = self.columns.extent
                with b.unroll(self.columns.width) as column, b.if_(isinstance(width, int) or first + column < width):
                    position = [*line, first + column]
                    self.fused.store(b, [image, channel, *position], self._result(totals[column], position))

    def _sources(
        self, b: Builder, end_term: Callable[[Expr], None], line: Expr
    ) -> Iterator[tuple[Dim, Sequence[tuple[int, Dim]]]]:
        """The slide's `shared_sources`. For a wide one, this opens a loop that takes a few taps in each turn.

        `end_term` is told of each turn, and of the end of this `line` of the window.
        """

        def some(first: Dim, count: int) -> Iterator[tuple[Dim, Sequence[tuple[int, Dim]]]]:
            for step, uses in replace(self.slide, size=count).shared_sources(self.columns.width) if count else ():
                yield first * self.slide.dilation + step, [(column, first + tap) for column, tap in uses]

        turns = self.slide.size // _TAPS_AT_ONCE if self.slide.size > _WIDEST_WINDOW else 0
        if turns:
            with b.loop(turns, "turn") as turn:
                yield from some(turn * _TAPS_AT_ONCE, _TAPS_AT_ONCE)
                end_term(line * (turns + 1) + turn)
        yield from some(turns * _TAPS_AT_ONCE, self.slide.size - turns * _TAPS_AT_ONCE)
        end_term(line * (turns + 1) + turns)

    def _combine(self, total: Expr, value: Expr, weight: tuple[Dim, ...]) -> Expr:
        if self.weights is not None:
            return value * self.weights[weight] + total
        return maximum(value, total) if self.fused.op is ops.max_pool else total + value

    def _result(self, total: Expr, position: Sequence[Expr]) -> Expr:
        if self.fused.op is not ops.average_pool:
            return total
        count = averaged_count(
            self.fused.attrs["window"], position, self.extents, self.fused.attrs.get("count_padding", False)
        )
        return binary("div", total, cast(count, self.dtype))

    def _column_tiles(self, b: Builder) -> Iterator[tuple[Expr, bool]]:
        """Opens code for each kind of tile in turn. Gives its first column, and whether it may touch the padding."""
        columns, slide, count = self.columns, self.slide, self.columns.count

        def clear(number: Dim) -> Expr:
            first = columns.start(number)
            return (slide.source(first, 0) >= 0) & (
                slide.source(first + columns.width - 1, slide.size - 1) < self.extents[-1]
            )

        if isinstance(count, int) and is_static([self.extents[-1], slide.before]):
            edges = [number for number in range(count) if not clear(number)]
            if len(edges) <= 2:  # then each is written out, and its tests fold away
                interior = [number for number in range(count) if number not in edges]
                yield from ((columns.start(number), True) for number in edges if not interior or number < interior[0])
                if interior:
                    with b.loop(len(interior), "tile") as number:
                        yield columns.start(number + interior[0]), False
                    yield from ((columns.start(number), True) for number in edges if number > interior[0])
                return
        with b.loop(count, "tile") as number:
            with b.if_(clear(number)):
                yield columns.start(number), False
            with b.else_():
                yield columns.start(number), True


def _vectors(fused: Fused, machine: Machine) -> int:
    """How many go side by side. Half a cache line won't stay for its other half if the pixels crowd a few sets."""
    channels, dtype, pair = fused.shape[1], fused.operands[0].dtype, 2 * machine.lanes(accumulator(fused.dtype))
    if not isinstance(channels, int) or channels % pair or pair * dtype.bytes > CACHE_LINE:
        return 1
    has_room = fused.op is not ops.conv or fused.attrs["window"][-1].size <= 3
    return 2 if has_room and (fused.op is not ops.conv or channels * dtype.bytes % 512 == 0) else 1


def _tile_width(width: Dim, slide: Slide, registers: int) -> int:
    """As wide as the registers allow beside one row of weights, and as even a part of the line as can be."""
    taps = slide.size if slide.size <= _WIDEST_WINDOW else _TAPS_AT_ONCE
    return _even_part(width, max(2, min(registers - taps - 1, _WIDEST_TILE)))


def _even_part(width: Dim, most: int) -> int:
    return math.ceil(width / math.ceil(width / most)) if isinstance(width, int) else most


def _taps_inside(slide: Slide, position: Expr, extent: Dim) -> tuple[Expr, Expr]:
    """The first tap that is not in the padding, and how many there are."""
    start = slide.source(position, 0)
    first = maximum(as_index(ceil_div(-start, slide.dilation)), 0)
    return first, minimum(as_index(ceil_div(extent - start, slide.dilation)), slide.size) - first
