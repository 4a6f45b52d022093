"""The operators of object detectors."""

from __future__ import annotations

from typing import Any

from tilewright.graph import Value
from tvm.relay._operator import define, operator
from tvm.relay.expr import Expr
from tvm.relay.op import _dynamic
from tvm.topi import vision
from tvm.topi._adapt import in_layout


@operator("vision")
def roi_align(
    data: Value,
    rois: Value,
    pooled_size: Any,
    spatial_scale: float,
    sample_ratio: int = -1,
    layout: str = "NCHW",
    mode: str = "avg",
) -> Any:
    rois = _dynamic.assume(rois, -1, 5)
    return vision.roi_align_in(layout)(data, rois, pooled_size, spatial_scale, mode, sample_ratio)


@operator("vision")
def roi_pool(data: Value, rois: Value, pooled_size: Any, spatial_scale: float, layout: str = "NCHW") -> Any:
    rois = _dynamic.assume(rois, -1, 5)
    return in_layout(data, layout, lambda x: vision.roi_pool_nchw(x, rois, pooled_size, spatial_scale))


@operator("vision")
def yolo_reorg(data: Value, stride: int) -> Any:
    return vision.reorg(data, stride)


@operator("vision")
def multibox_prior(
    data: Value,
    sizes: Any = (1.0,),
    ratios: Any = (1.0,),
    steps: Any = (-1.0, -1.0),
    offsets: Any = (0.5, 0.5),
    clip: bool = False,
) -> Any:
    return vision.multibox_prior(data, sizes, ratios, steps, offsets, clip)


multibox_transform_loc = define("vision.multibox_transform_loc", vision.multibox_transform_loc, outputs=lambda _: 2)
proposal = define("vision.proposal", vision.proposal)
get_valid_counts = define(
    "vision.get_valid_counts", vision.get_valid_counts, outputs=lambda _: 3, inputs="data score_threshold"
)
_suppression = define(
    "vision.non_max_suppression",
    vision.non_max_suppression,
    outputs=lambda call: 2 if call.return_indices else None,
    inputs="data valid_count indices max_output_size iou_threshold",
)


def non_max_suppression(data: Any, valid_count: Any, *args: Any, **named: Any) -> Any:
    """Also takes the form of 0.6, which has no `indices` and gives none of their count."""
    if "indices" in named or (args and isinstance(args[0], Expr)):
        return _suppression(data, valid_count, *args, **named)
    result = _suppression(data, valid_count, None, *args, **named)
    return result if isinstance(result, Expr) else result[0]


@operator(
    "vision",
    outputs=lambda call: 2 if call.output_format == "onnx" else 3,
    inputs="boxes scores max_output_boxes_per_class iou_threshold score_threshold",
)
def all_class_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | int = -1,
    iou_threshold: Value | float = -1.0,
    score_threshold: Value | float = -1.0,
    output_format: str = "onnx",
) -> Any:
    limits = max_output_boxes_per_class, iou_threshold, score_threshold
    return vision.all_class_non_max_suppression(_dynamic.assume(boxes, -1, 4), scores, *limits, output_format)


@operator("vision", outputs=lambda _: 4)
def regular_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_detections_per_class: int,
    max_detections: int,
    num_classes: int,
    iou_threshold: float,
    score_threshold: float,
) -> Any:
    limits = max_detections_per_class, max_detections, num_classes, iou_threshold, score_threshold
    return vision.regular_non_max_suppression(_dynamic.assume(boxes, -1, 4), scores, *limits)
