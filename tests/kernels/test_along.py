"""Scans, sorts, searches and scatters, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, check, run
from tilewright import ops
from tilewright.compiler.model import compile_graph
from tilewright.graph import Graph, Symbol
from tilewright.graph.nodes import graph_input
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import Placement


def families(model):
    return {step.name for step in model._plan.steps}


def awkward(rng, shape, dtype):
    """Many ties, and the type's extremes."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
        values = np.round(rng.standard_normal(shape) * 30) / 7
    else:
        limits = np.iinfo(dtype)
        special, values = [limits.min, limits.max, 0], rng.integers(limits.min, limits.max, shape, dtype)
    return np.where(rng.random(shape) < 0.05, rng.choice(np.array(special, dtype), shape), values).astype(dtype)


def in_order(x, axis, descending):
    """NumPy's stable order, with NaN last. Descending, equal elements keep their order too."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def test_scans():
    net = Net()
    x, cube = net.input("n", "m", dtype="int64"), net.input(2, 9, 523)
    outputs = [
        net.CumSum(x, np.int64(1), exclusive=1),
        net.CumSum(x, np.int64(0), reverse=1),
        net.Relu(net.CumSum(net.Neg(cube), np.int64(1), exclusive=1, reverse=1)),
        net.CumSum(cube, np.int64(-1)),
    ]
    sizes = [{"n": 1, "m": 1}, {"n": 2, "m": 20011}, {"n": 301, "m": 3}]
    assert families(check(net, *outputs, sizes=sizes)) == {"scan"}


def test_sorts_and_searches_of_any_length():
    n, k, rng = Symbol("n", 128), Symbol("k", 128), np.random.default_rng(0)
    x, wide, wanted = (
        graph_input("x", "float32", (2, n)),
        graph_input("w", "uint64", (n, 2)),
        graph_input("k", "float32", (2, k)),
    )
    results = [
        ops.argsort(x, descending=True),
        ops.argsort(wide, axis=0),
        ops.top_k(x, k=k, largest=False)[1],
        ops.searchsorted(ops.sort(x), wanted, right=True),
    ]
    graph = Graph([x, wide, wanted], [(f"y{number}", y) for number, y in enumerate(results)])
    model = tw.Model(compile_graph(graph, Options(Placement.on(parse_target("cpu")), 2)), threads=2)
    assert families(model) == {"sort", "map"}
    for length, kept in [(0, 0), (1, 1), (7, 0), (33, 33), (97, 2), (700, 60), (5000, 5)]:
        a, b, c = (
            awkward(rng, (2, length), "float32"),
            awkward(rng, (length, 2), "uint64"),
            awkward(rng, (2, kept), "float32"),
        )
        places = [np.searchsorted(row, values, "right") for row, values in zip(np.sort(a), c, strict=True)]
        expected = [in_order(a, 1, True), in_order(b, 0, False), in_order(a, 1, False)[:, :kept], places]
        assert_close(model.run({"x": a, "w": b, "k": c}), expected)


def test_top_k():
    net, outputs, expected = Net(), [], []
    for dtype, shape, axis, k in [("float64", (2, 3000), 1, 50), ("float16", (9, 8), 1, 2), ("int8", (300, 3), 0, 1)]:
        x = awkward(net.rng, shape, dtype)
        outputs += net.TopK(net.feed(x), [k], axis=axis, outputs=2)
        positions = in_order(x, axis, True).take(range(k), axis)
        expected += [np.take_along_axis(x, positions, axis), positions]
    assert_close(run(net, *outputs), expected)


def test_top_k_of_rising_and_equal_rows():
    net, x = Net(), np.stack([np.arange(999.0), np.zeros(999), np.full(999, np.nan)]).astype("float32")
    (positions,) = run(net, net.TopK(net.feed(x), [3], outputs=2)[1])
    assert positions.tolist() == [[998, 997, 996], [0, 1, 2], [0, 1, 2]]


def test_scatters_apply_updates_in_their_order():
    net = Net()
    x, places = net.input(6, 21), net.feed(net.rng.integers(-6, 6, (70, 20)))
    rows = net.feed(net.rng.integers(-6, 6, (9, 10, 1)))
    outputs = [
        net.ScatterElements(x, places, net.input(70, 20)),
        net.Relu(
            net.ScatterElements(x, net.feed(net.rng.integers(0, 21, (5, 4))), net.input(5, 4), axis=1, reduction="mul")
        ),
        net.ScatterND(net.Neg(x), rows, net.input(9, 10, 21), reduction="add"),
        net.ScatterND(
            net.input("n", 9, dtype="int8"),
            net.input("m", 2, dtype="int64"),
            net.input("m", dtype="int8"),
            reduction="max",
        ),
    ]
    model = check(net, *outputs, sizes=[{"n": 9, "m": 0}, {"n": 11, "m": 200}])
    assert families(model) <= {"scatter", "map"}
    with pytest.raises(tw.Error, match="out of range"):
        model.run(net.feeds(n=2, m=200))
    with pytest.raises(tw.Error, match="empty axis"):
        model.run(net.feeds(n=0, m=1))


def test_on_a_gpu(require_gpu):
    net = Net()
    x, places = net.input(2, "n", dtype="int32"), net.input(70, 1, dtype="int64")
    outputs = [
        net.CumSum(x, np.int64(1), reverse=1),
        net.TopK(net.input(2, "k", dtype="int32"), [41], outputs=2)[1],
        net.ScatterND(net.input(9, 3), places, net.input(70, 3)),
        net.ReduceSum(x),
        net.CumSum(net.input(150, 3), np.int64(0), exclusive=1),
    ]
    model = check(net, *outputs, target=require_gpu("cuda"), sizes=[{"n": 0, "k": 41}, {"n": 16500, "k": 300}])
    steps = [(step.name, len(step.launches)) for step in model._plan.steps]
    assert steps == [("scan", 2), ("sort", 3), ("scatter", 4), ("reduce", 2), ("scan", 2)]
