"""Draws each row's token on the device. Every setting is an input of the run, and nothing is sorted."""

from __future__ import annotations

import math

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32
from tilewright.graph import Value, constant

_DIGIT_BITS = 4
"""Of a bound, found in each pass over the vocabulary. More mean fewer launches, and more comparisons."""
_BLOCK = 256


def sample(logits: Value, temperature: Value, top_k: Value, top_p: Value, uniform: Value) -> Value:
    """The int64 token for each row of float32 logits. The others are float32, with an element for each row.

    The `top_k` likeliest tokens are kept, and of those the fewest whose share reaches `top_p`. Tokens with equal logits
    are kept or dropped together. `uniform`, in [0, 1), picks among the rest in the order of their ids.
    """
    temperature, top_k, top_p, uniform = (ops.expand_dims(x, [1]) for x in (temperature, top_k, top_p, uniform))
    gaps = ops.absolute(ops.subtract(ops.reduce_max(logits, axes=1, keepdims=True), logits))
    keys = ops.reinterpret(gaps, dtype="uint32")  # floats without a sign are ordered as their bits are
    coldest = float(np.finfo("float32").tiny)
    weights = ops.exp(ops.negative(ops.divide(gaps, ops.maximum(temperature, coldest))))

    weights = ops.where(_among_first(keys, None, top_k), weights, 0.0)
    nucleus = ops.multiply(ops.reduce_sum(weights, axes=1, keepdims=True), top_p)
    weights = ops.where(_among_first(keys, weights, ops.where(ops.less(top_p, 1.0), nucleus, math.inf)), weights, 0.0)
    return _draw(weights, uniform)


def _among_first(keys: Value, weights: Value | None, limit: Value) -> Value:
    """Whether the tokens with smaller keys weigh less than `limit`. Without weights, they are counted.

    That holds up to some key, which a radix search finds, from its highest digit down.
    """
    bound = ops.broadcast_to(constant(np.zeros((1, 1), "uint32")), shape=limit.shape)
    for shift in reversed(range(0, keys.dtype.bits, _DIGIT_BITS)):
        trials = ops.add(bound, constant(np.arange(1 << _DIGIT_BITS, dtype="uint32") << shift))
        is_before = ops.less(ops.expand_dims(keys, [1]), ops.expand_dims(trials, [2]))
        if weights is None:
            before = ops.cast(is_before, dtype=FLOAT32)
        else:
            before = ops.where(is_before, ops.expand_dims(weights, [1]), 0.0)
        fits = ops.less(ops.reduce_sum(before, axes=2), limit)
        bound = ops.reduce_max(ops.where(fits, trials, bound), axes=1, keepdims=True)
    return ops.less_equal(keys, bound)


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
