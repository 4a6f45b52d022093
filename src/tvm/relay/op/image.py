"""Resizing, sampling and morphology."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.graph import Value
from tvm import topi
from tvm.relay._operator import Numbers, Sizes, define, operator
from tvm.relay.op import _dynamic


def _resize(rank: int, default_layout: str) -> Callable[..., Any]:
    def definition(
        data: Value,
        size: Sizes,
        roi: Numbers = None,
        layout: str = default_layout,
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "",
        cubic_alpha: float = -0.5,
        cubic_exclude: Any = 0,
        extrapolation_value: float = 0.0,
        out_dtype: str | None = None,
    ) -> Any:
        modes = layout, method, coordinate_transformation_mode, rounding_method
        options = cubic_alpha, cubic_exclude, extrapolation_value, out_dtype
        return topi.image.resize_nd(data, roi, _dynamic.extents(size), *modes, *options)

    call = define(f"image.resize{rank}d", definition, dynamic="data size roi" if rank == 2 else "")

    def resize(*args: Any, **named: Any) -> Any:
        """Also takes its arguments by position as in 0.8, which had no `roi`."""
        return (
            call(*args[:2], None, *args[2:], **named)
            if len(args) > 2 and isinstance(args[2], str)
            else call(*args, **named)
        )

    return resize


resize1d, resize2d, resize3d = _resize(1, "NCW"), _resize(2, "NCHW"), _resize(3, "NCDHW")


@operator("image")
def resize(
    data: Value,
    size: Sizes,
    layout: str = "NCHW",
    method: str = "bilinear",
    align_corners: bool | str = True,
    out_dtype: str | None = None,
    coordinate_transformation_mode: str | None = None,
) -> Any:
    size = _dynamic.extents(size)
    return topi.image.resize(data, size, layout, method, align_corners, out_dtype, coordinate_transformation_mode)


@operator("image")
def crop_and_resize(
    data: Value,
    boxes: Value,
    box_indices: Value,
    crop_size: Sizes,
    layout: str,
    method: str = "bilinear",
    extrapolation_value: float = 0,
    out_dtype: str | None = None,
) -> Any:
    boxes = _dynamic.assume(boxes, -1, 4)
    return topi.image.crop_and_resize(
        data, boxes, box_indices, _dynamic.extents(crop_size), layout, method, extrapolation_value, out_dtype
    )


@operator("image")
def affine_grid(data: Value, target_shape: Any = None) -> Any:
    return topi.image.affine_grid(_dynamic.assume(_dynamic.assume(data, 1, 2), 2, 3), target_shape)


@operator("image")
def grid_sample(
    data: Value,
    grid: Value,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Any:
    grid = _dynamic.assume(grid, 1, data.ndim - 2)
    return topi.image.grid_sample(data, grid, method, layout, padding_mode, align_corners)


@operator("image")
def dilation2d(
    data: Value,
    weight: Value,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilations: Any = (1, 1),
    data_layout: str = "NCHW",
    kernel_layout: str = "IHW",
    out_dtype: str = "",
) -> Any:
    return topi.image.dilation_in(data_layout, kernel_layout)(data, weight, strides, padding, dilations, out_dtype)
