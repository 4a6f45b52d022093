"""The operators of object detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.graph import Value, apply, constant, flow
from tilewright.graph.measuring import measure_size
from tilewright.ir.shapes import ceil_div, is_static
from tilewright.ops.rules import one_of
from tilewright.ops.selection import WORDS_AT_ONCE, rivals, suppressed, unmarked
from tvm._modules import missing_attribute
from tvm.error import TVMError
from tvm.relay._operator import define, operator
from tvm.relay.expr import Expr
from tvm.relay.op import _dynamic
from tvm.topi._adapt import as_type, in_layout, per_axis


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
    one_of(mode, ("avg", "max"), "mode")
    rois = _dynamic.assume(rois, -1, 5)
    options = {"size": per_axis(pooled_size, 2, "pooled_size"), "scale": spatial_scale, "samples": sample_ratio}
    return in_layout(data, layout, lambda x: ops.roi_align(x, rois, average=mode == "avg", **options))


@operator("vision")
def roi_pool(data: Value, rois: Value, pooled_size: Any, spatial_scale: float, layout: str = "NCHW") -> Any:
    size, rois = per_axis(pooled_size, 2, "pooled_size"), _dynamic.assume(rois, -1, 5)
    return in_layout(data, layout, lambda x: ops.roi_pool(x, rois, size=size, scale=spatial_scale))


@operator("vision")
def yolo_reorg(data: Value, stride: int) -> Any:
    """Space to depth, on the same memory seen with fewer channels."""
    n, c, h, w = data.shape
    moved = ops.space_to_depth(ops.reshape(data, shape=(n, -1, h * stride, w * stride)), stride)
    return ops.reshape(moved, shape=(n, c * stride**2, h // stride, w // stride))


@operator("vision")
def multibox_prior(
    data: Value,
    sizes: Any = (1.0,),
    ratios: Any = (1.0,),
    steps: Any = (-1.0, -1.0),
    offsets: Any = (0.5, 0.5),
    clip: bool = False,
) -> Any:
    """SSD's anchors for a feature map. They depend on its shape alone, so they are a constant."""
    if data.ndim != 4 or not is_static(data.shape[2:]):
        raise TVMError("the feature map must have four axes, and a known height and width")
    extents: Any = data.shape[2:]
    lines = [
        (np.arange(n) + at) * (step if step > 0 else 1 / n) for n, at, step in zip(extents, offsets, steps, strict=True)
    ]
    centers = np.stack(np.meshgrid(*lines[::-1]), -1).reshape(-1, 1, 2)
    shapes = [(size, 1.0) for size in sizes] + [(sizes[0], math.sqrt(ratio)) for ratio in ratios[1:]]
    halves = np.array([(size * extents[0] / extents[1] * root, size / root) for size, root in shapes]) / 2
    boxes = np.concatenate([centers - halves, centers + halves], -1).reshape(1, -1, 4)
    return constant(boxes.clip(0, 1) if clip else boxes, "float32")


def _columns(x: Any, start: int, count: int) -> Any:
    return ops.split(x, -1, [start, count, x.shape[-1] - start - count])[1]


def _column(x: Any, index: int) -> Any:
    return ops.squeeze(_columns(x, index, 1), [-1])


def _positions(like: Any, axis: int, dtype: str) -> Any:
    """Each element's index along an axis."""
    indices = apply(ops.arange, size=like.shape[axis])
    return ops.broadcast_to(ops.along_axis(as_type(indices, dtype), axis, like.ndim), shape=like.shape)


@operator("vision", outputs=lambda _: 2)
def multibox_transform_loc(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
) -> Any:
    """Rows of (class, score, box) for the anchors whose best class reaches the threshold, and how many there are."""
    objects = ops.slice_axis(cls_prob, 1, 1, None)  # class 0 is the background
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


def _exceeds(scores: Any, threshold: Any) -> Any:
    return ops.greater(scores, as_type(threshold, scores.dtype) if isinstance(threshold, Value) else threshold)


def _valid(data: Any, threshold: Any, id_index: int, score_index: int) -> Any:
    scored = _exceeds(_column(data, score_index), threshold)
    return scored if id_index < 0 else ops.bitwise_and(scored, ops.greater_equal(_column(data, id_index), 0))


@operator("vision", outputs=lambda _: 3, inputs="data score_threshold")
def get_valid_counts(data: Value, score_threshold: Value | float, id_index: int = 0, score_index: int = 1) -> Any:
    """How many rows score above the threshold, those rows, and where they stood. The rest is -1."""
    keep = _valid(data, score_threshold, id_index, score_index)
    return [as_type(ops.count_true(keep), "int32"), *ops.kept_first(keep, data, _positions(keep, 1, "int32"), fill=-1)]


