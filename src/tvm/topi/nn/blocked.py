"""Layers on tensors whose channels lie in blocks. Those have the tensors' sizes, whatever a layout says."""

from __future__ import annotations

import re
from typing import Any

from tilewright import ops
from tvm._views import native
from tvm.error import InvalidValue
from tvm.topi import tag
from tvm.topi._adapt import as_type, operator
from tvm.topi.nn.convolution import conv
from tvm.topi.nn.layers import dense

__all__ = [
    "conv2d_NCHWc",
    "conv2d_NCHWc_int8",
    "dense_pack",
    "depthwise_conv2d_NCHWc",
    "scale_shift_nchwc",
    "unpack_NCHWc_to_nchw",
]


def _blocked(layout: str, letters: str, tensor: Any) -> str:
    """The layout, and then a block for each axis that the tensor has beyond it."""
    blocks = native(tensor).shape[len(layout) :]
    if len(blocks) not in (0, len(letters)):
        raise InvalidValue(f"{tensor} is neither {layout} nor {layout}{letters}")
    return layout + "".join(f"{size}{letter}" for size, letter in zip(blocks, letters, strict=False))


@operator(tag.INJECTIVE)
def _without_dot_groups(kernel: Any) -> Any:
    """Weights for a dot-product instruction end in (groups of inputs, outputs, inputs of a group)."""
    *outer, groups, outputs, inputs = kernel.shape
    moved = ops.transpose(kernel, axes=(*range(len(outer)), kernel.ndim - 3, kernel.ndim - 1, kernel.ndim - 2))
    return ops.reshape(moved, shape=(*outer, groups * inputs, outputs))


def conv_in_blocks(
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    out_layout: str | None,
    out_dtype: str | None,
    *,
    kernel_blocks: str = "io",
    groups: int | None = None,
    name: str = "conv2d_NCHWc",
) -> Any:
    """The result has the weights' blocks of outputs, or if they have none, those that `out_layout` names."""
    kernel = _without_dot_groups(kernel) if kernel.ndim == 7 else kernel
    layouts = _blocked("NCHW", "c", data), _blocked("OIHW", kernel_blocks, kernel)
    x, w = (
        ops.change_layout(native(tensor), layout, layout[:4])
        for tensor, layout in zip((data, kernel), layouts, strict=True)
    )
    named = re.search(r"(\d+)o", layouts[1]) or re.search(r"(\d+)c", str(out_layout))
    block = int(named[1]) if named else next(n for n in range(8, 0, -1) if w.shape[0] % n == 0)
    if kernel.ndim == 4 and w.shape[0] == x.shape[1] and name.startswith("depthwise"):
        count = None  # the weights are (channels, multiplier, *window)
    else:
        count = groups or x.shape[1] // w.shape[1]
    options = {"out_layout": f"NCHW{block}c", "name": name}
    return conv(data, kernel, stride, padding, dilation, count, *layouts, out_dtype, **options)


def conv2d_NCHWc(
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    layout: Any,
    out_layout: Any,
    out_dtype: str = "float32",
) -> Any:
    return conv_in_blocks(data, kernel, stride, padding, dilation, out_layout, out_dtype)


def conv2d_NCHWc_int8(
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    layout: Any,
    out_layout: Any,
    out_dtype: str = "int32",
    n_elems: int = 4,
) -> Any:
    if kernel.ndim == 7 and int(kernel.shape[-1]) != n_elems:
        raise InvalidValue(f"the weights' last axis must have n_elems={n_elems} elements, not {kernel.shape[-1]}")
    return conv_in_blocks(data, kernel, stride, padding, dilation, out_layout, out_dtype, name="conv2d_NCHWc_int8")


def depthwise_conv2d_NCHWc(
    Input: Any,
    Filter: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    layout: Any,
    out_layout: Any,
    out_dtype: Any = None,
) -> Any:
    return conv_in_blocks(
        Input, Filter, stride, padding, dilation, out_layout, out_dtype, name="depthwise_conv2d_NCHWc"
    )


@operator(tag.INJECTIVE + ",unpack_nchwc", "output_unpack")
def unpack_NCHWc_to_nchw(packed_out: Any, out_dtype: str) -> Any:
    return as_type(ops.change_layout(packed_out, _blocked("NCHW", "c", packed_out), "NCHW"), out_dtype)


@operator(tag.BROADCAST, "ScaleShift")
def scale_shift_nchwc(Input: Any, Scale: Any, Shift: Any) -> Any:
    return ops.add(ops.multiply(Input, ops.expand_dims(Scale, [1, 2])), ops.expand_dims(Shift, [1, 2]))


@operator(tag.INJECTIVE)
def _matrix(weight: Any) -> Any:
    return ops.change_layout(weight, _blocked("NC", "nc"[: weight.ndim - 2], weight), "NC")


def dense_pack(data: Any, weight: Any, bias: Any = None, out_dtype: str | None = None) -> Any:
    """The weight may have blocks of its outputs, and within those of its inputs."""
    return dense(data, weight if weight.ndim == 2 else _matrix(weight), bias, out_dtype)
