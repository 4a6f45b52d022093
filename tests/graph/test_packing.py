"""Constants are computed into their places."""

import gc

import numpy as np
import pytest

from tilewright import ops
from tilewright.collector import seldom_collecting
from tilewright.errors import Error
from tilewright.graph import constant, lazy_constant
from tilewright.graph.constants import constant_array, fill_constants


def test_constants_of_every_size_reach_their_places():
    random = np.random.default_rng(0)
    arrays = [random.standard_normal((rows, 256), np.float32) for rows in (0, 1, 1024, *[128] * 16)]
    shared = ops.negative(constant(np.float32(2)))
    values = [ops.multiply(ops.transpose(constant(array), axes=(1, 0)), shared) for array in arrays]
    places = {value: np.full(value.shape, np.nan, np.float32) for value in values}
    assert sum(fill_constants(places)) == sum(array.nbytes for array in arrays)
    for array, place in zip(arrays, places.values(), strict=True):
        np.testing.assert_array_equal(place, array.T * -2)


def test_an_error_in_a_thread_reaches_the_caller():
    def load():
        raise Error("the file is cut short")

    places = {lazy_constant("uint8", [1 << 17], load): np.empty(1 << 17, np.uint8) for _ in range(16)}
    with pytest.raises(Error, match="cut short"):
        list(fill_constants(places))


@pytest.mark.parametrize(
    ("left", "right"),
    [((700, 300), (300, 3)), ((3, 300), (300, 700)), ((70, 5, 300), (70, 300, 4)), ((1, 70001), (70001, 1))],
)
def test_products_of_constants_are_summed_in_float64(left, right):
    random = np.random.default_rng(0)
    a, b = random.standard_normal(left, np.float32), random.standard_normal(right, np.float32)
    wanted = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(np.array(constant_array(ops.matmul(constant(a), constant(b)))), wanted, 1)


def test_the_collector_is_left_as_it_was_by_compilations_that_overlap():
    before, first, second = gc.get_threshold(), seldom_collecting(), seldom_collecting()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold()[0] > before[0]
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before
