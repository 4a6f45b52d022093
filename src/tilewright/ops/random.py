"""Random numbers that depend only on a seed and their position, so that every device and thread count agrees."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ir.shapes import ravel
from tilewright.ops.definition import Kind, operator
from tilewright.ops.rules import accumulator
from tilewright.te import Tensor, compute

__all__ = ["random_normal", "random_uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_WORD = 2**32
_DIGITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 32}
"""How many random bits a number in [0, 1) takes, so that none is rounded up to 1."""


def threefry(seed: int, counter: Expr) -> tuple[Expr, Expr]:
    """Two random words: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    keys = [seed % _WORD, seed // _WORD % _WORD]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = ir.cast(counter, "uint32"), ir.cast(counter >> 32, "uint32")
    for block in range(6):
        a += ir.const(keys[block % 3], "uint32")
        b += ir.const((keys[(block + 1) % 3] + block) % _WORD, "uint32")
        for bits in _ROTATIONS[block % 2] if block < 5 else ():
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
    return a, b


def _fraction(word: Expr, dtype: DType) -> Expr:
    if dtype not in _DIGITS:
        raise Error(f"can't draw random numbers of the type {dtype}")
    return ir.cast(word >> (32 - _DIGITS[dtype]), accumulator(dtype)) * 2.0 ** -_DIGITS[dtype]


@operator(Kind.HEAVY)
def random_uniform(*, shape: Sequence[Dim], seed: int, dtype: str, low: float = 0.0, high: float = 1.0) -> Tensor:
    def element(*i: Expr) -> Expr:
        word, _ = threefry(seed, ravel(i, shape))
        return ir.cast(_fraction(word, as_dtype(dtype)) * (high - low) + low, dtype)

    return compute(shape, element, "random_uniform")


@operator(Kind.HEAVY)
def random_normal(*, shape: Sequence[Dim], seed: int, dtype: str, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    """By Box and Muller's method."""

    def element(*i: Expr) -> Expr:
        radius, angle = (_fraction(word, accumulator(as_dtype(dtype))) for word in threefry(seed, ravel(i, shape)))
        normal = intrinsics.sqrt(-2 * intrinsics.log(1 - radius)) * intrinsics.cos((2 * angle - 1) * math.pi)
        return ir.cast(normal * scale + mean, dtype)

    return compute(shape, element, "random_normal")
