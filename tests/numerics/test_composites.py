"""What is recovered from pieces gives what the pieces give, for hard values too."""

import math

import numpy as np
import pytest

from nets import Net, assert_close, in_onnxruntime
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.passes import optimise

ROWS = [[1, 2, 4], [3, 3, 3], [0, -0.0, 0], [1, math.nan, 2], [1, math.inf, 2], [-math.inf, 1, 2], [-math.inf] * 3]
ROWS += [[1e-30, 2e-30, 4e-30], [1e30, 2e30, -3e30]]


def operators(net, y):
    """Those that are left, once each row of the result has been checked."""
    model, feeds = net.model(y), net.feeds()
    graph = optimise(import_onnx(model))
    assert_close(*evaluate_graph(graph, list(feeds.values())), *in_onnxruntime(model, feeds))
    return [node.op.name for node in graph.nodes]


@pytest.mark.parametrize("epsilon", [1e-5, 0.0, -1.0, 1e-45, 3e38, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("root", [lambda net, x: net.Sqrt(x), lambda net, x: net.Pow(x, 0.5)], ids=["root", "power"])
def test_norms_with_any_epsilon(epsilon, centered, root):
    net = Net()
    x = net.feed(ROWS)
    deviation = net.Sub(x, net.ReduceMean(x, [-1])) if centered else x
    y = net.Div(deviation, root(net, net.Add(net.ReduceMean(net.Mul(deviation, deviation), [-1]), epsilon)))
    assert (operators(net, y) == ["standardize"]) == math.isfinite(epsilon)


@pytest.mark.parametrize("rows", [ROWS, [[5], [math.inf]], np.zeros((2, 0), "float32")], ids=["hard", "one", "none"])
@pytest.mark.parametrize("logarithm", [False, True])
def test_softmax(rows, logarithm):
    net = Net()
    x = net.feed(rows)
    shifted = net.Sub(x, net.ReduceMax(x, [-1]))
    powers = net.Exp(shifted)
    total = net.ReduceSum(powers, [-1])
    y = net.Sub(shifted, net.Log(total)) if logarithm else net.Div(powers, total)
    assert operators(net, y) == ["log_" * logarithm + "softmax"]


@pytest.mark.parametrize(("first", "last", "recovered"), [(0.5, 1.0, True), (2.0**100, 2.0**-101, False)])
def test_gelu_keeps_a_factor_that_overflows(first, last, recovered):
    net = Net()
    x = net.feed(ROWS)
    y = net.Mul(net.Mul(net.Mul(x, first), net.Add(net.Erf(net.Div(x, math.sqrt(2))), 1.0)), last)
    assert (operators(net, y) == ["gelu"]) == recovered


@pytest.mark.parametrize(
    ("size", "query_factors", "key_factors"),
    [
        (1e-30, [1e30], [1e30]),
        (1e30, [1e-30], [1e-30]),
        (1.0, [1e-30, 1e-30, 1e30, 1e30], []),
        (1.0, [0.0], [math.inf]),
    ],
)
def test_attention_leaves_extreme_factors_where_they_are(size, query_factors, key_factors):
    net = Net()
    queries, keys = net.feed(net.random(3, 4) * size), net.feed(net.random(4, 5) * size)
    for factor in query_factors:
        queries = net.Mul(queries, factor)
    for factor in key_factors:
        keys = net.Mul(keys, factor)
    y = net.MatMul(net.Softmax(net.MatMul(queries, keys)), net.input(5, 2))
    assert operators(net, y)[-1] == "attention"
