"""oneDNN's functions: the product is the machine's BLAS's, and the convolution Tilewright's own."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.vendors.blas import CBLAS
from tvm import te, topi
from tvm.contrib._vendor import cpu_products, labelled, operator
from tvm.topi._adapt import per_axis

matmul, _ = cpu_products(CBLAS, "dnnl")


def _definition(x: te.Tensor, w: te.Tensor, channel_last: int, groups: int, dtype: str, *geometry: int) -> te.Tensor:
    layouts = ("NHWC", "HWIO") if channel_last else ("NCHW", "OIHW")
    return topi.nn.conv(x, w, geometry[:2], geometry[4:], geometry[2:4], groups, *layouts, dtype)


_convolution = operator(CBLAS, None, "conv2d", _definition, "dnnl")


def dnnl_conv2d(
    src: te.Tensor,
    weights: te.Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channel_last: bool = False,
    out_dtype: str = "float32",
    **kwargs: Any,
) -> te.Tensor:
    strides, dilations = per_axis(stride, 2, "stride"), per_axis(dilation, 2, "dilation")
    window = weights.shape[:2] if channel_last else weights.shape[2:]
    pads = topi.nn.get_pad_tuple(padding, [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)])
    return labelled(
        _convolution([src, weights], channel_last, groups, out_dtype, *strides, *dilations, *pads), **kwargs
    )
