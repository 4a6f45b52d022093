"""Convolutions in every classic layout, all of them Tilewright's one convolution between changes of layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.te import Tensor
from tvm._views import native
from tvm.error import InvalidValue
from tvm.topi._adapt import as_type, channels_first, in_layout, operator, per_axis
from tvm.topi.nn.layers import pad
from tvm.topi.nn.utils import window

_TRANSPOSED_SYNONYMS = {"Input": "data", "Filter": "kernel", "stride": "strides"}
_KERNEL_LAYOUTS = {
    "NCW": "OIW",
    "NWC": "WIO",
    "NCHW": "OIHW",
    "NHWC": "HWIO",
    "HWCN": "HWIO",
    "NCDHW": "OIDHW",
    "NDHWC": "DHWIO",
}


def conv(
    inp: Any,
    filt: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int | None = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: str | None = None,
    *,
    out_layout: str = "",
    name: str = "conv",
) -> Any:
    """With `groups=None` it is depthwise: the weights' O axis counts channels, and their I axis multiplies them."""
    if not kernel_layout and data_layout not in _KERNEL_LAYOUTS:
        raise InvalidValue(
            f"the layout {data_layout!r} needs a kernel_layout; these don't: {', '.join(_KERNEL_LAYOUTS)}"
        )
    kernel_layout = kernel_layout or _KERNEL_LAYOUTS[data_layout]
    standard = channels_first(data_layout)
    letters, kernel_letters = ([axis for axis in text if axis.isalpha()] for text in (data_layout, kernel_layout))
    if (inp.ndim, filt.ndim) != (len(letters), len(kernel_letters)):
        raise InvalidValue(f"{inp} and {filt} don't have the layouts {data_layout} and {kernel_layout}")
    slides = window(
        [native(filt).shape[kernel_letters.index(axis)] for axis in standard[2:]], stride, dilation, padding
    )
    if isinstance(native(inp), Tensor):
        # Schedules expect the padding in a stage of its own.
        along = [dict(zip(standard[2:], slides, strict=True)).get(axis, ops.Slide(1)) for axis in letters]
        inp = pad(inp, [slide.before for slide in along], [slide.after for slide in along], name="pad_temp")
        slides = tuple(replace(slide, before=0, after=0) for slide in slides)

    @operator(name, name)
    def convolve(data: Any, weights: Any) -> Any:
        x, w = (
            ops.change_layout(data, data_layout, standard),
            ops.change_layout(weights, kernel_layout, "OI" + standard[2:]),
        )
        w = w if groups else ops.reshape(w, shape=(w.shape[0] * w.shape[1], 1, *w.shape[2:]))
        typed = {"out_dtype": out_dtype or x.dtype} if (out_dtype or w.dtype) != x.dtype or w.dtype != x.dtype else {}
        result = ops.conv(x, w, window=slides, groups=int(groups or x.shape[1]), **typed)
        return ops.change_layout(result, standard, out_layout or data_layout)

    return convolve(inp, filt)


def _in(layout: str, name: str, groups: int | None = 1, default_kernel_layout: str = "") -> Callable[..., Any]:
    def convolution(
        Input: Any,
        Filter: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        kernel_layout: str | None = "",
        out_dtype: Any = None,
        **more: Any,
    ) -> Any:
        stride = more.pop("strides", stride)
        if _is_type(kernel_layout):
            kernel_layout, out_dtype = "", kernel_layout
        layouts = layout, kernel_layout or default_kernel_layout
        return conv(Input, Filter, stride, padding, dilation, groups, *layouts, out_dtype, name=name, **more)

    return convolution


def _is_type(kernel_layout: Any) -> bool:
    """The result's type stood in the place of a kernel layout before there was one."""
    return bool(kernel_layout) and (not isinstance(kernel_layout, str) or kernel_layout.islower())


def _grouped_in(layout: str, name: str) -> Callable[..., Any]:
    def convolution(
        Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any, groups: Any = 1, out_dtype: Any = None
    ) -> Any:
        if isinstance(groups, str):  # where the type stood before there were groups
            groups, out_dtype = 1, groups
        return conv(Input, Filter, stride, padding, dilation, groups, layout, "", out_dtype, name=name)

    return convolution


