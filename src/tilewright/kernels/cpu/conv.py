"""Contractions with a window: rows are output positions, and the depth is the window by the channels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tilewright import ops
from tilewright.graph.layout import channels_last, dense_strides
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, cast
from tilewright.ir.shapes import Shape, ceil_div, larger, product, same_size, smaller
from tilewright.kernels.cpu import contraction, winograd
from tilewright.kernels.cpu.blocking import Blocking, LeftCosts
from tilewright.kernels.cpu.contraction import Left, Rows, TiledGemm
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm, is_contraction
from tilewright.kernels.operand import Indices
from tilewright.kernels.recorder import Recorder
from tilewright.ops.windows import inside


def applies(fused: Fused, machine: Machine) -> bool:
    if not is_contraction(fused):
        return False
    loops = Gemm(fused).loops
    return bool(loops.window) and not loops.is_transposed


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    """Directly, or by Winograd's method if that is cheaper."""
    direct = Convolution(Gemm(fused), machine)
    candidates: list[Blocking | winograd.Choice] = [*direct.candidates()]
    if fused.op is ops.conv:
        fused = winograd.folded(fused, machine)
    if fused.op in (ops.conv, ops.bounded_conv):
        candidates += winograd.candidates(fused, machine)
    chosen = recorder.choose(sorted(candidates, key=lambda candidate: candidate.cycles))
    if isinstance(chosen, Blocking):
        contraction.build(direct, recorder, chosen)
    else:
        winograd.build(fused, recorder, machine, chosen)


