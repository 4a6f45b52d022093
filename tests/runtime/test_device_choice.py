"""A model runs on the device that its target names."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net
from tilewright import te
from tilewright.runtime import device
from tilewright.runtime.gpu.emulator import EmulatedDevice


@pytest.fixture
def second(monkeypatch):
    """A second emulated GPU. The first one refuses to work."""
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda")
    second = EmulatedDevice("cuda")
    second.index = 1
    monkeypatch.setitem(device._devices, ("cuda", 0, True), device.AbsentDevice("cuda", 0, "it was not asked for"))
    monkeypatch.setitem(device._devices, ("cuda", 1, True), second)
    return second


def test_a_model_and_its_saved_file_run_there(second, tmp_path, monkeypatch):
    net, x = Net(), np.float32([0, -2, 0, 3])
    tw.compile(net.model(net.Neg(net.NonZero(net.input(4)))), "cuda -from_device=1").save(tmp_path / "model.tw")
    model = tw.load(tmp_path / "model.tw")
    assert (model.target, model(x).tolist()) == ("cuda -from_device=1", [[-1, -3]])
    monkeypatch.delitem(device._devices, ("cuda", 1, True))
    with pytest.raises(tw.Error, match=r"there is no device cuda\(1\)"):
        tw.load(tmp_path / "model.tw")


def test_placed_nodes_run_there(second):
    net, x = Net(), np.float32([0, -2, 0, 3])
    model = tw.compile(net.model(net.Relu(net.Neg(net.input(4)))), placement={"Neg": "cuda -from_device=1"})
    assert model(x).tolist() == [0, 2, 0, 0]


def test_a_kernels_arrays_are_made_there(second):
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: x[i] + 1)
    schedule = te.create_schedule(y.op)
    schedule[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    kernel = tw.build(schedule, [x, y], "cuda -from_device=1")
    arrays = [kernel.array(np.zeros(4, "float32")) for _ in range(2)]
    kernel(*arrays)
    assert arrays[1].device is second and arrays[1].numpy().tolist() == [1] * 4
