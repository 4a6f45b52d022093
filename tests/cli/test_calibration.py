import numpy as np
import onnx
import pytest

from nets import Net, in_onnxruntime

INT8 = "--precision", "int8", "--calibration", "data.npz"


@pytest.fixture
def net():
    net = Net()
    onnx.save(net.model(net.MatMul(net.input(2, 32, name="x"), net.random(32, 16), name="y")), "dense.onnx")
    return net


def test_stacked_feeds_and_joined_batches_give_one_model(tilewright, net):
    data, x = net.random(6, 2, 32), net.random(2, 32)
    np.savez("data.npz", x=data)
    printed = tilewright("compile", "dense.onnx", *INT8).out
    assert "1 of 1 layers to int8, with 100% of their work, on 12 samples" in printed
    np.savez("data.npz", x=data.reshape(12, 32))
    report = tilewright("inspect", "dense.onnx", *INT8, "--json").json()["quantisation"]
    assert f"y: {report['errors']['y']:.2%}" in printed
    np.save("x.npy", x)
    assert tilewright("run", "dense.tw", "x.npy", "-o", "y.npy").status == 0
    (expected,) = in_onnxruntime(onnx.load("dense.onnx"), {"x": x})
    assert 1e-3 < np.linalg.norm(np.load("y.npy") - expected) / np.linalg.norm(expected) < 0.02
    assert "--calibration can't apply" in tilewright("run", "dense.tw", "x.npy", *INT8[2:]).err


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("z", (4, 32), "the model's inputs are ['x']"), ("x", (5, 32), "neither whole batches"), ("x", (0, 32), "empty")],
)
def test_data_that_does_not_fit_is_refused(tilewright, net, name, shape, message):
    np.savez("data.npz", **{name: net.random(*shape)})
    result = tilewright("compile", "dense.onnx", *INT8)
    assert result.status == 1 and message in result.err
