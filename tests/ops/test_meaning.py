"""Values at the edges, written out by hand. Each must come out the same whether it is run or folded."""

import platform

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from nets import Net, check, run

NAN, INF = np.nan, np.inf
LOWEST = -(2**31)


def floats(*values):
    return np.float32(values)


def ints(*values):
    return np.int32(values)


# Long enough for whole vectors, with the NaN in the middle of one.
LONG = np.where(np.arange(77) == 42, NAN, 1).astype("float32")

CASES = {
    "round to even": (lambda n, x: n.Round(x), [floats(0.5, 1.5, 2.5, -0.5, -1.5)], [0, 2, 2, 0, -2]),
    "negative indices": (lambda n, x, i: n.Gather(x, i), [floats(1, 2, 3, 4, 5), ints(-1, -3, 0)], [5, 3, 1]),
    "max of NaN": (lambda n, a, b: n.Max(a, b), [floats(NAN, 1, 2), floats(1, NAN, 3)], [NAN, NAN, 3]),
    "min of NaN": (lambda n, a, b: n.Min(a, b), [floats(NAN, 1, 2), floats(1, NAN, 3)], [NAN, NAN, 2]),
    "relu of NaN": (lambda n, x: n.Relu(x), [floats(NAN, -1, INF)], [NAN, 0, INF]),
    "clip of NaN": (lambda n, x: n.Clip(x, 0.0, 6.0), [floats(NAN, -1, INF)], [NAN, 0, 6]),
    "sign of NaN": (lambda n, x: n.Sign(x), [floats(NAN, -3, 0)], [NAN, -1, 0]),
    "exp at the ends": (lambda n, x: n.Exp(x), [floats(NAN, -INF, INF, 99, -200)], [NAN, 0, INF, INF, 0]),
    "sigmoid at the ends": (lambda n, x: n.Sigmoid(x), [floats(NAN, -INF, INF)], [NAN, 0, 1]),
    "tanh at the ends": (lambda n, x: n.Tanh(x), [floats(NAN, -INF, INF)], [NAN, -1, 1]),
    "erf at the ends": (lambda n, x: n.Erf(x), [floats(NAN, -INF, INF)], [NAN, -1, 1]),
    "zero times infinity": (lambda n, x: n.Mul(x, 0.0), [floats(INF, NAN, 1)], [NAN, NAN, 0]),
    "infinity less itself": (lambda n, x: n.Sub(x, x), [floats(INF, 1)], [NAN, 0]),
    "reduce max of NaN": (lambda n, x: n.ReduceMax(x, [1]), [floats([NAN, 1], [2, NAN])], [[NAN], [NAN]]),
    "reduce min of a long row": (lambda n, x: n.ReduceMin(x), [LONG], [NAN]),
    "reduce max of negatives": (lambda n, x: n.ReduceMax(x), [-np.arange(1, 12, dtype="float32")], [-1]),
    "argmax of NaN": (lambda n, x: n.ArgMax(x), [floats(2, NAN, 7, 4, 1)], [1]),
    "argmin of NaN": (lambda n, x: n.ArgMin(x), [LONG], [42]),
    "max pool of NaN": (lambda n, x: n.MaxPool(x, kernel_shape=[2]), [floats([[1, NAN, 3, 2]])], [[[NAN, NAN, 3]]]),
    "softmax of extremes": (lambda n, x: n.Softmax(x), [floats([1e30, -INF], [-INF, -INF])], [[1, 0], [NAN, NAN]]),
    "one times true": (
        lambda n, x: n.Mul(n.Cast(n.Cast(x, to=TensorProto.BOOL), to=TensorProto.INT32), ints(1)),
        [ints(77, 256, 0)],
        [1, 1, 0],
    ),
    "float16 times bool": (
        lambda n, x, mask: n.Mul(x, n.Cast(mask, to=TensorProto.FLOAT16)),
        [np.float16([1.5, 2]), np.array([True, False])],
        [1.5, 0],
    ),
    "one bfloat16 against a vector": (
        lambda n, a, b: n.Add(a, b),
        [np.array([0.5], "bfloat16"), np.ones(64, "bfloat16")],
        [1.5] * 64,
    ),
    "division truncates": (lambda n, a, b: n.Div(a, b), [ints(-7, 7, LOWEST), ints(2, -2, -1)], [-3, -3, LOWEST]),
    "division by zero": (lambda n, a, b: n.Div(a, b), [ints(5, -5), ints(0, 0)], [0, 0]),
    "remainder": (lambda n, a, b: n.Mod(a, b), [ints(-7, 7, LOWEST, 5), ints(2, -2, -1, 0)], [1, -1, 0, 0]),
    "bytes wrap": (lambda n, x: n.Relu(n.Add(x, x)), [np.int8([100, 50])], [0, 100]),
    "shift by the width": (
        lambda n, a, b: n.BitShift(a, b, direction="LEFT"),
        [np.uint32([1, 1]), np.uint32([31, 32])],
        [2**31, 0],
    ),
    "negative powers": (lambda n, a, b: n.Pow(a, b), [ints(2, 1, -1, -1), ints(-1, -3, -3, -2)], [0, 1, -1, 1]),
    "integer mean": (lambda n, x: n.ReduceMean(x), [ints(2**30, 2**30, 2**30 + 3)], [2**30 + 1]),
    "integer norm": (lambda n, x: n.ReduceL2(x), [np.int64([2**24 + 1, 0])], [2**24 + 1]),
    "sum of nothing": (lambda n, x: n.ReduceSum(x, [1]), [np.ones((2, 0), "float32")], [[0], [0]]),
    "max of nothing": (lambda n, x: n.ReduceMax(x, [1]), [np.ones((1, 0), "float32")], [[-INF]]),
    "product of nothing": (lambda n, a, b: n.MatMul(a, b), [floats([]), np.ones((0, 2), "float32")], [[0, 0]]),
}


