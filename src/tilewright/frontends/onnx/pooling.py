"""Converters for pooling, for its inverses, and for operators that read where their data tells them to."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ops
from tilewright.frontends.onnx.layers import explicit_window, sliding_window, with_bias
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes
from tilewright.frontends.onnx.rounding import rounding_once
from tilewright.graph import Value, apply, constant
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import larger, product
from tilewright.ops.rules import accumulator

CONVERTERS.update(
    GlobalAveragePool=lambda node, x: ops.reduce_mean(x, axes=tuple(range(2, x.ndim)), keepdims=True),
    GlobalMaxPool=lambda node, x: ops.reduce_max(x, axes=tuple(range(2, x.ndim)), keepdims=True),
    MaxRoiPool=lambda node, x, regions: ops.roi_pool(
        x, regions, size=node.attr("pooled_shape"), scale=node.attr("spatial_scale", 1.0)
    ),
)


@converts("MaxPool")
def _max_pool(node: OnnxNode, x: Value) -> list[Value]:
    window, column_major = sliding_window(node, x, node.attr("kernel_shape")), bool(node.attr("storage_order", 0))
    y = ops.max_pool(x, window=window)
    if node.output_count == 1:
        return [y]
    channels = ops.reshape(apply(ops.arange, size=product(x.shape[:2])), shape=(*x.shape[:2], *[1] * len(window)))
    starts = ops.multiply(channels, apply(ops.sizes, values=(product(x.shape[2:]),)))
    return [y, ops.add(ops.max_positions(x, y, window=window, column_major=column_major), starts)]


@converts("AveragePool")
def _average_pool(node: OnnxNode, x: Value) -> Value:
    window = sliding_window(node, x, node.attr("kernel_shape"))
    return ops.average_pool(x, window=window, count_padding=bool(node.attr("count_include_pad", 0)))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: OnnxNode, x: Value) -> Value:
    p = node.attr("p", 2)
    powers = ops.power(ops.absolute(ops.cast(x, dtype=accumulator(x.dtype))), p)
    if node.op_type == "GlobalLpPool":
        total = ops.reduce_sum(powers, axes=tuple(range(2, x.ndim)), keepdims=True)
    else:
        window = tuple(map(_padded_to_fit, sliding_window(node, x, node.attr("kernel_shape")), x.shape[2:]))
        mean = ops.average_pool(powers, window=window, count_padding=True)
        total = ops.multiply(mean, product(slide.size for slide in window))
    return ops.cast(ops.power(total, 1 / p), dtype=x.dtype)


def _padded_to_fit(slide: ops.Slide, extent: Dim) -> ops.Slide:
    """With padding under the last window if it overhangs, so that every window counts all its taps."""
    end = (slide.positions(extent) - 1) * slide.stride + slide.reach - slide.before
    return replace(slide, after=larger(as_dim(end - extent), 0), ceil=False) if slide.ceil else slide


@converts("MaxUnpool")
def _max_unpool(node: OnnxNode, x: Value, indices: Value, wanted: Value | None = None) -> Value:
    pairs = zip(explicit_window(node, node.attr("kernel_shape")), x.shape[2:], strict=True)
    spatial = [as_dim((size - 1) * s.stride + s.reach - s.before - s.after) for s, size in pairs]
    shape = known_sizes(wanted, "output_shape") if wanted else (*x.shape[:2], *spatial)
    zeros = ops.broadcast_to(constant(0, x.dtype), shape=(product(shape),))
    places, values = (ops.reshape(each, shape=(product(x.shape),)) for each in (indices, x))
    return ops.reshape(ops.scatter_along_axis(zeros, places, values), shape=shape)


@converts("Col2Im")
def _col2im(node: OnnxNode, patches: Value, image: Value, block: Value) -> Value:
    window = explicit_window(node, node.integers("block_shape", block))
    return ops.fold_patches(patches, size=known_sizes(image, "image_shape"), window=tuple(window))


@converts("RoiAlign")
def _roi_align(node: OnnxNode, x: Value, boxes: Value, images: Value) -> Value:
    coordinates = node.attr("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    average, wide = {"avg": True, "max": False}[node.attr("mode", "avg")], accumulator(x.dtype)
    columns = (ops.cast(each, dtype=wide) for each in (ops.expand_dims(images, [1]), boxes))
    y = ops.roi_align(
        ops.cast(x, dtype=wide),
        ops.concatenate(*columns, axis=1),
        size=(node.attr("output_height", 1), node.attr("output_width", 1)),
        scale=node.attr("spatial_scale", 1.0),
        samples=node.attr("sampling_ratio", 0),
        average=average,
        half_pixel={"half_pixel": True, "output_half_pixel": False}[coordinates],
        largest_corner=not average,
    )
    return ops.cast(y, dtype=x.dtype)


@converts("DeformConv")
@rounding_once
def _deform_conv(
    node: OnnxNode, x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    window = explicit_window(node, node.attr("kernel_shape", w.shape[2:]))
    groups = {"groups": node.attr("group", 1), "offset_groups": node.attr("offset_group", 1)}
    return with_bias(ops.deformable_conv(x, w, offsets, mask, window=window, fade_in=True, **groups), bias)
