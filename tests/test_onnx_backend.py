import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close
from tilewright import onnx_backend

X = np.float32([[1, -2, 3], [4, 5, -6]])


def test_inputs_and_outputs_go_by_position_or_by_name():
    net = Net()
    model = net.model(net.Relu(net.input(2, 3, name="x"), name="y"))
    prepared = onnx_backend.prepare(model, threads=1)
    results = [prepared.run(X)[0], prepared.run([X])["y"], onnx_backend.run_model(model, {"x": X}).y]
    assert_close(results, [np.maximum(X, 0)] * 3)
    with pytest.raises(tw.Error, match="2 inputs were given"):
        prepared.run([X, X])


def test_only_inputs_that_decide_the_graph_become_constant(monkeypatch):
    compiled = []
    monkeypatch.setattr(onnx_backend, "compile", lambda *a, **k: compiled.append(tw.compile(*a, **k)) or compiled[-1])
    net = Net()
    prepared = onnx_backend.prepare(net.model(net.ReduceSum(net.input(2, 3), net.input(1, dtype="int64"), keepdims=0)))
    for x, axis in [(X, 0), (X, 1), (2 * X, 0)]:
        assert_close(prepared.run([x, np.int64([axis])]), [x.sum(axis)])
    assert [[spec.name for spec in model.inputs] for model in compiled] == [["x0"], ["x0"]]
    with pytest.raises(tw.Error, match="int32 values"):
        prepared.run([X, np.int32([0])])
    with pytest.raises(tw.Error, match="shape"):
        prepared.run([X, np.int64([0, 1])])


def test_an_input_without_a_rank_takes_that_of_its_value():
    net = Net()
    model = net.model(net.Neg(net.input(3)))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    prepared = onnx_backend.prepare(model)
    assert_close([*prepared.run(X), *prepared.run(X[0])], [-X, -X[0]])


def test_one_node_on_each_device(require_gpu):
    require_gpu("cuda")
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    for device in ("CPU", "CUDA"):
        assert onnx_backend.supports_device(device)
        assert_close(onnx_backend.run_node(node, [X, np.float32(2)], device), [np.minimum(X, 2)])
    assert not onnx_backend.supports_device("TPU")
    with pytest.raises(tw.Error, match="'CPU' or 'CUDA'"):
        onnx_backend.run_node(node, [X, np.float32(2)], "TPU")
