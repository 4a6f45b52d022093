"""Recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, check, in_float64, in_onnxruntime
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(net, kind, x, units, *more, inputs=5, weight=lambda array: array, **options):
    directions, width = 1 + (options.get("direction") == "bidirectional"), GATES[kind] * units
    w, r = (weight(net.random(directions, width, n) / np.array(n**0.5, net.dtype)) for n in (inputs, units))
    operands = (x, w, r, net.random(directions, 2 * width), *more)
    return getattr(net, kind)(*operands, hidden_size=units, outputs=2 + (kind == "LSTM"), **options)


def test_every_option_by_kernels_and_by_definition():
    net = Net()
    x, lengths = net.input(4, 7, 5), net.feed([4, 1, 2, 3, 4, 4, 2], "int32")
    states = (net.input(2, 7, 19), net.input(2, 7, 19), net.random(2, 57))
    names = ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Affine"]
    unusual = {"activations": names, "activation_alpha": [0.3, 1.1, 0.2, 0.7], "activation_beta": [0.4, 0.8, 0.1]}
    outputs = [
        *layer(net, "LSTM", x, 19, lengths, *states, direction="bidirectional", clip=1.5, **unusual),
        layer(net, "LSTM", x, 3, input_forget=1, weight=net.feed)[2],
        *layer(net, "GRU", x, 19, lengths, states[0], direction="bidirectional"),
        layer(net, "GRU", x, 8, direction="reverse", linear_before_reset=1, clip=0.9)[0],
        layer(net, "RNN", x, 9, lengths, activations=["Relu"])[1],
    ]
    check(net, *outputs, reference=in_onnxruntime)
    model, feeds = net.model(*outputs), net.feeds()
    assert_close(evaluate_graph(import_onnx(model), list(feeds.values())), in_onnxruntime(model, feeds))


def test_threads_share_the_units_at_any_length_and_batch():
    net = Net()
    outputs = layer(net, "RNN", net.input("time", "batch", 5), 290)
    sizes = [{"time": 1 + batch % 4 * 9, "batch": batch} for batch in (1, 2, 3, 4, 5, 6, 55)]
    model = check(net, *outputs, reference=in_onnxruntime, sizes=sizes, threads=3)
    assert "rnn" in [step.name for step in model._plan.steps]
    assert [y.shape for y in model.run(net.feeds(time=2, batch=0))] == [(2, 1, 0, 290), (1, 0, 290)]
    assert not model.run(net.feeds(time=0, batch=2))[1].any()


@pytest.mark.parametrize(("target", "kind"), [("cuda", "GRU"), ("opencl", "LSTM")])
def test_on_a_gpu_from_a_saved_file(require_gpu, tmp_path, target, kind):
    net = Net()
    model = net.model(layer(net, kind, net.input(5, "time", 5), 9, layout=1, direction="bidirectional")[0])
    tw.compile(model, require_gpu(target)).save(tmp_path / "layer.tw")
    feeds = net.feeds(time=3)
    assert_close(tw.load(tmp_path / "layer.tw").run(feeds), in_float64(model, feeds))


def test_what_doesnt_fit_is_refused():
    net = Net()
    x = net.input(2, 3, 5)
    for output, message in [
        (layer(net, "GRU", x, 4, None, net.random(1, 2, 4))[0], r"initial state must have the shape \(1, 3, 4\)"),
        (layer(net, "RNN", x, 4, activations=["Swish"])[0], "unknown activation 'swish'"),
        (layer(net, "LSTM", x, 4, activations=["Tanh"])[0], "takes 3 activations"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.compile(net.model(output))
    too_long = layer(net, "RNN", x, 4, net.feed([1, 3, 2], "int32"))[0]
    with pytest.raises(tw.Error, match="out of range"):
        tw.compile(net.model(too_long)).run(net.feeds())
