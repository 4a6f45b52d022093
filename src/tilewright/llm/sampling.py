"""Draws each row's token on the device. Every setting is an input of the run, and nothing is sorted."""

from __future__ import annotations

import math

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.graph import Value
from tilewright.ops.quantiles import among_first

_BLOCK = 256


def sample(logits: Value, temperature: Value, top_k: Value, top_p: Value, uniform: Value) -> Value:
    """The int64 token for each row of float32 logits. The others are float32, with an element for each row.

    The `top_k` likeliest tokens are kept, and of those the fewest whose share reaches `top_p`. Tokens with equal logits
    are kept or dropped together. `uniform`, in [0, 1), picks among the rest in the order of their ids.
    """
    temperature, uniform = (ops.expand_dims(x, [1]) for x in (temperature, uniform))
    gaps = ops.absolute(ops.subtract(ops.reduce_max(logits, axes=1, keepdims=True), logits))
    keys = ops.reinterpret(gaps, dtype="uint32")  # floats without a sign are ordered as their bits are
    coldest = float(np.finfo("float32").tiny)
    weights = ops.exp(ops.negative(ops.divide(gaps, ops.maximum(temperature, coldest))))

    weights = ops.where(among_first(keys, top_k, None), weights, 0.0)
    nucleus = ops.multiply(ops.reduce_sum(weights, axes=1), top_p)
    weights = ops.where(among_first(keys, ops.where(ops.less(top_p, 1.0), nucleus, math.inf), weights), weights, 0.0)
    return _draw(weights, uniform)


def _draw(weights: Value, uniform: Value) -> Value:
    """First a block and then a token in it: a running sum of a whole row would be slow, and lose its small weights."""
    rows, size = weights.shape
    blocks = ops.reshape(
        ops.pad(weights, widths=[(0, 0), (0, -size % _BLOCK)]), shape=(rows, -(-size // _BLOCK), _BLOCK)
    )
    totals = ops.reduce_sum(blocks, axes=2)
    block, rest = _locate(totals, ops.multiply(ops.reduce_sum(totals, axes=1, keepdims=True), uniform))
    place, _ = _locate(ops.gather_nd(blocks, block, batch_axes=1), rest)
    token = ops.add(ops.multiply(block, _BLOCK), place)
    return ops.squeeze(ops.minimum(token, size - 1), [1])  # logits that aren't numbers would lead into the padding


def _locate(weights: Value, point: Value) -> tuple[Value, Value]:
    """With a row's weights laid end to end, the one that holds the point, and how far into it that is.

    However the sums are rounded, it is never one of 0.
    """
    starts = ops.cumsum(weights, axis=1, exclusive=True)
    has_begun = ops.bitwise_and(ops.greater(weights, 0.0), ops.less_equal(starts, point))
    place = ops.arg_extreme(ops.cast(has_begun, dtype=FLOAT32), axis=1, largest=True, keepdims=True, last=True)
    return place, ops.subtract(point, ops.take_along_axis(starts, place, axis=1))
