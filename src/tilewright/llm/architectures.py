"""The architectures. Each gives the last layer's normalised output for ids of shape (batch, length)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.graph import Value
from tilewright.llm.attention import Attention
from tilewright.llm.checkpoint import Config
from tilewright.llm.weights import Weights

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": ops.gelu,
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": lambda x: ops.multiply(x, ops.sigmoid(x)),
}


def llama(ids: Value, c: Config, w: Weights, attend: Attention, *, normalises_heads: bool = False) -> Value:
    x = w.embedding("token_embd", ids, c.vocabulary_size)
    for n in range(len(c.layers)):
        q, k, v = _heads(w.rms_norm(x, f"blk.{n}.attn_norm"), c, w, n)
        if normalises_heads:
            q, k = w.rms_norm(q, f"blk.{n}.attn_q_norm"), w.rms_norm(k, f"blk.{n}.attn_k_norm")
        x = ops.add(x, w.linear(attend(n, q, k, v), f"blk.{n}.attn_output", c.width))
        x = ops.add(x, _gated_mlp(w.rms_norm(x, f"blk.{n}.ffn_norm"), c, w, n))
    return w.rms_norm(x, "output_norm")


def gemma3(ids: Value, c: Config, w: Weights, attend: Attention) -> Value:
    x = ops.multiply(w.embedding("token_embd", ids, c.vocabulary_size), math.sqrt(c.width))
    for n in range(len(c.layers)):
        q, k, v = _heads(w.rms_norm(x, f"blk.{n}.attn_norm"), c, w, n)
        q, k = w.rms_norm(q, f"blk.{n}.attn_q_norm"), w.rms_norm(k, f"blk.{n}.attn_k_norm")
        attended = w.linear(attend(n, q, k, v), f"blk.{n}.attn_output", c.width)
        x = ops.add(x, w.rms_norm(attended, f"blk.{n}.post_attention_norm"))
        mixed = _gated_mlp(w.rms_norm(x, f"blk.{n}.ffn_norm"), c, w, n)
        x = ops.add(x, w.rms_norm(mixed, f"blk.{n}.post_ffw_norm"))
    return w.rms_norm(x, "output_norm")


def gpt2(ids: Value, c: Config, w: Weights, attend: Attention) -> Value:
    x = w.embedding("token_embd", ids, c.vocabulary_size)
    x = ops.add(x, w.embedding("position_embd", attend.positions, c.context))
    for n in range(len(c.layers)):
        q, k, v = _heads(w.layer_norm(x, f"blk.{n}.attn_norm"), c, w, n)
        x = ops.add(x, w.linear(attend(n, q, k, v), f"blk.{n}.attn_output", c.width))
        hidden = w.linear(w.layer_norm(x, f"blk.{n}.ffn_norm"), f"blk.{n}.ffn_up", c.mlp_width)
        x = ops.add(x, w.linear(_ACTIVATIONS[c.activation](hidden), f"blk.{n}.ffn_down", c.width))
    return w.layer_norm(x, "output_norm")


ARCHITECTURES: dict[str, Callable[[Value, Config, Weights, Attention], Value]] = {
    "gemma3": gemma3,
    "gpt2": gpt2,
    "llama": llama,
    "mistral": llama,  # with a sliding window
    "phi3": llama,  # with merged weights
    "qwen2": llama,  # with biases
    "qwen3": functools.partial(llama, normalises_heads=True),
}


def logits(x: Value, c: Config, w: Weights) -> Value:
    scores = w.linear(x, "output" if w.has("output") else "token_embd", c.vocabulary_size)
    return scores if c.logit_cap is None else ops.multiply(ops.tanh(ops.divide(scores, c.logit_cap)), c.logit_cap)


def _heads(x: Value, c: Config, w: Weights, n: int) -> list[Value]:
    """Queries, keys and values, of shape (batch, length, heads, size)."""
    counts = (c.heads, c.key_heads, c.key_heads)
    sizes = [count * c.head_size for count in counts]
    if w.has(f"blk.{n}.attn_qkv"):
        parts: Sequence[Value] = ops.split(w.linear(x, f"blk.{n}.attn_qkv", sum(sizes)), -1, sizes)
    else:
        parts = w.linears(x, {f"blk.{n}.attn_{part}": size for part, size in zip("qkv", sizes, strict=True)})
    return [ops.reshape(y, shape=(*x.shape[:2], count, c.head_size)) for y, count in zip(parts, counts, strict=True)]


def _gated_mlp(x: Value, c: Config, w: Weights, n: int) -> Value:
    if c.architecture == "phi3":
        gate, up = ops.split(w.linear(x, f"blk.{n}.ffn_up", 2 * c.mlp_width), -1, [c.mlp_width] * 2)
    else:
        gate, up = w.linears(x, {f"blk.{n}.ffn_gate": c.mlp_width, f"blk.{n}.ffn_up": c.mlp_width})
    return w.linear(ops.multiply(_ACTIVATIONS[c.activation](gate), up), f"blk.{n}.ffn_down", c.width)
