"""An ONNX operator rounds narrow floats once, at its result. Each case overflows or cancels if it rounds sooner."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, in_onnxruntime
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.passes import optimise

MICROSOFT = {"domain": "com.microsoft"}


def full(net, value, *shape):
    return np.full(shape, value, net.dtype)


def products(net):
    rows, weights, bias = net.feed(full(net, 40, 2, 64)), full(net, 40, 64, 8), full(net, -60000, 8)
    image, filters = net.feed(full(net, 40, 1, 64, 2, 2)), full(net, 40, 8, 64, 1, 1)
    residual = net.feed(full(net, -30000, 1, 8, 2, 2))
    return [
        net.Gemm(rows, weights, alpha=1 / 64),
        net.Gemm(rows, weights, bias),
        net.Gemm(rows, weights, bias, beta=1.7),
        net.Conv(image, filters, bias),
        net.ConvTranspose(image, full(net, 40, 64, 8, 2, 2), bias, strides=[2, 2]),
        net.Einsum(rows, weights, full(net, 1 / 1024, 8), equation="ik,kj,j->i"),
        net.Einsum(net.feed(full(net, 2000, 2, 64)), full(net, 1 / 64, 2), equation="ik,i->i"),
        net.FusedMatMul(rows, weights, alpha=1 / 64, **MICROSOFT),
        net.FusedGemm(rows, weights, alpha=-1.0, activation="LeakyRelu", activation_alpha=0.01, **MICROSOFT),
        net.FusedConv(image, filters, full(net, -30000, 8), residual, activation="Relu", **MICROSOFT),
    ]


def norms(net):
    # The biases all but cancel the scaled values.
    row = np.array([3, -1, -1, -1], net.dtype)
    scale, bias = full(net, 1000, 4), np.array([-1720, 576, 576, 576], net.dtype)
    x, channels = net.feed(row[None, None]), net.feed(row[None, :, None])
    large = net.feed(row[None, None] * np.array(16384, net.dtype))
    return [
        net.LayerNormalization(x, scale, bias),
        net.InstanceNormalization(x, scale[:1], bias[1:2]),
        net.GroupNormalization(channels, scale, bias, num_groups=1),
        net.SkipLayerNormalization(large, large, scale, bias, **MICROSOFT),
        net.SkipSimplifiedLayerNormalization(large, large, scale, **MICROSOFT),
        net.MeanVarianceNormalization(net.feed(np.array([300, 302, 304, 310], net.dtype)), axes=[0]),
    ]


def elementwise(net):
    x, large = net.feed(net.random(500) * np.array(3, net.dtype)), net.feed(full(net, 60000, 500))
    updates = np.array([60000, 60000, -60000], net.dtype)
    return [
        net.Sum(large, large, net.Neg(large)),
        net.Sum(large, x, net.Neg(large), full(net, 3, 1)),
        net.ReduceSumSquare(net.feed(full(net, 1e-4, 4096))),
        net.ScatterElements(net.feed(full(net, 1, 2)), [0, 0, 0], updates, reduction="add"),
        net.LeakyRelu(net.Neg(large), alpha=1e-8),
        net.ThresholdedRelu(net.feed(full(net, 1, 2)), alpha=0.9999),
        net.Selu(x),
        net.HardSwish(x),
        net.Mish(x),
        net.Softsign(x),
        net.Celu(x, alpha=0.3),
        net.Shrink(x, bias=0.3001, lambd=0.3),
        net.QuickGelu(net.Abs(x), **MICROSOFT),
        net.BiasGelu(net.Abs(x), net.random(500) / np.array(9, net.dtype), **MICROSOFT),
    ]


def in_float32(model, feeds):
    model = copy.deepcopy(model)
    for x in model.graph.input:
        x.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for weight in model.graph.initializer:
        if weight.data_type != onnx.TensorProto.INT64:
            wide = onnx.numpy_helper.to_array(weight).astype("float32")
            weight.CopyFrom(onnx.numpy_helper.from_array(wide, weight.name))
    return in_onnxruntime(model, {name: x.astype("float32") for name, x in feeds.items()})


def check_rounded_once(cases, dtype, target):
    net = Net(dtype=dtype)
    outputs = cases(net)
    model, feeds = net.model(*outputs), net.feeds()
    results = tw.compile(model, target, threads=1).run(feeds)
    limits = ml_dtypes.finfo(dtype)
    for name, ours, exact in zip(outputs, results, in_float32(model, feeds), strict=True):
        assert ours.dtype == dtype
        # Half a unit in the last place, and a tenth of that for float32's own error.
        unit = np.maximum(2.0 ** np.floor(np.log2(np.abs(exact) + 1e-30)), float(limits.tiny)) * float(limits.eps)
        assert (np.abs(ours.astype("float32") - exact) <= 0.55 * unit).all(), name


@pytest.mark.parametrize("cases", [products, norms, elementwise])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_on_the_cpu(cases, dtype):
    check_rounded_once(cases, dtype, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("cases", [products, norms, elementwise])
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_on_gpus(cases, kind, require_gpu):
    check_rounded_once(cases, "float16", require_gpu(kind))


def test_the_factors_of_products_stay_narrow():
    net = Net(dtype="float16")
    graph = optimise(import_onnx(net.model(*products(net)[:5])))
    factors = [x for node in graph.nodes if node.op.name.startswith(("matmul", "conv")) for x in node.operands]
    assert len(factors) == 10 and all(x.dtype == "float16" for x in factors)


def test_a_layer_is_still_one_step():
    net = Net(dtype="float16")
    y = net.Relu(net.Gemm(net.input(4, 16), net.random(16, 16), net.random(16), alpha=0.3))
    model = tw.compile(net.model(net.LayerNormalization(y, *net.random(2, 16))), threads=1)
    assert [[port.dtype for port in step.writes] for step in model._plan.steps] == [["float16"], ["float16"]]
