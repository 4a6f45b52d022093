"""The operators of object detectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.ir.shapes import smaller
from tvm.error import InvalidValue
from tvm.topi import tag
from tvm.topi._adapt import as_type, in_layout, operator, per_axis
from tvm.topi._suppression import above, column, columns, positions, survivors
from tvm.topi._suppression import all_class_non_max_suppression as all_class_non_max_suppression
from tvm.topi._suppression import get_valid_counts as get_valid_counts
from tvm.topi._suppression import non_max_suppression as non_max_suppression
from tvm.topi._suppression import regular_non_max_suppression as regular_non_max_suppression
from tvm.topi._values import composite, count_to, filled, first, scalar, true_first

_AVERAGES = {"avg": True, b"avg": True, 0: True, "max": False, b"max": False, 1: False}


def roi_align_in(layout: str) -> Callable[..., Any]:
    def roi_align(
        data: Any, rois: Any, pooled_size: Any, spatial_scale: float, mode: Any, sample_ratio: int = -1
    ) -> Any:
        if mode not in _AVERAGES:
            raise InvalidValue(f"unknown mode {mode!r}; use avg or max")
        options = {"size": per_axis(pooled_size, 2, "pooled_size"), "scale": spatial_scale, "samples": sample_ratio}
        return in_layout(data, layout, lambda x: ops.roi_align(x, rois, average=_AVERAGES[mode], **options))

    return operator(f"pool,roi_align_{layout.lower()}")(roi_align)


roi_align_nchw, roi_align_nhwc = roi_align_in("NCHW"), roi_align_in("NHWC")


@operator("pool,roi_pool_nchw")
def roi_pool_nchw(data: Any, rois: Any, pooled_size: Any, spatial_scale: float) -> Any:
    return ops.roi_pool(data, rois, size=per_axis(pooled_size, 2, "pooled_size"), scale=spatial_scale)


@operator(tag.INJECTIVE)
def reorg(data: Any, stride: int) -> Any:
    """Space to depth, on the same memory seen with fewer channels."""
    n, c, h, w = data.shape
    moved = ops.space_to_depth(ops.reshape(data, shape=(n, -1, h * stride, w * stride)), stride)
    return ops.reshape(moved, shape=(n, c * stride**2, h // stride, w // stride))


def _grid(rows: Value, across: Value) -> Value:
    """(rows, columns, 1, 4): each place as the corners (x, y, x, y) of a box."""
    shape = (rows.shape[0], across.shape[0], 1)
    y, x = (ops.broadcast_to(ops.along_axis(line, n, 3), shape=shape) for n, line in enumerate((rows, across)))
    return ops.stack([x, y, x, y], -1)


@composite("multibox_prior")
def multibox_prior(
    data: Value,
    sizes: Any = (1,),
    ratios: Any = (1,),
    steps: Any = (-1, -1),
    offsets: Any = (0.5, 0.5),
    clip: bool = False,
) -> Any:
    """SSD's anchors for a feature map. They depend on its shape alone."""
    if data.ndim != 4:
        raise InvalidValue("the feature map must have four axes")
    height, width = (scalar(size, "float32") for size in data.shape[2:])
    lines = [
        ops.multiply(ops.add(count_to(size, "float32"), at), step if step > 0 else ops.divide(1, extent))
        for size, extent, at, step in zip(data.shape[2:], (height, width), offsets, steps, strict=True)
    ]
    shapes = [(size, 1.0) for size in sizes] + [(sizes[0], math.sqrt(ratio)) for ratio in ratios[1:]]
    across = ops.multiply(constant([size * root / 2 for size, root in shapes], "float32"), ops.divide(height, width))
    down = constant([size / root / 2 for size, root in shapes], "float32")
    reach = ops.stack([ops.negative(across), ops.negative(down), across, down], -1)
    boxes = ops.reshape(ops.add(_grid(*lines), reach), shape=(1, -1, 4))
    return ops.clip(boxes, 0, 1) if clip else boxes


@composite("multibox_transform_loc")
def multibox_transform_loc(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
    keep_background: bool = False,
) -> Any:
    """Rows of (class, score, box) for the anchors whose best class reaches the threshold, and how many there are."""
    objects = cls_prob if keep_background else ops.slice_axis(cls_prob, 1, 1, None)  # class 0 is the background
    scores, classes = ops.reduce_max(objects, axes=1), ops.arg_extreme(objects, axis=1, largest=True)
    moves = ops.multiply(ops.reshape(loc_pred, shape=(*scores.shape, 4)), constant(variances, loc_pred.dtype))
    (low, high), (shift, growth) = ops.split(anchor, -1, [2, 2]), ops.split(moves, -1, [2, 2])
    extent = ops.subtract(high, low)
    center = ops.add(ops.multiply(shift, extent), ops.multiply(ops.add(low, high), 0.5))
    half = ops.multiply(ops.multiply(ops.exp(growth), extent), 0.5)
    boxes = ops.concatenate(ops.subtract(center, half), ops.add(center, half), axis=-1)
    labels = ops.stack([as_type(classes, scores.dtype), scores], -1)
    rows = ops.concatenate(labels, ops.clip(boxes, 0, 1) if clip else boxes, axis=-1)
    keep = ops.greater_equal(scores, threshold)
    return [*ops.kept_first(keep, rows, fill=-1), as_type(ops.count_true(keep), "int32")]


