"""Random numbers from a key, which are those of TVM bit for bit.

A key is ten uint64 words: four that key the hash, two for the path of splits that led to it, two that count the
numbers drawn, and two in which one bit marks the next place in the path.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import ir, ops
from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.graph import Value
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import format_shape, product, same_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import one_of
from tilewright.te import Tensor, compute
from tvm._views import sizes
from tvm.topi._adapt import as_type
from tvm.topi._values import composite, scalar

KEY_WORDS = 10
TOP_BIT = 1 << 63
_PARITY = 0x1BD11BDAA9FC1A22
_ROTATIONS = ((14, 16), (52, 57), (23, 40), (5, 37), (25, 33), (46, 12), (58, 22), (32, 32))
_ROUNDS = 20


def _word(value: int | Expr) -> Expr:
    return ir.const(value, "uint64") if isinstance(value, int) else ir.cast(value, "uint64")


def _hash(key: Sequence[Expr], counter: Sequence[Expr]) -> list[Expr]:
    """After Threefry-4x64 (Salmon and others, 2011). TVM's values show two changes: a round adds the rotated word twice
    before it mixes, and no key is added at the end."""
    schedule, x = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ _word(_PARITY)], list(counter)
    for turn in range(_ROUNDS):
        if turn % 4 == 0:
            x = [word + schedule[(turn // 4 + n) % 5] for n, word in enumerate(x)]
            x[3] += _word(turn // 4)
        for n, bits in zip((0, 2), _ROTATIONS[turn % 8], strict=True):
            x[n] += x[n + 1]
            x[n + 1] = (x[n + 1] << bits | x[n + 1] >> (64 - bits)) ^ (x[n] + x[n + 1])
        x[1], x[3] = x[3], x[1]
    return x


def _words(key: Tensor) -> list[Expr]:
    if key.dtype != "uint64" or not same_shape(key.shape, (KEY_WORDS,)):
        raise Error(f"a key is {KEY_WORDS} uint64 words from threefry_key, not {key.dtype}{format_shape(key.shape)}")
    return [key[n] for n in range(KEY_WORDS)]


def _nth(words: Sequence[Expr], position: Expr) -> Expr:
    found = words[0]
    for n, word in enumerate(words[1:], 1):
        found = ir.select(position.equal(n), word, found)
    return found


def _stepped(words: Sequence[Expr], *, right: bool) -> list[Expr]:
    """The key one step along the path. When the path is full, all is hashed into a key with a new one."""
    is_full, zero = words[8].equal(0), _word(0)
    fresh = [*_hash(words[:4], words[4:8]), zero, zero, zero, zero, _word(TOP_BIT), zero]
    w = [ir.select(is_full, new, old) for new, old in zip(fresh, words, strict=True)]
    mark = [w[8] >> 1, ir.select(w[8].equal(1), _word(TOP_BIT), w[9])]
    return [*w[:4], w[4] | w[8] if right else w[4], *w[5:8], *mark]


@operator(Kind.HEAVY)
def split_key(key: Tensor, *, right: bool) -> Tensor:
    return compute(key.shape, lambda n: _nth(_stepped(_words(key), right=right), n), "split_key")


@operator(Kind.HEAVY)
def with_room(key: Tensor, *, count: Dim) -> Tensor:
    """A key whose counter would overflow in `count` more numbers takes a step, and counts from zero."""

    def element(n: Expr) -> Expr:
        words = _words(key)
        moved = _stepped(words, right=False)
        moved[6] = moved[7] = _word(0)
        return ir.select(words[7] < ~_word(ir.as_index(count)), key[n], _nth(moved, n))

    return compute(key.shape, element, "with_room")


@operator(Kind.HEAVY)
def advanced(key: Tensor, *, count: Dim) -> Tensor:
    def element(n: Expr) -> Expr:
        words = _words(key)
        return _nth([*words[:6], _word(0), words[7] + _word(ir.as_index(count)), *words[8:]], n)

    return compute(key.shape, element, "advanced")


@operator(Kind.HEAVY)
def drawn_words(key: Tensor, *, count: Dim) -> Tensor:
    """The blocks of four words that hold `count`. A partial block counts anew, from after the whole ones."""
    whole = count // 4

    def element(block: Expr, n: Expr) -> Expr:
        words, is_whole = _words(key), block < whole
        counter = [*words[4:7], words[7] + _word(ir.select(is_whole, 0, ir.as_index(4 * whole)))]
        offset = _word(ir.select(is_whole, block, 0))
        return _nth(_hash(words[:4], [word + offset for word in counter]), n)

    return compute(((count + 3) // 4, 4), element, "drawn_words")


def _generate(key: Value, shape: tuple[Dim, ...]) -> list[Value]:
    count = product(shape)
    used = (count + 3) // 4 * 4
    key = with_room(key, count=used)
    words = ops.strided_view(ops.reshape(drawn_words(key, count=count), shape=(-1,)), axis=0, start=0, size=count)
    return [advanced(key, count=used), ops.reshape(words, shape=shape)]


def _fractions(key: Value, shape: tuple[Dim, ...], dtype: str) -> list[Value]:
    """In [0, 1). A float32 takes the leading bits of a word's lower half."""
    one_of(dtype, ("float32", "float64"), "type of random numbers")
    after, words = _generate(key, shape)
    bits, digits = as_dtype(dtype).bits, 23 if dtype == "float32" else 52
    leading = ops.right_shift(as_type(words, f"uint{bits}"), bits - digits)
    return [after, ops.multiply(as_type(leading, dtype), 2.0**-digits)]


@composite("threefry_generate")
def threefry_generate(gen: Any, out_shape: Any) -> Any:
    """The next key, and uint64 numbers."""
    return _generate(gen, sizes(out_shape))


@composite("threefry_split")
def threefry_split(gen: Any) -> Any:
    return [split_key(gen, right=False), split_key(gen, right=True)]


@composite("uniform")
def uniform(gen: Any, low: Any, high: Any, out_shape: Any, out_dtype: str) -> Any:
    after, fractions = _fractions(gen, sizes(out_shape), out_dtype)
    low, high = scalar(low, out_dtype), scalar(high, out_dtype)
    return [after, ops.add(ops.multiply(fractions, ops.subtract(high, low)), low)]


@composite("normal")
def normal(gen: Any, mean: Any, scale: Any, out_shape: Any, out_dtype: str) -> Any:
    """By Box and Muller's method."""
    after, fractions = _fractions(gen, (2, *sizes(out_shape)), out_dtype)
    first, second = (ops.squeeze(half, [0]) for half in ops.split(fractions, 0, [1, 1]))
    radius = ops.sqrt(ops.multiply(ops.log(ops.subtract(1, first)), -2))
    standard = ops.multiply(radius, ops.sin(ops.multiply(second, 2 * math.pi)))
    return [after, ops.add(ops.multiply(standard, scalar(scale, out_dtype)), scalar(mean, out_dtype))]


@composite("multinomial")
def multinomial(gen: Any, probs: Any, num_samples: int) -> Any:
    """Positions along the last axis. A negative weight counts as zero."""
    weights = ops.maximum(probs, 0)
    after, fractions = _fractions(gen, (*probs.shape[:-1], num_samples), "float32")
    totals = ops.cumsum(ops.divide(weights, ops.reduce_sum(weights, axes=-1, keepdims=True)), axis=probs.ndim - 1)
    places = ops.searchsorted(totals, as_type(fractions, probs.dtype), right=True)
    last_possible = ops.arg_extreme(totals, axis=-1, largest=True, keepdims=True)  # if the total rounds below 1
    return [after, as_type(ops.minimum(places, last_possible), "int32")]
