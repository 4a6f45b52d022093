"""Sorting, scattering, contracting and rearranging, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops, te
from tilewright.te.evaluate import evaluate_tensors


def defined(function, *arrays, **attrs):
    inputs = {te.placeholder(array.shape, array.dtype): array for array in arrays}
    return evaluate_tensors([function(*inputs, **attrs)], inputs)[0]


def numbers(*shape):
    return np.random.default_rng(len(shape)).integers(-9, 9, shape).astype("float32")


@pytest.mark.parametrize("size", [0, 1, 7, 64, 65, 300])
def test_argsort_is_stable_and_puts_nan_last(size):
    x = numbers(2, size)
    np.testing.assert_array_equal(defined(ops.argsort, x, descending=True), np.argsort(-x, kind="stable"))
    x[:, ::5] = np.nan
    np.testing.assert_array_equal(defined(ops.argsort, x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    ordered, values = np.sort(numbers(13)), numbers(4, 6) * 1.5
    actual = defined(ops.searchsorted, ordered, values, right=side == "right")
    np.testing.assert_array_equal(actual, np.searchsorted(ordered, values, side))


@pytest.mark.parametrize("combine, at", [("replace", None), ("add", np.add.at), ("max", np.maximum.at)])
def test_scatters(combine, at):
    at = at or np.ndarray.__setitem__
    x, indices, updates = numbers(3, 5), np.array([[1, -1, 1], [0, 2, 3]]), numbers(2, 3) + 0.5
    expected = x.copy()
    at(expected, (np.arange(2)[:, None], indices), updates)
    actual = defined(ops.scatter_along_axis, x, indices, updates, axis=1, combine=combine)
    np.testing.assert_array_equal(actual, expected)
    rows, updates, expected = np.array([[2], [0], [-1]]), numbers(3, 5)[::-1] + 0.5, x.copy()
    at(expected, rows[:, 0], updates)
    np.testing.assert_array_equal(defined(ops.scatter_nd, x, rows, updates, combine=combine), expected)


def test_a_scatter_out_of_range_is_a_fault():
    with pytest.raises(tw.Error, match="out of range"):
        defined(ops.scatter_nd, numbers(3), np.array([[3]]), numbers(1))


def test_one_hot_counts_negative_indices_from_the_end():
    actual = defined(lambda at: ops.one_hot(at, 1, 0, depth=3), np.array([-1, 1, 3]))
    np.testing.assert_array_equal(actual, [[0, 0, 1], [0, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bij, bkj -> kbi", [(2, 3, 4), (2, 5, 4)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("ii", [(3, 3)]),
        ("i,j", [(2,), (3,)]),
        ("...j,...j", [(2, 1, 3), (4, 3)]),
        ("ij,jk,kl->l", [(2, 3), (3, 4), (4, 5)]),
        ("ij,ij->i", [(2, 3), (2, 1)]),
        (",i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [np.asarray(numbers(*shape) + n) for n, shape in enumerate(shapes)]
    np.testing.assert_array_equal(defined(lambda *x: ops.einsum(equation, *x), *arrays), np.einsum(equation, *arrays))


@pytest.mark.parametrize("equation", ["ij,jk", "i->i", "ij->k", "ij->ii", "i.j"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(tw.Error, match="equation"):
        ops.einsum(equation, te.placeholder((2, 2)))


def test_layouts():
    x = numbers(2, 8, 3, 5)
    blocked = defined(ops.change_layout, x, old="NCHW", new="NCHW4c")
    np.testing.assert_array_equal(blocked, x.reshape(2, 2, 4, 3, 5).transpose(0, 1, 3, 4, 2))
    np.testing.assert_array_equal(defined(ops.change_layout, blocked, old="NCHW4c", new="NHWC"), np.moveaxis(x, 1, 3))


def test_blocks_move_between_space_depth_and_batch():
    x = numbers(2, 3, 4, 6)
    deep = defined(ops.space_to_depth, x, block=2)
    np.testing.assert_array_equal(deep[:, 3:6], x[:, :, ::2, 1::2])
    np.testing.assert_array_equal(defined(ops.depth_to_space, deep, block=2), x)
    np.testing.assert_array_equal(
        defined(ops.depth_to_space, deep, block=2, blocks_first=False)[..., ::2, 1::2], deep[:, 1::4]
    )
    batched = defined(ops.space_to_batch, x, blocks=(2, 2), widths=((1, 0), (0, 0)))
    np.testing.assert_array_equal(batched[4:6], x[:, ::2, ::2])
    np.testing.assert_array_equal(defined(ops.batch_to_space, batched, blocks=(2, 2), crops=((1, 0), (0, 0))), x)
