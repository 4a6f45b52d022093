"""Quantising on calibration data, against ONNX Runtime in float32 on other inputs."""

import itertools
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from nets import Net, in_onnxruntime
from tilewright import calibration


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def weights(net, *shape, depth):
    return net.random(*shape) / np.float32(depth**0.5)


def dense_net():
    net = Net(rows=16)
    return net, net.model(net.Add(net.MatMul(net.input("rows", 32, name="x"), weights(net, 32, 16, depth=32)), [1.0]))


def int8(model, feeds, **options):
    return tw.compile(model, precision="int8", calibration=feeds, threads=1, **options)


@pytest.fixture(scope="module")
def dense():
    net, model = dense_net()
    feeds = [net.feeds() for _ in range(16)]
    return net, model, feeds, int8(model, feeds)


def test_convolutions_keep_their_values_and_the_report_tells_the_error():
    net = Net()
    x = net.Conv(net.input(2, 8, 7, 7), weights(net, 16, 8, 3, 3, depth=72), net.random(16), pads=[1] * 4, name="plain")
    x = net.Relu(net.BatchNormalization(x, 2 ** net.random(16), net.random(16), net.random(16), 2 ** net.random(16)))
    x = net.Conv(x, weights(net, 16, 1, 1, 1, depth=1), group=16, name="depthwise")
    y = net.Conv(x, weights(net, 8, 8, 3, 3, depth=72), pads=[1] * 4, strides=[2, 2], group=2, name="grouped")
    model, feeds = net.model(y), [net.feeds() for _ in range(12)]
    compiled = int8(model, iter(feeds))
    report = compiled.quantisation
    assert [(x.name, x.precision) for x in report.layers] == [
        ("plain", "int8"),
        ("depthwise", "float32"),
        ("grouped", "int8"),
    ]
    assert report.samples == 24 and "depthwise: it is depthwise" in str(report)
    on_feeds = error(*(np.array([run(x) for x in feeds]) for run in (compiled.run, lambda x: in_onnxruntime(model, x))))
    assert report.error == pytest.approx(on_feeds, rel=0.02)
    held_out = net.feeds()
    assert 1e-3 < error(compiled.run(held_out)[0], in_onnxruntime(model, held_out)[0]) < 0.03


def test_outliers_in_channels_and_in_rows_cost_little():
    """With one scale for the whole tensor, either would leave the ordinary values a code or two."""
    net = Net(rows=64)
    loud = np.where(np.arange(64) < 2, 60, 1).astype("float32")
    first = net.MatMul(net.input("rows", 64, name="a"), weights(net, 64, 16, depth=64) / loud[:, None], name="channels")
    second = net.MatMul(net.input("rows", 64, name="b"), weights(net, 64, 16, depth=64), name="rows")

    def feed(rows):
        made = net.feeds(rows=rows)
        made["b"][0] *= 100
        return {"a": (made["a"] + 5) * loud, "b": made["b"]}

    model = net.model(first, second)
    compiled = int8(model, [feed(64) for _ in range(8)])
    assert [x.precision for x in compiled.quantisation.layers] == ["int8", "int8"]
    assert compiled.quantisation.layers[1].note == "scales by row"
    held_out = feed(37)
    for actual, expected in zip(compiled.run(held_out), in_onnxruntime(model, held_out), strict=True):
        assert error(actual[1:], expected[1:]) < 0.02
    assert compiled.run({"a": held_out["a"][:0], "b": held_out["b"][:0]})[1].shape == (0, 16)


def test_a_sensitive_layer_stays_wide_and_classes_are_judged_by_their_scores():
    net = Net()
    x, w = net.input(64, 32), weights(net, 32, 32, depth=32)
    near = net.MatMul(net.input(64, 32), w, name="cancels")
    nothing = net.Sub(near, net.Transpose(net.MatMul(w.T.copy(), net.Transpose("x1"))))
    scores = net.Add(net.MatMul(x, weights(net, 32, 32, depth=32), name="robust"), net.Mul(nothing, 100.0))
    model = net.model(net.ArgMax(scores, axis=1, name="class"))
    report = int8(model, [net.feeds() for _ in range(4)]).quantisation
    layers = {layer.name: layer for layer in report.layers}
    assert (layers["robust"].precision, layers["cancels"].precision) == ("int8", "float32")
    assert layers["cancels"].harm > 0.3 > 0.02 > layers["robust"].harm
    assert list(report.errors) == ["what decides class"] and report.error < 0.02


