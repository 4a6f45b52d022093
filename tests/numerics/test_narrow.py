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


def test_a_table_that_float16_cannot_hold(target):
    net = Net()
    table = net.random(1024, 64) * np.float32(1e5)
    y = net.MatMul(net.Gather(table, net.feed(np.arange(5))), net.random(64, 8))
    model, feeds = net.model(y), net.feeds()
    (ours,), (expected,) = tw.compile(model, target, precision="float16").run(feeds), in_float64(model, feeds)
    assert np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 3e-3
