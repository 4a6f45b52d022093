"""A value has one value, however often fusion computes it."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, run
from tilewright import te

LOWEST = np.finfo("float32").min


@pytest.mark.parametrize("length", [2, 100])
def test_softmax_subtracts_a_maximum_that_one_of_its_elements_has(target, length):
    net = Net()
    peaked, flat = np.zeros((2, length), "float32"), np.full((2, length), LOWEST)
    peaked[:, 0] = 1e10
    outputs = [net.Softmax(net.Mul(net.feed(x), 0.3)) for x in (peaked, flat)]
    one_hot, uniform = run(net, *outputs, target=target)
    np.testing.assert_array_equal(one_hot, peaked > 0)
    np.testing.assert_allclose(uniform, 1 / length, rtol=1e-6)


def test_products_are_rounded_before_they_are_added(target):
    net = Net()
    x, y = net.random(3, 70), net.random(3, 70)
    product = net.Mul(net.feed(x), net.feed(y))
    opposite = np.stack([x[0], -x[0]], axis=1)
    scattered = net.ScatterElements(net.feed(-x * y), np.tile(np.arange(70), (3, 1)), product, axis=1, reduction="add")
    outputs = [
        net.Sub(net.Mul(net.feed(x), net.feed(y)), net.feed(x * y)),
        net.ReduceMin(net.Abs(net.Sub(product, net.ReduceMax(product, [1]))), [1]),
        net.ReduceSum(net.Mul(net.feed(opposite), 0.3), [1]),
        net.Slice(net.CumSum(net.Mul(net.feed(opposite), 0.3), 1), [1], [2], [1]),
        scattered,
    ]
    for result in run(net, *outputs, target=target):
        assert not result.any()


def test_a_schedules_running_sum_is_still_fused():
    a, b, k = te.placeholder((8, 8)), te.placeholder((8, 8)), te.reduce_axis(8)
    c = te.compute((8, 8), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    left = np.zeros((8, 8), "float32")
    left[:, :2] = -(1 + 2.0**-12), 1 + 2.0**-12
    result = np.empty((8, 8), "float32")
    tw.build(te.create_schedule(c), [a, b, c])(left, np.full((8, 8), 1 + 2.0**-12, "float32"), result)
    np.testing.assert_array_equal(result, 2.0**-24)


def test_tanh_and_erf_stay_within_one():
    net = Net()
    x = net.feed(np.linspace(3, 9, 1_000_000, dtype="float32"))
    for result in run(net, net.Tanh(x), net.Erf(x)):
        assert result.max() == 1
