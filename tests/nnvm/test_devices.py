"""Graphs that are split between the CPU and a GPU."""

import shutil

import numpy as np
import pytest

import nnvm
import nnvm.symbol as sym
import tvm
from nets import assert_close
from tvm.contrib import graph_runtime
from tvm.topi.testing import conv2d_nchw_python

SHAPE = (1, 3, 6, 7)


@pytest.fixture(params=["cuda", "opencl"])
def gpu(request, require_gpu):
    return require_gpu(request.param)


def random(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("float32")


def build(net, gpu, on_gpu, params):
    devices = dict.fromkeys(on_gpu, gpu)
    with nnvm.compiler.build_config(fallback_device=tvm.cpu(), op_name_device=devices):
        graph, library, params = nnvm.compiler.build(net, {"cpu": "llvm", gpu: gpu}, params=params)
    assert sorted(graph.symbol().list_input_names()) == sorted(net.list_input_names())
    return graph, library, params


def check(graph, library, params, gpu, expected):
    module = graph_runtime.create(graph, library, [tvm.cpu(), tvm.context(gpu)])
    module.run(**params)
    out = tvm.nd.empty(nnvm.compiler.graph_util.infer_shape(graph)[1][0])
    assert_close([module.get_output(0, out=out).asnumpy()], [expected])


def convolution(x, name, **options):
    return sym.conv2d(x, channels=4, kernel_size=(3, 3), padding=(1, 1), name=name, **options)


@pytest.mark.parametrize(
    ("on_gpu", "groups", "copies"),
    [
        ("sqrt tanh", 4, 3),
        ("log broadcast_add tanh", 3, 2),
        ("exp broadcast_add", 5, 5),
        ("exp sqrt log broadcast_add tanh", 1, 0),
        ("exp sqrt log broadcast_add", 2, 1),
        ("", 1, 0),
    ],
)
def test_only_neighbours_on_one_device_are_fused(gpu, on_gpu, groups, copies):
    x, data = sym.exp(sym.Variable("data")), random(*SHAPE)
    graph, *rest = build(sym.tanh(sym.sqrt(x) + sym.log(x)), gpu, on_gpu.split(), {"data": data})
    assert graph.index.num_nodes == 1 + groups + copies
    assert sum(node["name"].startswith("__copy_") for node in graph.index.nodes) == copies
    check(graph, *rest, gpu, np.tanh(np.exp(data / 2) + data))


def test_a_convolution_keeps_its_bias_and_its_packing_in_one_node(gpu):
    left, right = (convolution(sym.Variable(name), f"{name}_conv") for name in ("left", "right"))
    net, data = (
        convolution(sym.elemwise_add(left, right), "last"),
        {"left": random(*SHAPE), "right": -(random(*SHAPE) ** 2)},
    )
    graph, library, params = build(net, gpu, ["conv2d"], data)
    assert graph.index.num_nodes == 8 + 4 + 3
    first, last, bias = random(4, 3, 3, 3), random(4, 4, 3, 3), random(4)
    weights = {"left_conv_weight": first, "right_conv_weight": first[::-1], "last_weight": last}
    params |= weights | {"left_conv_bias": bias, "right_conv_bias": 2 * bias, "last_bias": -bias}
    total = conv2d_nchw_python(data["left"], first, 1, 1) + conv2d_nchw_python(data["right"], first[::-1], 1, 1)
    bias = bias[:, None, None]
    check(graph, library, params, gpu, conv2d_nchw_python(total + 3 * bias, last, 1, 1) - bias)


def test_data_flows_both_ways_in_memory_and_after_export(gpu, tmp_path):
    normal = sym.batch_norm(convolution(sym.Variable("data"), "first", use_bias=False), name="norm")
    gamma, beta, mean, root = random(4, 4)
    params = {"data": random(*SHAPE), "first_weight": random(4, 3, 3, 3), "last_weight": random(4, 4, 3, 3)}
    params |= {"norm_gamma": gamma, "norm_beta": beta, "norm_moving_mean": mean, "norm_moving_var": root**2}
    between = conv2d_nchw_python(params["data"], params["first_weight"], 1, 1).transpose(0, 2, 3, 1)
    between = ((between - mean) / np.sqrt(root**2 + 1e-5) * gamma + beta).transpose(0, 3, 1, 2)
    expected = conv2d_nchw_python(between, params["last_weight"], 1, 1)

    graph, library, params = build(convolution(normal, "last", use_bias=False), gpu, ["conv2d"], params)
    places = [tvm.device(code).kind for code in graph.json_attr("device_index")[len(params) :]]
    assert places == [gpu, "cpu", "cpu", gpu, gpu]
    check(graph, library, params, gpu, expected)
    path = tmp_path / ("net.so" if shutil.which("cc") else "net.tar")
    library.export_library(path)
    params = nnvm.compiler.load_param_dict(nnvm.compiler.save_param_dict(params))
    check(nnvm.graph.load_json(graph.json()), tvm.runtime.load(path), params, gpu, expected)


def test_a_device_without_a_target_is_refused():
    with nnvm.compiler.build_config(op_name_device={"exp": "cuda"}):
        with pytest.raises(tvm.TVMError, match="the device of 'y' is cuda, but there are targets only for cpu"):
            nnvm.compiler.build(sym.exp(sym.Variable("x", shape=(1,)), name="y"), "llvm")
