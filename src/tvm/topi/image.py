"""Resizing and sampling images."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ops
from tilewright.dtype import FLOAT32, as_dtype
from tilewright.graph import Value
from tilewright.ir import Dim, as_dim, as_index, select
from tilewright.ir.shapes import format_shape, larger, same_shape
from tilewright.ops.resampling import Stretch, interpolate
from tilewright.ops.rules import one_of
from tvm.error import InvalidValue
from tvm.tir.arithmetic import common_type
from tvm.topi import tag
from tvm.topi._adapt import as_type, in_layout, operator, per_axis
from tvm.topi._nearest import CROPPING, resize_nearest
from tvm.topi._region import resize_region
from tvm.topi._windows import window
from tvm.topi.utils import nchw_pack_layout as nchw_pack_layout
from tvm.topi.utils import nchw_xc_layout as nchw_xc_layout

_PARTS = 1 << 24
"""As many parts of an axis as a float32 tells apart."""
_METHODS = {"nearest_neighbor": "nearest", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _method(name: str) -> str:
    return _METHODS.get(name.lower(), name.lower())


def _sampled(data: Any, layout: str, method: str, out_dtype: str | None, sample: Callable[[Any], Any]) -> Any:
    """Pixels are mixed as floats, and an integer result is cut from that, not rounded."""
    dtype = as_dtype(out_dtype or data.dtype)
    is_mixed = _method(method) != "nearest"
    working = common_type(data.dtype, dtype, FLOAT32 if is_mixed else dtype)
    return as_type(in_layout(as_type(data, working) if is_mixed or dtype.is_float else data, layout, sample), dtype)


def _crop(axis: int, old: Dim, new: Dim, region: tuple[float, float]) -> Stretch:
    """The first and the last of the new pixels lie on the region's ends. A lone one lies in its middle."""
    first, last = (round(end * _PARTS) * (old - 1) for end in region)
    start = select(new > 1, as_index(2 * first * (new - 1)), first + last)
    return Stretch(axis, *map(as_dim, (new, 2 * (last - first), start, 2 * _PARTS * larger(as_dim(new - 1), 1))))


@operator(tag.INJECTIVE, "resize", stages=True)
def resize_nd(
    data: Any,
    roi: Sequence[float] | Value | None,
    size: Any,
    layout: str,
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    bicubic_alpha: float = -0.5,
    bicubic_exclude: Any = 0,
    extrapolation_value: float = 0.0,
    out_dtype: str | None = None,
    output_shape: Any = None,
) -> Any:
    """`roi` holds the spatial axes' starts, and then their ends. With three axes, TVM reads the width's first."""
    rounding = rounding_method or ("round" if coordinate_transformation_mode == "align_corners" else "floor")
    one_of(_method(method), ("nearest", "linear", "cubic"), "interpolation method")
    mode = coordinate_transformation_mode
    bounds = roi if isinstance(roi, Sequence) else ()
    cubic: dict[str, Any] = {"cubic_a": bicubic_alpha, "exclude_outside": bool(bicubic_exclude)}

    def resized(x: Any) -> Any:
        rank = x.ndim - 2
        extents = per_axis(size, rank, "the size")
        if isinstance(roi, Value) and mode == CROPPING:
            options = {"method": _method(method), "rounding": rounding, "fill": extrapolation_value}
            return resize_region(x, roi, size=extents, **options, **cubic)
        regions = tuple(zip(bounds[:rank], bounds[rank:], strict=True)) if bounds else ((0.0, 1.0),) * rank
        regions = regions[::-1] if rank == 3 else regions
        if _method(method) == "nearest":
            return resize_nearest(x, extents, mode, rounding, regions, extrapolation_value)
        if mode == "tf_half_pixel_for_nn":  # which moves even an axis whose size stays, unlike `ops.resize`
            axes = enumerate(zip(x.shape[2:], extents, strict=True), 2)
            stretches = tuple(Stretch(axis, *map(as_dim, (new, 2 * old, old, 2 * new))) for axis, (old, new) in axes)
            return interpolate(x, stretches=stretches, shrink=(1.0,) * rank, method=_method(method), fill=None, **cubic)
        if mode == "tf_crop_and_resize" and rank == 3:  # TVM clamps the depth, and extrapolates only along the others
            depth = (_crop(2, x.shape[2], extents[0], regions[0]),)
            x = interpolate(x, stretches=depth, shrink=(1.0,), method=_method(method), fill=None, **cubic)
            regions = ((0.0, 1.0), *regions[1:])
        return ops.resize(
            x,
            shape=(*x.shape[:2], *extents),
            method=_method(method),
            coordinates=mode,
            roi=((0, 1), (0, 1), *regions),
            extrapolation=extrapolation_value,
            **cubic,
        )

    result = _sampled(data, layout, method, out_dtype, resized)
    if output_shape is not None and not same_shape(result.shape, tuple(map(as_dim, output_shape))):
        raise InvalidValue(
            f"output_shape is {format_shape(output_shape)}, but the result is {format_shape(result.shape)}"
        )
    return result


