"""Converters for attention and what goes with it."""

from __future__ import annotations

import math
from typing import Any

import onnx

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.masks import visible
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.graph import Value, constant
from tilewright.graph.measuring import stretched_to
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import format_shape, is_one, same_size
from tilewright.ops.rules import accumulator


@converts("Attention")
def _attention(
    node: OnnxNode,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    packed = q.ndim == 3
    if packed:
        q = ops.split_heads(q, node.attr("q_num_heads"))
        k, v = (ops.split_heads(x, node.attr("kv_num_heads")) for x in (k, v))
    node.ignore("q_num_heads", "kv_num_heads")
    if not q.ndim == k.ndim == v.ndim == 4:
        raise Error("its queries, keys and values must all have 3 axes, or all 4")
    if (past_keys is None) != (past_values is None) or (past_keys and lengths):
        raise Error("it takes past keys and past values together, and not with nonpad_kv_seqlen")
    if past_keys and past_values:
        k, v = ops.concatenate(past_keys, k, axis=2), ops.concatenate(past_values, v, axis=2)
    if mask is not None and mask.ndim > 1:
        mask = stretched_to(mask, (*q.shape[:3], mask.shape[-1]))
    seen, bias = _masks(node, q.shape[2], k.shape[2], mask, lengths, past_keys.shape[2] if past_keys else 0)
    # Without these, each query sees the first key or its own.
    may_see_nothing = mask or lengths or node.attr("left_window_size", -1) >= 0
    blind = _sees_nothing(seen, bias) if may_see_nothing else None
    exact = node.attr("softmax_precision", 0) == onnx.TensorProto.DOUBLE
    scale, cap = node.attr("scale", None), node.attr("softcap", 0.0)
    y, *scores = attend(q, k, v, seen, bias, scale, cap, blind, in_float64=exact)
    return [ops.join_heads(y) if packed else y, k, v, dict(enumerate(scores))[node.attr("qk_matmul_output_mode", 0)]]


def _masks(
    node: OnnxNode, queries: Dim, keys: Dim, mask: Value | None, lengths: Value | None, past: Dim
) -> tuple[Value | None, Value | None]:
    """Which keys each query sees, and what is added to their scores."""
    left, right = node.attr("left_window_size", -1), node.attr("right_window_size", -1)
    if min(left, right) < -1:
        raise Error("the size of its window can't be below -1")
    behind, ahead = left if left >= 0 else None, 0 if node.attr("is_causal", 0) else right if right >= 0 else None
    bias = None if mask is None or mask.dtype.is_bool else mask
    if bias is not None and 1 <= bias.ndim <= 4 and same_size(bias.shape[-1], keys):
        mask = None
    seen = None
    if not (mask is lengths is behind is ahead is None):
        seen = visible(mask, lengths, queries=queries, keys=keys, past=past, behind=behind, ahead=ahead)
    if bias is not None and mask is not None:
        bias = ops.pad(bias, widths=(*[(0, 0)] * (bias.ndim - 1), (0, as_dim(keys - bias.shape[-1]))))
    return seen, bias


def _sees_nothing(seen: Value | None, bias: Value | None) -> Value:
    """For each query. The masks alone decide it, whatever the scores are."""
    added = constant(0, "float32") if bias is None else bias
    added = added if seen is None else ops.where(seen, added, -math.inf)
    return ops.equal(ops.reduce_max(added, axes=-1, keepdims=True), -math.inf)


def attend(
    q: Value,
    k: Value,
    v: Value,
    seen: Value | None,
    bias: Value | None,
    scale: Any,
    cap: float = 0.0,
    blind: Any = None,
    *,
    in_float64: bool = False,
) -> list[Value]:
    """The result, then the scores as they are, capped, biased, and as weights. Only those that are used are computed.

    All have, or broadcast to, the axes (batch, heads, length, size). A query for which `blind` is true gives zeros.
    """
    batch, heads, count, size = q.shape
    groups, dtype = k.shape[1], q.dtype
    if isinstance(heads, int) and isinstance(groups, int) and heads % groups:
        raise Error(f"its {heads} heads of queries can't share {groups} heads of keys")
    if scale is None:
        if not isinstance(size, int):
            raise Error(f"it needs a scale, since the size of a head in {format_shape(q.shape)} is symbolic")
        scale = 1 / math.sqrt(size)
    wide = "float64" if in_float64 else accumulator(dtype)
    common = dtype if v.dtype is dtype and wide == accumulator(dtype) else wide

    def grouped(x: Any) -> Any:
        """The heads that share keys get an axis of their own, along which the keys broadcast."""
        if same_size(heads, groups) or all(map(is_one, x.shape[:-2])):
            return x
        x = x if x.ndim == 4 else ops.expand_dims(x, [0])
        parts = (1, 1) if is_one(x.shape[1]) else (groups, as_dim(x.shape[1] // groups))
        return ops.reshape(x, shape=(x.shape[0], *parts, *x.shape[2:]))

    def finished(x: Value) -> Value:
        return ops.cast(ops.reshape(x, shape=(batch, heads, count, x.shape[-1])), dtype=dtype)

    def unless_blind(x: Value) -> Value:
        return ops.where(grouped(blind), 0, x) if blind else x

    q, k, v = (grouped(ops.cast(x, dtype=common)) for x in (q, ops.swap_last_axes(k), v))
    seen, bias = (mask and grouped(mask) for mask in (seen, bias))
    raw = ops.multiply(ops.matmul(ops.cast(q, dtype=wide), ops.cast(k, dtype=wide)), scale)
    capped = ops.multiply(ops.tanh(ops.divide(raw, cap)), cap) if cap > 0 else raw
    masked = ops.where(seen, capped, -math.inf) if seen else capped
    biased = ops.add(masked, ops.cast(bias, dtype=wide)) if bias else masked
    weights = unless_blind(ops.softmax(biased))
    if cap > 0:
        y = ops.matmul(weights, ops.cast(v, dtype=wide))
    else:
        y = unless_blind(ops.attention(q, k, v, seen, bias, scale=scale))
    return list(map(finished, (y, raw, capped, biased, weights)))


def rotated(x: Value, cos: Value, sin: Value, positions: Value | None, size: Dim, interleaved: bool) -> Value:
    """Turns the first `size` elements of each head. The tables have a row for each position, or else for each token."""

    def angles(table: Value) -> Value:
        rows = ops.take(table, positions) if positions else table
        return ops.reshape(rows, shape=(rows.shape[0], 1, rows.shape[1], size // 2))

    return ops.rotate_pairs(x, angles(cos), angles(sin), interleaved=interleaved)


@converts("RotaryEmbedding")
def _rotary_embedding(node: OnnxNode, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    heads = ops.split_heads(x, node.attr("num_heads")) if x.ndim == 3 else x
    node.ignore("num_heads")
    size = node.attr("rotary_embedding_dim", 0) or heads.shape[-1]
    y = rotated(heads, cos, sin, positions, size, bool(node.attr("interleaved", 0)))
    return ops.join_heads(y) if x.ndim == 3 else y


@converts("TensorScatter")
def _tensor_scatter(node: OnnxNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    circular = {"linear": False, "circular": True}[node.attr("mode", "linear")]
    return ops.write_cache(cache, update, starts, axis=node.attr("axis", -2), circular=circular)
