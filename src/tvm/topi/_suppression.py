"""Non-maximum suppression in its classic forms. Results keep their shapes: what is kept comes first, with a count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.graph import Value, constant, flow
from tilewright.graph.measuring import measure_size
from tilewright.ir.shapes import ceil_div, is_static, larger
from tilewright.ops.rules import one_of
from tilewright.ops.selection import WORDS_AT_ONCE, rivals, suppressed, unmarked
from tvm.topi._adapt import as_type
from tvm.topi._values import composite, count_to, first, scalar


def columns(x: Any, start: int, count: int) -> Any:
    return ops.split(x, -1, [start, count, x.shape[-1] - start - count])[1]


def column(x: Any, index: int) -> Any:
    return ops.squeeze(columns(x, index, 1), [-1])


def positions(like: Any, axis: int, dtype: str) -> Any:
    """Each element's index along an axis."""
    return ops.broadcast_to(ops.along_axis(count_to(like.shape[axis], dtype), axis, like.ndim), shape=like.shape)


def _exceeds(scores: Any, threshold: Any) -> Any:
    return ops.greater(scores, as_type(threshold, scores.dtype) if isinstance(threshold, Value) else threshold)


def _valid(data: Any, threshold: Any, id_index: int, score_index: int) -> Any:
    scored = _exceeds(column(data, score_index), threshold)
    return scored if id_index < 0 else ops.bitwise_and(scored, ops.greater_equal(column(data, id_index), 0))


@composite("get_valid_counts")
def get_valid_counts(data: Value, score_threshold: Value | float = 0, id_index: int = 0, score_index: int = 1) -> Any:
    """How many rows score above the threshold, those rows, and where they stood. The rest is -1."""
    keep = _valid(data, score_threshold, id_index, score_index)
    return [as_type(ops.count_true(keep), "int32"), *ops.kept_first(keep, data, positions(keep, 1, "int32"), fill=-1)]


def _at_most(keep: Any, limit: Any) -> Any:
    """The first `limit` of each row's true elements, or all if that is not positive."""
    limit = as_type(limit, "int64") if isinstance(limit, Value) else constant(limit, "int64")
    within = ops.less_equal(ops.cumsum(as_type(keep, "int64"), axis=1), limit)
    return ops.bitwise_and(keep, ops.bitwise_or(within, ops.less_equal(limit, 0)))


def _overlap_limit(given: Any) -> Any:
    """A threshold that is not positive turns suppression off."""
    threshold = as_type(given, "float32") if isinstance(given, Value) else constant(given, "float32")
    return ops.where(ops.greater(threshold, 0), threshold, constant(math.inf, threshold.dtype))


def survivors(boxes: Value, classes: Value, counts: Value, threshold: Value) -> Value:
    """`ops.survivors`, whose steps become a loop if the number of boxes is not known."""
    if is_static(boxes.shape[1:2]):
        return ops.survivors(boxes, classes, counts, threshold)
    marks = rivals(boxes, classes, counts, threshold)
    images, size, words = marks.shape

    def step(turn: Value, bits: Sequence[Value]) -> tuple[None, Sequence[Value]]:
        return None, [suppressed(marks, counts, bits[0], first=measure_size(turn) * WORDS_AT_ONCE, words=WORDS_AT_ONCE)]

    none = ops.broadcast_to(constant(0, "int64"), shape=(images, words))
    (bits,) = flow.loop(step, [none], scalar(ceil_div(words, WORDS_AT_ONCE), "int64"), None, [marks, counts])
    return unmarked(bits, counts, size=size)


@composite("nms")
def non_max_suppression(
    data: Value,
    valid_count: Value,
    indices: Value | None = None,
    max_output_size: Value | int = -1,
    iou_threshold: Value | float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    return_indices: bool = True,
    invalid_to_bottom: bool = False,
) -> Any:
    """The rows by falling score, with -1 for those that are suppressed; or the survivors' indices and their number."""
    scores = ops.sequence_mask(column(data, score_index), valid_count, axis=1, batch_axis=0, fill=-math.inf)
    order = ops.argsort(scores, axis=1, descending=True)
    rows = ops.pick_rows(data, order)
    counts = ops.minimum(valid_count, top_k) if top_k > 0 else valid_count
    valid = _valid(rows, 0, id_index, score_index)
    classes = ops.multiply(as_type(valid, "int32"), 0) if force_suppress or id_index < 0 else column(rows, id_index)
    boxes = ops.where(ops.expand_dims(valid, [-1]), columns(rows, coord_start, 4), constant(0, data.dtype))
    threshold = _overlap_limit(iou_threshold)
    keep = _at_most(ops.bitwise_and(valid, survivors(boxes, classes, counts, threshold)), max_output_size)
    if return_indices:
        sources = as_type(order if indices is None else ops.pick_rows(indices, order), "int32")
        count = ops.expand_dims(as_type(ops.count_true(keep), "int32"), [-1])
        return [*ops.kept_first(keep, sources, fill=-1), count]
    if invalid_to_bottom:
        return ops.kept_first(keep, rows, fill=-1)[0]
    return ops.where(ops.expand_dims(keep, [-1]), rows, constant(-1, data.dtype))