def _at_most(keep: Any, limit: Any) -> Any:
    """The first `limit` of each row's true elements, or all if that is not positive."""
    limit = as_type(limit, "int64") if isinstance(limit, Value) else constant(limit, "int64")
    within = ops.less_equal(ops.cumsum(as_type(keep, "int64"), axis=1), limit)
    return ops.bitwise_and(keep, ops.bitwise_or(within, ops.less_equal(limit, 0)))


def _overlap_limit(given: Any) -> Any:
    """A threshold that is not positive turns suppression off."""
    threshold = as_type(given, "float32") if isinstance(given, Value) else constant(given, "float32")
    return ops.where(ops.greater(threshold, 0), threshold, constant(math.inf, threshold.dtype))


def _survivors(boxes: Value, classes: Value, counts: Value, threshold: Value) -> Value:
    """`ops.survivors`, whose steps become a loop if the number of boxes is not known."""
    if is_static(boxes.shape[1:2]):
        return ops.survivors(boxes, classes, counts, threshold)
    marks = rivals(boxes, classes, counts, threshold)
    images, size, words = marks.shape

    def step(turn: Value, bits: Sequence[Value]) -> tuple[None, Sequence[Value]]:
        return None, [suppressed(marks, counts, bits[0], first=measure_size(turn) * WORDS_AT_ONCE, words=WORDS_AT_ONCE)]

    none = ops.broadcast_to(constant(0, "int64"), shape=(images, words))
    (bits,) = flow.loop(step, [none], _dynamic.scalar(ceil_div(words, WORDS_AT_ONCE), "int64"), None, [marks, counts])
    return unmarked(bits, counts, size=size)


def _suppress(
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
    scores = ops.sequence_mask(_column(data, score_index), valid_count, axis=1, batch_axis=0, fill=-math.inf)
    order = ops.argsort(scores, axis=1, descending=True)
    rows = ops.pick_rows(data, order)
    counts = ops.minimum(valid_count, top_k) if top_k > 0 else valid_count
    valid = _valid(rows, 0, id_index, score_index)
    classes = ops.multiply(as_type(valid, "int32"), 0) if force_suppress or id_index < 0 else _column(rows, id_index)
    boxes = ops.where(ops.expand_dims(valid, [-1]), _columns(rows, coord_start, 4), constant(0, data.dtype))
    threshold = _overlap_limit(iou_threshold)
    keep = _at_most(ops.bitwise_and(valid, _survivors(boxes, classes, counts, threshold)), max_output_size)
    if return_indices:
        sources = as_type(order if indices is None else ops.pick_rows(indices, order), "int32")
        count = ops.expand_dims(as_type(ops.count_true(keep), "int32"), [-1])
        return [*ops.kept_first(keep, sources, fill=-1), count]
    if invalid_to_bottom:
        return ops.kept_first(keep, rows, fill=-1)[0]
    return ops.where(ops.expand_dims(keep, [-1]), rows, constant(-1, data.dtype))


_suppression = define(
    "vision.non_max_suppression",
    _suppress,
    outputs=lambda call: 2 if call.return_indices else None,
    inputs="data valid_count indices max_output_size iou_threshold",
)


def non_max_suppression(data: Any, valid_count: Any, *args: Any, **named: Any) -> Any:
    """Also takes the form of 0.6, which has no `indices` and gives none of their count."""
    if "indices" in named or (args and isinstance(args[0], Expr)):
        return _suppression(data, valid_count, *args, **named)
    result = _suppression(data, valid_count, None, *args, **named)
    return result if isinstance(result, Expr) else result[0]


@operator("vision", outputs=lambda _: 2, inputs="boxes scores max_output_boxes_per_class iou_threshold score_threshold")
def all_class_non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | int = -1,
    iou_threshold: Value | float = -1.0,
    score_threshold: Value | float = -1.0,
    output_format: str = "onnx",
) -> Any:
    """Rows of (batch, class, box) for the survivors, and how many there are."""
    one_of(output_format, ("onnx",), "output_format")
    boxes, order = _dynamic.assume(boxes, -1, 4), ops.argsort(scores, descending=True)
    lists = ops.reshape(order, shape=(-1, scores.shape[-1]))
    ranked = ops.pick_rows(ops.repeat(boxes, scores.shape[1], 0), lists)
    counts = ops.reshape(ops.count_true(_exceeds(scores, score_threshold)), shape=(-1,))
    threshold = _overlap_limit(iou_threshold)
    keep = _at_most(_survivors(ranked, ops.multiply(lists, 0), counts, threshold), max_output_boxes_per_class)
    rows = ops.stack([_positions(order, 0, "int64"), _positions(order, 1, "int64"), order], -1)
    keep = ops.reshape(keep, shape=(1, -1))
    (selected,) = ops.kept_first(keep, ops.reshape(rows, shape=(1, -1, 3)), fill=-1)
    return [ops.squeeze(selected, [0]), ops.count_true(keep)]


__getattr__ = missing_attribute(__name__)
