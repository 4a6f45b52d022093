"""A tensor as a TFLite file describes it, and the decoding of its data."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.graph import Value, lazy_constant

Holder: TypeAlias = WeightsFile | bytes
Level: TypeAlias = int | tuple[np.ndarray, np.ndarray]
"""The size of a dense axis, or the segments and the indices of a compressed one."""

_MOST_AXES = 32
_MOST_SPARSE_ELEMENTS = 2**31
_PLAIN_TYPES = {"bool", "bfloat16", "float16", "float32", "float64"}
_PLAIN_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PACKED_TYPES = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2)}


@dataclass(frozen=True)
class Span:
    holder: Holder
    offset: int
    length: int

    def read(self) -> np.ndarray:
        if isinstance(self.holder, bytes):
            return np.frombuffer(self.holder, np.uint8, self.length, self.offset).copy()  # which aligns it
        return self.holder.read(self.offset, self.length)


@dataclass(frozen=True)
class Quantisation:
    """real = (code - zero) * scale. Each is a vector of one number, or of one for each position along `axis`."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int


@dataclass(frozen=True)
class Sparsity:
    """The tensor's axes, and then those within a block of the `blocked` ones, are stored in this `order`."""

    order: Sequence[int]
    blocked: Sequence[int]
    levels: Sequence[Level]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    """The shape, with -1 for each open size."""
    span: Span | None
    quantisation: Quantisation | None
    sparsity: Sparsity | None
    is_variable: bool

    @property
    def dtype(self) -> DType:
        """Weights of fewer than eight bits are read as bytes."""
        if self.type in _PACKED_TYPES and self.span:
            return as_dtype(_PACKED_TYPES[self.type][0])
        if self.type not in _PLAIN_TYPES:
            raise Error(f"tensor {self.name!r} has the type {self.type}, which is not supported")
        return as_dtype(self.type)

    def require_possible_shape(self) -> None:
        if len(self.signature) != len(self.shape) or len(self.shape) > _MOST_AXES:
            raise Error(f"tensor {self.name!r} has an impossible number of axes")
        if min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) > 2**56:
            raise Error(f"tensor {self.name!r} has the impossible shape {self.shape}")

    def constant(self) -> Value:
        assert self.span is not None
        self.require_possible_shape()
        dtype, count = self.dtype, math.prod(self.shape)
        bits = _PACKED_TYPES[self.type][1] if self.type in _PACKED_TYPES else 8 * dtype.bytes
        if self.sparsity:
            places = _places(self.sparsity, self.shape, 8 * self.span.length // bits)
            if places is None:
                raise Error(f"the indices of the sparse tensor {self.name!r} don't fit its shape {self.shape}")
            count = len(places)
        if self.span.length < (needed := -(-count * bits // 8)):
            raise Error(f"tensor {self.name!r} of shape {self.shape} has {self.span.length:,} bytes, not {needed:,}")
        load = functools.partial(_decode, self.span, dtype, bits, self.shape, self.sparsity)
        return lazy_constant(dtype, self.shape, load, self.name)


def _decode(span: Span, dtype: DType, bits: int, shape: tuple[int, ...], sparsity: Sparsity | None) -> np.ndarray:
    octets = span.read()
    if bits < 8:  # each is moved to the top of a byte, so that the way down extends its sign
        tops = octets[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        stored = tops.reshape(-1).view(dtype.numpy) >> (8 - bits)
    else:
        stored = octets[: len(octets) // dtype.bytes * dtype.bytes].view(dtype.numpy)
    if sparsity is None:
        return stored[: math.prod(shape)].reshape(shape)
    dense, places = np.zeros(math.prod(shape), dtype.numpy), _places(sparsity, shape, len(stored))
    assert places is not None
    dense[places] = stored[: len(places)]
    return dense.reshape(shape)


def _places(sparsity: Sparsity, shape: tuple[int, ...], stored: int) -> np.ndarray | None:
    """Where each stored element lies in the flat dense tensor. None if the description makes no sense."""
    order, blocked, levels = sparsity.order, sparsity.blocked, sparsity.levels
    rank, count = len(shape), len(shape) + len(blocked)
    if sorted(order) != list(range(count)) or len(levels) != count or not 0 < math.prod(shape) <= _MOST_SPARSE_ELEMENTS:
        return None
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked):
        block = levels[order.index(rank + number)]
        if not (0 <= axis < rank and isinstance(block, int) and block > 0 and sizes[axis] % block == 0):
            return None
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    most = max([stored, *(len(level[0]) for level in levels if not isinstance(level, int))])
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if isinstance(level, int):
            if level != sizes[axis] or len(places) * level > most:
                return None
            places = (places[:, None] + np.arange(level) * strides[axis]).reshape(-1)
            continue
        lengths, indices = np.diff(level[0].astype(np.int64)), level[1].astype(np.int64)
        is_whole = len(lengths) == len(places) and lengths.min(initial=0) >= 0 and lengths.sum() == len(indices)
        if not is_whole or ((indices < 0) | (indices >= sizes[axis])).any():
            return None
        places = np.repeat(places, lengths.astype(np.int64)) + indices * strides[axis]
    return places
