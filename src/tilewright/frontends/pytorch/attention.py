"""Converters for attention, and for the fast paths of the layers that are built on it."""

from __future__ import annotations

import itertools
import math
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import TRAINING, Result, converted, converts
from tilewright.frontends.pytorch.maths import scaled
from tilewright.frontends.pytorch.products import linear
from tilewright.frontends.pytorch.shaping import positions
from tilewright.graph import Value
from tilewright.ir import as_dim
from tilewright.ir.shapes import is_one, same_size


@converts("aten.scaled_dot_product_attention.default")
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
    out: Result,
) -> Value:
    if dropout:
        raise Error(TRAINING)
    if scale is None:
        depth = queries.shape[-1]
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else ops.rsqrt(converted(depth, "float32"))
    if not isinstance(scale, int | float):
        queries, scale = scaled(queries, scale), 1.0
    keys, values = (_for_each_head(x, queries) for x in (keys, values))
    blocked, open_ = converted(-math.inf, queries.dtype), converted(0, queries.dtype)
    may_block_a_row = mask is not None
    if mask is not None and mask.dtype.is_bool:
        mask = out.shared.setdefault((mask, queries.dtype), ops.where(mask, open_, blocked))
    if is_causal:
        seen = ops.less_equal(positions(keys.shape[-2]), ops.expand_dims(positions(queries.shape[-2]), [1]))
        causal = ops.where(seen, converted(mask, queries.dtype) if mask else open_, blocked)
        mask = out.shared.setdefault((mask, causal.dtype, causal.shape), causal)
    return ops.attention(queries, ops.swap_last_axes(keys), values, mask, scale=float(scale), zero_nans=may_block_a_row)


def _for_each_head(x: Value, queries: Value) -> Value:
    """Several heads of queries may share one of keys and values."""
    if min(x.ndim, queries.ndim) < 3 or is_one(queries.shape[-3]) or is_one(x.shape[-3]):
        return x
    heads, wanted = x.shape[-3], queries.shape[-3]
    return x if same_size(heads, wanted) else ops.repeat(x, as_dim(wanted // heads), -3)


@converts("aten._scaled_dot_product_flash_attention_for_cpu", "aten._scaled_dot_product_flash_attention")
def _flash_attention(
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *_: Any,
    attn_mask: Any = None,
    scale: Any = None,
    out: Result,
) -> list[Value]:
    return [_attention(q, k, v, attn_mask, dropout, is_causal, scale=scale, out=out)]


@converts("aten._scaled_dot_product_efficient_attention", "aten._scaled_dot_product_cudnn_attention")
def _efficient_attention(
    q: Value, k: Value, v: Value, mask: Any, _log_sums: bool, *rest: Any, scale: Any = None, out: Result
) -> list[Value]:
    return [_attention(q, k, v, mask, *rest[:2], scale=scale, out=out)]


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
    *,
    out: Result,
) -> list[Value]:
    """The fast path of nn.MultiheadAttention. A mask hides where it isn't zero, and one of kind 1 is of padding."""
    parts = zip((queries, keys, values), *(ops.split(x, 0, [width] * 3) for x in (in_weights, in_bias)), strict=True)
    q, k, v = (ops.split_heads(linear(*part), heads) for part in parts)
    if mask is not None:
        mask = ops.where(converted(mask, "bool"), converted(-math.inf, q.dtype), converted(0, q.dtype))
        mask = ops.expand_dims(mask, [1, 2]) if mask_kind == 1 else mask
    y = linear(ops.join_heads(_attention(q, k, v, mask, out=out)), out_weights, out_bias)
    scores = scaled(ops.matmul(q, ops.swap_last_axes(k)), (width // heads) ** -0.5)
    weights = ops.softmax(scores if mask is None else ops.add(scores, mask))
    return [y, ops.reduce_mean(weights, axes=(1,)) if averages else weights]


@converts("aten._transformer_encoder_layer_fwd")
def _encoder_layer(x: Value, *arguments: Any, out: Result) -> Value:
    """The fast path of nn.TransformerEncoderLayer."""
    attention, (uses_gelu, norm_first, epsilon), norms, dense = (
        arguments[start:stop] for start, stop in itertools.pairwise((0, 6, 9, 13, 17))
    )
    mask, mask_kind = (*arguments[17:], None, None)[:2]

    def attend(x: Value) -> Value:
        return _multi_head_attention(x, x, x, *attention, *(mask, False, False, mask_kind), out=out)[0]

    def feed_forward(x: Value) -> Value:
        return linear((ops.gelu if uses_gelu else ops.relu)(linear(x, *dense[:2])), *dense[2:])

    def normalised(x: Value, scale: Value, bias: Value) -> Value:
        return ops.add(ops.multiply(ops.standardize(x, axes=(x.ndim - 1,), epsilon=epsilon), scale), bias)

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = ops.add(x, block(normalised(x, *norm))) if norm_first else normalised(ops.add(x, block(x)), *norm)
    return x
