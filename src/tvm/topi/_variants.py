"""TVM has a variant of an operator for each device and algorithm. Here each is the common operator."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tilewright.ops.rules import one_of
from tvm._views import native
from tvm.topi import math, nn, reduction, transform
from tvm.topi.nn.blocked import conv_in_blocks

Compute = Callable[..., Any]


def _by_vendor(
    data: Any,
    kernel: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    groups: int = 1,
    layout: str = "",
    out_dtype: Any = None,
) -> Any:
    """A vendor's weights lie as the data does, with O for N and I for C."""
    layout = layout or ("NCHW" if data.ndim == 4 else "NCDHW")
    kernel_layout = layout.replace("N", "O").replace("C", "I")
    return nn.conv(data, kernel, strides, padding, dilation, groups, layout, kernel_layout, out_dtype)


def _by_miopen(data: Any, kernel: Any, strides: Any, padding: Any, dilation: Any, *args: Any, **named: Any) -> Any:
    return _by_vendor(data, kernel, strides, padding, dilation, 1, *args, **named)


def _transposed_by_vendor(
    x: Any,
    w: Any,
    stride: Any,
    padding: Any,
    out_dtype: Any,
    output_padding: Any = (0, 0),
    layout: str = "NCHW",
    groups: int = 1,
) -> Any:
    data, kernel = (transform.layout_transform(tensor, layout, "NCHW") for tensor in (x, w))
    result = nn.conv2d_transpose_nchw(data, kernel, stride, padding, out_dtype, output_padding, groups)
    return transform.layout_transform(result, "NCHW", layout)


def _sort_by_key(keys: Any, values: Any, for_scatter: bool = False) -> Any:
    """For a scatter, a negative key counts from the end."""
    wrapped = math.where(math.less(keys, 0), math.add(keys, keys.shape[-1]), keys) if for_scatter else keys
    return reduction.sort_by_key(wrapped, values)


def _hwnc(
    data: Any, kernel: Any, strides: Any, padding: Any, dilation: Any, in_dtype: Any, out_dtype: Any = "int32"
) -> Any:
    one_of(in_dtype, [data.dtype], "type of the data")
    return nn.conv(data, kernel, strides, padding, dilation, 1, "HWNC", "HWOI", out_dtype)


def _for_dp4a(
    data: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, layout: Any, out_dtype: Any = "int32"
) -> Any:
    """It is grouped if the shapes say so. The result is NCHW4c."""
    return conv_in_blocks(data, kernel, stride, padding, dilation, "NCHW4c", out_dtype, kernel_blocks="oi")


def _grouped_for_dp4a(
    data: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int, out_dtype: Any = "float32"
) -> Any:
    return conv_in_blocks(
        data, kernel, stride, padding, dilation, "NCHW4c", out_dtype, kernel_blocks="oi", groups=groups
    )


def _for_textures(data: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, out_dtype: Any) -> Any:
    """The result has blocks if the data has."""
    if data.ndim == 5:
        return conv_in_blocks(data, kernel, stride, padding, dilation, "NCHW4c", out_dtype, kernel_blocks="o")
    groups = native(data).shape[1] // native(kernel).shape[1]
    return nn.group_conv2d_nchw(data, kernel, stride, padding, dilation, groups, out_dtype)


def _depthwise_for_textures(data: Any, *args: Any, **named: Any) -> Any:
    return (_for_textures if data.ndim == 5 else nn.depthwise_conv2d_nchw)(data, *args, **named)


def _int8(data: Any, kernel: Any, strides: Any, padding: Any, dilation: Any, out_dtype: Any = "int32") -> Any:
    return nn.conv2d_nchw(data, kernel, strides, padding, dilation, out_dtype)


def _argsort(data: Any, axis: int = -1, is_ascend: Any = 1, dtype: str = "float32", ret_type: str = "indices") -> Any:
    one_of(ret_type, ("indices", "both"), "ret_type")
    return reduction.topk(data, 0, axis, ret_type, is_ascend, dtype)


def _scan(
    data: Any, binop: Any, identity_value: Any, axis: Any = None, dtype: Any = None, exclusive: Any = None
) -> Any:
    return reduction.scanop(data, binop, identity_value, "scan", axis, dtype, exclusive)


def _inclusive_scan(
    data: Any, axis: int = -1, output_dtype: Any = None, binop: Any = operator.add, identity_value: Any = 0
) -> Any:
    return _scan(data, binop, identity_value, axis, output_dtype)


