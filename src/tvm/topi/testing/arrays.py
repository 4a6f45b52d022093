"""References for products, normalisations, indexing and rearranging."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""NumPy's. Its own annotations can't follow indices that are built at run time."""


def _along(vector: Array, axis: int, rank: int) -> Array:
    return np.reshape(vector, [-1 if n == axis % rank else 1 for n in range(rank)])


def batch_matmul(x: Array, y: Array, out_dtype: Any = None, trans_x: bool = False, trans_y: bool = True) -> Array:
    x, y = (a.astype(out_dtype or x.dtype) for a in (x, y))
    return (x.swapaxes(1, 2) if trans_x else x) @ (y.swapaxes(1, 2) if trans_y else y)


def log_softmax_python(a_np: Array, axis: int = 1) -> Array:
    shifted = a_np - a_np.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_python(a_np: Array, axis: int = 1) -> Array:
    powers = np.exp(a_np - a_np.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def l2_normalize_python(a_np: Array, eps: float, axis: Any = None) -> Array:
    squares = np.square(a_np).sum(tuple(axis) if isinstance(axis, list) else axis, keepdims=True)
    return a_np / np.sqrt(np.maximum(squares, eps))


def lrn_python(a_np: Array, size: int, axis: int, bias: float, alpha: float, beta: float) -> Array:
    distance = np.abs(np.subtract.outer(*[np.arange(a_np.shape[axis])] * 2))
    squares = np.moveaxis(np.moveaxis(np.square(a_np), axis, -1) @ (distance <= size // 2), -1, axis)
    return (a_np / (bias + alpha * squares / size) ** beta).astype(a_np.dtype)


def layer_norm_python(data: Array, gamma: Array, beta: Array | None, axis: Any, epsilon: float = 1e-5) -> Array:
    axes, wide = tuple(np.atleast_1d(axis)), data.astype("float64")
    result = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + epsilon) * gamma
    return (result if beta is None else result + beta).astype(data.dtype)


def batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Array,
    moving_var: Array,
    axis: int,
    epsilon: float,
    center: bool,
    scale: bool,
    training: bool = False,
    momentum: float = 0.1,
) -> list[Array]:
    mean, variance = moving_mean, moving_var
    if training:
        others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
        mean, variance = x.mean(others), x.var(others)
        moving_mean, moving_var = (
            old + (new - old) * momentum for old, new in ((moving_mean, mean), (moving_var, variance))
        )
    result = (x - _along(mean, axis, x.ndim)) / np.sqrt(_along(variance, axis, x.ndim) + epsilon)
    result = result * _along(gamma, axis, x.ndim) if scale else result
    return [result + _along(beta, axis, x.ndim) if center else result, moving_mean, moving_var]


def nll_loss(
    predictions: Array, targets: Array, weights: Array, reduction: str = "mean", ignore_index: int = -100
) -> Any:
    counted = targets != ignore_index
    classes = np.where(counted, targets, 0)
    shares = weights[classes] * counted
    losses = -np.take_along_axis(predictions, classes[:, None], 1)[:, 0] * shares
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)


def dilate_python(input_np: Array, strides: Sequence[int], dilation_value: float = 0.0, out_dtype: Any = None) -> Array:
    shape = [(size - 1) * stride + 1 for size, stride in zip(input_np.shape, strides, strict=True)]
    result = np.full(shape, dilation_value, out_dtype or input_np.dtype)
    result[tuple(slice(None, None, stride) for stride in strides)] = input_np
    return result


def gather_python(data: Array, axis: int, indices: Array) -> Array:
    places: list[Array] = list(np.indices(indices.shape))
    places[axis] = indices
    return data[tuple(places)]


def gather_nd_python(a_np: Array, indices_np: Array) -> Array:
    return a_np[tuple(indices_np.astype("int64"))]


def strided_slice_python(
    data: Array, begin: Any, end: Any, strides: Any, slice_mode: str = "end", axes: Sequence[int] | None = None
) -> Array:
    slices = [slice(None)] * data.ndim
    for n, (start, stop, step) in enumerate(itertools.zip_longest(begin, end, () if strides is None else strides)):
        if slice_mode == "size":
            stop, step = None if stop is None or stop < 0 else (start or 0) + stop, 1
        slices[n if axes is None else axes[n]] = slice(start, stop, step)
    return data[tuple(slices)]


def strided_set_python(data: Array, v: Array, begin: Any, end: Any, strides: Any) -> Array:
    result = data.copy()
    strided_slice_python(result, begin, end, strides)[...] = v
    return result


def one_hot(indices: Array, on_value: Any, off_value: Any, depth: int, axis: int, dtype: Any) -> Array:
    hot = np.moveaxis(np.asarray(indices)[..., None] == np.arange(depth), -1, axis)
    return np.where(hot, on_value, off_value).astype(dtype)


def sequence_mask(data: Array, valid_length: Array, mask_value: float, axis: int) -> Array:
    kept = _along(np.arange(data.shape[axis]), axis, data.ndim) < _along(valid_length, 1 - axis, data.ndim)
    return np.where(kept, data, mask_value).astype(data.dtype)