@pytest.mark.parametrize("folded", [False, True], ids=["run", "folded"])
@pytest.mark.parametrize("name", CASES)
def test_value(name, folded):
    build, arrays, expected = CASES[name]
    net = Net()
    (result,) = run(net, build(net, *map(net.weight if folded else net.feed, arrays)))
    assert result.shape == np.shape(expected)
    np.testing.assert_array_equal(result, expected)


def test_float16_on_a_cpu_that_cannot_convert_it():
    net = Net(dtype="float16")
    y = net.Mul(net.Add(net.input(1), net.input(64)), net.Cast(net.input(64, dtype="bool"), to=TensorProto.FLOAT16))
    check(net, y, target="llvm -mcpu=x86-64" if platform.machine() == "x86_64" else "cpu")


def test_nonzero_on_vulkan(require_gpu):
    net = Net(dtype="bool", n=37)
    outputs = [net.NonZero(x) for x in (net.feed([1, 1, 1]), net.input(20), net.input(300), net.input("n"))]
    check(net, *outputs, target=require_gpu("vulkan"))


@pytest.mark.parametrize("shape", [(0,), (4, 0)])
def test_empty_tensors_launch_nothing(shape):
    net = Net()
    model = tw.compile(net.model(net.Softmax(net.Add(net.Relu(net.input(*shape)), 1.0))), shapes={"x0": shape})
    assert model.run(net.feeds())[0].shape == shape
    assert not any(step.launches for step in model._plan.steps)


def test_an_index_out_of_range_is_an_error_and_the_model_lives_on():
    net = Net()
    model = tw.compile(net.model(net.Gather([1.0, 2.0, 3.0], net.input(2, dtype="int64"), name="lookup")))
    for index in (3, -4, 2**40):
        with pytest.raises(tw.Error, match=r"out of range.*'lookup'"):
            model([0, index])
    assert model([2, -3]).tolist() == [3, 1]


def test_a_constant_index_out_of_range():
    net = Net()
    with pytest.raises(tw.Error, match=r"out of range.*'lookup'"):
        run(net, net.Gather([1.0, 2.0, 3.0], [1, 3], name="lookup"))


def test_offsets_past_two_to_the_31():
    """The zeros are never touched, so they take no memory."""
    net = Net(dtype="uint8")
    table = np.zeros((2**16 + 1, 2**15), "uint8")
    table[-1, :3] = 1, 2, 3
    model = tw.compile(net.model(net.Gather(net.input(*table.shape), net.input(dtype="int32"))))
    assert model(table, 2**16)[:4].tolist() == [1, 2, 3, 0]
