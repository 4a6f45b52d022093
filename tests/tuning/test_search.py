import itertools
import math
import os
import statistics

import pytest

from tilewright.tuning.guided import GuidedSearch
from tilewright.tuning.search import GeneticSearch, NeighbourSearch, RandomSearch, Search
from tilewright.tuning.space import OPTION, SPLIT, Knob, Space, divisors, splits


def tiling(length, count):
    return Knob(f"tile{length}", SPLIT, list(splits(length, count, divisors(length), exact=True)), length)


def guided(space, seed):
    if not os.environ.get("CI"):
        pytest.importorskip("lightgbm")
    return GuidedSearch(space, seed, warm_up=16)


def genetic(space, seed):
    return GeneticSearch(space, seed, population=16)


def seconds(space, index):
    """A made-up machine, which likes tiles of 64 and 8 innermost, and fails on large ones."""
    sizes = [setting.value for setting in space.settings(index)]
    tile = math.prod(size[-1] for size in sizes)
    return math.inf if tile > 512 else 1 + abs(math.log2(tile / 64)) + sum(abs(math.log2(s[1] / 8)) for s in sizes)


def explore(search, trials, cost):
    order = []
    while len(order) < trials and (batch := search.propose(16)):
        for index in batch:
            search.learn(index, cost(index))
        order += batch
    return order


@pytest.mark.parametrize("exact", [True, False])
def test_splits_are_all_that_fit(exact):
    factors = [1, 2, 3, 4, 6, 8, 12]
    pairs = [(a, b) for b, a in itertools.product(factors, factors) if a * b <= 12 and not (exact and 12 % (a * b))]
    assert list(splits(12, 3, factors, exact)) == [(-1, *pair) for pair in pairs]


@pytest.mark.parametrize("make", [Search, RandomSearch, genetic, guided])
def test_a_search_tries_each_candidate_once_and_none_from_an_earlier_run(make):
    space = Space([tiling(12, 3), Knob("mode", OPTION, ["a", None, (1, 2)])])
    search = make(space, 0)
    search.learn(5, 1.0)
    order = explore(search, 1000, lambda index: math.inf if index % 3 else index + 1.0)
    assert sorted([5, *order]) == list(range(54)) and search.is_exhausted
    assert [space.find(space.settings(index)) for index in order] == order


def test_a_space_may_be_too_large_to_list():
    space = Space([Knob(str(n), OPTION, range(1000)) for n in range(9)])
    assert max(RandomSearch(space, 0).propose(8)) > 2**64


@pytest.mark.parametrize("make", [genetic, guided])
def test_learning_beats_chance(make):
    space = Space([tiling(length, 3) for length in (256, 384, 512)])

    def best(search):
        explore(search, 96, lambda index: seconds(space, index))
        return min(search.seconds.values())

    learnt, lucky = ([best(each(space, seed)) for seed in range(3)] for each in (make, RandomSearch))
    assert statistics.median(learnt) < statistics.median(lucky)


def test_the_search_of_neighbours_starts_first_skips_twins_and_ends():
    space = Space([Knob("a", OPTION, range(6)), Knob("b", OPTION, range(5)), Knob("idle", OPTION, range(3))])
    search, tried = NeighbourSearch(space, lambda index: tuple(space.digits(index)[:2])), []
    while batch := search.propose(4):
        for index in batch:
            a, b, _ = space.digits(index)
            tried.append((a, b))
            search.learn(index, 1 + abs(a - 4) + abs(b - 2))
    assert tried[0] == (0, 0) and tried.index((4, 2)) < 16
    assert len(tried) == len(set(tried)) == 30 and search.is_exhausted
