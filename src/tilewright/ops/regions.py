"""Operators that read an image where their data tells them to, on tensors of shape (batch, channels, height, width)."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.dtype import INT64
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import ceil_div, format_shape, same_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.indexing import position
from tilewright.ops.resampling import sample
from tilewright.ops.rules import Requirements, accumulator, same_dtype, widen
from tilewright.ops.windows import Slide, conv, inside, max_pool
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Axis

__all__ = ["deformable_conv", "dilate_max", "roi_align", "roi_pool"]

_FARTHEST = 2.0**14
"""Regions are clamped to this many pixels from the origin, so that no data can make a loop endless."""


def _regions_fit(x: Tensor, regions: Tensor) -> Requirements:
    requires = Requirements()
    message = f"regions of shape {format_shape(regions.shape)} don't fit images of shape {format_shape(x.shape)}"
    requires.that(x.ndim == 4 and same_shape(regions.shape[1:], (5,)), message)
    requires.that(ir.all_of(*(extent > 0 for extent in x.shape)), message)
    return requires


def _edges(regions: Tensor, n: Expr, scale: float) -> list[tuple[Expr, Expr]]:
    """A region's top and bottom, and its left and right."""

    def edge(column: int) -> Expr:
        place = widen(regions[n, column]) * scale
        return ir.select(intrinsics.isnan(place), 0.0, ir.clamp(place, -_FARTHEST, _FARTHEST))

    return [(edge(2), edge(4)), (edge(1), edge(3))]


@operator(Kind.HEAVY)
def roi_align(x: Tensor, regions: Tensor, *, size: Sequence[Dim], scale: float, samples: int, average: bool) -> Tensor:
    """Row n of `regions` is (image, left, top, right, bottom). Each of its bins is sampled on a square grid.

    With `samples` below 1, the grid has a point for each pixel.
    """
    requires, real, extents = _regions_fit(x, regions), accumulator(same_dtype(x, regions)), x.shape[2:]

    def element(n: Expr, c: Expr, *bins: Expr) -> Expr:
        image, point, count = position(ir.cast(regions[n, 0], INT64), x.shape[0]), [], ir.const(1, real)
        taps: list[Axis] = []
        for (start, end), at, parts in zip(_edges(regions, n, scale), bins, size, strict=True):
            step = ir.maximum(end - start, 1) / ir.cast(parts, real)
            points = ir.const(samples, real) if samples > 0 else intrinsics.ceil(step)
            taps.append(te.reduce_axis(samples if samples > 0 else ir.cast(points, INT64), f"r{len(taps)}"))
            point.append(start + ir.cast(at, real) * step + (ir.cast(taps[-1], real) + 0.5) * step / points)
            count = count * points

        def read(at: Sequence[Expr]) -> Expr:
            return widen(x[(image, c, *(ir.clamp(i, 0, extent - 1) for i, extent in zip(at, extents, strict=True)))])

        near = ir.all_of(*((p >= -1) & (p <= ir.cast(extent, real)) for p, extent in zip(point, extents, strict=True)))
        value = ir.select(near, sample(read, point), 0)
        return ir.cast(te.sum(value, taps) / count if average else te.max(value, taps), x.dtype)

    return compute((regions.shape[0], x.shape[1], *size), element, "roi_align", requires)


@operator(Kind.HEAVY)
def roi_pool(x: Tensor, regions: Tensor, *, size: Sequence[Dim], scale: float) -> Tensor:
    """The largest pixel in each bin of each region, or zero if it has none. Regions are as for `roi_align`."""
    requires = _regions_fit(x, regions)

    def element(n: Expr, c: Expr, *bins: Expr) -> Expr:
        image = position(ir.cast(regions[n, 0], INT64), x.shape[0])
        taps: list[Axis] = []
        for edges, at, parts, extent in zip(_edges(regions, n, scale), bins, size, x.shape[2:], strict=True):
            start, end = (ir.cast(intrinsics.round_away(edge), INT64) for edge in edges)
            length = ir.maximum(end - start + 1, 1)
            first = ir.clamp(start + at * length // parts, 0, extent)
            stop = ir.clamp(start + ceil_div((at + 1) * length, parts), first, extent)
            taps.append(te.reduce_axis(stop - first, f"r{len(taps)}", begin=first))
        return ir.select(ir.all_of(*(tap.extent > 0 for tap in taps)), te.max(x[(image, c, *taps)], taps), 0)

    return compute((regions.shape[0], x.shape[1], *size), element, "roi_pool", requires)


@operator(Kind.HEAVY)
def deformable_conv(
    x: Tensor, w: Tensor, offsets: Tensor, *, window: Sequence[Slide], groups: int = 1, offset_groups: int = 1
) -> Tensor:
    """A convolution whose taps are moved. The channels of `offsets` are (offset group, *window, axis)."""
    regular, requires, extents = conv(x, w, window=window, groups=groups), Requirements(), x.shape[2:]
    requires += regular.op.requires
    wanted = (x.shape[0], offset_groups * w.shape[2] * w.shape[3] * 2, *regular.shape[2:])
    message = f"the offsets must have the shape {format_shape(wanted)}, not {format_shape(offsets.shape)}"
    requires.that(offsets.ndim == x.ndim == 4, message)
    requires.that(ir.all_of(*map(ir.equal, offsets.shape, wanted), ir.equal(x.shape[1] % offset_groups, 0)), message)

    def moved(n: Expr, c: Expr, row: Expr, column: Expr, *at: Expr) -> Expr:
        first = ((c // (x.shape[1] // offset_groups) * w.shape[2] + row) * w.shape[3] + column) * 2
        shifts = [widen(offsets[(n, first + axis, *at)]) for axis in range(2)]
        sources = map(Slide.source, window, at, (row, column))
        point = [ir.cast(source, shift.dtype) + shift for source, shift in zip(sources, shifts, strict=True)]
        within = ir.all_of(*((p >= 0) & (p < ir.cast(size, p.dtype)) for p, size in zip(point, extents, strict=True)))
        value = sample(lambda i: ir.if_then_else(inside(i, extents), widen(x[(n, c, *i)]), 0), point)
        return ir.select(within, value, 0)

    def element(n: Expr, channel: Expr, *at: Expr) -> Expr:
        c, *taps = (te.reduce_axis(size, f"r{axis}") for axis, size in enumerate(w.shape[1:]))
        source = channel // (w.shape[0] // groups) * w.shape[1] + c
        return ir.cast(te.sum(moved(n, source, *taps, *at) * widen(w[(channel, c, *taps)]), [c, *taps]), x.dtype)

    return compute(regular.shape, element, "deformable_conv", requires)


@operator(Kind.HEAVY)
def dilate_max(x: Tensor, w: Tensor, *, window: Sequence[Slide]) -> Tensor:
    """Grey-scale dilation: the largest sum of a pixel and its weight. `w` is (channels, *window); padding is zeros."""
    same_dtype(x, w)
    pooled, requires = max_pool(x, window=window), Requirements()
    requires += pooled.op.requires
    requires.equal(
        x.shape[1], w.shape[0], f"weights of shape {format_shape(w.shape)} don't fit {format_shape(x.shape)}"
    )

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps = [te.reduce_axis(slide.size, f"r{axis}") for axis, slide in enumerate(window)]
        at = list(map(Slide.source, window, i, taps))
        return te.max(ir.if_then_else(inside(at, x.shape[2:]), x[(n, c, *at)], 0) + w[(c, *taps)], taps)

    return compute(pooled.shape, element, "dilate_max", requires)
