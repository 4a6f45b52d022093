"""Reading a tensor between its elements: resizing, and sampling at given points."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tilewright import ir, te
from tilewright.dtype import FLOAT32, INT64, DType
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, as_dim, intrinsics
from tilewright.ir.shapes import format_shape, larger, same_shape, same_size
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.indexing import position
from tilewright.ops.rules import Requirements, accumulator, one_of, replaced
from tilewright.ops.windows import inside
from tilewright.te import Tensor, compute

__all__ = ["affine_grid", "crop_and_resize", "grid_sample", "resize"]

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True)
class Stretch:
    """Along `axis`, position i of the result lies at (i * step + start) / unit of the input.

    The three are integers, so that no device's rounding can pick another neighbour.
    """

    axis: int
    size: Dim
    step: Dim
    start: Dim
    unit: Dim

    def source(self, index: Expr) -> Expr:
        return index * self.step + self.start


@dataclass(frozen=True)
class Ratio:
    """A scale that is exact: `above` of the result's elements lie on `below` of the input's."""

    above: Dim
    below: Dim

    @property
    def shrink(self) -> float:
        """The scale if that is less than 1, and otherwise 1."""
        if ir.prove(ir.as_index(self.above) >= self.below):
            return 1.0
        if not (isinstance(self.above, int) and isinstance(self.below, int)):
            raise Error("antialiasing needs scales, or sizes that are known when compiling")
        return self.above / self.below


def resize(
    x: AnyTensor,
    *,
    shape: Sequence[Dim] | None = None,
    scales: Sequence[float | Ratio] | None = None,
    method: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    roi: Sequence[tuple[float, float]] | None = None,
    extrapolation: float = 0.0,
) -> AnyTensor:
    """ONNX's Resize. `shape`, `scales` and `roi` have an entry for every axis; one of the first two suffices."""
    one_of(method, ("nearest", *RADIUS), "interpolation method")
    one_of(coordinates, COORDINATES, "coordinate mode")
    if any(given is not None and len(given) != x.ndim for given in (shape, scales, roi)) or shape is scales is None:
        raise Error(f"resizing {format_shape(x.shape)} needs a size or a scale for each of its {x.ndim} axes")
    if scales is not None and not all(isinstance(scale, Ratio) or 0 < scale < math.inf for scale in scales):
        raise Error(f"the scales {list(scales)} must be positive")
    cropping = coordinates == "tf_crop_and_resize"
    stretches, ratios = [], []
    for axis, old in enumerate(x.shape):
        scale = None if scales is None else _ratio(scales[axis])
        scaled = old if scale is None or shape is not None else old * scale.above // scale.below
        new = as_dim(scaled if shape is None else shape[axis])
        ratio, region = scale or Ratio(new, old), roi[axis] if roi is not None and cropping else (0, 1)
        if not (same_size(old, new) and same_size(ratio.above, ratio.below) and tuple(region) == (0, 1)):
            stretches.append(Stretch(axis, new, *map(as_dim, _line(coordinates, old, new, ratio, region))))
            ratios.append(ratio)
    fill = float(extrapolation) if cropping else None
    if method == "nearest" or not stretches:
        return resize_nearest(x, stretches=tuple(stretches), rounding=rounding, fill=fill)
    shrink = [ratio.shrink if antialias else 1.0 for ratio in ratios]
    options = {"method": method, "cubic_a": cubic_a, "exclude_outside": exclude_outside, "fill": fill}
    return interpolate(x, stretches=tuple(stretches), shrink=tuple(shrink), **options)


def _fraction(number: float) -> Fraction:
    """The simplest fraction that `number` may be the float32 form of."""
    exact = Fraction(float(number))
    simple = exact.limit_denominator(1 << 10)
    return simple if np.float32(float(simple)) == np.float32(number) else exact.limit_denominator(1 << 16)


def _ratio(scale: float | Ratio) -> Ratio:
    return scale if isinstance(scale, Ratio) else Ratio(*_fraction(scale).as_integer_ratio())


