"""Layers that look at places other than a fixed window: correlation, and deformable convolution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir, ops, te
from tilewright.ir import Expr, intrinsics
from tilewright.ir.shapes import ceil_div
from tilewright.ops.definition import Kind
from tilewright.ops.definition import operator as core_operator
from tilewright.ops.rules import Requirements, same_dtype, widen
from tilewright.te import Tensor, compute
from tvm.error import InvalidValue
from tvm.topi._adapt import as_type, operator
from tvm.topi.nn.utils import get_pad_tuple, window

__all__ = ["correlation_nchw", "deformable_conv2d_nchw", "deformable_conv2d_nhwc"]


@core_operator(Kind.HEAVY)
def correlate(a: Tensor, b: Tensor, *, size: int, reach: int, stride: int, step: int, multiply: bool) -> Tensor:
    """Compares each patch of `a` with those of `b` that lie up to `reach` away, a channel for each shift of `step`."""
    dtype, requires = same_dtype(a, b), Requirements()
    for own, other in zip(a.shape, b.shape, strict=True):
        requires.equal(own, other, "the two feature maps must have one shape")
    radius, channels = reach // step, a.shape[1]
    side = 2 * radius + 1

    def element(n: Expr, shift: Expr, row: Expr, column: Expr) -> Expr:
        c, down, across = te.reduce_axis(channels), te.reduce_axis(size), te.reduce_axis(size)
        y, x = row * stride + reach + down, column * stride + reach + across
        here = widen(a[n, c, y, x])
        there = widen(b[n, c, y + (shift // side - radius) * step, x + (shift % side - radius) * step])
        total = te.sum(here * there if multiply else intrinsics.absolute(here - there), [c, down, across])
        return ir.cast(total / ir.cast(ir.as_index(channels * size * size), total.dtype), dtype)

    extents = [ceil_div(extent - 2 * reach - size + 1, stride) for extent in a.shape[2:]]
    return compute((a.shape[0], side * side, *extents), element, "correlation", requires)


@operator("correlation_nchw")
def correlation_nchw(
    data1: Any,
    data2: Any,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    padding: Any,
    is_multiply: bool,
) -> Any:
    """FlowNet's layer: the mean product of two patches, or their mean absolute difference."""
    if kernel_size % 2 == 0:
        raise InvalidValue(f"the kernel of a correlation must have an odd size, not {kernel_size}")
    top, left, bottom, right = get_pad_tuple(padding, (kernel_size, kernel_size))
    a, b = (ops.pad(x, widths=((0, 0), (0, 0), (top, bottom), (left, right))) for x in (data1, data2))
    steps = {"reach": max_displacement, "stride": stride1, "step": stride2}
    return correlate(a, b, size=kernel_size, multiply=bool(is_multiply), **steps)


def _deformable(layout: str, kernel_layout: str) -> Callable[..., Any]:
    def convolution(
        data: Any,
        offset: Any,
        kernel: Any,
        strides: Any,
        padding: Any,
        dilation: Any,
        deformable_groups: int,
        groups: int,
        out_dtype: str | None,
    ) -> Any:
        x, shifts = (ops.change_layout(tensor, layout, "NCHW") for tensor in (data, offset))
        w = ops.change_layout(kernel, kernel_layout, "OIHW")
        slides = window(w.shape[2:], strides, dilation, padding)
        result = ops.deformable_conv(x, w, shifts, window=slides, groups=groups, offset_groups=deformable_groups)
        return ops.change_layout(as_type(result, out_dtype), "NCHW", layout)

    name = f"deformable_conv2d_{layout.lower()}"
    return operator(name, name, stages=True)(convolution)


deformable_conv2d_nchw, deformable_conv2d_nhwc = _deformable("NCHW", "OIHW"), _deformable("NHWC", "HWIO")
