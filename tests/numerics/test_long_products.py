"""The error of a product's or a convolution's sum doesn't grow with its depth."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from nets import Net, run


def compiled(op, shapes, weights=None):
    """`x` and `w` have these shapes, unless `w` is the constant `weights`."""
    inputs = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in zip("xw", shapes, strict=False)
    ]
    stored = [] if weights is None else [numpy_helper.from_array(weights, "w")]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node(op, ["x", "w"], ["y"])], op, inputs, [output], stored)
    return tw.compile(helper.make_model(graph), threads=1)


def test_one_model_is_right_at_every_symbolic_depth():
    model = compiled("MatMul", [(2, "depth"), ("depth", 2)])
    for depth, term, tolerance in ((0, 1, 0), (5, 1, 0), (8193, 1, 0), (20_000_000, 1, 0), (2**22, 0.1, 3e-6)):
        y = model(np.full((2, depth), term, np.float32), np.ones((depth, 2), np.float32))
        np.testing.assert_allclose(y, np.full((2, 2), depth * term), rtol=tolerance)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape"),
    [
        ("MatMul", (3, 2**18 + 5), (2**18 + 5, 17)),
        ("Conv", (1, 20_001, 4, 3), (2, 20_001, 3, 3)),
        ("Conv", (1, 2, 2**17 + 2), (2, 2, 2**17 + 1)),
    ],
)
def test_each_term_of_a_long_sum_counts_once(op, x_shape, w_shape, is_constant):
    rng = np.random.default_rng(0)
    x, w = np.full(x_shape, 0.1, np.float32), rng.integers(1, 3, w_shape).astype(np.float32)
    y = compiled(op, [x_shape], w)(x) if is_constant else compiled(op, [x_shape, w_shape])(x, w)
    columns = w.sum(0, np.float64) if op == "MatMul" else w.reshape(len(w), -1).sum(1, np.float64)
    along_last = y if op == "MatMul" else np.moveaxis(y, 1, -1)
    np.testing.assert_allclose(along_last, np.broadcast_to(columns * 0.1, along_last.shape), rtol=2e-6)


@pytest.mark.parametrize("window", [(100_000, 1), (3_000, 15), (1, 16_387), (300, 301)])
def test_a_long_window(window):
    net = Net()
    x = net.feed(np.full((1, 3, window[0], window[1] + 2), 0.1, np.float32))
    sums = net.Conv(x, np.ones((3, 1, *window), np.float32), group=3)
    total, mean = run(net, sums, net.AveragePool(x, kernel_shape=window))
    np.testing.assert_allclose(total, np.full((1, 3, 1, 3), 0.1 * window[0] * window[1]), rtol=3e-6)
    np.testing.assert_allclose(mean, np.full((1, 3, 1, 3), 0.1), rtol=3e-6)


def test_an_infinity_stays_one_in_a_long_sum():
    x = np.ones((2, 10_000), np.float32)
    x[0, 300] = -np.inf
    y = compiled("MatMul", [x.shape], np.ones((10_000, 2), np.float32))(x)
    np.testing.assert_array_equal(y, [[-np.inf] * 2, [10_000] * 2])