def _line(mode: str, old: Dim, new: Dim, scale: Ratio, region: Sequence[float]) -> tuple[Dim, Dim, Dim]:
    """The step, start and unit of a `Stretch`."""
    p, q = scale.above, scale.below
    if mode in ("align_corners", "tf_crop_and_resize"):
        first, last = map(_fraction, region)
        parts = first.denominator * last.denominator
        begin, end = (old - 1) * int(first * parts), (old - 1) * int(last * parts)
        lone = begin + end if mode == "tf_crop_and_resize" else 0
        start = ir.select(new > 1, ir.as_index(2 * begin * (new - 1)), lone)
        return 2 * (end - begin), start, 2 * parts * larger(as_dim(new - 1), 1)
    starts = {
        "asymmetric": 0,
        "tf_half_pixel_for_nn": q,
        "half_pixel": q - p,
        "pytorch_half_pixel": ir.select(new > 1, ir.as_index(q - p), 0),
        "half_pixel_symmetric": (1 - new) * q + (old - 1) * p,
    }
    return 2 * q, starts[mode], larger(as_dim(2 * p), 1)


def _resized(x: Tensor, stretches: Sequence[Stretch], fill: float | None, value: Callable[..., Expr]) -> Tensor:
    """The tensor of `value`, with `fill`, if there is one, wherever the source lies outside `x`."""
    shape, requires = x.shape, Requirements()
    for s in stretches:
        shape = replaced(shape, s.axis, s.size)
        requires.that(ir.any_of(x.shape[s.axis] > 0, ir.equal(s.size, 0)), f"can't resize the empty axis {s.axis}")

    def element(*i: Expr) -> Expr:
        if fill is None:
            return value(*i)
        limits = [(x.shape[s.axis] - 1) * s.unit + 1 for s in stretches]
        return ir.select(inside([s.source(i[s.axis]) for s in stretches], limits), value(*i), ir.cast(fill, x.dtype))

    return compute(shape, element, "resize", requires)


@operator(Kind.MOVEMENT)
def resize_nearest(x: Tensor, *, stretches: Sequence[Stretch], rounding: str, fill: float | None) -> Tensor:
    one_of(rounding, ROUNDINGS, "rounding mode")

    def element(*i: Expr) -> Expr:
        at = list(i)
        for s in stretches:
            nudge = dict(zip(ROUNDINGS, (s.unit - 1, s.unit, 0, 2 * s.unit - 1), strict=True))[rounding]
            at[s.axis] = ir.clamp((2 * s.source(i[s.axis]) + nudge) // (2 * s.unit), 0, x.shape[s.axis] - 1)
        return x[at]

    return _resized(x, stretches, fill, element)


@operator(Kind.HEAVY)
def interpolate(
    x: Tensor,
    *,
    stretches: Sequence[Stretch],
    shrink: Sequence[float],
    method: str,
    cubic_a: float,
    exclude_outside: bool,
    fill: float | None,
) -> Tensor:
    """One axis after another. A `shrink` below 1 widens that axis's filter, against aliasing."""
    real = _real(x.dtype)

    def along(source: Tensor, s: Stretch, factor: float) -> Tensor:
        radius, size = math.ceil(RADIUS[method] / factor), x.shape[s.axis]
        has_idle_taps = exclude_outside or factor < 1  # what they read has no effect, even if it is NaN

        def element(*i: Expr) -> Expr:
            below = s.source(i[s.axis]) // s.unit
            beyond = ir.cast(s.source(i[s.axis]) % s.unit, real) / ir.cast(s.unit, real)

            def weight(tap: Dim) -> Expr:
                value = tap_weight(method, (ir.cast(tap, real) - beyond) * factor, cubic_a)
                return ir.select(inside([below + tap], [size]), value, 0) if exclude_outside else value

            def term(tap: Dim) -> Expr:
                value = ir.cast(source[replaced(i, s.axis, ir.clamp(below + tap, 0, size - 1))], real) * weight(tap)
                return ir.select(weight(tap).equal(0), 0, value) if has_idle_taps else value

            total = _over_taps(radius, term)
            return total / _over_taps(radius, weight) if has_idle_taps else total

        return compute(replaced(source.shape, s.axis, s.size), element, "interpolate")

    result = x
    for stretch, factor in zip(stretches, shrink, strict=True):
        result = along(result, stretch, factor)
    return _resized(x, stretches, fill, lambda *i: _rounded(result[i], x.dtype))


def _over_taps(radius: int, term: Callable[[Dim], Expr]) -> Expr:
    if radius <= 2:
        return functools.reduce(Expr.__add__, map(term, range(1 - radius, radius + 1)))
    tap = te.reduce_axis(2 * radius, "tap", begin=1 - radius)
    return te.sum(term(tap), tap)


def tap_weight(method: str, offset: Expr, a: float) -> Expr:
    d = intrinsics.absolute(offset)
    if method == "linear":
        return ir.maximum(1 - d, 0)
    return ir.select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ir.select(d >= 2, 0, (((d - 5) * d + 8) * d - 4) * a))