def matrix_set_diag(input_np: Array, diagonal: Array, k: Any = 0, align: str = "RIGHT_LEFT") -> Array:
    lowest, highest = np.atleast_1d(k)[[0, -1]]
    stacked, result = diagonal if lowest < highest else diagonal[..., None, :], input_np.copy()
    above_right, below_right = (side == "RIGHT" for side in align.split("_"))
    for n, offset in enumerate(range(highest, lowest - 1, -1)):
        rows, columns = np.nonzero(np.eye(input_np.shape[-2], input_np.shape[-1], offset))
        at_right = (offset >= 0 and above_right) or (offset <= 0 and below_right)
        result[..., rows, columns] = stacked[..., n, -len(rows) :] if at_right else stacked[..., n, : len(rows)]
    return result


def searchsorted_ref(sorted_sequence: Array, values: Array, right: bool, out_dtype: Any) -> Array:
    entries = sorted_sequence[..., None, :]
    return (entries <= values[..., None] if right else entries < values[..., None]).sum(-1).astype(out_dtype)


def depth_to_space_python(data: Array, block_size: int, mode: str = "DCR") -> Array:
    n, c, h, w = data.shape
    area = block_size * block_size
    result = np.empty((n, c // area, h * block_size, w * block_size), data.dtype)
    for place, (y, x) in enumerate(np.ndindex(block_size, block_size)):
        part = np.split(data, area, 1)[place] if mode == "DCR" else data[:, place::area]
        result[:, :, y::block_size, x::block_size] = part
    return result


def space_to_depth_python(data: Array, block_size: int) -> Array:
    return np.concatenate([data[:, :, y::block_size, x::block_size] for y, x in np.ndindex(block_size, block_size)], 1)


def _phases(block_shape: Sequence[int]) -> list[tuple[slice, ...]]:
    """For each position within a block, the slice of all elements at that position."""
    starts = np.ndindex(*block_shape)
    return [(slice(None), *(slice(a, None, b) for a, b in zip(at, block_shape, strict=True))) for at in starts]


def space_to_batch_nd_python(
    data: Array, block_shape: Sequence[int], pad_before: Any, pad_after: Any, pad_value: float = 0
) -> Array:
    widths = [(0, 0), *zip(pad_before, pad_after, strict=True), *[(0, 0)] * (data.ndim - 1 - len(block_shape))]
    padded = np.pad(data, widths, constant_values=pad_value)
    return np.concatenate([padded[phase] for phase in _phases(block_shape)])


def batch_to_space_nd_python(
    data: Array, block_shape: Sequence[int], crop_begin_list: Any, crop_end_list: Any
) -> Array:
    parts = np.split(data, len(_phases(block_shape)))
    spatial = [size * block for size, block in zip(data.shape[1:], block_shape, strict=False)]
    result = np.empty((len(parts[0]), *spatial, *data.shape[1 + len(spatial) :]), data.dtype)
    for phase, part in zip(_phases(block_shape), parts, strict=True):
        result[phase] = part
    crops = zip(spatial, crop_begin_list, crop_end_list, strict=True)
    return result[(slice(None), *(slice(first, size - last) for size, first, last in crops))]


def reorg_python(a_np: Array, stride: int) -> Array:
    """Darknet's reorganisation: space to depth on the same memory seen with fewer channels."""
    n, c, h, w = a_np.shape
    moved = space_to_depth_python(a_np.reshape(n, c // stride**2, h * stride, w * stride), stride)
    return moved.reshape(n, c * stride**2, h // stride, w // stride)


def dense(
    x: Array, y: Array, bias: Array, use_bias: bool = False, use_relu: bool = False, out_dtype: Any = None
) -> Array:
    dtype = out_dtype or x.dtype
    result = x.astype(dtype) @ y.T.astype(dtype) + (bias if use_bias else 0)
    return np.asarray(np.maximum(result, 0) if use_relu else result, dtype)


def slice_axis_python(data: Array, axis: int, begin: int, end: int | None = None) -> Array:
    """An `end` of 0 is the end of the axis."""
    return data.take(range(data.shape[axis])[begin : end or None], axis)


def instance_norm_python(data: Array, gamma: Array, beta: Array | None, axis: Any, epsilon: float = 1e-5) -> Array:
    return layer_norm_python(data, gamma, beta, axis, epsilon)


def rms_norm_python(data: Array, weight: Array, axis: Any, epsilon: float = 1e-5) -> Array:
    wide = data.astype("float64")
    mean_square = np.mean(wide**2, tuple(np.atleast_1d(axis)), keepdims=True)
    return np.asarray(wide * weight / np.sqrt(mean_square + epsilon), data.dtype)


def group_norm_python(
    data: Array, gamma: Array, beta: Array | None, num_groups: int, channel_axis: int, axes: Any, epsilon: float = 1e-5
) -> Array:
    within = (channel_axis, *axes)
    groups = np.split(data.astype("float64"), num_groups, channel_axis)
    standard = [(x - x.mean(within, keepdims=True)) / np.sqrt(x.var(within, keepdims=True) + epsilon) for x in groups]
    result = np.moveaxis(np.concatenate(standard, channel_axis), channel_axis, -1) * gamma + (
        0 if beta is None else beta
    )
    return np.moveaxis(result, -1, channel_axis).astype(data.dtype)