def above(threshold: float) -> Value:
    """The limit for `survivors` with which an overlap of exactly the threshold is allowed."""
    return constant(np.nextafter(np.float32(threshold), np.float32(math.inf)))


def _by_class(boxes: Value, scores: Value, eligible: Value, threshold: Value, most: Any) -> tuple[Value, Value]:
    """For each image and class, the boxes' numbers by falling score, and which of those survive."""
    order = ops.argsort(scores, descending=True)
    lists = ops.reshape(order, shape=(-1, scores.shape[-1]))
    ranked = ops.pick_rows(ops.repeat(boxes, scores.shape[1], 0), lists)
    counts = ops.reshape(ops.count_true(eligible), shape=(-1,))
    keep = _at_most(survivors(ranked, ops.multiply(lists, 0), counts, threshold), most)
    return order, ops.reshape(keep, shape=order.shape)


def _per_image(x: Value) -> Value:
    """With the classes and their boxes along one axis."""
    return ops.reshape(x, shape=(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]))


@composite("all_class_nms")
def all_class_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | int,
    iou_threshold: Value | float,
    score_threshold: Value | float,
    output_format: str = "onnx",
) -> Any:
    """Rows of (image, class, box) for the survivors, and how many there are. For "tensorflow", each image has its rows
    of (class, box), their scores and their number."""
    one_of(output_format, ("onnx", "tensorflow"), "output_format")
    eligible, threshold = _exceeds(scores, score_threshold), _overlap_limit(iou_threshold)
    order, keep = _by_class(boxes, scores, eligible, threshold, max_output_boxes_per_class)
    places = [positions(order, 0, "int64"), positions(order, 1, "int64"), order]
    if output_format == "tensorflow":
        parts = keep, ops.stack(places[1:], -1), ops.take_along_axis(scores, order, axis=2)
        keep, rows, ranked_scores = map(_per_image, parts)
        return [*ops.kept_first(keep, rows, ranked_scores, fill=0), ops.count_true(keep)]
    keep = ops.reshape(keep, shape=(1, -1))
    (selected,) = ops.kept_first(keep, ops.reshape(ops.stack(places, -1), shape=(1, -1, 3)), fill=-1)
    return [ops.squeeze(selected, [0]), ops.count_true(keep)]


@composite("regular_nms")
def regular_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_detections_per_class: int,
    max_detections: int,
    num_classes: int,
    iou_threshold: float,
    score_threshold: float,
) -> Any:
    """TFLite's form: each image's best boxes, their classes, their scores and their number. Backgrounds come first."""
    scores = ops.swap_last_axes(columns(scores, scores.shape[-1] - num_classes, num_classes))  # type: ignore[arg-type]
    eligible = ops.greater_equal(scores, score_threshold)
    order, keep = _by_class(boxes, scores, eligible, above(iou_threshold), max_detections_per_class)
    parts = keep, order, positions(order, 1, scores.dtype), ops.take_along_axis(scores, order, axis=2)
    keep, order, classes, ranked = map(_per_image, parts)
    best = ops.argsort(ops.where(keep, ranked, -math.inf), descending=True)
    count = ops.minimum(ops.count_true(keep), max_detections)

    def leading(x: Value) -> Value:
        missing = larger(max_detections - x.shape[1], 0)
        rows = ops.pad(ops.pick_rows(x, best), widths=((0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)))
        return ops.sequence_mask(first(rows, 1, max_detections), count, axis=1, batch_axis=0, fill=0)

    return [*map(leading, (ops.pick_rows(boxes, order), classes, ranked)), as_type(count, "int32")]
