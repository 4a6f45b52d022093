"""Convolution and softmax by NVIDIA's cuDNN."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.vendors.cudnn import CUDNN
from tvm import te, topi
from tvm._views import sizes
from tvm.contrib._vendor import operator, softmaxes
from tvm.error import InvalidValue
from tvm.runtime.registry import register_func
from tvm.topi._adapt import per_axis

_LAYOUTS = [("NCHW", "OIHW"), ("NHWC", "OHWI")]

softmax, log_softmax = softmaxes(CUDNN)


def _definition(x: Any, w: Any, channels_last: int, correlates: int, groups: int, *geometry: int) -> Any:
    layout, kernel_layout = _LAYOUTS[channels_last]
    for axis in () if correlates else "HW":
        w = topi.flip(w, kernel_layout.index(axis))
    return topi.nn.conv(x, w, geometry[2:4], geometry[:2], geometry[4:], groups, layout, kernel_layout)


_convolution = operator(CUDNN, "conv2d", "conv2d.forward", _definition)


def conv_forward(
    x: te.Tensor,
    w: te.Tensor,
    pad: Any,
    stride: Any,
    dilation: Any,
    conv_mode: int,
    tensor_format: int,
    algo: int = -1,
    conv_dtype: str | None = None,
    groups: int = 1,
) -> te.Tensor:
    """`conv_mode` 0 flips the weights, and 1 doesn't. `tensor_format` is 0 for NCHW and OIHW, or 1 for NHWC and OHWI.

    cuDNN chooses the algorithm, whatever `algo` says, and sums in float32 at least.
    """
    if conv_dtype == "float64" and x.dtype != conv_dtype:
        raise InvalidValue(f"conv_forward can't sum {x.dtype} in float64; cast the tensors first")
    if conv_mode not in (0, 1) or tensor_format not in (0, 1) or x.ndim != 4:
        raise InvalidValue("conv_forward takes 4-D tensors, with a conv_mode and a tensor_format of 0 or 1")
    geometry = [n for given in (pad, stride, dilation) for n in per_axis(given, 2, "pad, stride and dilation each")]
    return _convolution([x, w], tensor_format, conv_mode, groups, *geometry)


@register_func("tvm.contrib.cudnn.conv.output_shape")
def conv_output_shape(
    tensor_format: int,
    pad: Any,
    stride: Any,
    dilation: Any,
    x_shape: Any,
    w_shape: Any,
    data_dtype: str,
    conv_dtype: str,
    groups: int = 1,
) -> list[int]:
    x, w = (te.placeholder(sizes(shape), data_dtype) for shape in (x_shape, w_shape))
    return list(topi.get_const_tuple(conv_forward(x, w, pad, stride, dilation, 1, tensor_format, groups=groups).shape))


def exists() -> bool:
    """True: Tilewright's own kernels stand in where cuDNN is absent."""
    return True
