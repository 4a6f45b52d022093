"""The converter for the last step of the Object Detection API's SSD models: boxes from anchors, and then NMS."""

from __future__ import annotations

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.errors import Error
from tilewright.frontends.tflite.flatbuffer import Damaged, flexible_map
from tilewright.frontends.tflite.table import REAL
from tilewright.graph import Value, constant
from tilewright.graph.nodes import typical

_DETECTIONS_PER_CLASS = 100


@REAL.converts("CUSTOM TFLite_Detection_PostProcess")
def _detect(encodings: Value, scores: Value, anchors: Value, *, custom: bytes) -> list[Value]:
    """The boxes, their classes, their scores, and how many there are. Zeros fill the rest."""
    try:
        options = flexible_map(custom)
    except Damaged:
        raise Error("its options are damaged") from None
    most, classes = int(options["max_detections"]), int(options["num_classes"])
    is_by_class = bool(options.get("use_regular_nms"))
    if options["max_classes_per_detection"] != 1:
        raise Error("more than one class for each detection is not supported")
    boxes = _boxes(ops.squeeze(encodings, [0]), anchors, [options[f"{name}_scale"] for name in "yxhw"])
    table = ops.swap_last_axes(ops.slice_axis(ops.squeeze(scores, [0]), 1, -classes, None))  # without the background
    each = min(int(options.get("detections_per_class", _DETECTIONS_PER_CLASS)), most) if is_by_class else most
    each, ranked = (
        min(each, typical(boxes.shape[0])),
        table if is_by_class else ops.reduce_max(table, axes=0, keepdims=True),
    )
    # A score that equals the threshold stays.
    least = constant(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    overlap = constant(options["nms_iou_threshold"], FLOAT32)
    images = (ops.expand_dims(x, [0]) for x in (ranked, boxes))
    picks = ops.squeeze(ops.greedy_picks(*images, overlap, least, most=each, centred=False)[0], [0])
    picked = ops.where(ops.less(picks, 0), constant(-np.inf, FLOAT32), ops.take_along_axis(ranked, picks, axis=1))
    best, order = ops.top_k(ops.reshape(picked, shape=(-1,)), k=min(most, typical(picks.shape[0]) * each))
    chosen = ops.take(ops.reshape(picks, shape=(-1,)), order)
    if is_by_class:
        labels = ops.floor_divide(order, each)
    else:
        labels = ops.arg_extreme(ops.take(table, chosen, axis=1), axis=0, largest=True)
    is_found = ops.greater_equal(chosen, 0)

    def listed(x: Value) -> Value:
        kept = ops.where(ops.along_axis(is_found, 0, x.ndim), ops.cast(x, dtype=FLOAT32), constant(0, FLOAT32))
        return ops.expand_dims(ops.pad(kept, widths=[(0, most - typical(x.shape[0])), (0, 0)][: x.ndim]), [0])

    count = ops.reduce_sum(ops.cast(is_found, dtype=FLOAT32), keepdims=True)
    return [listed(ops.take(boxes, chosen)), listed(labels), listed(best), count]


def _boxes(encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """Two corners of each. An anchor is a centre and a size, and an encoding moves the one and stretches the other."""
    given = ops.divide(ops.slice_axis(encodings, 1, 0, 4), constant(scales, FLOAT32))
    (move, stretch), (centre, size) = (ops.split(x, 1, [2, 2]) for x in (given, anchors))
    middle, half = ops.add(ops.multiply(move, size), centre), ops.multiply(ops.multiply(ops.exp(stretch), 0.5), size)
    return ops.concatenate(ops.subtract(middle, half), ops.add(middle, half), axis=1)
