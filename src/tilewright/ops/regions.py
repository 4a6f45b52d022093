"""Operators that read an image where their data tells them to, on tensors of shape (batch, channels, height, width)."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.dtype import INT64
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import ceil_div, format_shape, product, ravel, same_shape
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.indexing import position
from tilewright.ops.linear import matmul
from tilewright.ops.movement import reshape
from tilewright.ops.resampling import sample
from tilewright.ops.rules import Requirements, accumulator, same_dtype, widen
from tilewright.ops.windows import ON_IMAGES, Slide, inside, max_pool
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
def roi_align(
    x: Tensor,
    regions: Tensor,
    *,
    size: Sequence[Dim],
    scale: float,
    samples: int,
    average: bool,
    half_pixel: bool = False,
    largest_corner: bool = False,
) -> Tensor:
    """Row n of `regions` is (image, left, top, right, bottom). Each of its bins is sampled on a square grid.

    With `samples` below 1, the grid has a point for each pixel. With `half_pixel`, whole coordinates lie between
    pixels, and a region may be smaller than one. With `largest_corner`, a sample is the largest of its four weighted
    pixels instead of their sum, as ONNX has it.
    """
    requires, real, extents = _regions_fit(x, regions), accumulator(same_dtype(x, regions)), x.shape[2:]

    def element(n: Expr, c: Expr, *bins: Expr) -> Expr:
        image, point, count = position(ir.cast(regions[n, 0], INT64), x.shape[0]), [], ir.const(1, real)
        taps: list[Axis] = []
        for (start, end), at, parts in zip(_edges(regions, n, scale), bins, size, strict=True):
            start, length = (start - 0.5, end - start) if half_pixel else (start, ir.maximum(end - start, 1))
            step = length / ir.cast(parts, real)
            points = ir.const(samples, real) if samples > 0 else ir.maximum(intrinsics.ceil(step), 0)
            taps.append(te.reduce_axis(samples if samples > 0 else ir.cast(points, INT64), f"r{len(taps)}"))
            point.append(start + ir.cast(at, real) * step + (ir.cast(taps[-1], real) + 0.5) * step / points)
            count = count * points

        def read(at: Sequence[Expr]) -> Expr:
            return widen(x[(image, c, *(ir.clamp(i, 0, extent - 1) for i, extent in zip(at, extents, strict=True)))])

        near = ir.all_of(*((p >= -1) & (p <= ir.cast(extent, real)) for p, extent in zip(point, extents, strict=True)))
        point = [ir.clamp(p, 0, ir.cast(extent - 1, real)) for p, extent in zip(point, extents, strict=True)]
        value = ir.select(near, sample(read, point, combine=ir.maximum if largest_corner else Expr.__add__), 0)
        return ir.cast(
            ir.select(count > 0, te.sum(value, taps) / count if average else te.max(value, taps), 0), x.dtype
        )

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


def deformable_conv(
    x: AnyTensor,
    w: AnyTensor,
    offsets: AnyTensor,
    mask: AnyTensor | None = None,
    *,
    window: Sequence[Slide],
    groups: int = 1,
    offset_groups: int = 1,
    fade_in: bool = False,
) -> AnyTensor:
    """A convolution, on any number of axes, whose taps are moved by `offsets` and weighted by `mask`.

    The channels of `offsets` are (offset group, *window, axis), and those of `mask` (offset group, *window).
    A tap less than a pixel before the image reads zero, or with `fade_in`, its share of the first pixel.
    """
    if groups < 1 or not same_shape(w.shape[2:], [slide.size for slide in window]):
        raise Error(f"weights of shape {format_shape(w.shape)} don't fit the window and {groups} groups")
    patches = _moved_patches(x, offsets, mask, window=tuple(window), groups=offset_groups, fade_in=fade_in)
    batch, positions, depth = x.shape[0], patches.shape[-len(window) :], product(w.shape[1:])
    columns = reshape(patches, shape=(batch, groups, depth, product(positions)))
    y = matmul(reshape(w, shape=(groups, w.shape[0] // groups, depth)), columns)
    return reshape(y, shape=(batch, w.shape[0], *positions))


@operator(Kind.HEAVY, ON_IMAGES)
def _moved_patches(
    x: Tensor, offsets: Tensor, mask: Tensor | None, *, window: Sequence[Slide], groups: int, fade_in: bool
) -> Tensor:
    """What each tap reads: (batch, channels, *window, *positions)."""
    pooled, requires, extents = max_pool(x, window=window), Requirements(), x.shape[2:]
    requires += pooled.op.requires
    sizes, rank = [slide.size for slide in window], len(window)
    requires.that(groups > 0 and ir.equal(x.shape[1] % groups, 0), f"the channels don't make {groups} offset groups")
    for name, given, each in (("offsets", offsets, rank), ("mask", mask, 1)):
        if given is not None:
            wanted = (x.shape[0], groups * product(sizes) * each, *pooled.shape[2:])
            message = f"the {name} must have the shape {format_shape(wanted)}, not {format_shape(given.shape)}"
            requires.that(given.ndim == x.ndim and ir.all_of(*map(ir.equal, given.shape, wanted)), message)

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps, at = i[:rank], i[rank:]
        tap = ravel([c // (x.shape[1] // groups), *taps], [groups, *sizes])
        shifts = [widen(offsets[(n, tap * rank + axis, *at)]) for axis in range(rank)]
        sources = map(Slide.source, window, at, taps)
        point = [ir.cast(source, shift.dtype) + shift for source, shift in zip(sources, shifts, strict=True)]
        value = sample(lambda i: ir.if_then_else(inside(i, extents), widen(x[(n, c, *i)]), 0), point)
        value = value if fade_in else ir.select(ir.all_of(*(p >= 0 for p in point)), value, 0)
        return ir.cast(value if mask is None else value * widen(mask[(n, tap, *at)]), x.dtype)

    return compute((*x.shape[:2], *sizes, *pooled.shape[2:]), element, "moved_patches", requires)


@operator(Kind.HEAVY, ON_IMAGES)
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