def _real(dtype: DType) -> DType:
    return accumulator(dtype) if dtype.is_float else FLOAT32


def _rounded(value: Expr, dtype: DType) -> Expr:
    if dtype.is_integer:
        value = intrinsics.round_even(value)
        value = ir.clamp(value, dtype.lowest, dtype.highest) if dtype.bits < 32 else value
    return ir.cast(value, dtype)


def _whole(place: Expr) -> Expr:
    """A whole float as an index. One that no index can hold, or NaN, lies far outside any tensor."""
    return ir.cast(ir.select(intrinsics.absolute(place) < 2.0**40, place, -(2.0**40)), INT64)


def sample(
    read: Callable[[Sequence[Expr]], Expr],
    point: Sequence[Expr],
    method: str = "linear",
    combine: Callable[[Expr, Expr], Expr] = Expr.__add__,
) -> Expr:
    """The value at a point with float coordinates, given how to read at whole ones, which may lie outside."""
    if method == "nearest":
        return read([_whole(intrinsics.round_even(place)) for place in point])
    below = [intrinsics.floor(place) for place in point]
    terms = []
    for taps in itertools.product(range(1 - RADIUS[method], RADIUS[method] + 1), repeat=len(point)):
        term = read([_whole(corner) + tap for corner, tap in zip(below, taps, strict=True)])
        for place, corner, tap in zip(point, below, taps, strict=True):
            term = term * tap_weight(method, tap - (place - corner), -0.75)
        terms.append(term)
    return functools.reduce(combine, terms)


@operator(Kind.HEAVY)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    method: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    folds_points: bool = False,
) -> Tensor:
    """`grid` is (batch, *spatial, point). A point's coordinates run from -1 to 1, that of the last axis first.

    With `folds_points`, the padding moves a point inside before its neighbours are found, rather than each of those.
    """
    one_of(method, ("nearest", *RADIUS), "interpolation method")
    one_of(padding, ("zeros", "border", "reflection"), "padding mode")
    sizes, real, requires = x.shape[2:], _real(x.dtype), Requirements()
    message = f"a grid of shape {format_shape(grid.shape)} doesn't fit a tensor of shape {format_shape(x.shape)}"
    requires.that(grid.ndim == x.ndim > 2 and same_size(grid.shape[-1], len(sizes)), message)
    requires.that(ir.all_of(ir.equal(grid.shape[0], x.shape[0]), *(size > 0 for size in sizes)), message)

    def place(coordinate: Expr, size: Dim) -> Expr:
        half, length = (ir.cast(coordinate, real) + 1) * 0.5, ir.cast(size, real)
        point = half * (length - 1) if align_corners else half * length - 0.5
        if not folds_points or padding == "zeros":
            return point
        if padding == "reflection":
            edge, period = (0.0, ir.maximum(2 * length - 2, 1)) if align_corners else (-0.5, 2 * length)
            beyond = ir.binary("mod", intrinsics.absolute(point - edge), period)
            point = ir.minimum(beyond, period - beyond) + edge
        return ir.select(point > 0, ir.minimum(point, length - 1), 0)

    def folded(index: Expr, size: Dim) -> Expr:
        if padding == "border":
            return ir.clamp(index, 0, size - 1)
        period = larger(2 * size - 2, 1) if align_corners else 2 * size
        return ir.minimum(index % period, period - (not align_corners) * 1 - index % period)

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        def read(at: Sequence[Expr]) -> Expr:
            if padding == "zeros" or folds_points:  # a neighbour beyond the edge then has no weight
                return ir.if_then_else(inside(at, sizes), ir.cast(x[(n, c, *at)], real), 0)
            return ir.cast(x[(n, c, *map(folded, at, sizes))], real)

        point = [place(grid[(n, *i, len(sizes) - 1 - axis)], size) for axis, size in enumerate(sizes)]
        return ir.cast(sample(read, point, method), x.dtype)

    return compute((*x.shape[:2], *grid.shape[1:-1]), element, "grid_sample", requires)


