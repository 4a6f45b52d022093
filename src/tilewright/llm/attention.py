"""Causal attention over caches that grow in place, with rotary positions and sliding windows."""

from __future__ import annotations

import functools

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, DType
from tilewright.graph import Symbol, Value, graph_input, lazy_constant
from tilewright.graph.nodes import name_nodes
from tilewright.llm.checkpoint import Config, Rotary
from tilewright.llm.weights import as_type
from tilewright.ops.transformer import causal_mask, token_positions


class Attention:
    """For all layers. A batch's sequences end together, so the shorter ones begin with `padding` tokens."""

    def __init__(self, config: Config, context: int, dtype: DType, ids: Value, padding: Value, past: Symbol) -> None:
        self._config, self._context, self._dtype, self._past = config, context, dtype, past
        self._batch, self._length = ids.shape
        self._padding = padding
        self.positions = token_positions(padding, past=past, length=self._length)
        self.caches: dict[Value, Value] = {}
        """Each input, and what replaces it."""
        self._angles, self._seen = functools.cache(self._find_angles), functools.cache(self._find_seen)

    def __call__(self, layer: int, queries: Value, keys: Value, values: Value) -> Value:
        """From (batch, length, heads, size) to (batch, length, heads * size)."""
        config, own = self._config, self._config.layers[layer]
        if own.rotary is not None:
            cos, sin = self._angles(own.rotary)
            queries, keys = (ops.rotate_pairs(x, cos, sin, interleaved=own.rotary.interleaved) for x in (queries, keys))
        queries, keys, values = (
            ops.transpose(as_type(x, self._dtype), axes=(0, 2, 1, 3)) for x in (queries, keys, values)
        )
        keys, values = self._append(f"blk.{layer}.keys", keys), self._append(f"blk.{layer}.values", values)
        # The heads that share keys and values get an axis of their own, along which those broadcast.
        groups = (self._batch, config.key_heads, config.heads // config.key_heads, self._length, config.head_size)
        queries = ops.reshape(queries, shape=groups)
        keys, values = ops.swap_last_axes(ops.expand_dims(keys, [2])), ops.expand_dims(values, [2])
        mixed = ops.attention(queries, keys, values, self._seen(own.window), None, scale=own.scale, skips_hidden=True)
        joined = (self._batch, self._length, config.heads * config.head_size)
        result = as_type(ops.reshape(ops.transpose(mixed, axes=(0, 3, 1, 2, 4)), shape=joined), FLOAT32)
        name_nodes([result], [f"blk.{layer}.attention"])
        return result

    def _append(self, name: str, new: Value) -> Value:
        cache = graph_input(name, self._dtype, (*new.shape[:2], self._past, new.shape[3]))
        self.caches[cache] = ops.concatenate(cache, new, axis=2)
        return self.caches[cache]

    def _find_angles(self, rotary: Rotary) -> list[Value]:
        """Cosines and sines. They come from a table, since a GPU's own are coarse for large angles."""
        shape = (self._context, 2, len(rotary.frequencies))
        table = lazy_constant(FLOAT32, shape, functools.partial(_rotary_table, rotary, self._context))
        return ops.split(ops.take(table, self.positions), 2, [1, 1])

    def _find_seen(self, window: int | None) -> Value:
        window = window if window is not None and window < self._context else None
        seen = causal_mask(self._padding, past=self._past, length=self._length, window=window)
        return ops.expand_dims(seen, [1, 2])


def _rotary_table(rotary: Rotary, context: int) -> np.ndarray:
    angles = np.outer(np.arange(context, dtype="float32"), np.array(rotary.frequencies, "float32"))
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.float32(rotary.magnitude)
