"""A rewrite holds for every value."""

import numpy as np

import tilewright as tw
from nets import Net, in_onnxruntime, run

HARD = np.float32([-np.inf, -4, -0.0, 0.0, 4, np.inf, np.nan])


def assert_same(actual, expected):
    """The signs of zeros too."""
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def assert_as_in_onnxruntime(net, outputs, target):
    expected = in_onnxruntime(net.model(*outputs), net.feeds())
    for pair in zip(run(net, *outputs, target=target), expected, strict=True):
        assert_same(*pair)


def test_adding_zero(target):
    net = Net()
    x = net.feed(HARD)
    sums = [net.Add(x, 0.0), net.Add(x, np.float32([0.0, -0.0] * 3 + [0.0])), net.Sub(x, 0.0), net.Mul(x, 1.0)]
    assert_as_in_onnxruntime(net, [*sums, net.Reciprocal(net.Add(net.feed([-0.0]), 0.0))], target)


def test_the_power_of_a_half(target):
    net = Net()
    assert_as_in_onnxruntime(net, [net.Pow(net.feed(HARD), 0.5)], target)


def test_quantising_a_product_of_integers_divides(target):
    net = Net()
    x = net.DequantizeLinear(net.feed(np.arange(256, dtype="uint8").reshape(-1, 1)), 0.19)
    y = net.MatMul(x, net.DequantizeLinear(np.ones((1, 16), "int8"), 1.0))
    outputs = [net.QuantizeLinear(y, 0.38, np.uint8(0))]
    assert run(net, *outputs, target=target)[0][11, 0] == 6
    assert_as_in_onnxruntime(net, outputs, target)


def test_a_round_trip_through_integers(target):
    net = Net()
    x = net.feed(np.float32([*HARD, -0.01, 1e30]))
    y = net.DequantizeLinear(net.QuantizeLinear(x, 0.25, np.int8(3)), 0.25, np.int8(3))
    assert_as_in_onnxruntime(net, [net.Mul(y, 2.0)], target)


def test_shifts_and_factors_after_a_product(target):
    net, identity = Net(), np.eye(4, dtype="float32")
    rounded = net.Add(net.Add(net.MatMul(net.feed([[0.3, 0.7, 2.5, -1.2]]), identity), 12582912.0), -12582912.0)
    large = net.Mul(net.MatMul(net.feed([[2.0**-100] * 4]), identity * np.float32(2.0**60)), 2.0**100)
    small = net.Mul(net.MatMul(net.feed([[2.0**100] * 4]), identity * np.float32(2.0**-60)), 2.0**-100)
    scaled = net.Mul(net.Add(net.MatMul(net.feed([[0.2, 0.7, 2.2, -1.2]]), identity), 0.2), 2.0)
    rounded_late = net.Sub(net.Add(scaled, 12582912.0), 12582912.0)
    assert_as_in_onnxruntime(net, [rounded, rounded_late, large, small], target)


def test_an_empty_part_still_lengthens_a_concatenation():
    net = Net()
    y = net.Concat(net.input(7, "n"), np.zeros((1, 0), "float32"), axis=0)
    assert tw.compile(net.model(y))(np.zeros((7, 0), "float32")).shape == (8, 0)