def test_max_error_is_kept(dense):
    net, model, feeds, _ = dense
    compiled, feed = int8(model, feeds, max_error=1e-4), net.feeds()
    assert compiled.quantisation.error == 0
    assert error(compiled.run(feed)[0], in_onnxruntime(model, feed)[0]) < 1e-6


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_input_that_is_not_finite_is_an_error(dense, value):
    net, *_, compiled = dense
    feed = net.feeds()
    feed["x"][3, 5] = value
    with pytest.raises(tw.Error, match="input 'x' holds a NaN or an infinity"):
        compiled.run(feed)


def test_it_can_be_saved_and_copied(dense, tmp_path):
    net, *_, compiled = dense
    compiled.save(tmp_path / "model.tw")
    x, copy = net.feeds()["x"], pickle.loads(pickle.dumps(compiled))
    assert (tw.load(tmp_path / "model.tw")(x) == compiled(x)).all()
    assert copy.quantisation == compiled.quantisation


def test_the_cache_goes_by_the_data(dense, monkeypatch):
    net, model, feeds, expected = dense
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "1")

    def stages_and_model(data, **options):
        stages = set()
        return stages, int8(model, data, progress=lambda stage, *_: stages.add(stage), **options)

    def refilled():
        buffer = np.empty_like(feeds[0]["x"])
        for feed in feeds:
            buffer[:] = feed["x"]
            yield {"x": buffer}

    x = net.feeds()["x"]
    assert "calibrating" in stages_and_model(feeds)[0]
    stages, again = stages_and_model(refilled())
    assert "calibrating" not in stages and again.quantisation == expected.quantisation
    assert (again(x) == expected(x)).all()
    stages, other = stages_and_model([*feeds[:-1], {"x": feeds[-1]["x"] * 1.5}])
    assert "calibrating" in stages and (other(x) != expected(x)).any()
    assert "calibrating" in stages_and_model(feeds, max_error=0.5)[0]


