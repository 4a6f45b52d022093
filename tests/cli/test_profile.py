import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net
from tilewright.compiler import roofline

AWKWARD_NAME = '</title><script>alert("x")</script> & [/b] \x1b[2J'
SHOWN_NAME = AWKWARD_NAME.replace("\x1b", r"\x1b")


def save_layers(folder, dtype="float32"):
    net = Net(dtype=dtype)
    y = net.Relu(net.MatMul(net.input("n", 32, name="x"), net.random(32, 48), name="dense"), name=AWKWARD_NAME)
    onnx.save(net.model(net.Softmax(y, axis=0, name="softmax")), folder / "layers.onnx")


@pytest.fixture
def profile(tilewright, folder, monkeypatch):
    """Runs the command with brief measurements of the roofline."""
    save_layers(folder)
    monkeypatch.setattr(roofline, "_TRIAL_SECONDS", 1e-4)
    return lambda *options: tilewright("profile", "layers.onnx", "--shape", "x=8x32", "--runs", "3", *options)


def test_figures_follow_from_the_model_and_the_times(tilewright, profile):
    tilewright("compile", "layers.onnx")
    report = tilewright("profile", "layers.tw", "--shape", "x=8x32", "--runs", "3", "--json").json()
    (roof,), (dense, softmax) = report["rooflines"], report["kernels"]
    assert (dense["name"], dense["nodes"], softmax["nodes"]) == ("matmul", ["dense", AWKWARD_NAME], ["softmax"])
    assert (dense["flops"], dense["bytes"]) == (8 * 48 * (2 * 32 + 1), 4 * (8 * 32 + 32 * 48 + 8 * 48))
    assert (report["runs"], softmax["start_ms"]) == (3, dense["ms"])
    assert report["kernels_ms"] == pytest.approx(dense["ms"] + softmax["ms"])
    for kernel in (dense, softmax):
        least = {"compute": kernel["flops"] / roof["gflops"] / 1e6, "memory": kernel["bytes"] / roof["gbps"] / 1e6}
        assert kernel["gflops"] * kernel["ms"] == pytest.approx(kernel["flops"] / 1e6)
        assert kernel["roofline_share"] == pytest.approx(max(least.values()) / kernel["ms"])
        assert kernel["bound"] == max(least, key=least.get)


@pytest.mark.slow
def test_winograd_is_rated_by_the_products_that_it_makes():
    net = Net()
    y = net.Conv(net.input(1, 64, 24, 24), net.random(64, 64, 3, 3), pads=[1] * 4)
    (step,) = [step for step in tw.compile(net.model(y), threads=1)._plan.steps if step.name == "winograd"]
    assert step.flops in [2 * 64 * 64 * (24 // outputs) ** 2 * (outputs + 2) ** 2 for outputs in (2, 4)]


def test_the_turns_of_a_loop_add_up_and_a_branch_not_taken_is_left_out(tilewright, profile):
    text = """<ir_version: 10, opset_import: ["" : 21]> net (float[8, 8] x, int64 turns, bool c) => (float[8, 8] y) {
        z = Loop(turns, , x) <body = b (int64 i, bool d, float[8, 8] h) => (bool e, float[8, 8] product) {
            e = Identity(d)
            product = MatMul(h, x)
        }>
        y = If(c) <then_branch = a () => (float[8, 8] p) { p = Neg(z) },
                   else_branch = b () => (float[8, 8] q) { q = Exp(z) }>
    }"""
    onnx.save(onnx.parser.parse_model(text), "loop.onnx")
    np.save("turns.npy", np.int64(3))
    kernels = tilewright("profile", "loop.onnx", "turns=turns.npy", "--runs", "2", "--json").json()["kernels"]
    flops = {node: kernel["flops"] for kernel in kernels for node in kernel["nodes"]}
    assert flops["product"] == 3 * 2 * 8**3 and "p" in flops and "q" not in flops


def test_table(profile):
    header, first, second, *rest = profile("--in-order").out.splitlines()
    assert header.split() == ["step", "kernel", "ms", "time", "GFLOP/s", "GB/s", "roofline", "bound", "nodes"]
    assert (first.split()[:2], first[header.index("nodes") :]) == (["0", "matmul"], f"dense, {SHOWN_NAME}")
    assert second.endswith("softmax")
    assert rest[-1].startswith("roofline  cpu: ")


def test_trace(profile, folder):
    kernels = profile("--trace", "trace.json", "--json").json()["kernels"]
    spans = [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [span["args"] for span in spans] == kernels
    assert (spans[0]["ts"], spans[1]["ts"]) == (0, spans[0]["dur"])
    assert spans[1]["dur"] == pytest.approx(kernels[1]["ms"] * 1000)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_page_stands_alone_and_names_stay_text(profile, folder):
    assert profile("--html", "page.html").status == 0
    page = Page(folder / "page.html")
    assert [page.tags.count(tag) for tag in ("svg", "rect", "circle", "script")] == [2, 2, 2, 0]
    assert {value for name, value in page.attributes if name in ("href", "src")} == {"#step0", "#step1"}
    assert {value for name, value in page.attributes if name == "id"} == {"step0", "step1"}
    assert f"dense, {SHOWN_NAME}" in page.texts


@pytest.mark.parametrize("shape", [(0, 3), (2, 3)], ids=["nothing to do", "only a copy"])
def test_a_model_that_computes_nothing(tilewright, profile, folder, shape):
    net = Net()
    onnx.save(net.model(net.Transpose(net.input(*shape))), folder / "idle.onnx")
    options = ["--shape", "x0={}x{}".format(*shape), "--runs", "1", "--html", "page.html", "--trace", "trace.json"]
    assert tilewright("profile", "idle.onnx", *options).status == 0
    assert "circle" not in Page(folder / "page.html").tags


@pytest.mark.parametrize("option", ["--html=layers.onnx", "--trace=layers.onnx", "--html=nowhere/page.html"])
def test_a_file_that_must_not_or_cannot_be_written(profile, folder, option):
    before = (folder / "layers.onnx").read_bytes()
    result = profile(option)
    assert (result.status, result.out) == (1, "")
    assert option.split("=")[1] in result.err
    assert (folder / "layers.onnx").read_bytes() == before


@pytest.mark.parametrize(("kind", "dtype"), [("opencl", "float32"), ("cuda", "float16")])
def test_on_a_gpu(profile, folder, require_gpu, kind, dtype):
    save_layers(folder, dtype)
    report = profile("--target", require_gpu(kind), "--json").json()
    assert [roof["device"] for roof in report["rooflines"]] == [kind]
    assert all(kernel["device"] == kind and kernel["roofline_share"] > 0 for kernel in report["kernels"])
