"""Pooling to a given size, and the gradient of pooling, on tensors of shape (batch, channels, *spatial)."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir, te
from tilewright.errors import Error
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import ceil_div, format_shape, product, ravel
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import Requirements, widen
from tilewright.ops.windows import Slide, averaged_count, inside, max_pool
from tilewright.te import Tensor, compute
from tilewright.te.tensor import Axis

__all__ = ["adaptive_pool", "pool_gradient"]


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


@operator(Kind.HEAVY)
def pool_gradient(
    gradient: Tensor, x: Tensor, *, window: Sequence[Slide], average: bool, count_padding: bool = False
) -> Tensor:
    """The gradient at the input `x`, given that at the result. Of equal maxima, the first gets it all."""
    largest, extents, requires = max_pool(x, window=window), x.shape[2:], Requirements()
    message = f"a gradient of shape {format_shape(gradient.shape)} doesn't fit {format_shape(largest.shape)}"
    requires.that(gradient.ndim == x.ndim, message)
    requires.that(ir.all_of(*map(ir.equal, gradient.shape, largest.shape)), message)

    def first_maximum(n: Expr, c: Expr, *position: Expr) -> Expr:
        taps = [te.reduce_axis(slide.size) for slide in window]
        at = list(map(Slide.source, window, position, taps))
        beaten = x[(n, c, *at)] < largest[(n, c, *position)]
        return te.min(ir.select(beaten, product(extents), ravel(at, extents)), taps, where=inside(at, extents))

    winners = compute(largest.shape, first_maximum, "first_maximum")

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        taps = [te.reduce_axis(slide.size) for slide in window]
        position = [(at - s.source(0, tap)) // s.stride for s, at, tap in zip(window, i, taps, strict=True)]
        covers = ir.all_of(*map(ir.equal, map(Slide.source, window, position, taps), i))
        share = widen(gradient[(n, c, *position)])
        if average:
            share = ir.binary("div", share, ir.cast(averaged_count(window, position, extents, count_padding), x.dtype))
        else:
            share = ir.select(winners[(n, c, *position)].equal(ravel(i, extents)), share, 0)
        return ir.cast(te.sum(share, taps, where=covers & inside(position, largest.shape[2:])), gradient.dtype)

    return compute(x.shape, element, "pool_gradient", requires)
