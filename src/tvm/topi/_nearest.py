"""Resizing by the nearest pixel. TVM finds that in float32, so near a tie its rounding decides which one is taken."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tilewright import ir, ops
from tilewright.dtype import FLOAT32, INT64
from tilewright.graph import Value
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import larger
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import one_of
from tilewright.te import Tensor, compute

Regions: TypeAlias = tuple[tuple[float, float], ...]
_Image = TypeVar("_Image", Tensor, Value)

_NUDGE = 1e-5
ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round": intrinsics.round_away,
    "round_prefer_floor": lambda x: intrinsics.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: intrinsics.floor(x + 0.5),
    "floor": lambda x: intrinsics.floor(x + _NUDGE),
    "ceil": lambda x: intrinsics.ceil(x - _NUDGE),
}
_EVEN_MODES = ("half_pixel", "asymmetric", "pytorch_half_pixel")
CROPPING = "tf_crop_and_resize"


def source_place(index: Expr, old_size: Dim, new_size: Dim, mode: str, region: Sequence[float | Expr]) -> Expr:
    at, old, new = (ir.cast(value, FLOAT32) for value in (index, old_size, new_size))
    if mode == "align_corners":
        return ir.select(new > 1, (old - 1) / (new - 1) * at, 0)
    if mode == CROPPING:
        first, last = (ir.cast(bound, FLOAT32) for bound in region)
        along = first * (old - 1) + at * (last - first) * (old - 1) * (1 / (new - 1))
        return ir.select(new > 1, along, 0.5 * (first + last) * (old - 1))
    scaled = (at if mode == "asymmetric" else at + 0.5) * (old / new)
    if mode == "pytorch_half_pixel":
        return ir.select(new > 1, scaled - 0.5, 0)
    return scaled - 0.5 if mode == "half_pixel" else scaled


@operator(Kind.MOVEMENT)
def nearest_in_float32(
    x: Tensor, *, size: Sequence[Dim], mode: str, rounding: str, regions: Regions, fill: float
) -> Tensor:
    extents = x.shape[2:]

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        axes = zip(i, extents, size, regions, strict=True)
        places = [source_place(index, old, new, mode, region) for index, old, new, region in axes]
        pairs = list(zip(places, extents, strict=True))
        at = [ir.clamp(ir.cast(ROUNDINGS[rounding](place), INT64), 0, extent - 1) for place, extent in pairs]
        if _divides_integers(mode, size):  # only a run may tell whether the factors are whole
            is_whole = ir.all_of(*(ir.equal(new % larger(old, 1), 0) for old, new in zip(extents, size, strict=True)))
            at = [
                ir.select(is_whole, k * old // larger(new, 1), near)
                for k, old, new, near in zip(i, extents, size, at, strict=True)
            ]
        if mode != CROPPING:
            return x[(n, c, *at)]
        checked = pairs[-2:]  # TVM clamps the depth instead
        inside = ir.all_of(*((place >= 0) & (place <= extent - 1) for place, extent in checked))
        return ir.select(inside, x[(n, c, *at)], ir.cast(fill, x.dtype))

    return compute((*x.shape[:2], *size), element, "resize")


def resize_nearest(x: _Image, size: Sequence[Dim], mode: str, rounding: str, regions: Regions, fill: float) -> _Image:
    """Where float32 is exact, integers find the same pixel more quickly."""
    one_of(mode, (*_EVEN_MODES, "align_corners", "tf_half_pixel_for_nn", CROPPING), "coordinate mode")
    one_of(rounding, list(ROUNDINGS), "rounding mode")
    factors = [_whole_factor(old, new) for old, new in zip(x.shape[2:], size, strict=True)]
    shape = (*x.shape[:2], *size)
    if _divides_integers(mode, size) and all(factors):
        return ops.resize(x, shape=shape, coordinates=mode, rounding="floor")
    if mode in _EVEN_MODES and all(factor.bit_count() == 1 for factor in factors):
        exact = "round_prefer_ceil" if rounding == "round" else rounding
        return ops.resize(x, shape=shape, coordinates=mode, rounding=exact)
    return nearest_in_float32(x, size=tuple(size), mode=mode, rounding=rounding, regions=regions, fill=fill)


def _divides_integers(mode: str, size: Sequence[Dim]) -> bool:
    """Whether TVM does so where the factors are whole, whatever the rounding."""
    return mode == "asymmetric" and len(size) == 2


def _whole_factor(old: Dim, new: Dim) -> int:
    """How many times larger the new size is, or 0 if that is not known to be a whole number."""
    if isinstance(old, int) and isinstance(new, int):
        return new // old if old and new % old == 0 else 0
    return next((factor for factor in range(1, 9) if ir.prove(ir.equal(old * factor, new))), 0)
