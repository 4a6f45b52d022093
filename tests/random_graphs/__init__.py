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
# WGSL has few functions of float64, and lets a driver assume that no value is NaN or infinite.
_LACKING = dict.fromkeys(["vulkan", "metal"], ("float64", "nan"))


def random_case(seed, *, symbolic=True, branches=True, most_elements=None, without=()):
    """`branches` allows the rules in `flow`, and `without` names types to leave out, or "nan" for all but numbers."""
    g = Graph(seed, most_elements or (40_000 if seed % 5 == 3 else 3000), without)
    g.pool.append(g.source(_first_shape(g, symbolic), g.pick(*g.types), weight=0.03))
    steps = g.pick(2, 4, 6, 8, 12)
    while steps:
        rule = list(RULES)[g.rng.choice(len(RULES), p=_CHANCES)]
        with contextlib.suppress(Unsuitable):
            require(branches or rule not in flow.RULES)
            made = rule(g, g.pick(*g.pool[-g.pick(1, 1, 2, 5) :]))
            g.pool += made if isinstance(made, list) else [made]
            steps -= 1
    read = {x for node in Case(g.pool).nodes for x in node.operands + node.captured}
    return Case([y for y in g.pool if (y.node and y not in read) or g.chance(0.1)])


def try_seeds(seeds, target="cpu", modes=tuple(MODES)):
    """Runs these graphs as one model in each mode. Gives a report on each fault of the first mode that has any."""
    cases = [random_case(seed, without=_LACKING.get(target.split()[0], ())) for seed in seeds]
    threads = (1, 2, 5, 16)[seeds[0] // len(seeds) % 4]
    found = (faults(cases, target=target, threads=threads, **MODES[mode]) for mode in modes)
    return next(filter(None, found), [])


def _first_shape(g, symbolic):
    while True:
        with contextlib.suppress(Unsuitable):
            shape = [g.pick(*SIZES) for _ in range(g.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5))]
            if g.chance(0.4):
                side = g.pick(4, 7, 8, 14, 19)
                shape = [g.pick(1, 1, 2), g.pick(3, 4, 8, 16, 24, 32, 64), side, g.pick(side, side, 6)]
            if shape and g.chance(0.04):
                shape[g.rng.integers(len(shape))] = 0
            for _ in range(g.pick(0, 0, 0, 0, 1, 2) if symbolic and shape else 0):
                sizes = g.rng.choice([1, 2, 3, 4, 5, 8, 11, 19, *[0] * g.chance(0.3)], TRIALS, replace=False)
                shape[g.pick(0, g.rng.integers(len(shape)))] = tuple(sizes.tolist())
            require(math.prod(map(np.max, shape)) <= g.most_elements // 2)
            return shape