@operator(Kind.HEAVY)
def affine_grid(theta: Tensor, *, size: Sequence[Dim], align_corners: bool = False) -> Tensor:
    """The grid for `grid_sample` that maps a regular one by the matrices `theta`: (batch, rank, rank + 1)."""
    rank, real = len(size), _real(theta.dtype)
    if not same_shape(theta.shape[1:], (rank, rank + 1)):
        raise Error(f"a {rank}-D grid needs {rank} by {rank + 1} matrices, not the shape {format_shape(theta.shape)}")

    def element(n: Expr, *i: Expr) -> Expr:
        total = ir.cast(theta[n, i[-1], rank], real)
        for axis, count in enumerate(size):
            twice, span = (2 * i[axis], larger(count - 1, 1)) if align_corners else (2 * i[axis] + 1, count)
            total += (ir.cast(twice, real) / ir.cast(span, real) - 1) * ir.cast(theta[n, i[-1], rank - 1 - axis], real)
        return ir.cast(total, theta.dtype)

    return compute((theta.shape[0], *size, rank), element, "affine_grid")


@operator(Kind.HEAVY)
def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, *, size: Sequence[Dim], method: str = "linear", extrapolation: float = 0.0
) -> Tensor:
    """Row n of `boxes` is (top, left, bottom, right), as fractions of the image `x[images[n]]`."""
    one_of(method, ("nearest", "linear"), "interpolation method")
    sizes, real, requires = x.shape[2:], _real(x.dtype), Requirements()
    message = f"boxes of shape {format_shape(boxes.shape)} with indices of shape {format_shape(images.shape)}"
    message += f" don't fit images of shape {format_shape(x.shape)}"
    requires.that(x.ndim == 4 and len(size) == 2 and images.ndim == 1 and same_shape(boxes.shape[1:], (4,)), message)
    requires.that(ir.all_of(ir.equal(boxes.shape[0], images.shape[0]), *(extent > 0 for extent in x.shape)), message)

    def element(n: Expr, c: Expr, *i: Expr) -> Expr:
        def read(at: Sequence[Expr]) -> Expr:
            kept = [ir.clamp(index, 0, extent - 1) for index, extent in zip(at, sizes, strict=True)]
            return ir.cast(x[(position(images[n], x.shape[0]), c, *kept)], real)

        point, within = [], ir.const(True)
        for axis, count in enumerate(size):
            first, last, edge = (ir.cast(v, real) for v in (boxes[n, axis], boxes[n, axis + 2], sizes[axis] - 1))
            part = ir.select(count > 1, ir.cast(i[axis], real) / ir.cast(larger(count - 1, 1), real), 0.5)
            point.append((first * (1 - part) + last * part) * edge)
            within = within & (point[-1] >= 0) & (point[-1] <= edge)
        value = sample(read, point) if method == "linear" else read([_whole(p + 0.5) for p in point])
        return _rounded(ir.select(within, value, extrapolation), x.dtype)

    return compute((boxes.shape[0], x.shape[1], *size), element, "crop_and_resize", requires)