def _exclusive_scan(
    data: Any,
    axis: int = -1,
    return_reduction: bool = False,
    output_dtype: Any = None,
    binop: Any = operator.add,
    identity_value: Any = 0,
) -> Any:
    result = _scan(data, binop, identity_value, axis, output_dtype, exclusive=True)
    if not return_reduction:
        return result
    whole = _scan(data, binop, identity_value, axis, output_dtype)
    return result, transform.squeeze(transform.strided_slice(whole, [-1], [None], axes=[axis]), axis)


def _without_workspace(function: Compute) -> Compute:
    """Thrust's scratch memory is not needed."""
    return lambda *args, workspace=None, **named: function(*args, **named)


_COMMON: dict[Compute, str] = {
    nn.conv2d_nchw: "conv2d_nchw_dnnl conv2d_nchw_spatial_pack conv2d_nchw_winograd conv2d_nchw_winograd_nnpack",
    nn.conv2d_nhwc: """
        compute_conv2d_NHWC_hybrid compute_conv2d_NHWC_hybrid_SME compute_conv2d_NHWC_hybrid_SVE
        compute_conv2d_NHWC_quantized_interleaved compute_conv2d_NHWC_quantized_native conv2d_nhwc_dnnl
        conv2d_nhwc_spatial_pack conv2d_nhwc_tensorcore conv2d_nhwc_winograd conv2d_nhwc_winograd_direct
        conv2d_nhwc_winograd_tensorcore
    """,
    nn.conv2d_transpose_nchw: "conv2d_transpose_nchwc",
    nn.conv2d_winograd_nchw: "conv2d_winograd_nchw_cuda",
    nn.conv2d_winograd_nhwc: "conv2d_winograd_nhwc_cuda conv2d_winograd_nhwc_mali",
    nn.conv3d_ncdhw: "conv3d_ncdhw_winograd",
    nn.conv3d_ndhwc: "conv3d_ndhwc_tensorcore",
    nn.depthwise_conv2d_nchw: "depthwise_conv2d_nchw_spatial_pack",
    nn.depthwise_conv2d_nhwc: "compute_depthwise_conv2d_nhwc",
    nn.group_conv2d_nchw: "group_conv2d_nchw_int8 group_conv2d_nchw_spatial_pack",
    nn.dense_pack: """
        dense_cblas dense_cublas dense_dnnl dense_dynamic dense_int8 dense_large_batch dense_mkl dense_nopack
        dense_rocblas dense_small_batch dense_tensorcore dense_tensorcore_cuda
    """,
    nn.matmul: "matmul_cblas matmul_cublas matmul_default matmul_dnnl matmul_mkl",
    nn.batch_matmul: """
        batch_matmul_cblas batch_matmul_cublas batch_matmul_int8 batch_matmul_mkl batch_matmul_rocblas
        batch_matmul_tensorcore
    """,
    nn.softmax: "softmax_cudnn",
    nn.log_softmax: "log_softmax_cudnn",
    transform.argwhere: "argwhere_1d argwhere_2d argwhere_3d argwhere_4d argwhere_5d",
    transform.scatter_elements: "scatter_via_sort",
    _by_vendor: "conv2d_cudnn conv3d_cudnn",
    _transposed_by_vendor: "conv2d_transpose_cudnn",
    _without_workspace(_sort_by_key): "stable_sort_by_key_thrust",
    _by_miopen: "conv2d_nchw_miopen",
    _hwnc: "conv2d_hwnc_tensorcore",
    _int8: "conv2d_nchw_int8",
    _for_textures: "conv2d_nchwc group_conv2d_nchwc",
    _depthwise_for_textures: "depthwise_conv2d_nchwc",
    _grouped_for_dp4a: "group_conv2d_NCHWc_int8",
    _without_workspace(reduction.sort): "sort_thrust",
    _without_workspace(reduction.topk): "topk_thrust",
    _without_workspace(_argsort): "argsort_thrust",
    _without_workspace(_exclusive_scan): "exclusive_scan",
    _without_workspace(_inclusive_scan): "inclusive_scan",
}
VARIANTS = {name: compute for compute, names in _COMMON.items() for name in names.split()}

OF_CUDA: dict[str, Compute] = {
    "argsort": _argsort,
    "conv2d_NCHWc_int8": _for_dp4a,
    "cumprod": _without_workspace(reduction.cumprod),
    "cumsum": _without_workspace(reduction.cumsum),
    "scanop": _without_workspace(_scan),
}
"""Those that have a common operator's name, but other parameters."""