class Convolution(TiledGemm):
    """With `by_line`, the rows are one line of the output."""

    def __init__(self, gemm: Gemm, machine: Machine, *, by_line: bool = False) -> None:
        super().__init__(gemm, machine)
        self.window, self.taps, self.channels = gemm.window, gemm.taps, gemm.inner
        self.positions, self.matrices = gemm.rows[gemm.image_axes :], gemm.matrices
        padded = not all(same_size(side, 0) for slide in self.window for side in (slide.before, slide.after))
        self.pointwise = math.prod(self.taps) == 1 and not padded
        has_channels_last = gemm.left.runs_along(gemm.loops.inner)
        in_planes = gemm.left.strides is not None and not has_channels_last and not self.pointwise
        in_planes = in_planes and self.arithmetic.terms == 1
        self.in_place = (in_planes or has_channels_last) and not padded and self.is_read_in_place(self.channels)
        # An image with few channels stays in planes, as it came, rather than being transposed.
        self.planar = in_planes and (self.in_place or typical(self.channels) < machine.lanes(self.arithmetic.sums))
        pixel_stride = gemm.left.step(gemm.loops.rows[-1]) if self.in_place else None
        self.depth = self._depth(self.channels if pixel_stride is None else pixel_stride)
        if by_line:
            self.outer_rows = len(gemm.rows) - 1
        elif not (self.in_place or self.pointwise):
            self.outer_rows = gemm.image_axes  # a task that copies a strip of the input keeps to one image
        self.linear_rows = by_line or (self.pointwise and (not self.in_place or self.rows_are_linear()))
        self.left_costs = self._left_costs()

    def _depth(self, pixel_stride: Dim) -> Shape:
        """The loops of the sum, in the order of memory. Taps side by side in a channels-last line are one loop."""
        if self.pointwise:
            return (self.channels,)
        if self.planar:
            return (self.channels, *self.taps)
        if same_size(pixel_stride, self.channels) and self.window[-1].dilation == 1 and isinstance(self.channels, int):
            return (*self.taps[:-1], self.taps[-1] * self.channels)
        return (*self.taps, self.channels)

    def _split(self, k: Sequence[Expr]) -> tuple[Expr, Indices]:
        """The channel and the taps at a point of the depth."""
        if self.pointwise or self.planar:
            return k[0], k[1:] or [0] * len(self.taps)
        if len(k) == len(self.taps):
            return k[-1] % self.channels, [*k[:-1], k[-1] // self.channels]
        return k[-1], k[:-1]

    def _left_costs(self) -> LeftCosts:
        pixel = typical(self.channels) * self.arithmetic.left.bytes
        if self.pointwise:
            return LeftCosts(pixel, staging_cycles=0.15 * (not self.in_place))
        halo = pixel * typical(product(self._padded_extents(2)))
        return LeftCosts(pixel * math.prod(slide.stride for slide in self.window), halo, 0.08 * (not self.in_place))

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self.element(rows.batch, row, *self._split(k))
        if self.pointwise:
            return self.copy_rows(b, rows)
        return self._copy_strip(b, rows)

    def _padded_extents(self, lines: Dim) -> list[Dim]:
        """The extents of the input under `lines` positions of the first axis and all of the others."""
        counts = [lines, *self.positions[1:]]
        return [(count - 1) * slide.stride + slide.reach for count, slide in zip(counts, self.window, strict=True)]

    def _copy_strip(self, b: Builder, rows: Rows) -> Left:
        """Copies the input under a task's rows with its padding, so that the micro-kernel needs no tests."""
        gemm, dtype = self.gemm, self.arithmetic.left
        image, group = rows.batch[: gemm.image_axes], rows.batch[self.outer_rows :]

        def position_of(row: Expr) -> list[Expr]:
            return self.locate(rows.batch, row)[1][gemm.image_axes :]

        first, last = (position_of(row)[0] for row in (rows.first, rows.first + rows.count - 1))
        most_lines = smaller(as_dim(ceil_div(rows.most - 1, product(self.positions[1:])) + 1), self.positions[0])
        # A step of several terms may read a little past the end.
        spare = self.arithmetic.terms - 1
        shape = (1, self.channels, *map(as_dim, self._padded_extents(most_lines + spare)))
        order = tuple(range(len(shape))) if self.planar else channels_last(len(shape))
        strip = b.allocate("strip", dtype, shape, strides=dense_strides(shape, order))
        origin = [slide.source(first if axis == 0 else 0, 0) for axis, slide in enumerate(self.window)]
        extents, limits = self._padded_extents(last - first + 1), gemm.edges

        def copy(channel: Expr, at: Sequence[Expr]) -> None:
            source = [start + offset for start, offset in zip(origin, at, strict=True)]
            b.store(strip[(0, channel, *at)], cast(gemm.left_element(group, [*image, *source], channel), dtype))

        def holds_data(at: Sequence[Expr]) -> Expr:
            return inside([start + offset for start, offset in zip(origin, at, strict=False)], limits[: len(at)])

        if self.planar:
            length, start = as_dim(extents[-1]), as_dim(-origin[-1])
            data = larger(smaller(as_dim(start + limits[-1]), length), 0)
            first_datum = smaller(larger(start, 0), data)
            with b.loops([self.channels, *extents[:-1]]) as (plane, *at):
                with b.if_(holds_data(at)):
                    with self._vectors(b, first_datum, data) as position:
                        copy(plane, [*at, position])
                    for begin, end in ((0, first_datum), (data, length)):
                        with self._vectors(b, begin, end) as position:
                            b.store(strip[(0, plane, *at, position)], 0)
                with b.else_(), self._vectors(b, 0, length) as position:
                    b.store(strip[(0, plane, *at, position)], 0)
        else:
            with b.loops(extents) as at:
                with b.if_(holds_data(at)), self._vectors(b, 0, self.channels) as channel:
                    copy(channel, at)
                with b.else_(), self._vectors(b, 0, self.channels) as channel:
                    b.store(strip[(0, channel, *at)], 0)

        def element(row: Expr, k: Sequence[Expr]) -> Expr:
            channel, taps = self._split(k)
            steps = zip(self.window, position_of(row), taps, origin, strict=True)
            return strip[(0, channel, *(slide.source(p, tap) - start for slide, p, tap, start in steps))]

        return element

    @contextlib.contextmanager
    def _vectors(self, b: Builder, begin: Dim, end: Dim) -> Iterator[Expr]:
        spans = Spans.of(as_dim(end - begin), self.machine.copy_lanes(self.x.dtype))
        with b.loop(spans.count) as span, spans.vector(b, span) as (position, _):
            yield begin + position
