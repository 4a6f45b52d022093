import itertools
import random

import numpy as np

from tilewright.ir import Var, as_dim, as_index, maximum, minimum, select
from tilewright.ir.evaluate import evaluate
from tilewright.ir.shapes import ceil_div
from tilewright.ir.upper_bounds import implied_bounds, limited_by, upper_bound

PAST, NEW, TOTAL = (Var(name, is_size=True) for name in ("past", "new", "total"))


def random_size(rng, depth):
    if depth == 0:
        return rng.choice([PAST, NEW, TOTAL, as_index(rng.randint(-3, 9))])
    a, b = (random_size(rng, rng.randrange(depth)) for _ in range(2))
    positive = maximum(b, 1)
    return rng.choice([a + b, a - b, a * b, a // positive, a % positive, minimum(a, b), select(a < b, b, a * 2)])


def test_no_size_exceeds_its_bound():
    rng, bounds = random.Random(0), {PAST: 7, TOTAL: 12}
    points = dict(zip((PAST, TOTAL, NEW), np.array([*itertools.product(range(8), range(13), range(6))]).T, strict=True))
    for _ in range(300):
        size = random_size(rng, 4)
        most = as_index(upper_bound(size, bounds))
        assert most.free_vars <= {NEW}
        assert np.all(evaluate(size, points) <= evaluate(most, points)), f"{size} exceeds {most}"


def test_the_bound_of_a_grid_is_tight():
    assert upper_bound(12 * ceil_div(PAST + NEW, 64), {PAST: 1024}) is as_dim(12 * ceil_div(NEW + 1024, 64))
    assert upper_bound(100 - PAST, {PAST: 60}) == 100


def test_a_divisor_of_unknown_sign_gives_no_bound():
    assert upper_bound(PAST // (NEW - 3), {PAST: 9}) is None


def test_bounds_follow_from_conditions():
    conditions = [TOTAL.equal(PAST + NEW) & (PAST * 2 < 101), PAST + NEW <= 64]
    assert implied_bounds(conditions) == {PAST: 50, NEW: 64, TOTAL: 64}
    assert limited_by([PAST], conditions) == [TOTAL]


def test_a_size_that_may_broadcast_is_bounded_in_both_cases():
    conditions = [TOTAL.equal(100) | TOTAL.equal(PAST + NEW), PAST + NEW <= 64]
    assert implied_bounds(conditions)[TOTAL] == 100
    assert limited_by([PAST], conditions) == [TOTAL]


def test_other_conditions_bound_nothing():
    assert implied_bounds([(PAST <= 5) | (NEW <= 5), PAST * NEW <= 9, PAST <= TOTAL, NEW >= 3]) == {}
