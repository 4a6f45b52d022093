"""Converters for torchvision's operators."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from unittest import mock

import numpy as np
from torch._library.fake_impl import FakeImplCtx

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import converted, converts, widened
from tilewright.graph import Value, varying
from tilewright.ir import Dim


@contextlib.contextmanager
def allowing_few_boxes() -> Iterator[None]:
    """torchvision describes `nms` with an old call, by which a trace would assert that it keeps at least two boxes."""
    with mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size, create=True):
        yield


@converts("torchvision.nms")
def _nms(boxes: Value, scores: Value, threshold: float) -> Value:
    if not isinstance(threshold, int | float) or threshold < 0:
        raise Error(f"its threshold must be a fixed number that isn't negative, not {threshold}")
    starts, ends = ops.split(widened(boxes), 1, [2, 2])
    boxes = ops.concatenate(starts, ops.maximum(starts, ends), axis=1)  # a box that is inside out overlaps nothing
    scores = ops.where(ops.isnan(scores), math.inf, scores)
    limit = boxes.dtype.numpy.type(threshold)
    if float(limit) > threshold:  # eager compares in float64
        limit = np.nextafter(limit, -limit)
    picks = varying.suppress(
        ops.expand_dims(boxes, [0]),
        ops.expand_dims(scores, [0, 1]),
        boxes.shape[0],
        converted(float(limit), boxes.dtype),
        None,
    )
    return ops.squeeze(ops.slice_axis(picks, 1, 2, 3), [1])


@converts("torchvision.roi_align")
def _roi_align(x: Value, regions: Value, scale: float, height: Dim, width: Dim, samples: int, aligned: bool) -> Value:
    size = (height, width)
    return ops.roi_align(x, regions, size=size, scale=float(scale), samples=samples, average=True, half_pixel=aligned)
