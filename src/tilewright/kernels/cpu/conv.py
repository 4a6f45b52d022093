"""Direct convolution as a contraction: rows are output positions, and the depth is the window by the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.graph.layout import channels_last, dense_strides
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Dim, Expr, as_dim, cast, if_then_else
from tilewright.ir.shapes import ceil_div, is_one, is_static, product, same_size, smaller, unravel
from tilewright.kernels.cpu import contraction
from tilewright.kernels.cpu.contraction import Contraction, Left, Rows
from tilewright.kernels.cpu.machine import Machine, Spans
from tilewright.kernels.fused import Fused, Operand
from tilewright.ops.rules import accumulator
from tilewright.ops.windows import Slide, inside


def describe(fused: Fused, machine: Machine) -> Contraction:
    return _Convolution(fused, machine).contraction()


class _Convolution:
    def __init__(self, fused: Fused, machine: Machine) -> None:
        self.fused, self.machine = fused, machine
        self.x, self.w = fused.operands
        self.window: Sequence[Slide] = fused.attrs["window"]
        self.groups: int = fused.attrs.get("groups", 1)
        self.dtype, self.channels = accumulator(fused.dtype), self.w.shape[1]
        self.positions = fused.shape[2:]
        self.taps = tuple(slide.size for slide in self.window)
        strides = self.x.strides() if self.x.dtype is self.dtype else None
        padded = not all(same_size(side, 0) for slide in self.window for side in (slide.before, slide.after))
        self.pointwise = math.prod(self.taps) == 1 and not padded
        self.in_place = strides is not None and not padded and (is_one(strides[1]) or not self.pointwise)
        # An image with few channels stays in planes, as it came, rather than being transposed.
        few = typical(self.channels) < machine.lanes(self.dtype)
        self.planar = not self.pointwise and strides is not None and not is_one(strides[1]) and (few or self.in_place)
        # A task that copies a strip of the input keeps to one image.
        self.images_in_rows = self.in_place or self.pointwise
        self.row_shape = (fused.shape[0], *self.positions) if self.images_in_rows else self.positions

    def contraction(self) -> Contraction:
        fused, w, groups = self.fused, self.w, self.groups
        columns = as_dim(w.shape[0] // groups)
        spatial = range(3, 3 + len(self.taps))

        def arrange(weights: Any) -> Any:
            grouped = ops.reshape(weights, shape=(groups, columns, *w.shape[1:]))
            ordered = ops.transpose(grouped, axes=(0, 2, *spatial, 1) if self.planar else (0, *spatial, 2, 1))
            return ops.reshape(ordered, shape=(groups, *self.depth, columns))

        def read_right(batch: Sequence[Expr], k: Sequence[Expr], column: Expr) -> Expr:
            channel, taps = self.split(k)
            return w[(batch[-1] * columns + column, channel, *taps)]

        def store(b: Builder, batch: Sequence[Expr], row: Expr, column: Expr, total: Expr) -> None:
            image, *position = self.locate(batch, row)
            fused.store(b, [image, batch[-1] * columns + column, *position], total)

        return Contraction(
            "conv",
            self.dtype,
            (groups,) if self.images_in_rows else (fused.shape[0], groups),
            product(self.row_shape),
            self.depth,
            columns,
            self.left,
            w,
            arrange,
            read_right,
            right_batch=lambda batch: batch[-1:],
            store=store,
            costs=self.costs(),
            linear_rows=self.pointwise and (not self.in_place or self.rows_are_linear()),
        )

    @property
    def depth(self) -> tuple[Dim, ...]:
        """The loops of the sum, in the order of memory. Taps side by side in a channels-last row are one loop."""
        if self.pointwise:
            return (self.channels,)
        if self.planar:
            return (self.channels, *self.taps)
        strides = self.x.strides()
        dense = not self.in_place or same_size(strides[-1], self.channels)
        if dense and self.window[-1].dilation == 1 and isinstance(self.channels, int):
            return (*self.taps[:-1], self.taps[-1] * self.channels)
        return (*self.taps, self.channels)

    def split(self, k: Sequence[Expr]) -> tuple[Expr, Sequence[Any]]:
        """The channel and the taps at a point of the depth."""
        if self.pointwise or self.planar:
            return k[0], k[1:] or [0] * len(self.taps)
        if len(k) == len(self.taps):
            return k[-1] % self.channels, [*k[:-1], k[-1] // self.channels]
        return k[-1], k[:-1]

    def locate(self, batch: Sequence[Expr], row: Expr) -> list[Expr]:
        """The image and the output position of a row."""
        return [*batch[:-1], *unravel(row, self.row_shape)]

    def element(self, batch: Sequence[Expr], row: Expr, k: Sequence[Expr]) -> Expr:
        (image, *position), (channel, taps) = self.locate(batch, row), self.split(k)
        at = [slide.source(p, tap) for slide, p, tap in zip(self.window, position, taps, strict=True)]
        return self.x[(image, batch[-1] * self.channels + channel, *at)]

    def rows_are_linear(self) -> bool:
        shape = (self.groups, product(self.row_shape), self.channels)
        return Operand(self.dtype, shape, lambda i: self.element(i[:1], i[1], i[2:])).strides() is not None

    def left(self, b: Builder, rows: Rows) -> Left:
        if self.in_place:
            return lambda row, k: self.element(rows.batch, row, k)
        if self.pointwise:
            return contraction.copy_rows(
                b, self.machine, self.dtype, rows, self.channels, lambda row, k: self.element(rows.batch, row, [k])
            )
        return self.copy_strip(b, rows)

    def padded_extents(self, lines: Any) -> list[Any]:
        """The extents of the input under `lines` positions of the first axis and all of the others."""
        counts = [lines, *self.positions[1:]]
        return [(count - 1) * slide.stride + slide.reach for count, slide in zip(counts, self.window, strict=True)]

    def copy_strip(self, b: Builder, rows: Rows) -> Left:
        """Copies the input under a task's rows with its padding, so that the micro-kernel needs no tests."""
        image, group = rows.batch
        line = product(self.positions[1:])
        first, last = rows.first // line, (rows.first + rows.count - 1) // line
        most_lines = smaller(as_dim(ceil_div(rows.most - 1, line) + 1), self.positions[0])
        shape = (1, self.channels, *map(as_dim, self.padded_extents(most_lines)))
        order = tuple(range(len(shape))) if self.planar else channels_last(len(shape))
        strip = b.allocate("strip", self.dtype, shape, strides=dense_strides(shape, order))
        origin = [slide.source(first if axis == 0 else 0, 0) for axis, slide in enumerate(self.window)]

        def copy(channel: Expr, at: Sequence[Expr], valid: Any) -> None:
            source = [start + offset for start, offset in zip(origin, at, strict=True)]
            value = cast(self.x[(image, group * self.channels + channel, *source)], self.dtype)
            b.store(strip[(0, channel, *at)], if_then_else(valid(source), value, 0))

        extents, limits = self.padded_extents(last - first + 1), self.x.shape[2:]
        if self.planar:
            with b.loop(self.channels, "channel") as channel, b.loops(extents[:-1]) as at:
                self.copy_line(b, extents[-1], origin[-1], lambda i, valid: copy(channel, [*at, i], valid))
        else:
            spans = Spans.of(self.channels, self.machine.lanes(self.dtype))
            with b.loops(extents) as at, b.loop(spans.count) as span, spans.vector(b, span) as (channel, _):
                copy(channel, at, lambda source: inside(source, limits))

        def element(row: Expr, k: Sequence[Expr]) -> Expr:
            channel, taps = self.split(k)
            steps = zip(self.window, unravel(row, self.positions), taps, origin, strict=True)
            return strip[(0, channel, *(slide.source(p, tap) - start for slide, p, tap, start in steps))]

        return element

    def copy_line(self, b: Builder, length: Any, origin: Expr, copy: Any) -> None:
        """Along the last axis of a plane: the ends one by one, and whole vectors between them."""
        limits, lanes = self.x.shape[2:], self.machine.lanes(self.dtype)
        start = as_dim(-origin)
        if is_static([start, as_dim(length), limits[-1]]) and 0 <= start < as_dim(length):
            spans = Spans.of(smaller(limits[-1], as_dim(length - start)), lanes)
            with b.loop(spans.count) as span, spans.vector(b, span) as (position, _):
                copy(start + position, lambda source: inside(source[:-1], limits[:-1]))
            for first, count in ((0, start), (start + spans.extent, length - start - spans.extent)):
                with b.loop(count) as offset:
                    copy(first + offset, lambda _: False)
        else:
            with b.loop(length) as position:
                copy(position, lambda source: inside(source, limits))

    def costs(self) -> dict[str, Any]:
        pixel = typical(self.channels) * self.dtype.bytes
        if self.pointwise:
            return {"row_bytes": pixel, "staging_cycles": 0 if self.in_place else 0.15}
        two_lines = typical(product(self.padded_extents(2)))
        return {
            "row_bytes": pixel * math.prod(slide.stride for slide in self.window),
            "halo_bytes": pixel * two_lines,
            "staging_cycles": 0 if self.in_place else 0.08,
        }
