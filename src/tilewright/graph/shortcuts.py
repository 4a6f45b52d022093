"""Folds the operators whose definitions, taken literally, cost far more than their size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright import ops
from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.ops import repacking
from tilewright.ops.quantiser import fold_matrix, quantise_matrix
from tilewright.ops.rules import accumulator

_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _widened(x: np.ndarray, combine: str) -> np.ndarray:
    dtype = as_dtype(x.dtype)
    return x.astype("float64" if dtype.is_float and combine == "add" else accumulator(dtype).numpy)


def _cumulative(
    combine: str, x: np.ndarray, *, axis: int, exclusive: bool = False, reverse: bool = False
) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    terms = _widened(np.moveaxis(x, axis, 0)[order], combine)
    if exclusive:
        terms = np.concatenate([np.full_like(terms[:1], _COMBINE[combine].identity), terms[:-1]])
    return np.moveaxis(_COMBINE[combine].accumulate(terms, dtype=terms.dtype)[order], 0, axis).astype(x.dtype)


def _scattered(x: np.ndarray, places: Sequence[np.ndarray], updates: np.ndarray, combine: str) -> np.ndarray:
    for indices, size in zip(places, x.shape, strict=False):
        if (outside := indices[(indices < -size) | (indices >= size)]).size:
            raise Error(f"index {outside[0]} is out of range for {size} elements")
    positions = np.arange(x.size).reshape(x.shape)[tuple(places)]
    positions, updates = np.broadcast_to(positions, updates.shape).reshape(-1), updates.reshape(-1)
    if combine == "replace":
        result = x.flatten()
        reached, lasts = np.unique(positions[::-1], return_index=True)
        result[reached] = updates[::-1][lasts]
    else:
        result = _widened(x, combine).reshape(-1)
        _COMBINE[combine].at(result, positions, _widened(updates, combine))
    return result.reshape(x.shape).astype(x.dtype)


def _scatter_along_axis(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int = 0, combine: str = "replace"
) -> np.ndarray:
    places: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices.astype("int64")
    return _scattered(x, places, updates[tuple(map(slice, indices.shape))], combine)


def _scatter_nd(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, combine: str = "replace") -> np.ndarray:
    return _scattered(x, list(map(np.asarray, np.moveaxis(indices.astype("int64"), -1, 0))), updates, combine)


def _argsort(x: np.ndarray, *, axis: int = -1, descending: bool = False) -> np.ndarray:
    keys = x.astype(accumulator(as_dtype(x.dtype)).numpy)  # NumPy puts NaN last only in its own floats
    if not descending:
        return np.argsort(keys, axis, kind="stable").astype("int64")
    # Reversed before and after, so that equal elements keep their order.
    return x.shape[axis] - 1 - np.flip(_argsort(np.flip(keys, axis), axis=axis), axis)


def _top_positions(x: np.ndarray, *, k: int, axis: int, largest: bool) -> np.ndarray:
    return np.take(_argsort(x, axis=axis, descending=largest), np.arange(k), axis)


SHORTCUTS: dict[ops.Operator, Callable[..., np.ndarray]] = {
    quantise_matrix: fold_matrix,
    ops.argsort: _argsort,
    ops.top_positions: _top_positions,
    ops.cumsum: functools.partial(_cumulative, "add"),
    ops.cumprod: functools.partial(_cumulative, "mul"),
    ops.cummax: functools.partial(_cumulative, "max"),
    ops.scatter_along_axis: _scatter_along_axis,
    ops.scatter_nd: _scatter_nd,
    repacking.pack_codes: repacking.fold_codes,
    repacking.pack_gguf: repacking.fold_gguf,
}
"""Each takes the operator's operands as arrays, and its attributes."""
