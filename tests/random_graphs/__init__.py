"""Seeded random graphs, in which operators meet in ways that nobody planned. `tools/fuzz-graphs` runs thousands.

The rules in this package share no code with Tilewright: each gives its right values by NumPy.
"""

import contextlib
import math

import numpy as np

from random_graphs import flow, layers, movement, pointwise
from random_graphs.bounded import Unsuitable, require
from random_graphs.case import MODES, Case, faults
from random_graphs.graph import SIZES, TRIALS, Graph

RULES = pointwise.RULES | movement.RULES | layers.RULES | flow.RULES
"""Each with how often it is tried."""
_CHANCES = np.array(list(RULES.values())) / sum(RULES.values())
_SUMMING = (layers.reduce, layers.running_sum, layers.softmax, layers.layer_norm, layers.channel_norm, layers.matmul)
_ROUNDING = (pointwise.by_a_number, pointwise.affine, pointwise.power, layers.attention, layers.wide_convolution)
# WGSL has few functions of float64, and lets a driver flush subnormal numbers to zero.
_LACKING = dict.fromkeys(["vulkan", "metal"], ("float64", "denormal"))


def random_case(seed, *, symbolic=True, branches=True, most_elements=None, without=(), hard=False):
    """`branches` allows the rules in `flow`, and `without` names types to leave out, "nan" or "denormal".

    A `hard` graph has the values of `hard.py`, more sizes of 0 and 1, and at times a long axis.
    """
    is_long = hard and seed % 10 == 7
    g = Graph(seed, most_elements or (250_000 if is_long else 40_000 if seed % 5 == 3 else 3000), without, hard)
    shape = _long_shape(g) if is_long else _first_shape(g, symbolic)
    g.pool.append(g.source(shape, "float32" if hard and g.chance(0.5) else g.pick(*g.types), weight=0.03))
    steps = g.pick(2, 3) if is_long else g.pick(2, 4, 6, 8, 12)
    while steps:
        rule = list(RULES)[g.rng.choice(len(RULES), p=_CHANCES)]
        if hard and g.chance(0.7 if is_long else 0.4):
            rule = g.pick(*_SUMMING) if is_long else g.pick(*_SUMMING, *_ROUNDING)
        with contextlib.suppress(Unsuitable):
            require(branches or rule not in flow.RULES)
            made = rule(g, g.pick(*g.pool[-g.pick(1, 1, 2, 5) :]))
            g.pool += made if isinstance(made, list) else [made]
            steps -= 1
    read = {x for node in Case(g.pool).nodes for x in node.operands + node.captured}
    return Case([y for y in g.pool if (y.node and y not in read) or g.chance(0.1)])


def try_seeds(seeds, target="cpu", modes=tuple(MODES), hard=False):
    """Runs these graphs as one model in each mode. Gives a report on each fault of the first mode that has any."""
    cases = [random_case(seed, without=_LACKING.get(target.split()[0], ()), hard=hard) for seed in seeds]
    threads = (1, 2, 5, 16)[seeds[0] // len(seeds) % 4]
    found = (faults(cases, target=target, threads=threads, **MODES[mode]) for mode in modes)
    return next(filter(None, found), [])


def _long_shape(g):
    length = g.pick(9000, 20_001, 40_000, (30_000, 5, 1000))
    return g.pick([length], [length, 3], [2, length], [1, 4, length], [1, length, 2])


def _first_shape(g, symbolic):
    while True:
        with contextlib.suppress(Unsuitable):
            shape = [g.pick(*SIZES) for _ in range(g.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5))]
            if g.chance(0.4):
                side = g.pick(4, 7, 8, 14, 19)
                shape = [g.pick(1, 1, 2), g.pick(3, 4, 8, 16, 24, 32, 64), side, g.pick(side, side, 6)]
            if shape and g.is_hard and g.chance(0.2):
                shape[g.rng.integers(len(shape))] = g.pick(0, 1, 1)
            if shape and g.chance(0.04):
                shape[g.rng.integers(len(shape))] = 0
            for _ in range(g.pick(0, 0, 0, 0, 1, 2) if symbolic and shape else 0):
                sizes = g.rng.choice([1, 2, 3, 4, 5, 8, 11, 19, *[0] * g.chance(0.3)], TRIALS, replace=False)
                shape[g.pick(0, g.rng.integers(len(shape)))] = tuple(sizes.tolist())
            require(math.prod(map(np.max, shape)) <= g.most_elements // 2)
            return shape