def _resize(layout: str) -> Callable[..., Any]:
    def resize(data: Any, *args: Any, **options: Any) -> Any:
        """Takes (data, roi, size, layout, ...), or the same without `roi`, as releases before 0.9 do."""
        if "roi" in options:
            args = (options.pop("roi"), *args)
        elif not args or (
            args[0] is not None and "size" not in options and (len(args) < 2 or isinstance(args[1], str))
        ):
            args = (None, *args)
        return resize_nd(data, *args, **({"layout": layout} if len(args) < 3 else {}) | options)

    return resize


resize1d = _resize("NCW")
resize2d = _resize("NCHW")
resize3d = _resize("NCDHW")


def resize(
    data: Any,
    size: Any,
    layout: str = "NCHW",
    method: str = "bilinear",
    align_corners: bool | str = True,
    out_dtype: str | None = None,
    coordinate_transformation_mode: str | None = None,
) -> Any:
    """The form of 0.6 and, with a coordinate mode in the place of `align_corners`, of 0.7."""
    mode = align_corners if isinstance(align_corners, str) else "align_corners" if align_corners else "asymmetric"
    return resize_nd(data, None, size, layout, method, coordinate_transformation_mode or mode, out_dtype=out_dtype)


@operator("affine_grid")
def affine_grid(data: Any, target_shape: Sequence[int]) -> Any:
    grid = ops.affine_grid(data, size=target_shape, align_corners=True)
    return ops.transpose(grid, axes=(0, grid.ndim - 1, *range(1, grid.ndim - 1)))


@operator("grid_sample")
def grid_sample(
    data: Any,
    grid: Any,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Any:
    """The second axis of `grid` holds the points."""
    points = ops.transpose(grid, axes=(0, *range(2, grid.ndim), 1))
    options = {"method": _method(method), "padding": padding_mode, "align_corners": bool(align_corners)}
    options["folds_points"] = _method(method) != "cubic"
    return in_layout(data, layout, lambda x: ops.grid_sample(x, points, **options))


@operator(tag.INJECTIVE)
def crop_and_resize(
    data: Any,
    boxes: Any,
    box_indices: Any,
    crop_size: Any,
    layout: str = "NCHW",
    method: str = "bilinear",
    extrapolation_value: float | None = None,
    out_dtype: str | None = None,
) -> Any:
    size = per_axis(crop_size, 2, "crop_size")
    crop = functools.partial(
        ops.crop_and_resize, size=size, method=_method(method), extrapolation=extrapolation_value or 0.0
    )
    return _sampled(data, layout, method, out_dtype, lambda x: crop(x, boxes, box_indices))


def dilation_in(layout: str, kernel_layout: str) -> Callable[..., Any]:
    def dilation2d(input: Any, filter: Any, stride: Any, padding: Any, dilations: Any, out_dtype: Any = None) -> Any:
        """The padding is zeros."""
        w = ops.change_layout(as_type(filter, out_dtype), kernel_layout, "IHW")
        slides = window(w.shape[1:], stride, dilations, padding)
        return in_layout(as_type(input, out_dtype), layout, lambda x: ops.dilate_max(x, w, window=slides))

    return operator(f"dilation2d_{layout.lower()}")(dilation2d)


dilation2d_nchw, dilation2d_nhwc = dilation_in("NCHW", "IHW"), dilation_in("NHWC", "HWI")
