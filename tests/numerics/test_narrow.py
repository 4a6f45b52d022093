"""Narrow floats round once, at an operator's result."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, in_float64, run


@pytest.mark.parametrize(("dtype", "x"), [("float16", 300.25), ("bfloat16", 302)])
def test_batch_norm_keeps_its_statistics_wide(target, dtype, x):
    net = Net(dtype=dtype)
    y = net.BatchNormalization(net.feed(np.full((1, 1, 2), x, dtype)), [1.0], [0.0], [300.0], [0.5])
    np.testing.assert_array_equal(run(net, y, target=target)[0], np.array((x - 300) / 0.50001**0.5, dtype))


@pytest.mark.parametrize("size", [3e5, 3e-7])
def test_a_product_stays_wide_if_float16_cannot_hold_its_weights(target, size):
    net = Net()
    x = net.Relu(net.MatMul(net.input(4, 16), net.random(16, 16)))
    x = net.Relu(net.MatMul(x, net.random(16, 16) * np.float32(size)))
    model, feeds = net.model(net.MatMul(x, net.random(16, 8))), net.feeds()
    (ours,), (expected,) = tw.compile(model, target, precision="float16").run(feeds), in_float64(model, feeds)
    assert np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 3e-3


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_bias_joins_the_sums_of_a_narrowed_convolution_before_they_round(target, op):
    net = Net()
    w = np.full((8, 8, 1, 1), 64, "float32") + np.eye(8, dtype="float32")[..., None, None] / 16
    y = getattr(net, op)(net.feed(np.ones((1, 8, 4, 4), "float32")), w, np.full(8, -512, "float32"))
    (ours,) = tw.compile(net.model(y), target, precision="float16").run(net.feeds())
    np.testing.assert_array_equal(ours, np.full((1, 8, 4, 4), 1 / 16))


def test_a_table_that_float16_cannot_hold(target):
    net = Net()
    table = net.random(1024, 64) * np.float32(1e5)
    y = net.MatMul(net.Gather(table, net.feed(np.arange(5))), net.random(64, 8))
    model, feeds = net.model(y), net.feeds()
    (ours,), (expected,) = tw.compile(model, target, precision="float16").run(feeds), in_float64(model, feeds)
    assert np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 3e-3
