"""Weights that are inputs: packed at each run by the tasks that use them, or by one launch for all."""

import numpy as np
import pytest

import tilewright as tw
from interpreted import Interpreted
from nets import Net, assert_close, check, in_float64, in_onnxruntime


def steps(model):
    return [(step.name, len(step.launches)) for step in model._plan.steps]


def dense(net, rows, depth, columns):
    return net.Gemm(net.input(rows, depth), net.input(columns, depth), transB=1)


def conv(net, image, weights, **attributes):
    """Between channels-last tensors, so that no launch has to turn them."""
    last, first = [0, *range(2, len(weights)), 1], [0, len(weights) - 1, *range(1, len(weights) - 1)]
    w = (
        net.input(*weights)
        if isinstance(weights, tuple)
        else net.Transpose(net.input(*np.take(weights, last).tolist()), perm=first)
    )
    x = net.Transpose(net.input(1, *image, weights[1] * attributes.get("group", 1)), perm=first)
    return net.Transpose(net.Conv(x, w, **attributes), perm=last)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_dense_layers_of_awkward_sizes(dtype):
    net = Net(dtype=dtype)
    outputs = [dense(net, 5, 37, 83), dense(net, "n", 17, "m"), dense(net, 3, 5, 19)]
    check(net, *outputs, sizes=[{"n": 1, "m": 3}, {"n": 21, "m": 70}])


@pytest.mark.parametrize("left", ["uint8", "int8"])
def test_bytes_go_several_to_a_word(left):
    net = Net()
    x, w = (
        net.feed(net.rng.integers(256, size=shape).astype(kind))
        for shape, kind in (((5, 76), left), ((35, 76), "int8"))
    )
    check(net, net.MatMulInteger(x, net.Transpose(w)), net.MatMulInteger(x, net.input(76, 19, dtype="int8")))


def test_one_launch_packs_for_many_tasks():
    net = Net()
    assert steps(check(net, dense(net, 9, 64, 200), dense(net, 4000, 33, 35), threads=5)) == [
        ("matmul", 1),
        ("matmul", 2),
    ]


def test_convolutions_with_weights_in_either_order():
    net = Net()
    outputs = [
        conv(net, (5, 6), (35, 7, 3, 3), strides=[2, 1], pads=[1, 0, 1, 2]),
        conv(net, (5, 6), [19, 21, 2, 3]),
        conv(net, (4, 3), (34, 18, 1, 1), group=2),
        net.Conv(net.input(2, 3, 19, 17), net.input(20, 3, 5, 5), pads=[2] * 4),
        conv(net, (6, 7), (21, 1, 3, 3), group=21, pads=[1] * 4),
    ]
    model = check(net, *outputs, reference=in_onnxruntime)
    assert [name for name, _ in steps(model)] == ["conv"] * 4 + ["depthwise"]


def test_a_convolution_is_still_chained_with_the_window_after_it():
    net = Net()
    wide = net.Relu(net.Conv(net.input(1, 3, 200, 200), net.input(48, 3, 1, 1)))
    y = net.Conv(wide, net.input(48, 1, 3, 3), group=48, strides=[2, 2])
    assert steps(check(net, y, reference=in_onnxruntime, threads=1)) == [("conv_depthwise", 3)]


@pytest.mark.parametrize(
    ("image", "weights", "launches"),
    [((16, 17), (83, 70, 3, 3), 5), ((90, 91), [40, 35, 3, 3], 6), ((300,), (96, 128, 3), 5)],
)
def test_winograds_method_where_it_pays_for_the_transform(image, weights, launches):
    net = Net()
    y = conv(net, image, weights, pads=[1, 1] * len(image))
    model = check(net, y, reference=in_onnxruntime, threads=1)
    assert steps(model) == [("winograd", launches)]

    feeds = net.feeds()
    feeds["x0"].flat[-1] = np.inf
    feeds["x1"].flat[100] = np.nan
    assert_close(model.run(feeds), in_onnxruntime(net.model(y), feeds))


def test_a_small_image_does_not_pay_for_the_transform_of_live_filters():
    def family(is_live):
        net, shape = Net(), (256, 256, 3, 3)
        w = net.input(*shape) if is_live else net.random(*shape)
        return tw.compile(net.model(net.Conv(net.input(1, 256, 7, 7), w, pads=[1] * 4)), threads=1)._plan.steps[0].name

    assert (family(is_live=False), family(is_live=True)) == ("winograd", "conv")


def test_fetching_ahead_reads_no_index_past_the_end():
    net = Net()
    both = net.feed([[0, 0], [-1, -1], *[[99, 99]] * 16], "int64")
    rows = net.Gather(net.input(2, 1, 1, 4), net.Slice(both, [0], [2]), axis=2)
    check(net, net.MatMul(net.input(1, 2), rows), threads=1)


def test_no_stray_access():
    net = Net(m=18)
    rows = net.Gather(net.input(5, 17), net.feed(np.arange(19) % 5))
    gathered = net.MatMul(net.input(2, 19), rows), net.Gemm(net.input(2, 17), rows, transB=1)
    model = net.model(dense(net, 2, 17, 19), dense(net, 2, 17, "m"), *gathered)
    feeds = net.feeds()
    assert_close(Interpreted(model).run(feeds), in_float64(model, feeds))