def test_bad_data_and_options_are_refused(dense, monkeypatch):
    _, model, feeds, _ = dense
    x = feeds[0]["x"]
    monkeypatch.setattr(calibration, "MOST_FEEDS", 50)
    for data, message in [
        (None, "needs calibration data"),
        ([], "is empty"),
        (feeds[0], "iterable of dictionaries"),
        ([x], "feed 0 must be a dictionary"),
        (itertools.repeat(feeds[0]), "at most 50 feeds"),
        ([{"x": "text"}], "must be an array of numbers"),
        ([*feeds, {"y": x}], "feed 16 doesn't fit.*input 'x' is missing"),
        ([{"x": x.astype("float64")}], "float64 values"),
        ([{"x": x[:, :5]}], r"shape \(16, 5\)"),
        ([{"x": x * np.nan}], "'x' of calibration feed 0 holds a NaN"),
        ([{"x": np.where(x > 2, np.inf, x)}], "an infinity to the layer"),
        ([{"x": x[:1]}] * 9, "too little.*there are 1"),
        ([{"x": x[:0]}], "too little.*there are 0"),
    ]:
        with pytest.raises(tw.Error, match=message):
            int8(model, data)
    for options, message in [
        ({"precision": "float16"}, "calibration is for the precisions"),
        ({"precision": "int8", "weights": "int4"}, "can't apply"),
        ({"precision": "int8", "max_error": 0}, "must be a positive number"),
        ({"precision": "float8"}, "from sm_89 on"),
        ({"precision": "float8", "target": "cuda -arch=sm_86"}, "from sm_89 on"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.compile(model, calibration=feeds, **options)


def test_state_is_calibrated_as_an_input():
    net = Net()
    total = net.Add(net.input(8, 32, name="x"), net.input(8, 32, name="h"))
    model = net.model(net.Tanh(net.MatMul(total, weights(net, 32, 32, depth=64)), name="next"))
    compiled = int8(model, [net.feeds() for _ in range(4)], state={"h": "next"})
    session, h = compiled.session(), np.zeros((8, 32), "float32")
    for _ in range(3):
        x = net.feeds()["x"]
        session.run({"x": x})
        (h,) = in_onnxruntime(model, {"x": x, "h": h})
    assert 1e-4 < error(session.read()["h"], h) < 0.02


def test_what_comes_before_control_flow_is_quantised():
    net = Net()
    x, w = net.input(16, 32, name="x"), weights(net, 32, 32, depth=32)
    keep = net.input(16, dtype="bool", name="keep")
    late = net.MatMul(net.Compress(x, keep, axis=0), w, name="late")
    kept = net.Compress(net.MatMul(x, w, name="early"), keep, axis=0)
    model, feeds, feed = net.model(kept, late), [net.feeds() for _ in range(4)], net.feeds()
    compiled = int8(model, feeds)
    assert [(x.name, x.precision) for x in compiled.quantisation.layers] == [("early", "int8"), ("late", "float32")]
    errors = list(map(error, compiled.run(feed), in_onnxruntime(model, feed)))
    assert errors[1] < 1e-6 < 1e-3 < errors[0] < 0.02
    with pytest.raises(tw.Error, match="input 'x' holds a NaN"):
        compiled.run(feed | {"x": feed["x"] * np.nan})
    with pytest.raises(tw.Error, match="within or after those, as 'late' does"):
        int8(net.model(late), feeds)


def test_a_library_for_c_gives_the_same_bits(dense, tmp_path, require_programs):
    require_programs("cc", "ld")
    net, *_, compiled = dense
    compiled.save(tmp_path / "model.so")
    example, x = Path(__file__).parents[2] / "examples" / "run_model.c", net.feeds()["x"]
    subprocess.run(["cc", example, "-I.", "model.so", "-Wl,-rpath,$ORIGIN", "-o", "run"], cwd=tmp_path, check=True)
    x.tofile(tmp_path / "x")
    subprocess.run(["./run", str(len(x)), "x", "y"], cwd=tmp_path, check=True)
    assert (tmp_path / "y").read_bytes() == compiled(x).tobytes()


def test_float8_gives_the_products_of_rounded_factors(require_gpu):
    require_gpu("cuda", "sm_89")
    net, model = dense_net()
    compiled = tw.compile(model, "cuda -arch=sm_89", precision="float8", calibration=[net.feeds() for _ in range(8)])
    feed = net.feeds(rows=40)
    assert [layer.precision for layer in compiled.quantisation.layers] == ["float8"]
    actual = error(compiled.run(feed)[0], in_onnxruntime(model, feed)[0])
    assert actual == pytest.approx(compiled.quantisation.error, rel=0.2) and 0.01 < actual < 0.04
    assert any(b"f32.e4m3.e4m3" in kernel.source for kernel in compiled._plan.kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size"), [("float8", 1), ("int8", 1), ("float8", 1e5)])
def test_what_lies_between_a_gpus_layers_is_float16_if_it_fits(precision, size, require_gpu):
    require_gpu("cuda")
    net = Net()
    hidden = net.MatMul(net.input(130, 128), weights(net, 128, 128, depth=128) * np.float32(size))
    model = net.model(net.MatMul(net.LayerNormalization(hidden, net.random(128)), weights(net, 128, 32, depth=128)))
    compiled = tw.compile(model, "cuda -arch=sm_90a", precision=precision, calibration=[net.feeds() for _ in range(4)])
    feed = net.feeds()
    assert error(compiled.run(feed)[0], in_onnxruntime(model, feed)[0]) == pytest.approx(
        compiled.quantisation.error, rel=0.2
    )
    assert any(b"tw_float32_to_float16" in kernel.source for kernel in compiled._plan.kernels) == (size == 1)


@pytest.mark.slow
def test_a_pytorch_module_with_a_buffer_that_it_changes():
    torch = pytest.importorskip("torch")

    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(32, 16)
            self.register_buffer("total", torch.zeros(16))

        def forward(self, x):
            y = self.linear(x)
            self.total += y.sum(0)
            return y + self.total

    torch.manual_seed(0)
    module, x = Running().eval(), torch.randn(8, 32)
    feeds = ({"x": torch.randn(8, 32), "total": torch.zeros(16)} for _ in range(20))
    session = int8(module, feeds, example_inputs=x).session()
    with torch.no_grad():
        for _ in range(2):
            assert 1e-4 < error(session(x.numpy()), module(x).numpy()) < 0.03
