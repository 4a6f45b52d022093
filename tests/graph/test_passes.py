"""The rewrites do what they claim, and keep every value."""

import math

import numpy as np
import pytest

from nets import Net, assert_close, check, in_float64
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.passes import optimise


def optimised(net, *outputs):
    """The operators that are left, once their values have been checked."""
    model, feeds = net.model(*outputs), net.feeds()
    graph = optimise(import_onnx(model))
    assert_close(evaluate_graph(graph, list(feeds.values())), in_float64(model, feeds))
    return [node.op.name for node in graph.nodes]


def batch_norm(net, x, channels):
    return net.BatchNormalization(x, *net.random(3, channels), 0.5 + abs(net.random(channels)))


def conv(net, x=None):
    return net.Conv(x or net.input(1, 2, 4, 4), net.random(3, 2, 2, 2), net.random(3))


def test_batch_norm_folds_into_the_weights():
    net = Net()
    assert optimised(net, batch_norm(net, conv(net), 3)) == ["conv", "add"]
    net = Net()
    assert optimised(net, batch_norm(net, net.Gemm(net.input(2, 4), net.random(4, 3)), 3)) == ["matmul", "add"]


def test_a_scale_stays_if_the_unscaled_result_is_needed():
    net = Net()
    y = conv(net)
    assert optimised(net, y, batch_norm(net, y, 3)).count("conv") == 1


@pytest.mark.parametrize("factor", [[1.0, 2.0, 3.0], math.inf], ids=["by column", "infinite"])
def test_a_scale_that_is_not_a_number_for_each_channel_stays(factor):
    net = Net()
    assert "multiply" in optimised(net, net.Mul(conv(net), factor))


def test_a_negative_scale_does_not_cross_a_relu():
    net = Net()
    assert optimised(net, net.Mul(net.Relu(conv(net)), -2.0))[-2:] == ["relu", "multiply"]


@pytest.mark.parametrize(("fill", "left"), [(0.0, ["conv", "add"]), (1.0, ["pad", "conv", "add"])])
def test_a_convolution_takes_over_padding_with_zeros(fill, left):
    net = Net()
    assert optimised(net, conv(net, net.Pad(net.input(1, 2, 4, 4), [1, 0, 2, 1], fill, [2, 3]))) == left


def test_steps_that_do_nothing_go():
    net = Net()
    x = net.Transpose(net.Transpose(net.input(2, 3, 4), perm=[1, 2, 0]), perm=[2, 0, 1])
    x = net.Reshape(net.Reshape(net.Mul(x, 1.0), [-1]), [2, 3, 4])
    assert optimised(net, net.Neg(net.Concat(x, net.random(2, 0, 4), axis=1))) == ["negative"]


def test_adding_zeros_may_still_broadcast():
    net = Net()
    assert optimised(net, net.Add(net.input(3), np.zeros((2, 1), "float32"))) == ["add"]


def test_shape_arithmetic_leaves_no_nodes():
    net = Net(n=3)
    x = net.input("n", 2, 4)
    rows = net.Unsqueeze(net.Mul(net.Gather(net.Shape(x), 0), 2), [0])
    assert optimised(net, net.Reshape(x, net.Concat(rows, [-1], axis=0))) == ["reshape"]


def test_a_long_reduction_of_constants_folds():
    net = Net()
    weights = net.random(1000, 1000)
    y = net.Div(net.input(2, 1), net.ReduceL2(weights))
    assert optimised(net, net.Mul(y, net.ReduceMax(weights[:, :3].copy(), [0]))) == ["divide", "multiply"]


@pytest.mark.parametrize(("variance_axis", "left"), [(-1, ["standardize"]), (0, None)])
def test_layer_norm_is_recovered(variance_axis, left):
    net = Net()
    x = net.input(4, 4)
    centered = net.Sub(x, net.ReduceMean(x, [-1]))
    variance = net.ReduceMean(net.Pow(centered, 2.0), [variance_axis])
    found = optimised(net, net.Div(centered, net.Sqrt(net.Add(variance, 0.1))))
    assert found == left if left else "reduce_mean" in found


def test_rms_norm_is_recovered():
    net = Net()
    x = net.input(3, 4)
    root = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [-1]), 0.1))
    assert optimised(net, net.Mul(x, net.Reciprocal(root))) == ["standardize"]


@pytest.mark.parametrize(("divisor", "recovered"), [(math.sqrt(2), True), (1.41, False)])
def test_gelu_is_recovered(divisor, recovered):
    net = Net()
    x = net.input(9)
    found = optimised(net, net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, divisor)), 1.0)), 0.5))
    assert (found == ["gelu"]) == recovered


def attention(net, axis=-1):
    scores = net.MatMul(net.Mul(net.input(2, 3, 4), 0.5), net.Mul(net.input(2, 4, 3), 0.5))
    weights = net.Softmax(net.Add(net.input(3), scores), axis=axis)
    return net.MatMul(weights, net.input(2, 3, 5)), weights


def test_attention_is_recovered():
    net = Net()
    assert optimised(net, attention(net)[0]) == ["attention"]


def test_attention_stays_in_pieces_if_it_is_not_one_or_its_weights_are_needed():
    net = Net()
    assert "attention" not in optimised(net, attention(net, axis=1)[0])
    net = Net()
    assert "attention" not in optimised(net, *attention(net))


@pytest.mark.parametrize(
    ("blind", "fill", "recovered"),
    [([[True], [False]], 0.0, True), ([[True], [False]], 1.0, False), ([[True, False, True]], 0.0, False)],
)
def test_attention_is_recovered_if_whole_rows_of_its_weights_are_zeroed(blind, fill, recovered):
    net = Net()
    weights = net.Softmax(net.MatMul(net.input(4, 2, 4), net.input(4, 3)))
    y = net.MatMul(net.Where(net.feed(blind, "bool"), fill, weights), net.input(3, 5))
    assert ("attention" in optimised(net, y)) == recovered


@pytest.mark.parametrize("guarded", [False, True])
def test_attention_with_a_wholly_masked_row(guarded):
    """NaN, unless the export turns such weights into zeros."""
    net = Net()
    mask = net.feed([[0, -np.inf, 0], [-np.inf] * 3])
    weights = net.Softmax(net.Add(net.MatMul(net.input(2, 4), net.input(4, 3)), mask))
    y = net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights) if guarded else weights, net.input(3, 5))
    assert [step.name for step in check(net, y)._plan.steps] == ["attention"]
