"""Pooling and upsampling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tilewright import ir, ops
from tilewright.ir.shapes import ceil_div, larger, same_size
from tilewright.ops.rules import one_of
from tilewright.te import Tensor
from tvm._views import native, plain, sizes
from tvm.error import InvalidValue
from tvm.tir import min_value
from tvm.topi._adapt import as_type, channels_first, from_finite, in_layout, operator, per_axis
from tvm.topi.image import resize_nd
from tvm.topi.nn.utils import window

POOL_TYPE_CODE = {"avg": 0, "max": 1}
_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def _averages(pool_type: str) -> bool:
    one_of(pool_type, ("avg", "max"), "pool_type")
    return pool_type == "avg"


def _layout(data: Any, layout: str | None) -> tuple[str, int]:
    """The layout, which is channels-first by default, and its number of spatial axes."""
    layout = layout or _LAYOUTS.get(data.ndim, "NCHW")
    return layout, len(channels_first(layout)) - 2


def _summable(x: Any) -> Any:
    """A window's sum of narrow integers would overflow their own type."""
    return as_type(x, "int32") if x.dtype.is_integer and x.dtype.bits < 32 else x


def _average(x: Any, slides: Sequence[ops.Slide], count_padding: bool) -> Any:
    """That of a window with only padding in it is zero."""
    mean = ops.average_pool(_summable(x), window=slides, count_padding=count_padding)
    never_empty = all(s.dilation == 1 and ir.prove(ir.as_index(larger(s.before, s.after)) < s.size) for s in slides)
    if x.dtype.is_float and not (count_padding or never_empty):
        ones = ops.integer_power(x, exponent=0)
        mean = ops.where(ops.greater(ops.max_pool(ones, window=slides), 0), mean, 0)
    return as_type(mean, x.dtype)


def empty_windows(x: Any, slides: Sequence[ops.Slide]) -> list[ir.Dim]:
    """With `ceil_mode`, classic TVM also keeps the windows that start in the padding after the data."""
    return [
        ir.as_dim(ceil_div(size + s.before + s.after - s.reach, s.stride) + 1 - s.positions(size)) if s.ceil else 0
        for size, s in zip(x.shape[2:], slides, strict=True)
    ]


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

    def pooled(x: Any) -> Any:
        if _averages(pool_type):
            y, nothing = _average(x, slides, bool(count_include_pad)), 0
        else:
            y, nothing = from_finite(ops.max_pool(x, window=slides)), plain(min_value(x.dtype))
        extra = empty_windows(x, slides)
        return (
            y
            if all(same_size(n, 0) for n in extra)
            else ops.pad(y, nothing, widths=((0, 0), (0, 0), *((0, n) for n in extra)))
        )

    return in_layout(data, layout, pooled)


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
        pooled = functools.partial(whole, axes=tuple(range(2, 2 + rank)), keepdims=True)
    else:
        pooled = functools.partial(ops.adaptive_pool, size=size, average=average)
    if average:
        return as_type(in_layout(_summable(data), layout, pooled), data.dtype)
    return from_finite(in_layout(data, layout, pooled))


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
    unused = ((0, 0), (0, 0), *((0, -n) for n in empty_windows(x, slides)))
    return in_layout(grads, layout, lambda gradient: ops.pool_gradient(ops.pad(gradient, widths=unused), x, **options))


def _times(size: ir.Dim, scale: Any) -> ir.Dim:
    if not isinstance(scale, float):
        return size * scale
    if isinstance(size, int):
        return round(size * scale)
    # Sizes are computed in integers. As in `round`, a half goes to the even neighbour.
    above, below = Fraction(scale).limit_denominator(1 << 20).as_integer_ratio()
    if below == 1:
        return ir.as_dim(size * above)
    parity = size * above // below % 2
    return ir.as_dim((2 * size * above + below - 1 + parity) // (2 * below))


def _scaled(data: Any, scales: Any, layout: str, method: str, coordinates: str, output_shape: Any) -> Any:
    letters = [axis for axis in layout if axis.isalpha()]
    if data.ndim != len(letters) or any(isinstance(scale, str | None) for scale in scales):
        raise InvalidValue(
            f"upsampling takes a tensor in the layout {layout}, and a number for each of the scales {scales}"
        )
    old = [native(data).shape[letters.index(axis)] for axis in channels_first(layout)[2:]]
    if output_shape is None:
        if any(isinstance(x, Tensor) or (isinstance(x, ir.Expr) and x.dtype.is_float) for x in sizes(scales)):
            raise InvalidValue("with scales from tensors, upsampling needs output_shape")
        size = [_times(extent, scale) for extent, scale in zip(old, sizes(scales), strict=True)]
    else:  # it decides, and the scales may then be read from tensors
        size = [sizes(output_shape)[letters.index(axis)] for axis in channels_first(layout)[2:]]
    return resize_nd(data, None, size, layout, method, coordinates, output_shape=output_shape)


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
    return _scaled(data, (scale_h, scale_h if scale_w is None else scale_w), layout, method, coordinates, output_shape)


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
    return _scaled(data, (scale_d, scale_h, scale_w), layout, method, coordinate_transformation_mode, output_shape)
