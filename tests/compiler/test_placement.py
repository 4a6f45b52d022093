import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64


@pytest.fixture
def opencl(require_gpu):
    return require_gpu("opencl")


def conv_norm_conv(net, *shape):
    first = net.Conv(net.input(*shape), net.random(6, shape[1], 3, 3), net.random(6), pads=[1] * 4, name="first")
    statistics = [net.random(6), net.random(6), net.random(6), np.abs(net.random(6)) + 0.5]
    normal = net.BatchNormalization(first, *statistics, name="normal")
    return first, normal, net.Conv(normal, net.random(5, 6, 3, 3), name="second")


def checked(net, outputs, target, placement, **sizes):
    """Each step's kind of device, or "copy", once the results are known to be right."""
    proto, feeds = net.model(*outputs), net.feeds(**sizes)
    model = tw.compile(proto, target, placement=placement)
    assert_close(model.run(feeds), in_float64(proto, feeds))
    plan = model._plan
    return ["copy" if step.name == "transfer" else plan.kernels[step.launches[-1].kernel].device for step in plan.steps]


def test_data_flows_to_the_gpu_and_back_and_there_again(gpu):
    net = Net()
    *_, y = conv_norm_conv(net, 1, 3, 7, 9)
    assert checked(net, [y], "cpu", {"Conv": gpu}) == [gpu, "copy", "cpu", "copy", gpu]


def test_a_name_beats_an_operator_and_sizes_may_be_symbolic(opencl):
    net = Net(n=2)
    *_, y = conv_norm_conv(net, "n", 3, 5, 5)
    assert checked(net, [y], opencl, {"Conv": "cpu", "second": opencl}, n=3)[:2] == ["cpu", "copy"]


def test_readers_on_one_device_share_a_copy(opencl):
    net = Net()
    x = net.Exp(net.input(4, 9))
    assert checked(net, [net.Add(net.Sqrt(x), net.Log(x))], "cpu", {"Exp": opencl}) == [opencl, "copy", "cpu"]


def test_outputs_and_parts_of_concatenations_cross_devices(opencl):
    net = Net()
    first, normal, second = conv_norm_conv(net, 2, 3, 4, 5)
    joined = net.Concat(first, net.Relu(first), normal, axis=1)
    bias = net.weight(net.random(5))
    outputs = [first, net.Neg(joined), joined, second, net.Mul(net.Add(first, bias), bias)]
    checked(net, outputs, "cpu", {"Conv": opencl, "Relu": opencl, "Neg": opencl, "Mul": opencl})


def test_a_split_model_is_saved_and_loaded(opencl, tmp_path):
    net = Net()
    proto, feeds = net.model(conv_norm_conv(net, 1, 3, 7, 9)[-1]), net.feeds()
    tw.compile(proto, placement={"Conv": opencl}).save(tmp_path / "split.tw")
    assert_close(tw.load(tmp_path / "split.tw").run(feeds), in_float64(proto, feeds))


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"conv": "opencl"}, "'conv', but the model computes no.*BatchNormalization, Conv"),
        ({"Conv": "llvm -mtriple=riscv64-linux-gnu"}, "one target for each kind of device"),
        ({"Conv": "abacus"}, "abacus"),
        (["Conv"], "placement must map"),
    ],
)
def test_a_bad_placement_is_explained(placement, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(conv_norm_conv(net, 1, 3, 5, 5)[-1]), placement=placement)
