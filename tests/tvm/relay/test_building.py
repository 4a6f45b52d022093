import json

import numpy as np
import pytest

import tilewright as tw
import tvm
from nets import Net
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay import nn, testing

rng = np.random.default_rng(0)


def outputs(factory, devices=None, **inputs):
    module = graph_executor.GraphModule(factory["default"](*devices or [tvm.cpu()]))
    module.run(**inputs)
    return [module.get_output(n).numpy() for n in range(module.get_num_outputs())]


def perceptron(x, params):
    for n in (1, 2, 3):
        x = (x if n == 1 else x.clip(0)) @ params[f"fc{n}_weight"].numpy().T + params[f"fc{n}_bias"].numpy()
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize("level", [0, 3, 10])
def test_bound_and_unbound_weights_at_any_level(level):
    mod, params = testing.mlp.get_workload(2, image_shape=(5,))
    x = rng.standard_normal((2, 5), "float32")
    with relay.build_config(opt_level=level):
        graph, lib, folded = relay.build(mod, "llvm", params=params)
        unbound = relay.build(mod["main"], target="llvm")
    module = graph_executor.create(graph, lib, tvm.cpu())
    module.run(data=x, **folded)
    for result in (module.get_output(0).numpy(), *outputs(unbound, data=x, **params)):
        np.testing.assert_allclose(result, perceptron(x, params), rtol=1e-5)


def test_a_weight_of_the_wrong_shape():
    mod, _ = testing.mlp.get_workload(1)
    with pytest.raises(tvm.TVMError, match=r"bias_add.* needs vectors of 128"):
        relay.build(mod, "llvm", params={"fc1_bias": np.zeros(3, "float32")})


def test_layouts_agree_and_cost_no_kernel():
    x, results, kernels = rng.standard_normal((1, 3, 8, 8), "float32"), [], []
    _, weights = testing.resnet.get_workload(num_layers=8, num_classes=4, image_shape=(3, 8, 8))
    for layout, data, kernel in [("NCHW", (0, 1, 2, 3), (0, 1, 2, 3)), ("NHWC", (0, 2, 3, 1), (2, 3, 1, 0))]:
        net = testing.resnet.get_net(1, 4, 8, x.transpose(data).shape[1:], layout)
        params = {name: w.numpy().transpose(kernel) if len(w.shape) == 4 else w for name, w in weights.items()}
        factory = relay.build(net, "llvm", params=params)
        results += outputs(factory, data=x.transpose(data))
        kernels.append(sum(node["op"] != "null" for node in json.loads(factory.get_graph_json())["nodes"]))
    np.testing.assert_allclose(*results, rtol=1e-5)
    assert kernels[1] <= kernels[0]


@pytest.mark.parametrize(
    ("make", "weights", "result"),
    [
        (lambda: testing.resnet.get_net(1, 1000, 18), 11_699_892, (1, 1000)),
        (lambda: testing.resnet_3d.get_net(1, 10, 18), None, (1, 10)),
        (lambda: testing.mobilenet.mobile_net(), 4_253_864, (1, 1000)),
        (lambda: testing.vgg.get_net(1, (3, 224, 224), 1000, "float32", 16), 138_357_544, (1, 1000)),
        (lambda: testing.squeezenet.get_net(1, (3, 224, 224), 1000, "1.1", "float32"), 1_235_496, (1, 1000)),
        (lambda: testing.dcgan.get_net(2), None, (2, 3, 64, 64)),
        (testing.synthetic.get_net, None, (1, 3, 24, 12)),
    ],
)
def test_networks_have_their_published_sizes(make, weights, result):
    function = testing.run_infer_type(make())
    assert function.ret_type.concrete_shape == result
    count = sum(np.prod(p.checked_type.concrete_shape) for p in function.params if p.name_hint != "data")
    assert weights in (None, count)


def test_on_device_places_a_call(require_gpu):
    x, a = relay.var("x", shape=(4, 4)), rng.standard_normal((4, 4), "float32")
    there = relay.annotation.on_device(nn.dense(relay.exp(x), x), tvm.device(require_gpu("opencl")))
    function = relay.Function([x], relay.device_copy(nn.relu(there), tvm.cpu(), tvm.opencl()))
    with relay.build_config(fallback_device=tvm.cpu()):
        factory = relay.build(function, {"cpu": "llvm", "opencl": "opencl"})
    graph = json.loads(factory.get_graph_json())
    devices = graph["attrs"]["device_index"][1]
    placed = {node["name"]: devices[row] for node, row in zip(graph["nodes"], graph["node_row_ptr"], strict=False)}
    for operator, device in [("exp", 1), ("nn.dense", 4), ("nn.relu", 1)]:
        assert [where for name, where in placed.items() if name.startswith(operator)] == [device]
    expected = (np.exp(a) @ a.T).clip(0)
    np.testing.assert_allclose(outputs(factory, [tvm.cpu(), tvm.opencl()], x=a)[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("freeze", [True, False])
def test_onnx_with_a_symbolic_batch(freeze):
    net = Net(n=2)
    y = net.Conv(net.input("n", 3, 6, 6), net.random(4, 3, 3, 3), pads=[1, 0, 1, 0])
    y = net.AveragePool(net.Elu(y), kernel_shape=[2, 2], strides=[2, 2])
    model = net.model(net.Softmax(net.MatMul(net.Flatten(y), net.random(24, 5))))
    mod, params = relay.frontend.from_onnx(model, freeze_params=freeze)
    assert len(params) == (0 if freeze else 2)
    assert {"nn.conv2d", "nn.avg_pool2d", "tilewright.elu"} <= relay.analysis.list_op_freqs(mod).keys()
    x = rng.standard_normal((3, 3, 6, 6), "float32")
    result = relay.create_executor("vm", mod).evaluate()(x, **params)
    np.testing.assert_allclose(result.numpy(), tw.compile(model)(x), rtol=1e-5)


def test_no_elements_no_axes_and_fractional_steps():
    x, data = relay.var("x", shape=(2, 3)), np.float32([[1, 5, 3], [4, 2, 6]])
    results = [*relay.split(x, [0], 1), relay.argmax(x, [0, 1], exclude=True), relay.arange(0.5, 4, 1.5, "int32")]
    actual = outputs(relay.build(relay.Tuple(results), "llvm"), x=data)
    assert [y.tolist() for y in actual] == [[[], []], data.tolist(), [[0, 0, 0]] * 2, [0, 2, 3]]
