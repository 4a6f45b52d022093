"""Pooling to a given size, and the ways back from windows, on tensors of shape (batch, channels, *spatial)."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import ceil_div, format_shape, product, ravel, unravel
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, widen
from tilewright.ops.windows import ON_IMAGES, Slide, averaged_count, inside, max_pool
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Axis

__all__ = ["adaptive_pool", "fold_patches", "max_pool_gradient", "max_positions", "pool_gradient"]


@operator(Kind.HEAVY)
def adaptive_pool(x: Tensor, *, size: Sequence[Dim], average: bool) -> Tensor:
    """Window n of `count` covers whatever touches the nth of that many equal parts of its axis."""
    if x.ndim != len(size) + 2:
        raise Error(f"can't pool a tensor of shape {format_shape(x.shape)} to the size {format_shape(size)}")

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        taps: list[Axis] = []
        at = []
        for index, extent, count in zip(position, x.shape[2:], size, strict=True):
            first = index * extent // count
            taps.append(te.reduce_axis(ceil_div((index + 1) * extent, count) - first, f"r{len(taps)}"))
            at.append(first + taps[-1])
        if not average:
            return te.max(x[(n, c, *at)], taps)
        total = te.sum(widen(x[(n, c, *at)]), taps)
        return ir.cast(ir.binary("div", total, ir.cast(product(tap.extent for tap in taps), total.dtype)), x.dtype)

    return compute((*x.shape[:2], *size), element, "adaptive_pool")


@operator(Kind.HEAVY, ON_IMAGES)
def max_positions(
    x: Tensor, largest: Tensor, *, window: Sequence[Slide], column_major: bool = False, last_nan: bool = False
) -> Tensor:
    """Where in its channel each window's `largest` element first stands, as one number. Of NaNs, the last may count."""
    extents = x.shape[2:]

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        taps = [te.reduce_axis(slide.size) for slide in window]
        at = list(map(Slide.source, window, position, taps))
        value, place = x[(n, c, *at)], ravel(at, extents)
        rank = ir.select(value.equal(largest[(n, c, *position)]), place, product(extents))
        rank = ir.select(intrinsics.isnan(value), -place if last_nan else place, rank)
        first = intrinsics.absolute(te.min(rank, taps, where=inside(at, extents)))
        return ravel(unravel(first, extents)[::-1], extents[::-1]) if column_major else first

    return compute(largest.shape, element, "max_positions")


@operator(Kind.HEAVY, ON_IMAGES)
def fold_patches(patches: Tensor, *, size: Sequence[Dim], window: Sequence[Slide]) -> Tensor:
    """Adds overlapping patches, of shape (batch, channels * taps, positions), into images of a given size."""
    counts = [slide.positions(extent) for slide, extent in zip(window, size, strict=True)]
    sizes, requires = [slide.size for slide in window], Requirements()
    message = f"patches of shape {format_shape(patches.shape)} don't make images of the size {format_shape(size)}"
    requires.that(patches.ndim == 3 and ir.all_of(*(count > 0 for count in counts)), message)
    requires.that(ir.equal(patches.shape[1] % product(sizes), 0) & ir.equal(patches.shape[2], product(counts)), message)

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps, position, covers = _windows_over(i, window, counts)
        term = patches[n, c * product(sizes) + ravel(taps, sizes), ravel(position, counts)]
        return ir.cast(te.sum(widen(term), taps, where=covers), patches.dtype)

    return compute((patches.shape[0], patches.shape[1] // product(sizes), *size), element, "fold_patches", requires)


def _windows_over(
    point: Sequence[Expr], window: Sequence[Slide], counts: Sequence[Dim]
) -> tuple[list[Axis], list[Expr], Expr]:
    """Reduction axes over the taps, the position of the window whose tap lies on a point, and whether there is one."""
    taps = [te.reduce_axis(slide.size) for slide in window]
    position = [(at - s.source(0, tap)) // s.stride for s, at, tap in zip(window, point, taps, strict=True)]
    covers = ir.all_of(*map(ir.equal, map(Slide.source, window, position, taps), point))
    return taps, position, covers & inside(position, counts)


@operator(Kind.HEAVY, ON_IMAGES)
def max_pool_gradient(gradient: Tensor, winners: Tensor, *, size: Sequence[Dim], window: Sequence[Slide]) -> Tensor:
    """The gradient at images of a given size, given that at their maxima and the `max_positions` of those."""

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps, position, covers = _windows_over(i, window, winners.shape[2:])
        share = ir.select(winners[(n, c, *position)].equal(ravel(i, size)), widen(gradient[(n, c, *position)]), 0)
        return ir.cast(te.sum(share, taps, where=covers), gradient.dtype)

    return compute((*gradient.shape[:2], *size), element, "max_pool_gradient")


@operator(Kind.HEAVY, ON_IMAGES)
def pool_gradient(
    gradient: Tensor, x: Tensor, *, window: Sequence[Slide], average: bool, count_padding: bool = False
) -> Tensor:
    """The gradient at the input `x`, given that at the result. Of equal maxima, the first gets it all."""
    largest, extents, requires = max_pool(x, window=window), x.shape[2:], Requirements()
    message = f"a gradient of shape {format_shape(gradient.shape)} doesn't fit {format_shape(largest.shape)}"
    requires.that(gradient.ndim == x.ndim, message)
    requires.that(ir.all_of(*map(ir.equal, gradient.shape, largest.shape)), message)

    winners = max_positions(x, largest, window=window)

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps, position, covers = _windows_over(i, window, largest.shape[2:])
        share = widen(gradient[(n, c, *position)])
        if average:
            share = ir.binary("div", share, ir.cast(averaged_count(window, position, extents, count_padding), x.dtype))
        else:
            share = ir.select(winners[(n, c, *position)].equal(ravel(i, extents)), share, 0)
        return ir.cast(te.sum(share, taps, where=covers), gradient.dtype)

    return compute(x.shape, element, "pool_gradient", requires)
