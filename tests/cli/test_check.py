"""`run --check`, on a sound compiler and on one with a fault planted in it."""

import numpy as np
import onnx
import pytest

from nets import Net
from tilewright.codegen.llvm import expressions
from tilewright.kernels import group


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")  # its key can't know of what is planted
    net = Net()
    x = net.Relu(net.input(3, 8))
    y = net.Add(net.MatMul(x, net.random(8, 8), name="dense"), x, name="skip")
    y = net.Div(net.Softmax(y, name="weights"), net.input(8), name="ratio")
    proto = net.model(net.Abs(net.Neg(y)), net.ArgMax(x, axis=1))
    proto.graph.node.reverse()
    onnx.save(proto, "net.onnx")


def test_a_sound_model_passes(tilewright, model):
    facts = tilewright("run", "net.onnx", "--check", "--json").json()
    assert 0 < facts["error"] < 1e-5 and facts["tolerance"] == 1e-4
    assert "(limit 1e-02)" in tilewright("run", "net.onnx", "--check", "--precision", "float16").out
    assert "--tolerance is 1e-12" in tilewright("run", "net.onnx", "--check", "--tolerance", "1e-12").err


def test_a_wrong_instruction_is_traced_to_its_node(tilewright, model, monkeypatch):
    monkeypatch.setitem(expressions._INSTRUCTIONS, "div", ("fmul", "sdiv", "udiv"))
    result = tilewright("run", "net.onnx", "--check")
    assert result.status == 1 and "The first node that differs is 'weights' (Softmax)." in result.err


def test_a_fault_that_only_fusion_shows(tilewright, model, monkeypatch):
    monkeypatch.setattr(group, "_uniform", lambda value, element, real=group._uniform: real(value, element * 1.01))
    result = tilewright("run", "net.onnx", "--check")
    assert result.status == 1 and "differs is 'skip' (Add).\nIt is computed in one kernel with 'dense'" in result.err


def test_what_cannot_be_checked(tilewright):
    net = Net()
    onnx.save(net.model(net.QuickGelu(net.input(3), domain="com.microsoft")), "contrib.onnx")
    np.save("x.npy", np.ones(3, "float32"))
    assert "reference evaluator can't run it" in tilewright("run", "contrib.onnx", "x.npy", "--check").err
    assert "needs the model's ONNX file" in tilewright("run", "saved.tw", "--check").err
    assert "goes with --check" in tilewright("run", "contrib.onnx", "--tolerance", "1").err


def test_a_loop_with_no_condition(tilewright):
    text = """<ir_version: 10, opset_import: ["" : 21]> net (float[3] x, int64 turns) => (float[3] y) {
        y = Loop(turns, , x) <body = b (int64 i, bool c, float[3] h) => (bool more, float[3] next) {
            more = Identity(c)
            next = Add(h, x)
        }>
    }"""
    onnx.save(onnx.parser.parse_model(text), "loop.onnx")
    assert tilewright("run", "loop.onnx", "--check", "--json").json()["error"] == 0