@composite("nms")
def multibox_detection(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    clip: bool = True,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> Any:
    rows, count = multibox_transform_loc(cls_prob, loc_pred, anchor, clip, threshold, variances)
    return non_max_suppression(rows, count, None, -1, nms_threshold, force_suppress, nms_topk, return_indices=False)


def generate_anchor(ratio: float, scale: float, base_size: int) -> tuple[float, ...]:
    """Faster R-CNN's box around the first cell of a feature map, in pixels, both ends included."""
    width = math.floor(math.sqrt(math.floor(base_size**2 / ratio)) + 0.5)
    halves = [(side * scale - 1) / 2 for side in (width, math.floor(width * ratio + 0.5))]
    return tuple((base_size - 1) / 2 + sign * half for sign in (-1, 1) for half in halves)


def _moved(anchors: Value, moves: Value) -> Value:
    """By shifts in units of their sizes, and the logarithms of factors for those."""
    (low, high), (shift, growth) = ops.split(anchors, -1, [2, 2]), ops.split(moves, -1, [2, 2])
    extent = ops.add(ops.subtract(high, low), 1)
    center = ops.add(ops.multiply(shift, extent), ops.multiply(ops.add(low, high), 0.5))
    half = ops.multiply(ops.subtract(ops.multiply(ops.exp(growth), extent), 1), 0.5)
    return ops.concatenate(ops.subtract(center, half), ops.add(center, half), axis=-1)


@composite("proposal")
def proposal(
    cls_prob: Value,
    bbox_pred: Value,
    im_info: Value,
    scales: Any,
    ratios: Any,
    feature_stride: int,
    threshold: float,
    rpn_pre_nms_top_n: int,
    rpn_post_nms_top_n: int,
    rpn_min_size: int,
    iou_loss: bool,
) -> Any:
    """Rows of (image, box) for each image's best regions, which are repeated if there are too few."""
    (images, _, height, width), dtype = cls_prob.shape, cls_prob.dtype
    shapes = np.array([generate_anchor(*pair, feature_stride) for pair in itertools.product(ratios, scales)], dtype)
    cells = _grid(count_to(height, dtype), count_to(width, dtype))
    anchors = ops.add(ops.multiply(cells, feature_stride), constant(shapes))
    moves = ops.reshape(ops.change_layout(bbox_pred, "NCHW", "NHWC"), shape=(images, height, width, len(shapes), 4))
    image_height, image_width, zoom = (ops.along_axis(column(im_info, n), 0, 5) for n in range(3))
    extents = ops.concatenate(image_width, image_height, image_width, image_height, axis=-1)
    boxes = ops.add(anchors, moves) if iou_loss else _moved(anchors, moves)
    boxes = ops.maximum(ops.minimum(boxes, ops.subtract(extents, 1)), 0)

    # A box that is too small grows. It scores -1, as does one whose cell lies beyond the image.
    least, sides = (
        ops.multiply(zoom, rpn_min_size),
        ops.add(ops.subtract(columns(boxes, 2, 2), columns(boxes, 0, 2)), 1),
    )
    is_small = ops.reduce_max(ops.less(sides, least), axes=-1, keepdims=True)
    boxes = ops.where(is_small, ops.add(boxes, ops.multiply(least, constant([-0.5, -0.5, 0.5, 0.5], dtype))), boxes)
    is_beyond = ops.reduce_max(ops.greater_equal(cells, ops.trunc(ops.divide(extents, feature_stride))), axes=-1)
    scores = columns(ops.change_layout(cls_prob, "NCHW", "NHWC"), len(shapes), len(shapes))
    scores = ops.where(ops.bitwise_or(ops.squeeze(is_small, [-1]), is_beyond), constant(-1, dtype), scores)

    total = height * width * len(shapes)
    count = smaller(total, rpn_pre_nms_top_n) if rpn_pre_nms_top_n > 0 else total
    order = first(ops.argsort(ops.reshape(scores, shape=(images, total)), descending=True), 1, count)
    boxes = ops.pick_rows(ops.reshape(boxes, shape=(images, total, 4)), order)
    covered, counts = ops.add(boxes, constant([0, 0, 1, 1], dtype)), filled((images,), count, "int64")
    keep = survivors(covered, ops.multiply(order, 0), counts, above(threshold))
    turns = ops.floor_mod(count_to(rpn_post_nms_top_n), ops.expand_dims(ops.count_true(keep), [1]))
    chosen = ops.pick_rows(boxes, ops.pick_rows(true_first(keep), turns))
    rows = ops.concatenate(columns(positions(chosen, 0, dtype), 0, 1), chosen, axis=-1)
    return ops.reshape(rows, shape=(-1, 5))
