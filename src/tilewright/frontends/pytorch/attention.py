"""Converters for attention, and for the fast paths of the layers that are built on it."""

from __future__ import annotations

import itertools
import math
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.masks import visible
from tilewright.frontends.pytorch.call import TRAINING, converted, converts, widened
from tilewright.frontends.pytorch.maths import scaled
from tilewright.frontends.pytorch.products import linear
from tilewright.graph import Value
from tilewright.ir import as_dim
from tilewright.ir.shapes import is_one, same_size
from tilewright.ops.rules import accumulator


@converts("aten.scaled_dot_product_attention.default", "tilewright.attention")
def _attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        raise Error(TRAINING)
    depth, dtype = queries.shape[-1], queries.dtype
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    elif scale is None:
        scale = ops.rsqrt(converted(depth, accumulator(dtype)))
    if not isinstance(scale, int | float):
        queries, keys, values, scale = scaled(widened(queries), scale), widened(keys), widened(values), 1.0
    keys, values = (_for_each_head(x, queries) for x in (keys, values))
    seen, bias = (mask, None) if mask is not None and mask.dtype.is_bool else (None, mask)
    if is_causal:
        earlier = visible(queries=queries.shape[-2], keys=keys.shape[-2], ahead=0)
        seen = earlier if seen is None else ops.bitwise_and(seen, earlier)
    y = ops.attention(queries, ops.swap_last_axes(keys), values, seen, bias, scale=float(scale), zero_rows="blind")
    return converted(y, dtype)


def _for_each_head(x: Value, queries: Value) -> Value:
    """Several heads of queries may share one of keys and values."""
    if min(x.ndim, queries.ndim) < 3 or is_one(queries.shape[-3]) or is_one(x.shape[-3]):
        return x
    heads, wanted = x.shape[-3], queries.shape[-3]
    return x if same_size(heads, wanted) else ops.repeat(x, as_dim(wanted // heads), -3)


@converts("aten._scaled_dot_product_flash_attention_for_cpu")
def _flash_attention_for_cpu(
    q: Value, k: Value, v: Value, *options: Any, attn_mask: Value | None = None, scale: Any = None
) -> list[Value]:
    return [_attention(q, k, v, attn_mask, *options, scale=scale)]


@converts("aten._scaled_dot_product_flash_attention.default")
def _flash_attention(
    q: Value, k: Value, v: Value, dropout: float = 0.0, is_causal: bool = False, *_: Any, scale: Any = None
) -> list[Value]:
    """Unlike the others, it is causal from the lower right: the last query sees the last key."""
    queries, keys = q.shape[-2], k.shape[-2]
    seen = visible(queries=queries, keys=keys, past=as_dim(keys - queries), ahead=0) if is_causal else None
    return [_attention(q, k, v, seen, dropout, scale=scale)]


@converts("aten._scaled_dot_product_efficient_attention", "aten._scaled_dot_product_cudnn_attention")
def _efficient_attention(
    q: Value, k: Value, v: Value, mask: Value | None, _log_sums: bool, *rest: Any, scale: Any = None
) -> list[Value]:
    return [_attention(q, k, v, mask, *rest[:2], scale=scale)]


@converts("aten._native_multi_head_attention")
def _multi_head_attention(
    queries: Value,
    keys: Value,
    values: Value,
    width: int,
    heads: int,
    in_weights: Value,
    in_bias: Value,
    out_weights: Value,
    out_bias: Value,
    mask: Value | None = None,
    _gives_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> list[Value]:
    """The fast path of nn.MultiheadAttention. A mask hides where it isn't zero, and one of kind 1 is of padding.

    A query that sees no key gives NaN here.
    """
    parts = zip((queries, keys, values), *(ops.split(x, 0, [width] * 3) for x in (in_weights, in_bias)), strict=True)
    q, k, v = (ops.split_heads(linear(*part), heads) for part in parts)
    seen = None if mask is None else ops.logical_not(converted(mask, "bool"))
    if seen is not None and mask_kind == 1:
        seen = ops.expand_dims(seen, [1, 2])
    k, scale = ops.swap_last_axes(k), (width // heads) ** -0.5
    y = linear(ops.join_heads(ops.attention(q, k, v, seen, None, scale=scale)), out_weights, out_bias)
    scores = ops.matmul(scaled(widened(q), scale), widened(k))
    weights = ops.softmax(scores if seen is None else ops.where(seen, scores, -math.inf))
    return [y, converted(ops.reduce_mean(weights, axes=(1,)) if averages else weights, y.dtype)]


@converts("aten._transformer_encoder_layer_fwd")
def _encoder_layer(x: Value, *arguments: Any) -> Value:
    """The fast path of nn.TransformerEncoderLayer."""
    attention, (uses_gelu, norm_first, epsilon), norms, dense = (
        arguments[start:stop] for start, stop in itertools.pairwise((0, 6, 9, 13, 17))
    )
    mask, mask_kind = (*arguments[17:], None, None)[:2]

    def attend(x: Value) -> Value:
        return _multi_head_attention(x, x, x, *attention, *(mask, False, False, mask_kind))[0]

    def feed_forward(x: Value) -> Value:
        return linear((ops.gelu if uses_gelu else ops.relu)(linear(x, *dense[:2])), *dense[2:])

    def normalised(x: Value, scale: Value, bias: Value) -> Value:
        y = ops.standardize(widened(x), axes=(x.ndim - 1,), epsilon=epsilon)
        return converted(ops.add(ops.multiply(y, widened(scale)), widened(bias)), x.dtype)

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = ops.add(x, block(normalised(x, *norm))) if norm_first else normalised(ops.add(x, block(x)), *norm)
    return x
