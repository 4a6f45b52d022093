"""Converters for the operators in which ONNX Runtime's optimisers and model builders put a transformer's attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.masks import visible
from tilewright.frontends.onnx.attention import attend, rotated
from tilewright.frontends.onnx.layers import affine
from tilewright.frontends.onnx.node import OnnxNode, converts, known_sizes
from tilewright.frontends.onnx.rounding import converted, plus, unrounded_dot, widened
from tilewright.graph import Value, apply, constant
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import format_shape, is_one, larger, same_size
from tilewright.ops.rules import accumulator


def _filled(inputs: Sequence[Value | None], count: int) -> list[Any]:
    """At least `count` inputs, with None for those that are left out."""
    return [*inputs, *[None] * (count - len(inputs))]


def _refuse(node: OnnxNode, *attributes: str, inputs: Sequence[Value | None] = (), first: int = 0) -> None:
    """For attributes that are fine only while they are off, and for the inputs from position `first` on."""
    for name in attributes:
        if node.attr(name, 0) > 0:
            raise Error(f"the attribute {name!r} is not supported")
    for position, x in enumerate(inputs, first):
        if x is not None:
            raise Error(f"its input at position {position} is not supported")


def _counting_from(starts: Value, count: Dim) -> Value:
    """A row of `count` positions for each start."""
    return ops.add(ops.expand_dims(ops.cast(starts, dtype="int64"), [1]), apply(ops.arange, size=count))


def _masked_attention(node: OnnxNode, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None) -> Value:
    """The mask holds each sequence's length, or zero for each hidden key, or for each hidden pair.

    As in ONNX Runtime, it only lowers their scores.
    """
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    hidden = constant(node.attr("mask_filter_value", -10000.0), accumulator(q.dtype))
    if mask is not None:
        if mask.ndim > 3 or (mask.ndim == 1 and isinstance(batch, int) and mask.shape[0] != batch):
            raise Error(f"a mask of shape {format_shape(mask.shape)} is not supported")
        if mask.ndim == 1:
            lengths = ops.reshape(ops.cast(mask, dtype="int64"), shape=(batch, 1))
            seen = ops.less(apply(ops.arange, size=keys), lengths)
        else:
            seen = ops.greater(mask, 0)
        penalty = ops.where(ops.expand_dims(seen, range(1, 5 - seen.ndim)), 0, hidden)
        bias = plus(penalty, bias)
    earlier = None
    if node.attr("unidirectional", 0):
        earlier = visible(queries=queries, keys=keys, past=as_dim(keys - queries), ahead=0)
    return ops.join_heads(attend(q, k, v, earlier, bias, node.attr("scale", 0.0) or None)[0])


@converts("com.microsoft.Attention")
def _projected_attention(node: OnnxNode, x: Value, weights: Value, *optional: Value | None) -> list[Value]:
    shift, mask, past, bias, *others = _filled(optional, 4)
    _refuse(node, "do_rotary", "past_present_share_buffer", "rotary_embedding_dim", inputs=others, first=6)
    projected = converted(plus(unrounded_dot(x, weights), shift), x.dtype)
    parts = ops.split(projected, 2, node.attr("qkv_hidden_sizes", [weights.shape[1] // 3] * 3))
    q, k, v = (ops.split_heads(part, node.attr("num_heads")) for part in parts)
    if past:
        old_keys, old_values = (ops.squeeze(part, [0]) for part in ops.split(past, 0, [1, 1]))
        k, v = ops.concatenate(old_keys, k, axis=2), ops.concatenate(old_values, v, axis=2)
    y = _masked_attention(node, q, k, v, mask, bias)
    return [y] if node.output_count == 1 or k.shape != v.shape else [y, ops.stack([k, v])]


@converts("com.microsoft.MultiHeadAttention")
def _multi_head_attention(node: OnnxNode, q: Value, *optional: Value | None) -> list[Value]:
    k, v, shifts, mask, bias, past_keys, past_values, *others = _filled(optional, 7)
    _refuse(node, inputs=others, first=8)
    if k is None or v is None:
        raise Error("packed queries, keys and values are not supported")

    def heads(x: Value, start: Dim) -> Value:
        if x.ndim == 4:  # from a cache, with the shift in it
            return x
        x = ops.add(x, ops.strided_view(shifts, axis=0, start=start, size=x.shape[2])) if shifts else x
        return ops.split_heads(x, node.attr("num_heads"))

    q, k, v = (heads(x, as_dim(n * q.shape[2])) for n, x in enumerate((q, k, v)))
    if node.attr("unidirectional", 0) and not (is_one(q.shape[2]) or same_size(q.shape[2], k.shape[2])):
        raise Error("to be unidirectional, it needs as many new keys as queries")
    if past_keys or past_values:
        k, v = ops.concatenate(past_keys, k, axis=2), ops.concatenate(past_values, v, axis=2)
    return [_masked_attention(node, q, k, v, mask, bias), k, v]


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(node: OnnxNode, q: Value, *optional: Value | None) -> list[Value]:
    """The caches grow to the total length, unless they are longer already. Each sequence fills them from the start."""
    k, v, past_keys, past_values, lasts, total, cos, sin, *others = _filled(optional, 8)
    _refuse(node, "smooth_softmax", "qk_output", "sliding_window_cache", inputs=others, first=9)
    heads, groups, count = node.attr("num_heads"), node.attr("kv_num_heads"), q.shape[1]
    if k is None:
        q, k, v = ops.split(ops.split_heads(q, heads + 2 * groups), 1, [heads, groups, groups])
    else:
        q, k, v = ops.split_heads(q, heads), ops.split_heads(k, groups), ops.split_heads(v, groups)
    added, ends = (
        apply(ops.sizes, values=(count,)),
        ops.add(ops.cast(ops.reshape(lasts, shape=(-1,)), dtype="int64"), 1),
    )
    starts = ops.maximum(ops.subtract(ends, added), 0)  # a padded prompt is longer than its sequence
    interleaved = bool(node.attr("rotary_interleaved", 0))
    if node.attr("do_rotary", 0):
        q, k = (rotated(x, cos, sin, _counting_from(starts, count), 2 * cos.shape[1], interleaved) for x in (q, k))
    (length,) = known_sizes(total, "total_sequence_length")

    def extended(cache: Value | None, new: Value) -> Value:
        kept = ops.sequence_mask(cache, starts, axis=2, batch_axis=0) if cache else ops.slice_axis(new, 2, 0, 0)
        room = ops.pad(kept, widths=((0, 0), (0, 0), (0, larger(as_dim(length - kept.shape[2]), 0)), (0, 0)))
        return ops.write_cache(room, new, starts, axis=2, circular=False)

    k, v = extended(past_keys, k), extended(past_values, v)
    window, causal = node.attr("local_window_size", -1), node.attr("causal", 1)
    reach = {"behind": window - 1 if window > 0 else None, "ahead": 0 if causal else None}
    lengths = ops.add(starts, added) if causal else ends
    seen = visible(None, lengths, queries=count, keys=k.shape[2], **reach)
    y = attend(q, k, v, seen, None, node.attr("scale", 0.0) or None, node.attr("softcap", 0.0))[0]
    return [ops.join_heads(y), k, v]


@converts("com.microsoft.RotaryEmbedding")
def _rotary_embedding(node: OnnxNode, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    _refuse(node, "is_packed_batching")
    if node.attr("scale", 1.0) != 1:
        raise Error("a scale other than 1 is not supported")
    size = node.attr("rotary_embedding_dim", 0) or 2 * cos.shape[1]
    count: Any = node.attr("num_heads", 0) or x.shape[-1] // size
    heads = ops.split_heads(x, count) if x.ndim == 3 else x
    if positions.ndim < 2:  # only the first is given
        positions = _counting_from(ops.reshape(positions, shape=(1,)), heads.shape[2])

    def rows(table: Value) -> Value:
        """ONNX Runtime takes them to be as long as it needs, even if the table is wider."""
        if same_size(2 * table.shape[1], size):
            return table
        used = ops.strided_view(
            ops.reshape(table, shape=(-1,)), axis=0, start=0, size=as_dim(table.shape[0] * (size // 2))
        )
        return ops.reshape(used, shape=(table.shape[0], size // 2))

    y = rotated(heads, rows(cos), rows(sin), positions, size, bool(node.attr("interleaved", 0)))
    return ops.join_heads(y) if x.ndim == 3 else y


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(node: OnnxNode, words: Value, segments: Value | None, *rest: Value | None) -> list[Value]:
    word_table, position_table, segment_table, scale, shift, mask, positions = _filled(rest, 7)
    node.ignore("mask_index_type")  # it concerns the inference of shapes
    places = ops.take(position_table, positions or apply(ops.arange, size=words.shape[1]))
    total = plus(plus(widened(ops.take(word_table, words)), places), segments and ops.take(segment_table, segments))
    y = affine(ops.standardize(total, axes=(2,), epsilon=node.attr("epsilon", 1e-12)), scale, shift)
    real = ops.equal(mask, 1) if mask else ops.broadcast_to(constant(False), shape=words.shape)
    return [y, ops.reduce_sum(ops.cast(real, dtype="int32"), axes=1), converted(total, y.dtype)]
