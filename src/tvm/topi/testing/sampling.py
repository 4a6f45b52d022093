"""References for resizing, and for the operators that read between an image's pixels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm.topi.nn.utils import get_pad_tuple
from tvm.topi.testing.arrays import Array
from tvm.topi.testing.windows import reordered, standard_layout


def _taps(place: Array, method: str, cubic_a: float) -> list[tuple[Array, Any]]:
    """The whole positions around each place, with their weights."""
    if "nearest" in method:
        return [(np.rint(place).astype(int), 1.0)]
    below = np.floor(place).astype(int)
    if "linear" in method:
        return [(below, 1 - (place - below)), (below + 1, place - below)]
    near, far = [cubic_a + 2, -cubic_a - 3, 0, 1], np.multiply(cubic_a, [1, -5, 8, -4])
    return [(below + n, np.polyval(near if n in (0, 1) else far, np.abs(place - below - n))) for n in (-1, 0, 1, 2)]


def _sample(image: Array, point: Sequence[Array], method: str, fold: Callable[[Array, int], Array] | None) -> Array:
    """(channels, *points) from (channels, *spatial). `fold` brings a position inside; without it, outside is zero."""
    total: Any = 0.0
    for corner in itertools.product(*(_taps(np.asarray(place), method, -0.75) for place in point)):
        indices, share = [], 1.0
        for (index, weight), size in zip(corner, image.shape[1:], strict=True):
            indices.append((fold or _clamp)(index, size))
            share = share * weight * (1 if fold else indices[-1] == index)
        total = total + image[(slice(None), *indices)] * share
    return total


def _clamp(index: Array, size: int) -> Array:
    return np.clip(index, 0, size - 1)


def _resize_to(data: Array, sizes: Sequence[int], layout: str, method: str, mode: str) -> Array:
    result, letters = data, [axis for axis in layout if axis.isalpha()]
    for letter, new in zip(standard_layout(layout)[2:], sizes, strict=True):
        axis = letters.index(letter)
        old, at = data.shape[axis], np.arange(new)
        place = {
            "align_corners": at * (old - 1) / max(new - 1, 1),
            "half_pixel": ((2 * at + 1) * old - new) / (2 * new),
            "asymmetric": at * old / new,
        }[mode]
        if "nearest" in method:
            place = np.floor(place + 0.5 * (mode == "align_corners"))
        last = np.moveaxis(result, axis, -1)
        mixed: Array = sum(last[..., _clamp(index, old)] * weight for index, weight in _taps(place, method, -0.5))
        result = np.moveaxis(mixed, -1, axis)
    return result.astype(data.dtype)


def _resize(default_layout: str) -> Callable[..., Array]:
    def reference(
        data: Array,
        scale: Sequence[float],
        layout: str = default_layout,
        method: str = "nearest_neighbor",
        coordinate_transformation_mode: str = "align_corners",
    ) -> Array:
        letters = [axis for axis in layout if axis.isalpha()]
        pairs = zip(standard_layout(layout)[2:], scale, strict=True)
        sizes = [round(data.shape[letters.index(letter)] * factor) for letter, factor in pairs]
        return _resize_to(data, sizes, layout, method, coordinate_transformation_mode)

    return reference


resize1d_python = _resize("NCW")
resize2d_python = _resize("NCHW")
resize3d_python = _resize("NCDHW")


def upsampling_python(data: Array, scale: Any, layout: str = "NCHW") -> Array:
    return resize2d_python(data, np.broadcast_to(scale, 2), layout, "nearest_neighbor", "asymmetric")


def bilinear_resize_python(
    image: Array, out_size: Sequence[int], layout: str, coordinate_transformation_mode: Any = True, **old: bool
) -> Array:
    """Up to 0.6, the mode is the flag `align_corners`."""
    mode = old.get("align_corners", coordinate_transformation_mode)
    mode = mode if isinstance(mode, str) else "align_corners" if mode else "asymmetric"
    return _resize_to(image, out_size, layout, "linear", mode)


def affine_grid_python(data: Array, target_shape: Sequence[int]) -> Array:
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in target_shape), indexing="ij")
    return np.tensordot(data, np.stack([x, y, np.ones_like(x)]), 1).astype(data.dtype)


def grid_sample_python(
    data: Array,
    grid: Array,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Array:
    def mirror(index: Array, size: int) -> Array:
        back = np.arange(size)[::-1]
        period = np.concatenate([np.arange(size), back[1:-1] if align_corners else back])
        return period[index % len(period)]

    fold, images = {"zeros": None, "border": _clamp, "reflection": mirror}[padding_mode], []
    for image, points in zip(reordered(data, layout, standard_layout(layout)), grid, strict=True):
        halves = zip((points[::-1] + 1) / 2, image.shape[1:], strict=True)
        point = [half * (size - 1) if align_corners else half * size - 0.5 for half, size in halves]
        images.append(_sample(image, point, method, fold))
    return reordered(np.stack(images), standard_layout(layout), layout).astype(data.dtype)


grid_sample_2d = grid_sample_3d = grid_sample_python


def grid_sample_nchw_python(data: Array, grid: Array, method: str = "bilinear", padding_mode: str = "zeros") -> Array:
    return grid_sample_python(data, grid, method, "NCHW", padding_mode)


def crop_and_resize_python(
    image: Array,
    boxes: Array,
    box_indices: Array,
    crop_size: Sequence[int],
    layout: str,
    method: str = "bilinear",
    extrapolation_value: float = 0,
) -> Array:
    images, crops = reordered(image, layout, "NCHW"), []
    for box, index in zip(boxes, box_indices, strict=True):
        lines = [
            np.linspace(box[n], box[n + 2], crop_size[n]) if crop_size[n] > 1 else box[n::2].mean() for n in range(2)
        ]
        y, x = np.meshgrid(*lines, indexing="ij")
        point = [y * (images.shape[2] - 1), x * (images.shape[3] - 1)]
        point = [np.floor(place + 0.5) for place in point] if "nearest" in method else point
        within = (np.minimum(y, x) >= 0) & (np.maximum(y, x) <= 1)
        crops.append(np.where(within, _sample(images[index], point, method, _clamp), extrapolation_value))
    return reordered(np.stack(crops), "NCHW", layout).astype(image.dtype)


def deformable_conv2d_nchw_python(
    a_np: Array,
    offset_np: Array,
    w_np: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    deformable_groups: int,
    groups: int,
) -> Array:
    window, positions = w_np.shape[2:], offset_np.shape[2:]
    steps, gaps, pads = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2), get_pad_tuple(padding, window)
    at = np.indices((*window, *positions))
    regular = [at[n] * gaps[n] + at[2 + n] * steps[n] - pads[n] for n in range(2)]
    results = []
    for image, offsets in zip(a_np, offset_np.reshape(-1, deformable_groups, *window, 2, *positions), strict=True):
        columns = []
        for part, shift in zip(np.split(image, deformable_groups), offsets, strict=True):
            y, x = (regular[n] + shift[:, :, n] for n in range(2))
            within = (y >= 0) & (y < image.shape[1]) & (x >= 0) & (x < image.shape[2])
            columns.append(_sample(part, [y, x], "linear", None) * within)
        pairs = zip(np.split(w_np, groups), np.split(np.concatenate(columns), groups), strict=True)
        results.append(np.concatenate([np.tensordot(weights, taps, 3) for weights, taps in pairs]))
    return np.stack(results).astype(a_np.dtype)


def deformable_conv2d_nhwc_python(a_np: Array, offset_np: Array, w_np: Array, *args: Any, **options: Any) -> Array:
    x, offsets = (reordered(array, "NHWC", "NCHW") for array in (a_np, offset_np))
    result = deformable_conv2d_nchw_python(x, offsets, reordered(w_np, "HWIO", "OIHW"), *args, **options)
    return reordered(result, "NCHW", "NHWC")


def roi_align_nchw_python(
    a_np: Array, rois_np: Array, pooled_size: Any, spatial_scale: float, sample_ratio: int, mode: Any = "avg"
) -> Array:
    """Each row of `rois_np` is (image, left, top, right, bottom)."""
    bins, results = np.broadcast_to(pooled_size, 2), []
    for index, *corners in rois_np:
        start, end = np.reshape(corners, (2, 2))[:, ::-1] * spatial_scale
        step = np.maximum(end - start, 1) / bins
        counts = [sample_ratio] * 2 if sample_ratio > 0 else np.ceil(step).astype(int)
        lines = [start[n] + (np.arange(bins[n] * counts[n]) + 0.5) * step[n] / counts[n] for n in range(2)]
        y, x = np.meshgrid(*lines, indexing="ij")
        within = (y >= -1) & (y <= a_np.shape[2]) & (x >= -1) & (x <= a_np.shape[3])
        samples = _sample(a_np[int(index)], [y, x], "linear", _clamp) * within
        samples = samples.reshape(-1, bins[0], counts[0], bins[1], counts[1])
        results.append(samples.mean((2, 4)) if mode in ("avg", b"avg", 0) else samples.max((2, 4)))
    return np.stack(results).astype(a_np.dtype)


def roi_align_nhwc_python(a_np: Array, *args: Any, **options: Any) -> Array:
    return reordered(roi_align_nchw_python(reordered(a_np, "NHWC", "NCHW"), *args, **options), "NCHW", "NHWC")


def roi_pool_nchw_python(a_np: Array, rois_np: Array, pooled_size: Any, spatial_scale: float) -> Array:
    bins = np.broadcast_to(pooled_size, 2)
    result: Array = np.zeros((len(rois_np), a_np.shape[1], *bins), a_np.dtype)
    for n, (index, *corners) in enumerate(rois_np):
        scaled = np.reshape(corners, (2, 2))[:, ::-1] * spatial_scale
        start, end = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
        extent = np.maximum(end - start + 1, 1)
        for at in np.ndindex(*bins):
            first, last = start + at * extent // bins, start - (np.add(at, 1) * -extent) // bins
            part = a_np[(int(index), slice(None), *map(slice, np.maximum(first, 0), np.maximum(last, 0)))]
            result[(n, slice(None), *at)] = part.max((1, 2)) if part.size else 0
    return result
