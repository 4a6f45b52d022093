"""Resizing a region that is given as a tensor. Places are found in float32, as TVM finds them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.dtype import INT64
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.resampling import RADIUS, tap_weight
from tilewright.ops.rules import one_of
from tilewright.ops.windows import inside
from tilewright.te import Tensor, compute
from tvm.topi._nearest import CROPPING, ROUNDINGS, source_place


@operator(Kind.HEAVY)
def resize_region(
    x: Tensor,
    roi: Tensor,
    *,
    size: Sequence[Dim],
    method: str,
    rounding: str,
    cubic_a: float,
    exclude_outside: bool,
    fill: float,
) -> Tensor:
    """`roi` is laid out as for `resize_nd`."""
    extents, rank = x.shape[2:], x.ndim - 2
    one_of(rounding, list(ROUNDINGS), "rounding mode")
    if not same_shape(roi.shape, (2 * rank,)):
        raise Error(f"roi must hold {2 * rank} numbers, not have the shape {format_shape(roi.shape)}")
    regions = [(roi[n], roi[rank + n]) for n in range(rank)]
    if rank == 3:
        regions.reverse()

    def taps(place: Expr, extent: Dim) -> list[tuple[Expr, Expr]]:
        """Each position that is read along an axis, with its weight."""
        if method == "nearest":
            return [(ir.cast(ROUNDINGS[rounding](place), INT64), ir.const(1, x.dtype))]
        below, found = intrinsics.floor(place), []
        for tap in range(1 - RADIUS[method], RADIUS[method] + 1):
            at, weight = ir.cast(below, INT64) + tap, tap_weight(method, tap - (place - below), cubic_a)
            found.append((at, ir.select(inside([at], [extent]), weight, 0) if exclude_outside else weight))
        total = functools.reduce(Expr.__add__, (weight for _, weight in found))
        return [(at, ir.cast(weight / total if exclude_outside else weight, x.dtype)) for at, weight in found]

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        axes = zip(i, extents, size, regions, strict=True)
        places = [(source_place(index, old, new, CROPPING, region), old) for index, old, new, region in axes]
        terms = []
        for corner in itertools.product(*(taps(place, extent) for place, extent in places)):
            at = [ir.clamp(index, 0, extent - 1) for (index, _), extent in zip(corner, extents, strict=True)]
            terms.append(math.prod((weight for _, weight in corner), start=x[(n, c, *at)]))
        checked = places[-2:]  # TVM clamps the depth instead
        within = ir.all_of(*((place >= 0) & (place <= extent - 1) for place, extent in checked))
        return ir.select(within, functools.reduce(Expr.__add__, terms), ir.cast(fill, x.dtype))

    return compute((*x.shape[:2], *size), element, "resize")
