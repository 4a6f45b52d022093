"""Random numbers that depend only on a key and their position, so that every device and thread count agrees."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import ravel
from tilewright.ops import movement, pointwise, reductions
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.rules import accumulator
from tilewright.te import Tensor, compute

__all__ = [
    "dropout",
    "random_bits",
    "random_classes",
    "random_exponential",
    "random_normal",
    "random_uniform",
    "with_gumbel_noise",
]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_DIGITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}
"""How many random bits a number in [0, 1) takes, so that none is rounded up to 1."""


def threefry(key: Tensor, counter: Expr) -> tuple[Expr, Expr]:
    """Two random words: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    keys = [key[0], key[1], key[0] ^ key[1] ^ ir.const(0x1BD11BDA, "uint32")]
    a, b = ir.cast(counter, "uint32"), ir.cast(counter >> 32, "uint32")
    for block in range(6):
        a += keys[block % 3]
        b += keys[(block + 1) % 3] + ir.const(block, "uint32")
        for bits in _ROTATIONS[block % 2] if block < 5 else ():
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
    return a, b


def _joined(first: Expr, second: Expr) -> Expr:
    return ir.cast(first, "uint64") << 32 | ir.cast(second, "uint64")


def _fraction(bits: Expr, dtype: DType) -> Expr:
    """The leading bits, as a number in [0, 1) that the type holds exactly."""
    if dtype not in _DIGITS:
        raise Error(f"can't draw random numbers of the type {dtype}")
    digits = min(_DIGITS[dtype], bits.dtype.bits)
    return ir.cast(bits >> (bits.dtype.bits - digits), accumulator(dtype)) * 2.0**-digits


def _uniform(key: Tensor, counter: Expr, dtype: DType) -> Expr:
    first, second = threefry(key, counter)
    return _fraction(_joined(first, second) if dtype.bits > 32 else first, dtype)


@operator(Kind.HEAVY)
def random_bits(key: Tensor, *, shape: Sequence[Dim]) -> Tensor:
    """As uint64."""
    return compute(shape, lambda *i: _joined(*threefry(key, ravel(i, shape))), "random_bits")


@operator(Kind.HEAVY)
def random_uniform(key: Tensor, *, shape: Sequence[Dim], dtype: str, low: float = 0.0, high: float = 1.0) -> Tensor:
    """In [low, high)."""
    kind = as_dtype(dtype)

    def element(*i: Expr) -> Expr:
        fraction = _uniform(key, ravel(i, shape), kind)
        if (low, high) == (0, 1):
            return ir.cast(fraction, kind)
        drawn = ir.cast(fraction * (high - low) + low, kind)
        return ir.select(drawn.equal(ir.const(high, kind)), ir.const(low, kind), drawn)  # if it was rounded up

    return compute(shape, element, "random_uniform")


@operator(Kind.HEAVY)
def random_normal(key: Tensor, *, shape: Sequence[Dim], dtype: str, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    """By Box and Muller's method."""
    if dtype not in _DIGITS:
        raise Error(f"can't draw random numbers of the type {dtype}")

    def element(*i: Expr) -> Expr:
        radius, angle = (_fraction(word, accumulator(as_dtype(dtype))) for word in threefry(key, ravel(i, shape)))
        normal = intrinsics.sqrt(-2 * intrinsics.log(1 - radius)) * intrinsics.cos((2 * angle - 1) * math.pi)
        return ir.cast(normal * scale + mean, dtype)

    return compute(shape, element, "random_normal")


@operator(Kind.HEAVY)
def random_exponential(key: Tensor, *, shape: Sequence[Dim], dtype: str) -> Tensor:
    """Of rate 1, in float32 or float64. It is never zero or infinite, so its logarithm is finite."""

    def element(*i: Expr) -> Expr:
        fraction = _uniform(key, ravel(i, shape), as_dtype(dtype))
        return -intrinsics.log(ir.maximum(fraction, 2.0 ** -(_DIGITS[dtype] + 1)))

    return compute(shape, element, "random_exponential")


def with_gumbel_noise(logits: AnyTensor, key: AnyTensor) -> AnyTensor:
    """The classes in the order of these scores are fair draws without replacement."""
    wide = pointwise.cast(logits, dtype=accumulator(logits.dtype))
    return pointwise.subtract(wide, pointwise.log(random_exponential(key, shape=wide.shape, dtype=wide.dtype)))


def random_classes(logits: AnyTensor, key: AnyTensor, *, count: Dim) -> AnyTensor:
    """For each row, `count` positions along the last axis, drawn with replacement."""
    shape = (*logits.shape[:-1], count, logits.shape[-1])
    rows = movement.broadcast_to(movement.expand_dims(logits, [logits.ndim - 1]), shape=shape)
    return reductions.arg_extreme(with_gumbel_noise(rows, key), axis=-1, largest=True)


def dropout(x: AnyTensor, key: AnyTensor, share: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    """The result, and which elements were kept. `share` is a scalar of the type that `x` is computed in."""
    kept = pointwise.greater_equal(random_uniform(key, shape=x.shape, dtype=share.dtype), share)
    factor = pointwise.where(kept, pointwise.reciprocal(pointwise.subtract(1, share)), 0)
    return pointwise.cast(pointwise.multiply(pointwise.cast(x, dtype=share.dtype), factor), dtype=x.dtype), kept
