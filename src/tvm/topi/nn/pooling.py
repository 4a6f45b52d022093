"""Pooling and upsampling."""

from __future__ import annotations

import functools
from typing import Any

from tilewright import ir, ops
from tilewright.ops.rules import one_of
from tvm._views import native, plain, sizes
from tvm.topi._adapt import channels_first, in_layout, operator, per_axis
from tvm.topi.image import resize_nd
from tvm.topi.nn.utils import window

_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def _averages(pool_type: str) -> bool:
    one_of(pool_type, ("avg", "max"), "pool_type")
    return pool_type == "avg"


def _layout(data: Any, layout: str | None) -> tuple[str, int]:
    """The layout, which is channels-first by default, and its number of spatial axes."""
    layout = layout or _LAYOUTS.get(data.ndim, "NCHW")
    return layout, len(channels_first(layout)) - 2


@operator("pool", "pool")
def pool2d(
    data: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    layout: str | None = None,
    count_include_pad: bool = True,
) -> Any:
    layout, rank = _layout(data, layout)
    slides = window(per_axis(kernel, rank, "the kernel"), stride, dilation, padding, ceil_mode)
    if _averages(pool_type):
        return in_layout(
            data, layout, lambda x: ops.average_pool(x, window=slides, count_padding=bool(count_include_pad))
        )
    return in_layout(data, layout, lambda x: ops.max_pool(x, window=slides))


pool1d = pool3d = pool2d


def pool(data: Any, kernel: Any, stride: Any, padding: Any, pool_type: str, *args: Any, **options: Any) -> Any:
    """The form from before there was a dilation."""
    return pool2d(data, kernel, stride, 1, padding, pool_type, *args, **options)


@operator("adaptive_pool", "adaptive_pool")
def adaptive_pool(data: Any, output_size: Any, pool_type: str, layout: str | None = None) -> Any:
    layout, rank = _layout(data, layout)
    size, average = per_axis(output_size, rank, "output_size"), _averages(pool_type)
    if size == (1,) * rank:
        whole = ops.reduce_mean if average else ops.reduce_max
        return in_layout(data, layout, functools.partial(whole, axes=tuple(range(2, 2 + rank)), keepdims=True))
    return in_layout(data, layout, functools.partial(ops.adaptive_pool, size=size, average=average))


adaptive_pool1d = adaptive_pool3d = adaptive_pool


def global_pool(data: Any, pool_type: str, layout: str = "NCHW") -> Any:
    return adaptive_pool(data, 1, pool_type, layout)


@operator("pool_grad", stages=True)
def pool_grad(
    grads: Any,
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: str,
    ceil_mode: bool = False,
    count_include_pad: Any = True,
    layout: Any = "NCHW",
) -> Any:
    if isinstance(count_include_pad, str):  # the last two changed places between releases
        count_include_pad, layout = layout, count_include_pad
    slides = window(per_axis(kernel, 2, "the kernel"), stride, 1, padding, ceil_mode)
    x = ops.change_layout(data, layout, "NCHW")
    options = {"window": slides, "average": _averages(pool_type), "count_padding": bool(count_include_pad)}
    return in_layout(grads, layout, lambda gradient: ops.pool_gradient(gradient, x, **options))


def _scaled(data: Any, scales: Any, layout: str, method: str, coordinates: str) -> Any:
    letters = [axis for axis in layout if axis.isalpha()]
    old = [native(data).shape[letters.index(axis)] for axis in channels_first(layout)[2:]]
    size = [
        int(extent * scale + 0.5)
        if isinstance(extent, int)
        else ir.cast(extent * scale + 0.5, "int64")
        if isinstance(scale, float)
        else extent * scale
        for extent, scale in zip(old, sizes(scales), strict=True)
    ]
    return resize_nd(data, None, size, layout, method, coordinates)


def upsampling(
    data: Any,
    scale_h: Any = None,
    scale_w: Any = None,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
    output_shape: Any = None,
    *,
    scale: Any = None,
) -> Any:
    scale_h = plain(scale if scale_h is None else scale_h)
    coordinates = "align_corners" if align_corners else "asymmetric"
    return _scaled(data, (scale_h, scale_h if scale_w is None else scale_w), layout, method, coordinates)


def upsampling3d(
    data: Any,
    scale_d: Any,
    scale_h: Any,
    scale_w: Any,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
    output_shape: Any = None,
) -> Any:
    return _scaled(data, (scale_d, scale_h, scale_w), layout, method, coordinate_transformation_mode)
