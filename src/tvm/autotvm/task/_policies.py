"""The values that a knob may take under each of AutoTVM's policies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.tuning.space import divisors, splits
from tvm._views import plain
from tvm.autotvm.task._entities import SplitEntity
from tvm.error import InvalidValue


def _required(options: Mapping[str, Any], name: str, policy: str) -> Any:
    if name not in options:
        raise InvalidValue(f"the policy {policy!r} needs the argument `{name}`")
    return options[name]


def _unknown(policy: str, known: str) -> InvalidValue:
    return InvalidValue(f"the policy {policy!r} is not in Tilewright's AutoTVM; use one of {known}")


def split_values(length: int, policy: str, options: Mapping[str, Any]) -> list[Sequence[int]]:
    if policy == "candidate":
        sizes = list(plain(_required(options, "candidate", policy)))
        count = options.get("num_outputs", len(sizes[0]) if sizes else 0)
        if any(len(size) != count or min(size[1:], default=1) < 1 for size in sizes):
            raise InvalidValue(f"each candidate must be {count} extents, and all but the first positive")
        return sizes
    count = _required(options, "num_outputs", policy)
    if length < 1 or count < 1:
        raise InvalidValue(f"can't split {'an axis of unknown length' if length < 0 else length} into {count} loops")
    exact, powers = divisors(length), [1 << bit for bit in range(length.bit_length())]
    by_policy = {"factors": exact, "all": exact, "power2": powers, "verbose": sorted({*exact, *powers})}
    if policy not in by_policy:
        raise _unknown(policy, "factors, power2, verbose, candidate")
    factors = [factor for factor in by_policy[policy] if factor <= options.get("max_factor", length)]
    found = splits(length, count, factors, options.get("no_tail", policy in ("factors", "all")))
    keep = options.get("filter")
    return [size for size in found if keep is None or keep(SplitEntity(list(size)))]


def order_values(axes: Sequence[Any], policy: str, options: Mapping[str, Any]) -> list[Sequence[int]]:
    numbers = range(len(axes))
    if policy == "candidate":
        # `==` on an axis builds an expression, so they are matched by hash.
        positions = {hash(axis): number for number, axis in enumerate(axes)}
        orders = [
            [positions.get(hash(axis), -1) for axis in order] for order in _required(options, "candidate", policy)
        ]
        if any(-1 in order for order in orders):
            raise InvalidValue("a candidate names an axis that is not among those to reorder")
        return list(orders)
    if policy not in ("identity", "all", "interval_all"):
        raise _unknown(policy, "identity, all, interval_all, candidate")
    begin, end = {"identity": (0, 0), "all": (0, len(axes))}.get(policy) or _required(options, "interval", policy)
    return [(*numbers[:begin], *middle, *numbers[end:]) for middle in itertools.permutations(numbers[begin:end])]


def annotation_values(count: int, policy: str, options: Mapping[str, Any]) -> list[Sequence[Any]]:
    tried = {"try_unroll": ["unroll"], "try_vec": ["vec"], "try_unroll_vec": ["unroll", "vec"]}
    if policy in tried:
        return [marks for marks in itertools.product(["none", *tried[policy]], repeat=count) if marks.count("vec") < 2]
    if policy == "locate_cache":
        return list(itertools.combinations(range(count), _required(options, "num_anchor", policy)))
    if policy not in ("bind_gpu", "bind_gpu_virtual"):
        raise _unknown(policy, f"{', '.join(tried)}, bind_gpu, bind_gpu_virtual, locate_cache")
    levels = ["blockIdx.{}", *["vthread"] * (policy == "bind_gpu_virtual"), "threadIdx.{}"]
    if count < len(levels):
        raise InvalidValue(f"the policy {policy!r} needs at least {len(levels)} axes")
    bound = [level.format(letter) for level in levels for letter in "zyx"[-(count // len(levels)) :]]
    return [["fuse"] * (count - len(bound)) + bound]