conv2d_nchw = _in("NCHW", "conv2d_nchw")
conv2d_nhwc = _in("NHWC", "conv2d_nhwc")
conv2d_hwcn = _in("HWCN", "conv2d_hwcn")
depthwise_conv2d_nchw = _in("NCHW", "depthwise_conv2d_nchw", None)
depthwise_conv2d_nhwc = _in("NHWC", "depthwise_conv2d_nhwc", None, "HWOI")
group_conv2d_nchw = _grouped_in("NCHW", "group_conv2d_nchw")
group_conv2d_nhwc = _grouped_in("NHWC", "group_conv2d_nhwc")
conv3d_ncdhw = _grouped_in("NCDHW", "conv3d_ncdhw")
conv3d_ndhwc = _grouped_in("NDHWC", "conv3d_ndhwc")


def conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    data_layout: str = "NCHW",
    kernel_layout: str | None = "",
    out_dtype: str | None = None,
    *,
    layout: str | None = None,
    groups: int = 1,
) -> Any:
    if _is_type(kernel_layout):
        kernel_layout, out_dtype = "", kernel_layout
    layout = layout or data_layout
    name = f"conv{len(channels_first(layout)) - 2}d_{layout.lower()}"
    return conv(input, filter, strides, padding, dilation, groups, layout, kernel_layout or "", out_dtype, name=name)


def conv1d(
    data: Any, kernel: Any, strides: Any = 1, padding: Any = "VALID", dilation: Any = 1, *args: Any, **options: Any
) -> Any:
    """Then come the layouts and the type, as in `conv2d`. Late releases put `groups` before them."""
    if args and not isinstance(args[0], str):
        options["groups"], args = args[0], args[1:]
    if not args:
        options.setdefault("data_layout", "NCW")
    return conv2d(data, kernel, strides, padding, dilation, *args, **options)


def _one_dimensional(layout: str) -> Callable[..., Any]:
    def convolution(
        data: Any, kernel: Any, strides: Any = 1, padding: Any = "VALID", dilation: Any = 1, out_dtype: Any = None
    ) -> Any:
        return conv2d(data, kernel, strides, padding, dilation, layout, "", out_dtype)

    return convolution


conv1d_ncw, conv1d_nwc = _one_dimensional("NCW"), _one_dimensional("NWC")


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
    """The blocks' sizes are those of the tensors, whatever the layouts say."""
    block, out_block = int(Input.shape[-1]), int(Filter.shape[-1])
    blocked = functools.partial(conv, out_layout=f"NCHW{out_block}c", name="depthwise_conv2d_NCHWc")
    channels = int(Input.shape[1]) * block
    return blocked(
        Input, Filter, stride, padding, dilation, channels, f"NCHW{block}c", f"OIHW1i{out_block}o", out_dtype
    )


def conv_transpose(
    data: Any,
    kernel: Any,
    strides: Any,
    padding: Any,
    out_dtype: str | None = None,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    layout: str = "NCHW",
) -> Any:
    """The kernel is (input channels, output channels of a group, *window)."""
    slides = window(kernel.shape[2:], strides, dilation, padding)
    extra = per_axis(output_padding, len(slides), "output_padding")
    slides = tuple(replace(slide, after=slide.after - more) for slide, more in zip(slides, extra, strict=True))
    w = as_type(kernel, out_dtype)
    return in_layout(as_type(data, out_dtype), layout, lambda x: ops.conv_transpose(x, w, window=slides, groups=groups))


def _transposed_in(layout: str, name: str) -> Callable[..., Any]:
    def convolution(*args: Any, **options: Any) -> Any:
        named = {_TRANSPOSED_SYNONYMS.get(key, key): value for key, value in options.items()}
        return functools.partial(conv_transpose, layout=layout)(*args, **named)

    return operator(name, name)(convolution)


conv1d_transpose_ncw = _transposed_in("NCW", "conv1d_transpose_ncw")
conv2d_transpose_nchw = group_conv2d_transpose_nchw = _transposed_in("NCHW", "conv2d_transpose_nchw")
conv3d_transpose_ncdhw = _transposed_in("NCDHW", "conv3d_transpose_ncdhw")
