"""Convolutions in every classic layout, all of them Tilewright's one convolution between changes of layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.te import Tensor
from tvm._views import native
from tvm.error import InvalidValue
from tvm.topi._adapt import (
    as_declared,
    as_type,
    channels_first,
    in_layout,
    operator,
    per_axis,
    require_shape,
    with_synonyms,
)
from tvm.topi.nn.layers import pad
from tvm.topi.nn.utils import window

_KERNEL_LAYOUTS = {
    "NCW": "OIW",
    "NWC": "WIO",
    "NCHW": "OIHW",
    "NHWC": "HWIO",
    "HWCN": "HWIO",
    "NCDHW": "OIDHW",
    "NDHWC": "DHWIO",
}


def _conv(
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


conv = as_declared(_conv, "meta_schedule_original_shape", "auto_scheduler_should_rewrite_layout")


def _in(layout: str, name: str, groups: int | None = 1, default_type: str | None = None) -> Callable[..., Any]:
    def convolution(
        Input: Any,
        Filter: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        out_dtype: Any = default_type,
        *,
        strides: Any = None,
    ) -> Any:
        return conv(Input, Filter, strides or stride, padding, dilation, groups, layout, "", out_dtype, name=name)

    return convolution


def depthwise_conv2d_nhwc(
    Input: Any,
    Filter: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    kernel_layout: str | None = "HWOI",
    out_dtype: Any = None,
) -> Any:
    if _is_type(kernel_layout):
        kernel_layout, out_dtype = None, kernel_layout
    layouts = "NHWC", kernel_layout or "HWOI"
    return conv(Input, Filter, stride, padding, dilation, None, *layouts, out_dtype, name="depthwise_conv2d_nhwc")


def _is_type(kernel_layout: Any) -> bool:
    """The result's type stood in the place of a kernel layout before there was one."""
    return bool(kernel_layout) and (not isinstance(kernel_layout, str) or kernel_layout.islower())


def _grouped_in(layout: str, name: str, default_type: str | None = None) -> Callable[..., Any]:
    def convolution(
        Input: Any,
        Filter: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any = 1,
        out_dtype: Any = default_type,
    ) -> Any:
        if isinstance(groups, str):  # where the type stood before there were groups
            groups, out_dtype = 1, groups
        return conv(Input, Filter, stride, padding, dilation, groups, layout, "", out_dtype, name=name)

    return convolution


conv2d_nchw = _in("NCHW", "conv2d_nchw")
conv2d_nhwc = as_declared(_in("NHWC", "conv2d_nhwc", default_type="float32"))
conv2d_hwcn = _in("HWCN", "conv2d_hwcn")
depthwise_conv2d_nchw = _in("NCHW", "depthwise_conv2d_nchw", None)
group_conv2d_nchw = _grouped_in("NCHW", "group_conv2d_nchw")
group_conv2d_nhwc = _grouped_in("NHWC", "group_conv2d_nhwc")
conv3d_ncdhw = _grouped_in("NCDHW", "conv3d_ncdhw")
conv3d_ndhwc = as_declared(_grouped_in("NDHWC", "conv3d_ndhwc", "float32"), "meta_schedule_origin_shape")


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


def _one_dimensional_groups(layout: str) -> Callable[..., Any]:
    def convolution(
        data: Any,
        kernel: Any,
        strides: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        groups: int = 1,
        out_dtype: Any = None,
    ) -> Any:
        return conv2d(data, kernel, strides, padding, dilation, layout, "", out_dtype, groups=groups)

    return convolution


conv1d_ncw, conv1d_nwc = _one_dimensional("NCW"), _one_dimensional("NWC")
group_conv1d_ncw, group_conv1d_nwc = _one_dimensional_groups("NCW"), _one_dimensional_groups("NWC")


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
    def convolution(
        data: Any,
        kernel: Any,
        strides: Any,
        padding: Any,
        out_dtype: str | None = None,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        return conv_transpose(data, kernel, strides, padding, out_dtype, output_padding, groups, dilation, layout)

    return with_synonyms(operator(name, name)(convolution))


conv1d_transpose_ncw = group_conv1d_transpose_ncw = _transposed_in("NCW", "conv1d_transpose_ncw")
conv2d_transpose_nchw = group_conv2d_transpose_nchw = _transposed_in("NCHW", "conv2d_transpose_nchw")
conv3d_transpose_ncdhw = group_conv3d_transpose_ncdhw = _transposed_in("NCDHW", "conv3d_transpose_ncdhw")
declaration_conv2d_transpose_impl, declaration_conv3d_transpose_impl = conv2d_transpose_nchw, conv3d_transpose_ncdhw


@operator("depthwise_conv2d_backward_input_nhwc")
def depthwise_conv2d_backward_input_nhwc(
    Filter: Any, Out_grad: Any, oshape: Any, ishape: Any, stride: Any, padding: Any
) -> Any:
    (height, width, channels, _), gradient = Filter.shape, require_shape(Out_grad, oshape)
    w = ops.reshape(ops.change_layout(Filter, "HWOI", "OIHW"), shape=(-1, 1, height, width))
    slides = window((height, width), stride, 1, padding)
    unreached = [(size + s.before + s.after - s.reach) % s.stride for size, s in zip(ishape[1:3], slides, strict=True)]
    return require_shape(conv_transpose(gradient, w, stride, padding, None, unreached, channels, layout="NHWC"), ishape)


@operator("depthwise_conv2d_backward_weight_nhwc", stages=True)
def depthwise_conv2d_backward_weight_nhwc(
    Input: Any, Out_grad: Any, oshape: Any, fshape: Any, stride: Any, padding: Any
) -> Any:
    slides = window(fshape[:2], stride, 1, padding)
    widths = (0, 0), (0, 0), *((s.before, s.after) for s in slides)
    x = ops.pad(ops.change_layout(Input, "NHWC", "NCHW"), widths=widths)
    patches = ops.sliding_window(x, axis=2, size=fshape[:2], strides=[s.stride for s in slides])
    gradient = ops.reshape(require_shape(Out_grad, oshape), shape=(*Out_grad.shape[:3], *fshape[2:]))
    return ops.einsum("ncyxhw,nyxcm->hwcm", patches, gradient)
