"""Random numbers. Each operator takes a key, and gives the next key and then its numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.graph import Value
from tvm.error import InvalidValue
from tvm.relay._operator import define, lists, operator
from tvm.relay.expr import Constant, const
from tvm.relay.op import _dynamic
from tvm.topi import random


def threefry_key(seed: int) -> Constant:
    if not 0 <= seed < 1 << 256:
        raise InvalidValue(f"a seed must be a whole number from 0 up to 2**256, not {seed}")
    words = [(int(seed) >> (64 * n)) % (1 << 64) for n in range(4)]
    return const(np.array([*words, 0, 0, 0, 0, random.TOP_BIT, 0], "uint64"))


def _whole(key: Value) -> Value:
    return _dynamic.assume(key, 0, random.KEY_WORDS) if key.ndim else key


def _bits(key: Value, out_shape: Any) -> Any:
    return random.threefry_generate(_whole(key), out_shape)


def _uniform(key: Value, low: Value, high: Value, out_shape: Any, out_dtype: str) -> Any:
    return random.uniform(_whole(key), low, high, out_shape, out_dtype)


def _normal(key: Value, mean: Value, scale: Value, out_shape: Any, out_dtype: str) -> Any:
    return random.normal(_whole(key), mean, scale, out_shape, out_dtype)


_draw_bits = define("random.threefry_generate", _bits, in_full=lists("out_shape"))
_draw_uniform = define("random.uniform", _uniform, in_full=lists("out_shape"))
_draw_normal = define("random.normal", _normal, in_full=lists("out_shape"))


def _typed(dtype: str, *numbers: Any) -> list[Any]:
    return [const(x, dtype) if isinstance(x, int | float | np.generic) else x for x in numbers]


def threefry_generate(key: Any, shape: Any) -> Any:
    return _draw_bits(key, shape)


def uniform(key: Any, shape: Any, dtype: str = "float32", low: Any = 0.0, high: Any = 1.0) -> Any:
    return _draw_uniform(key, *_typed(dtype, low, high), shape, dtype)


def normal(key: Any, shape: Any, dtype: str = "float32", mean: Any = 0.0, scale: Any = 1.0) -> Any:
    return _draw_normal(key, *_typed(dtype, mean, scale), shape, dtype)


@operator("random")
def threefry_split(key: Value) -> Any:
    return random.threefry_split(_whole(key))


@operator("random")
def multinomial(key: Value, probs: Value, num_samples: int) -> Any:
    return random.multinomial(_whole(key), probs, num_samples)
