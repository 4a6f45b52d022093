"""Convolution and softmax by AMD's MIOpen."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.vendors.miopen import MIOPEN
from tvm import te, topi
from tvm.contrib._vendor import operator, softmaxes
from tvm.error import InvalidValue
from tvm.runtime.registry import register_func

_TYPES = {"float16": 0, "float32": 1}

softmax, log_softmax = softmaxes(MIOPEN)


def _definition(x: Any, w: Any, transposed: int, groups: int, *geometry: int) -> Any:
    padding, stride, dilation = geometry[:2], geometry[2:4], geometry[4:]
    if transposed:
        return topi.nn.conv2d_transpose_nchw(x, w, stride, padding, groups=groups, dilation=dilation)
    return topi.nn.group_conv2d_nchw(x, w, stride, padding, dilation, groups)


_convolution = operator(MIOPEN, "conv2d", "conv2d.forward", _definition)


def conv2d_forward(
    x: te.Tensor,
    w: te.Tensor,
    stride_h: int = 1,
    stride_w: int = 1,
    pad_h: int = 0,
    pad_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    conv_mode: int = 0,
    data_type: int = 1,
    group_count: int = 1,
) -> te.Tensor:
    """NCHW and OIHW. `conv_mode` is 0, 1 for a transposed convolution, or 2 for a grouped one."""
    if conv_mode not in (0, 1, 2):
        raise InvalidValue(f"conv_mode must be 0, 1 or 2, not {conv_mode!r}")
    if _TYPES.get(x.dtype) != data_type:
        raise InvalidValue(f"data_type is {data_type}, but the input is {x.dtype}; 0 means float16, and 1 float32")
    return _convolution([x, w], conv_mode == 1, group_count, pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w)


@register_func("tvm.contrib.miopen.conv2d.setup")
def _output_shape(x_shape: Any, w_shape: Any, *options: Any) -> tuple[int, ...]:
    """Programs probe for this name. The search for an algorithm waits for the first run."""
    return topi.get_const_tuple(conv2d_forward(te.placeholder(x_shape), te.placeholder(w_shape), *options).shape)
