"""The CUDA runtime, on a stand-in for NVIDIA's driver."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64
from tilewright.runtime.device import get_device


def lookup():
    """Several kernels, of which one checks its indices."""
    net = Net(n=3)
    rows = net.Gather(net.random(9, 8), net.input("n", dtype="int64", name="rows"))
    return net, net.model(net.Softmax(net.MatMul(net.Softmax(rows), net.random(8, 8))))


def test_a_model_is_replayed_as_one_graph(cuda_driver):
    net, model = lookup()
    compiled = tw.compile(model, "cuda")
    for _ in range(4):
        feeds = net.feeds()
        assert_close(compiled.run(feeds), in_float64(model, feeds))
    assert cuda_driver.calls["cuGraphInstantiate"] == 1
    assert cuda_driver.calls["cuGraphLaunch"] == 3


def test_a_graph_reports_a_bad_index_and_runs_again(cuda_driver):
    net, model = lookup()
    compiled, feeds = tw.compile(model, "cuda"), net.feeds()
    for _ in range(2):
        compiled.run(feeds)
    with pytest.raises(tw.Error, match="out of range"):
        compiled.run({"rows": np.array([0, 9, 1])})
    assert_close(compiled.run(feeds), in_float64(model, feeds))


def test_small_writes_do_not_wait(cuda_driver):
    """They go through one ring of page-locked memory, which these fill three times over."""
    device, values = get_device("cuda"), np.empty(1 << 13, "int32")
    places = [device.allocate(values.nbytes) for _ in range(100)]
    for number, place in enumerate(places):
        values[:] = number
        device.write(place, values)
    assert cuda_driver.waits == 3
    for number, place in enumerate(places):
        device.read(values, place)
        assert (values == number).all()


@pytest.mark.parametrize("rows", [3, 3000])
def test_results_and_faults_take_one_wait(cuda_driver, rows):
    """The larger results don't fit the page-locked block."""
    net = Net(n=rows)
    taken = net.Gather(net.random(9, 8), net.input("n", dtype="int64"))
    model = net.model(taken, net.ReduceMax(taken, [1]))
    compiled, feeds = tw.compile(model, "cuda"), net.feeds()
    compiled.run(net.feeds())
    cuda_driver.waits = 0
    assert_close(compiled.run(feeds), in_float64(model, feeds))
    assert cuda_driver.waits == 1
