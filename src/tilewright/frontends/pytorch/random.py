"""Converters for operators that draw random numbers. They follow PyTorch's distributions, not its generator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright import ops
from tilewright.dtype import INT64, DType
from tilewright.errors import Error
from tilewright.frontends.pytorch.call import CONVERTERS, Result, converted, converts, expanded
from tilewright.graph import Value
from tilewright.graph.effects import RandomKey, after, check, checked
from tilewright.ops.rules import accumulator

_Draw = Callable[..., Value]


def _draws(*operators: str) -> Callable[[_Draw], _Draw]:
    """Registers a function of the result's description and the operator's positional arguments."""

    def register(draw: _Draw) -> _Draw:
        def convert(*arguments: Any, generator: Any = None, out: Result) -> Value:
            if generator is not None:
                raise Error("a generator of its own is not supported; leave it out")
            return converted(draw(out, *arguments), out.dtype)

        CONVERTERS.update(dict.fromkeys(operators, convert))
        return draw

    return register


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise Error(message)


def _fractions(out: Result, dtype: DType) -> Value:
    return ops.random_uniform(RandomKey(), shape=out.shape, dtype=accumulator(dtype))


def _exponentials(out: Result) -> Value:
    dtype = accumulator(out.dtype) if out.dtype.is_float else "float32"
    return ops.random_exponential(RandomKey(), shape=out.shape, dtype=dtype)


def _shifted(x: Value, shift: Any, scale: Any) -> Value:
    return ops.add(ops.multiply(x, converted(scale, x.dtype)), converted(shift, x.dtype))


@_draws("aten.rand", "aten.rand_like", "aten.uniform")
def _uniform(out: Result, _: Any, low: float = 0.0, high: float = 1.0) -> Value:
    _require(low <= high, f"it can't draw from {low} up to {high}")
    return ops.random_uniform(RandomKey(), shape=out.shape, dtype=out.dtype, low=float(low), high=float(high))


@_draws("aten.normal")
def _normal(out: Result, mean: Any, deviation: Any = 1.0, _size: Any = None) -> Value:
    draws = ops.random_normal(RandomKey(), shape=out.shape, dtype=accumulator(out.dtype))
    holds = ops.greater_equal(deviation, 0) if isinstance(deviation, Value) else deviation >= 0
    return checked(_shifted(draws, mean, deviation), holds, "normal expects all elements of std >= 0.0")


@_draws("aten.randn", "aten.randn_like", "aten.normal_functional")
def _normal_like(out: Result, _: Any, mean: float = 0.0, deviation: float = 1.0) -> Value:
    return _normal(out, mean, deviation)


@_draws("aten.log_normal")
def _log_normal(out: Result, _: Value, mean: float = 1.0, deviation: float = 2.0) -> Value:
    _require(deviation > 0, f"its std must be positive, not {deviation}")
    return ops.exp(_normal(out, mean, deviation))


@_draws("aten.exponential")
def _exponential(out: Result, _: Value, rate: float = 1.0) -> Value:
    _require(rate > 0, f"its rate must be positive, not {rate}")
    return ops.divide(_exponentials(out), rate)


@_draws("aten.geometric")
def _geometric(out: Result, _: Value, chance: float) -> Value:
    _require(0 < chance < 1, f"its chance must lie between 0 and 1, not be {chance}")
    return ops.ceil(ops.divide(_exponentials(out), -math.log1p(-chance)))


@_draws("aten.cauchy")
def _cauchy(out: Result, _: Value, median: float = 0.0, width: float = 1.0) -> Value:
    _require(width > 0, f"its sigma must be positive, not {width}")
    return _shifted(ops.tan(_shifted(_fractions(out, out.dtype), -math.pi / 2, math.pi)), median, width)


@_draws("aten.bernoulli")
def _bernoulli(out: Result, x: Value, chance: Any = None) -> Value:
    chance = x if chance is None else chance
    chance = converted(chance, accumulator(chance.dtype) if isinstance(chance, Value) else "float32")
    valid = ops.bitwise_and(ops.greater_equal(chance, 0), ops.less_equal(chance, 1))
    return checked(ops.less(_fractions(out, chance.dtype), chance), valid, "bernoulli expects chances in [0, 1]")


@converts("aten.native_dropout")
def _dropout(x: Value, share: float, training: bool | None) -> list[Value]:
    if training is False or share == 0:
        return [x, expanded(converted(True, "bool"), x.shape)]
    return list(ops.dropout(x, RandomKey(), converted(share, accumulator(x.dtype))))


def _integers(out: Result, low: Any, high: Any) -> Value:
    """From `low` up to `high`, which is left out."""
    bits = ops.random_bits(RandomKey(), shape=out.shape)
    if isinstance(low, int) and isinstance(high, int):
        lowest, highest = _exact_range(out)
        _require(lowest <= low < high <= highest + 1, f"{out.dtype} can't hold the integers from {low} up to {high}")
    first = converted(low, INT64)
    last = converted(high - 1, INT64) if isinstance(high, int) else ops.subtract(converted(high, INT64), 1)
    count = ops.cast(ops.add(ops.subtract(last, first), 1), dtype=bits.dtype)
    drawn = ops.add(ops.cast(ops.fmod(bits, count), dtype=INT64), first)
    return checked(drawn, ops.less_equal(first, last), "random integers need a low end that is below the high one")


def _exact_range(out: Result) -> tuple[int, int]:
    """The result's type holds all integers between these two."""
    if not out.dtype.is_float:
        return int(out.dtype.lowest), int(out.dtype.highest)
    largest = round(2 / torch.finfo(out.example.dtype).eps)
    return -largest, largest


@_draws("aten.randint")
def _randint(out: Result, *arguments: Any) -> Value:
    """It takes (high, size) or (low, high, size)."""
    return _integers(out, *(0, *arguments[:-1])[-2:])


@_draws("aten.randint_like", "aten.random")
def _integers_like(out: Result, _: Value, *ends: Any) -> Value:
    low, high = (0, *ends)[-2:] if ends else (0, None)
    return _integers(out, low, _exact_range(out)[1] + 1 if high is None else high)


@_draws("aten.randperm")
def _permutation(out: Result, _count: Any) -> Value:
    return ops.argsort(ops.cast(ops.random_bits(RandomKey(), shape=out.shape), dtype=INT64))


@_draws("aten.multinomial")
def _multinomial(out: Result, weights: Value, count: Any, replacement: bool = False) -> Value:
    weights = converted(weights, accumulator(weights.dtype))
    valid = ops.bitwise_and(ops.greater_equal(weights, 0), ops.isfinite(weights))
    possible = ops.greater(ops.reduce_max(weights, axes=-1), 0)
    checks = check(valid, "probability tensor contains either `inf`, `nan` or element < 0")
    checks += check(possible, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement or (isinstance(count, int) and count == 1):
        return after(ops.random_classes(ops.log(weights), RandomKey(), count=count), checks)
    scores = ops.with_gumbel_noise(ops.log(weights), RandomKey())
    return after(ops.top_k(scores, k=count)[1], checks)
