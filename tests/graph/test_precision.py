"""`precision=`, and the merging of dense layers that read one input."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64
from tilewright import ops
from tilewright.dtype import FLOAT16
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.fusion import fuse, separate_storage
from tilewright.graph.passes import optimise
from tilewright.graph.passes.precision import lower_precision
from tilewright.graph.passes.siblings import merge_siblings


def residual_block(net):
    x = net.Relu(net.Conv(net.input(2, 4, 6, 6), net.random(8, 4, 1, 1), net.random(8)))
    x = net.MaxPool(x, kernel_shape=[2, 2])
    y = net.Conv(x, net.random(8, 8, 3, 3) / 8, pads=[1] * 4)
    return net.Softmax(net.GlobalAveragePool(net.Concat(net.Add(x, y), x, axis=1)), axis=1)


def narrowed(net, *outputs):
    """The outputs by the definitions of the rewritten graph's operators, and what they should be."""
    model, feeds = net.model(*outputs), net.feeds()
    graph = lower_precision(optimise(import_onnx(model, None)), FLOAT16)
    return evaluate_graph(graph, list(feeds.values())), in_float64(model, feeds)


@pytest.mark.parametrize(("precision", "least", "most"), [("float16", 1e-6, 3e-3), ("bfloat16", 1e-4, 3e-2)])
def test_the_interface_stays_float32(precision, least, most):
    net = Net()
    model, feeds = net.model(residual_block(net)), net.feeds()
    (ours,), (expected,) = tw.compile(model, precision=precision).run(feeds), in_float64(model, feeds)
    assert ours.dtype == np.float32
    assert least < np.linalg.norm(ours - expected) / np.linalg.norm(expected) < most


def test_kernels_pass_narrow_values_and_casts_add_no_kernel():
    net = Net()
    graph = optimise(import_onnx(net.model(residual_block(net)), None))
    wide, narrow = (fuse(separate_storage(each)) for each in (graph, lower_precision(graph, FLOAT16)))
    assert len(narrow) == len(wide)
    assert {y.dtype for group in narrow[:-1] for y in group.outputs} == {"float16"}


def test_a_cpu_keeps_the_residual_stream_in_float32():
    net = Net()
    x = net.LayerNormalization(net.input(4, 16), net.random(16))
    x = net.LayerNormalization(net.Add(x, net.MatMul(x, net.random(16, 16))), net.random(16))
    steps = tw.compile(net.model(x), precision="bfloat16")._plan.steps
    assert [sorted(str(y.dtype) for y in step.writes) for step in steps[:2]] == [["bfloat16", "float32"], ["float32"]]


def test_values_beyond_the_range_stay_float32():
    net = Net()
    x = net.MatMul(net.input(3, 8), net.random(8, 8))
    grown = net.Exp(net.Add(net.Abs(x), 20.0))
    masked = net.Add(x, net.feed(np.full((3, 1), -1e30, "float32")))
    outputs = [net.Div(y, net.ReduceSum(y, [1])) for y in (grown, masked)]
    for ours, expected in zip(*narrowed(net, *outputs), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0.02)


def test_coordinates_stay_exact():
    net = Net()
    positions = net.Add(net.Cast(net.feed(np.arange(5000, 5008)), to=1), 0.5)
    assert_close(*narrowed(net, net.Sub(positions, net.ReduceMax(positions))))


@pytest.mark.parametrize(("precision", "message"), [("fp16", "one of 'float32'"), (16, "not 16"), ("tf32", "sm_80")])
def test_a_precision_that_is_not_to_be_had(precision, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(net.Relu(net.input(3))), precision=precision)


def test_siblings_merge_unless_they_have_an_activation():
    net = Net()
    x = net.input(2, 5, 6)
    biased = [net.Add(net.random(columns), net.MatMul(x, net.random(6, columns))) for columns in (8, 16, 8)]
    plain = [net.MatMul(x, net.random(6, 8)) for _ in range(2)]
    model, feeds = net.model(net.Relu(biased[0]), *map(net.Softmax, biased[1:] + plain)), net.feeds()
    graph = merge_siblings(import_onnx(model, None))
    assert sorted(node.output.shape[-1] for node in graph.nodes if node.op is ops.matmul) == [8, 16, 24]
    assert_close(evaluate_graph(graph, list(feeds.values())), in_float64(model, feeds))


def test_narrow_siblings_merge_with_their_wide_biases():
    net = Net(dtype="float16")
    x = net.input(5, 6)
    layers = [net.Gemm(x, net.random(6, columns), net.random(columns)) for columns in (8, 16)]
    model, feeds = net.model(*map(net.Softmax, layers)), net.feeds()
    graph = merge_siblings(optimise(import_onnx(model, None)))
    assert [node.output.shape[-1] for node in graph.nodes if node.op is ops.matmul] == [24]
    assert_close(evaluate_graph(graph, list(feeds.values())), in_float64(model, feeds))
