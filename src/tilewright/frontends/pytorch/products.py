"""Converters for matrix products and attention, whether they come whole or as PyTorch has taken them apart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, TRAINING, Result, converted, converts, expanded, reshaped
from tilewright.frontends.pytorch.maths import scaled
from tilewright.frontends.pytorch.shaping import positions
from tilewright.graph import Value
from tilewright.graph.measuring import measure_size
from tilewright.ir import as_dim
from tilewright.ir.shapes import Shape, is_one, same_shape, same_size

CONVERTERS.update(
    {
        "aten.matmul.default": lambda a, b: ops.dot(a, b),
        "aten._int_mm": lambda a, b: ops.matmul(a, b, out_dtype="int32"),
    }
)


@converts("aten.einsum.default")
def _einsum(equation: str, operands: Sequence[Value], *, path: Any = None) -> Value:
    return ops.einsum(equation, *operands)


@converts("aten.linear.default")
def _linear(x: Value, w: Value, bias: Value | None = None) -> Value:
    y = ops.dot(x, ops.swap_last_axes(w) if w.ndim > 1 else w)
    return y if bias is None else ops.add(y, bias)


def _unflattened(x: Value, shape: Shape) -> Value:
    """`x` in that shape, or what it was broadcast from."""
    if x.node and x.node.op is ops.reshape and same_shape(x.node.operands[0].shape, shape):
        x = x.node.operands[0]
    x = reshaped(x, shape)
    if x.node and x.node.op is ops.broadcast_to and same_shape(x.node.operands[0].shape[-2:], shape[-2:]):
        return x.node.operands[0]
    return x


def _product(a: Value, b: Value, shape: Shape) -> Value:
    """PyTorch flattens the batch axes around a product. Putting them back lets it fuse with its neighbours."""
    if b.ndim == 2:
        return expanded(ops.matmul(_unflattened(a, (*shape[:-1], a.shape[-1])), b), shape)
    return expanded(ops.matmul(*(_unflattened(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b))), shape)


def _whole_shape(out: Result) -> Shape:
    viewed, kept = out.viewed_shape, len(out.shape) - 1
    return viewed if len(viewed) > len(out.shape) and same_shape(viewed[-kept:], out.shape[-kept:]) else out.shape


@converts("aten.mm.default", "aten.bmm.default")
def _matrix_product(a: Value, b: Value, *, out: Result) -> Value:
    return reshaped(_product(a, b, _whole_shape(out)), out.shape)


@converts("aten.addmm.default")
def _add_product(bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1, out: Result) -> Value:
    shape = _whole_shape(out) if bias.ndim <= 1 else out.shape
    y = scaled(_product(a, b, shape), alpha)
    return reshaped(y if isinstance(beta, int | float) and beta == 0 else ops.add(y, scaled(bias, beta)), out.shape)


@converts("aten._grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_product(x: Value, weights: Value, ends: Value | None = None, bias: Any = None, _: Any = None) -> Value:
    """A mixture of experts: each run of rows has its own matrix. The runs' lengths are read back."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3) or not isinstance(weights.shape[0], int):
        raise Error("only the rows of one matrix may be grouped, by offsets, for a fixed number of groups")
    bounds = [0, *(measure_size(ops.slice_axis(ends, 0, n, n + 1)) for n in range(weights.shape[0]))]
    parts = []
    for n, (start, end) in enumerate(itertools.pairwise(bounds)):
        rows = ops.strided_view(x, axis=0, start=start, size=as_dim(end - start))
        parts.append(ops.matmul(rows, ops.squeeze(ops.slice_axis(weights, 0, n, n + 1), [0])))
    return ops.pad(ops.concatenate(*parts, axis=0), widths=[(0, as_dim(x.shape[0] - bounds[-1])), (0, 0)])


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
    q, k, v = (ops.split_heads(_linear(*part), heads) for part in parts)
    if mask is not None:
        mask = ops.where(converted(mask, "bool"), converted(-math.inf, q.dtype), converted(0, q.dtype))
        mask = ops.expand_dims(mask, [1, 2]) if mask_kind == 1 else mask
    y = _linear(ops.join_heads(_attention(q, k, v, mask, out=out)), out_weights, out_bias)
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
        return _linear((ops.gelu if uses_gelu else ops.relu)(_linear(x, *dense[:2])), *dense[2:])

    def normalised(x: Value, scale: Value, bias: Value) -> Value:
        return ops.add(ops.multiply(ops.standardize(x, axes=(x.ndim - 1,), epsilon=epsilon), scale), bias)

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = ops.add(x, block(normalised(x, *norm))) if norm_first else normalised(ops.add(x, block(x)), *norm)
    return x
