"""An operator that no pass has heard of is treated as its properties say."""

from dataclasses import replace

import numpy as np
import pytest

from tilewright import ir, ops, te
from tilewright.compiler.model import compile_graph
from tilewright.compiler.work import flops
from tilewright.dtype import FLOAT16, FLOAT32
from tilewright.graph import Graph, Symbol, constant, graph_input
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.fusion import fuse
from tilewright.graph.layout import Layout
from tilewright.graph.passes import optimise
from tilewright.graph.passes.precision import lower_precision
from tilewright.graph.weights import defer_weights
from tilewright.model import Model
from tilewright.ops.definition import Kind, operator
from tilewright.ops.properties import Arrangement, Channels, Magnitude, Properties, never
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement

LINEAR = Properties(
    flops=lambda call: 2 * call.operands[0].shape[0] * call.operands[1].shape[0] * call.operands[1].shape[1],
    arrangement=Arrangement.ROW_MAJOR,
    channels=Channels(of_result=1, of_weights=0),
    magnitude=Magnitude.PRODUCT,
    factors=2,
    keeps_wide_sums=True,
)
X, W, SCALE = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in [(3, 5), (5, 5), 5])


def linear(x, w, *, out_dtype=None):
    """x @ w.T"""

    def element(row, column):
        k = te.reduce_axis(x.shape[1])
        total = te.sum(ir.cast(x[row, k], FLOAT32) * ir.cast(w[column, k], FLOAT32), k)
        return ir.cast(total, out_dtype or x.dtype)

    return te.compute((x.shape[0], w.shape[0]), element, "linear")


def scaled_layer(properties):
    x = graph_input("x", "float32", X.shape)
    product = operator(Kind.HEAVY, properties)(linear)(x, constant(W))
    return Graph([x], [("y", ops.multiply(product, constant(SCALE)))])


def names(nodes):
    return [node.op.name for node in nodes]


def compiled(graph, **options):
    return Model(compile_graph(graph, Options(Placement.on(parse_target("cpu")), threads=1, **options)), 1)


@pytest.mark.parametrize(("properties", "left"), [(LINEAR, ["linear"]), (Properties(), ["linear", "multiply"])])
def test_a_factor_is_folded_into_the_weights_of_an_operator_with_channels(properties, left):
    graph = scaled_layer(properties)
    assert names(optimise(graph).nodes) == left
    np.testing.assert_allclose(compiled(graph)(X), X @ W.T * SCALE, atol=1e-5)


def test_the_factors_of_a_product_are_narrowed_and_its_sums_are_not():
    graph = lower_precision(scaled_layer(LINEAR), FLOAT16)
    (node,) = (node for node in graph.nodes if node.op.name == "linear")
    assert [value.dtype for value in (*node.operands, node.output)] == [FLOAT16, FLOAT16, FLOAT32]
    x, w = (each.astype("float16").astype("float32") for each in (X, W))
    np.testing.assert_allclose(evaluate_graph(graph, [X])[0], x @ w.T * SCALE, atol=1e-5)
    assert names(lower_precision(scaled_layer(Properties()), FLOAT16).nodes) == ["linear", "multiply"]


def test_work_is_what_the_operator_counts():
    (group,) = fuse(scaled_layer(LINEAR))
    assert flops(group) == 2 * 3 * 5 * 5 + 3 * 5


@pytest.mark.parametrize(("arrangement", "order"), [(Arrangement.ROW_MAJOR, (0, 1)), (Arrangement.LIKE_FIRST, (1, 0))])
def test_the_result_lies_as_the_operator_prefers(arrangement, order):
    x = graph_input("x", "float32", (5, 3))
    op = operator(Kind.HEAVY, replace(LINEAR, arrangement=arrangement))(linear)
    y = op(ops.transpose(x, axes=(1, 0)), constant(W))
    assert Layout(Graph([x], [("y", y)])).order(y) == order


@pytest.mark.parametrize(("properties", "is_weight"), [(LINEAR, True), (replace(LINEAR, takes_weights=never), False)])
def test_the_operator_says_whether_it_takes_weights(properties, is_weight):
    x, w = graph_input("x", "float32", X.shape), graph_input("w", "float32", W.shape)
    graph = Graph([x, w], [("y", operator(Kind.HEAVY, properties)(linear)(x, w))])
    assert [value.is_late for value in defer_weights(graph).inputs] == [False, is_weight]


def test_an_operand_of_symbolic_shape_is_no_weight():
    depth = Symbol("depth", typical=8)
    x, w = graph_input("x", "float32", (3, depth)), graph_input("w", "float32", (depth, 5))
    model = compiled(Graph([x, w], [("y", ops.matmul(x, w))]), late_weights=True)
    for size in (5, 2):
        np.testing.assert_allclose(model(X[:, :size], W[:size]), X[:, :size] @ W[:size], atol=1e-5)


def test_a_movement_with_a_destination_joins_an_epilogue():
    def rolled(call, indices):
        return [(indices[0] + 1) % call.output.shape[0], indices[1]]

    @operator(Kind.MOVEMENT, Properties(destination=rolled))
    def roll(x):
        return te.compute(x.shape, lambda row, column: x[(row - 1) % x.shape[0], column], "roll")

    x = graph_input("x", "float32", X.shape)
    graph = Graph([x], [("y", ops.add(roll(ops.matmul(x, constant(W))), x))])
    (group,) = fuse(graph)
    assert names(group.epilogue) == ["roll", "add"]
    np.testing.assert_allclose(compiled(graph)(X), np.roll(X @ W, 1, axis=0) + X, atol=1e-5)
