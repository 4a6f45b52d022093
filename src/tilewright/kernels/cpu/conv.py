"""Direct convolution as a contraction: rows are output positions, and the depth is the window by the channels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.graph.layout import channels_last, dense_strides
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, cast
from tilewright.ir.shapes import Shape, ceil_div, is_one, larger, product, ravel, same_size, smaller, unravel
from tilewright.kernels.cpu.blocking import LeftCosts
from tilewright.kernels.cpu.contraction import Contraction, Left, Rows
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.fused import Fused
from tilewright.kernels.operand import Operand
from tilewright.ops.windows import Slide, inside


class Convolution(Contraction):
    """The batch is the groups, after those of the image and its spatial axes that the rows don't run over.

    With `by_line`, the rows are one line of the output.
    """

    def __init__(self, fused: Fused, machine: Machine, *, by_line: bool = False) -> None:
        super().__init__(fused, machine)
        self.window: Sequence[Slide] = fused.attrs["window"]
        self.groups: int = fused.attrs.get("groups", 1)
        self.channels, self.positions = self.w.shape[1], fused.shape[2:]
        self.taps = tuple(slide.size for slide in self.window)
        strides = self.x.strides()
        padded = not all(same_size(side, 0) for slide in self.window for side in (slide.before, slide.after))
        self.pointwise = math.prod(self.taps) == 1 and not padded
        in_planes = strides is not None and not is_one(strides[1]) and not self.pointwise
        in_planes = in_planes and self.arithmetic.terms == 1
        readable = in_planes or (strides is not None and is_one(strides[1]))
        self.in_place = readable and not padded and self.is_read_in_place(self.channels)
        # An image with few channels stays in planes, as it came, rather than being transposed.
        self.planar = in_planes and (self.in_place or typical(self.channels) < machine.lanes(self.arithmetic.sums))
        self.depth = self._depth(strides[-1] if strides and self.in_place else self.channels)
        # A task that copies a strip of the input keeps to one image.
        points = (fused.shape[0], *self.positions)
        split = len(points) - 1 if by_line else 0 if self.in_place or self.pointwise else 1
        self.batch, self.row_shape = (*points[:split], self.groups), points[split:]
        self.rows, self.columns = product(self.row_shape), as_dim(self.w.shape[0] // self.groups)
        self.matrices = (self.groups,)
        self.linear_rows = by_line or (self.pointwise and (not self.in_place or self._rows_are_linear()))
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

    def _split(self, k: Sequence[Expr]) -> tuple[Expr, Sequence[Any]]:
        """The channel and the taps at a point of the depth."""
        if self.pointwise or self.planar:
            return k[0], k[1:] or [0] * len(self.taps)
        if len(k) == len(self.taps):
            return k[-1] % self.channels, [*k[:-1], k[-1] // self.channels]
        return k[-1], k[:-1]

    def _locate(self, batch: Sequence[Expr], row: Expr) -> list[Expr]:
        """The image and the output position of a row."""
        return [*batch[:-1], *unravel(row, self.row_shape)]

    def _element(self, batch: Sequence[Expr], row: Expr, k: Sequence[Expr]) -> Expr:
        (image, *position), (channel, taps) = self._locate(batch, row), self._split(k)
        at = [slide.source(p, tap) for slide, p, tap in zip(self.window, position, taps, strict=True)]
        return self.x[(image, batch[-1] * self.channels + channel, *at)]

    def _rows_are_linear(self) -> bool:
        shape = (self.groups, self.rows, self.channels)
        return Operand(self.x.dtype, shape, lambda i: self._element(i[:1], i[1], i[2:])).strides() is not None

    def _left_costs(self) -> LeftCosts:
        pixel = typical(self.channels) * self.arithmetic.left.bytes
        if self.pointwise:
            return LeftCosts(pixel, staging_cycles=0.15 * (not self.in_place))
        halo = pixel * typical(product(self._padded_extents(2)))
        return LeftCosts(pixel * math.prod(slide.stride for slide in self.window), halo, 0.08 * (not self.in_place))

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self._element(rows.batch, row, k)
        if self.pointwise:
            return self.copy_rows(b, rows, lambda row, k: self._element(rows.batch, row, [k]))
        return self._copy_strip(b, rows)

    def right(self, matrix: Sequence[Any]) -> Operand:
        first, shape = matrix[0] * self.columns, (self.columns, *self.w.shape[1:])
        return Operand(self.w.dtype, shape, lambda at: self.w[(first + at[0], *at[1:])])

    def step_of(self, point: Sequence[Expr]) -> Expr:
        if self.planar:
            return ravel(point, [self.channels, *self.taps])
        return ravel([*point[1:], point[0]], [*self.taps, self.channels])

    def arrange(self, weights: Value) -> Value:
        spatial = range(3, 3 + len(self.taps))
        grouped = ops.reshape(weights, shape=(self.groups, self.columns, *self.w.shape[1:]))
        ordered = ops.transpose(grouped, axes=(0, 2, *spatial, 1) if self.planar else (0, *spatial, 2, 1))
        return ops.reshape(ordered, shape=(self.groups, *self.depth, self.columns))

    def right_batch(self, batch: Sequence[Expr]) -> Sequence[Any]:
        return batch[-1:]

    def store(self, b: Builder, batch: Sequence[Expr], row: Expr, column: Expr, total: Expr) -> None:
        image, *position = self._locate(batch, row)
        self.fused.store(b, [image, batch[-1] * self.columns + column, *position], total)

    def _padded_extents(self, lines: Any) -> list[Any]:
        """The extents of the input under `lines` positions of the first axis and all of the others."""
        counts = [lines, *self.positions[1:]]
        return [(count - 1) * slide.stride + slide.reach for count, slide in zip(counts, self.window, strict=True)]

    def _copy_strip(self, b: Builder, rows: Rows) -> Left:
        """Copies the input under a task's rows with its padding, so that the micro-kernel needs no tests."""
        dtype, image, group = self.arithmetic.left, rows.batch[0], rows.batch[-1]
        first, last = (self._locate(rows.batch, row)[1] for row in (rows.first, rows.first + rows.count - 1))
        most_lines = smaller(as_dim(ceil_div(rows.most - 1, product(self.positions[1:])) + 1), self.positions[0])
        # A step of several terms may read a little past the end.
        spare = self.arithmetic.terms - 1
        shape = (1, self.channels, *map(as_dim, self._padded_extents(most_lines + spare)))
        order = tuple(range(len(shape))) if self.planar else channels_last(len(shape))
        strip = b.allocate("strip", dtype, shape, strides=dense_strides(shape, order))
        origin = [slide.source(first if axis == 0 else 0, 0) for axis, slide in enumerate(self.window)]
        extents, limits = self._padded_extents(last - first + 1), self.x.shape[2:]

        def copy(channel: Expr, at: Sequence[Expr]) -> None:
            source = [start + offset for start, offset in zip(origin, at, strict=True)]
            b.store(strip[(0, channel, *at)], cast(self.x[(image, group * self.channels + channel, *source)], dtype))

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
            steps = zip(self.window, self._locate(rows.batch, row)[1:], taps, origin, strict=True)
            return strip[(0, channel, *(slide.source(p, tap) - start for slide, p, tap, start in steps))]

        return element

    @contextlib.contextmanager
    def _vectors(self, b: Builder, begin: Dim, end: Dim) -> Iterator[Expr]:
        spans = Spans.of(as_dim(end - begin), self.machine.copy_lanes(self.x.dtype))
        with b.loop(spans.count) as span, spans.vector(b, span) as (position, _):
            yield begin + position
