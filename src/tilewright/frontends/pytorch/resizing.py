"""Converters for `interpolate`. Where eager's kernels disagree with each other, these follow the CPU's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright import ir, ops
from tilewright.dtype import FLOAT32, FLOAT64, UINT8, DType
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts
from tilewright.frontends.pytorch.shaping import positions
from tilewright.frontends.pytorch.sizes import hint_of
from tilewright.graph import Value
from tilewright.graph.constants import constant_array
from tilewright.ir import Dim, Expr, as_dim
from tilewright.ir.shapes import Shape, larger, same_size, smaller
from tilewright.ops.resampling import RADIUS, Ratio


@dataclass(frozen=True)
class _Axis:
    """PyTorch places the samples by the scale if it is given one, and otherwise by the sizes."""

    number: int
    old: Dim
    new: Dim
    scale: float | None

    @property
    def is_kept(self) -> Expr:
        """Whether its size stays as it is. Only a scale from 1 up to 2 lets it."""
        may_be = self.scale is None or 1 <= self.scale < 2
        return ir.simplify(ir.as_expr(ir.equal(self.old, self.new))) if may_be else ir.const(False)


def _either(condition: Expr, yes: Value, no: Value) -> Value:
    decided = ir.simplify(condition)
    if isinstance(decided, ir.Const):
        return yes if decided.value else no
    return ops.where(converted(decided, "bool"), yes, no)


def _nearest_sources(axis: _Axis, centred: bool, real: DType) -> Value:
    """Eager finds them with floats, so one that lies on a border may be the pixel before it."""
    if axis.scale is None:
        step = ops.divide(converted(axis.old, real), converted(axis.new, real))
    else:
        step = converted(1 / axis.scale, real)
    places = converted(positions(axis.new), real)
    places = converted(ops.multiply(ops.add(places, 0.5) if centred else places, step), FLOAT32)
    return ops.minimum(converted(places, "int64"), converted(as_dim(axis.old - 1), "int64"))


def _goes_by_pixels(axes: Sequence[_Axis], out: Result) -> Expr:
    """Whether eager takes its kernel for channels that lie together, which it does for small images too."""
    example = out.operands[0]
    channels_last = len(axes) > 1 and hint_of(example.stride(1)) == 1
    is_small = len(axes) == 2 and axes[0].new + axes[1].new <= 128
    return ir.any_of(ir.all_of(channels_last, out.shape[1] > 3), is_small)


def _nearest(x: Value, axes: Sequence[_Axis], centred: bool, out: Result) -> Value:
    by_pixels = _goes_by_pixels(axes, out)
    for axis in axes:
        own, by_pixel = positions(axis.new), _nearest_sources(axis, centred, FLOAT32)
        if not centred:
            by_pixel = _either(ir.as_expr(ir.equal(axis.new, 2 * axis.old)), ops.right_shift(own, 1), by_pixel)
            by_pixel = _either(axis.is_kept, own, by_pixel)
        plain = _nearest_sources(axis, centred, FLOAT64 if x.dtype is FLOAT64 else FLOAT32)
        sources = _either(by_pixels, by_pixel, plain)
        if not _is_regular(axis, centred, sources):
            x = ops.take(x, sources, axis=axis.number)
    coordinates = "tf_half_pixel_for_nn" if centred else "asymmetric"
    return ops.resize(x, shape=(*x.shape[:2], *(axis.new for axis in axes)), coordinates=coordinates, rounding="floor")


def _is_regular(axis: _Axis, centred: bool, sources: Value) -> bool:
    """Whether exact arithmetic on the sizes finds the same pixels, which is quicker than looking them up."""
    if isinstance(axis.old, int) and isinstance(axis.new, int) and sources.is_constant:
        exact = (2 * np.arange(axis.new) + centred) * axis.old // (2 * axis.new)
        return np.array_equal(constant_array(sources), exact)
    factors = [factor for factor in (1, 2, 4, 8, 16, 32) if axis.scale in (None, factor)]
    return axis.scale in factors or any(same_size(axis.new, as_dim(axis.old * factor)) for factor in factors)


def _ratio(axis: _Axis, method: str, align_corners: bool, antialias: bool) -> Ratio:
    """How many of the result's pixels lie on how many of the operand's."""
    if align_corners:
        last = ir.select(ir.as_index(axis.new) > 1, ir.as_index(axis.old - 1), 0)
        return Ratio(larger(as_dim(axis.new - 1), 1), as_dim(last))
    if axis.scale is None:
        return Ratio(axis.new, axis.old)
    exact = Fraction(axis.scale).limit_denominator(1 << 20)
    # An axis that keeps its size is copied whatever its scale, by all but the plain cubic kernel.
    copied = axis.is_kept if method == "linear" or antialias else ir.const(False)
    return Ratio(exact.numerator, as_dim(ir.select(copied, ir.as_index(exact.numerator), exact.denominator)))


def _filtered(x: Value, axes: Sequence[_Axis], method: str, align_corners: bool, antialias: bool) -> Value:
    shape, ratios = list(x.shape), [Ratio(1, 1)] * x.ndim
    for axis in axes:
        shape[axis.number], ratios[axis.number] = axis.new, _ratio(axis, method, align_corners, antialias)
    # With antialiasing, `align_corners` changes only the scale.
    options: dict[str, Any] = {"coordinates": "align_corners" if align_corners else "half_pixel"}
    if antialias:
        options = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}
    return ops.resize(x, shape=tuple(shape), scales=ratios, method=method, **options)


def _filtered_bytes(x: Value, axes: Sequence[_Axis], method: str, align_corners: bool, antialias: bool) -> Value:
    """Eager's way with uint8, which is Pillow's: rows first, with weights of 16 bits, and bytes between the passes."""
    for axis in reversed(axes):
        if same_size(axis.old, axis.new):
            continue
        steps = positions(axis.old)
        identity = converted(ops.equal(ops.expand_dims(steps, [1]), steps), FLOAT64)
        weights = _filtered(identity, [_Axis(0, axis.old, axis.new, axis.scale)], method, align_corners, antialias)
        shrink = _ratio(axis, method, align_corners, antialias).shrink if antialias else 1
        taps = smaller(2 * math.ceil(RADIUS[method] / shrink), axis.old)
        used = converted(ops.not_equal(weights, 0), UINT8)
        first = ops.arg_extreme(used, axis=1, largest=True, keepdims=True)
        sources = ops.add(ops.minimum(first, converted(as_dim(axis.old - taps), "int64")), positions(taps))
        weights = ops.take_along_axis(weights, sources, axis=1)

        # As many bits after the point as leave the largest weight within an int16, up to 22.
        bits = ops.minimum(ops.ceil(ops.subtract(ops.log2(ops.divide(2**15 - 0.5, ops.reduce_max(weights))), 1)), 22)
        bits = converted(bits, "int32")
        unit = ops.left_shift(1, bits)
        whole = converted(ops.round_away(ops.multiply(weights, converted(unit, FLOAT64))), "int32")
        whole = ops.reshape(whole, shape=(*whole.shape, *[1] * (x.ndim - 1 - axis.number)))
        terms = ops.multiply(converted(ops.take(x, sources, axis=axis.number), "int32"), whole)
        total = ops.add(ops.reduce_sum(terms, axes=(axis.number + 1,)), ops.right_shift(unit, 1))
        filtered = converted(ops.clip(ops.right_shift(total, bits), 0, 255), UINT8)
        unchanged = ops.minimum(positions(axis.new), converted(as_dim(axis.old - 1), "int64"))
        x = _either(axis.is_kept, ops.take(x, unchanged, axis=axis.number), filtered)
    return x


@converts("tilewright.interpolate")
def _interpolate(
    x: Value,
    _size: Any,
    scales: Sequence[float | None] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
    *,
    out: Result,
) -> Value:
    return resized(x, out.shape, scales, mode, align_corners, antialias, out)


def resized(
    x: Value,
    shape: Shape,
    scales: Sequence[float | None] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
    out: Result,
) -> Value:
    given = scales if scales and len(scales) == x.ndim - 2 else [None] * (x.ndim - 2)
    axes = [_Axis(n, x.shape[n], shape[n], scale) for n, scale in enumerate(given, start=2)]
    if mode.startswith("nearest"):
        return _nearest(x, axes, mode == "nearest-exact", out)
    method = "linear" if mode.endswith("linear") else "cubic"
    return (_filtered_bytes if x.dtype is UINT8 else _filtered)(x, axes, method, bool(align_corners), antialias)


def _upsampling(mode: str, antialias: bool = False) -> Callable[..., Value]:
    def convert(x: Value, size: Any, *rest: Any, out: Result) -> Value:
        align_corners, *scales = (False, *rest) if mode.startswith("nearest") else rest
        given = scales[0] if scales and isinstance(scales[0], list | tuple) else scales
        return _interpolate(x, size, given, mode, align_corners, antialias, out=out)

    return convert


_UPSAMPLINGS = {
    **{f"upsample_nearest{rank}d": _upsampling("nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _upsampling("nearest-exact") for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _upsampling("linear")),
    "upsample_bicubic2d": _upsampling("cubic"),
    "_upsample_bilinear2d_aa": _upsampling("linear", antialias=True),
    "_upsample_bicubic2d_aa": _upsampling("cubic", antialias=True),
}
CONVERTERS.update({f"aten.{name}.{form}": each for name, each in _UPSAMPLINGS.items() for form in ("default", "vec")})
