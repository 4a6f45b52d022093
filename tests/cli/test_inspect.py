from dataclasses import replace
from pathlib import Path

import onnx

import tilewright as tw
from nets import Net


def save_layers(rows="n"):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(rows, 3, name="x"), net.random(3, 16), name="first"), name="act")
    onnx.save(net.model(net.MatMul(hidden, net.random(16, 2), name="y")), "m.onnx")


def test_a_model_is_described_without_compiling(tilewright):
    save_layers()
    assert tilewright("inspect", "m.onnx", "--json").json() == {
        "opset": 21,
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n", 3]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["n", 2]}],
        "operators": {"MatMul": 2, "Relu": 1},
        "unsupported": {},
        "problem": None,
    }
    assert "y: float32 [5, 2]" in tilewright("inspect", "m.onnx", "--shape", "x=5x3").out


def test_all_that_is_unsupported_is_named(tilewright):
    net = Net()
    words = net.StringConcat(*[net.input(2, dtype="object")] * 2, name="join\x1b")
    onnx.save(net.model(words, net.Relu(net.Mystery(net.input(2), name="odd"))), "m.onnx")
    facts = tilewright("inspect", "m.onnx", "--json").json()
    assert facts["unsupported"] == {"StringConcat": ["join\x1b"], "Mystery": ["odd"]}
    assert facts["inputs"][0] == {"name": "x0", "dtype": "string", "shape": [2]}
    assert "StringConcat: join\\x1b" in tilewright("inspect", "m.onnx").out
    assert tilewright("inspect", "m.onnx", "--compile").status == 1

    net = Net()
    onnx.save(net.model(net.Relu(net.input(2), name="act", slope=2.0)), "m.onnx")
    first_line = tilewright("inspect", "m.onnx").out.splitlines()[0]
    assert "node 'act' (Relu): the attribute 'slope' is not supported" in first_line


def test_steps_arena_and_source(tilewright):
    save_layers()
    facts = tilewright("inspect", "m.onnx", "--source", "out/kernels", "--json").json()
    (plan,) = facts["plans"]
    assert [(step["nodes"], step["writes"][0]["slot"]) for step in plan["steps"]] == [
        (["first", "act"], 0),
        (["y"], None),
    ]
    assert plan["arena"] == [{"device": "cpu", "bytes": "n * 64"}]
    assert len(facts["files"]) == 2 and all("define " in Path(file).read_text() for file in facts["files"])
    text = tilewright("inspect", "m.onnx", "--compile", "--shape", "x=2x3").out
    assert "matmul(first, act) -> float32 [2, 16] in slot 0" in text and "128 bytes in 1 slot" in text


def test_a_saved_model_for_another_machine(tilewright, require_compiler, folder):
    require_compiler("cuda")
    save_layers(rows=2)
    plan = tw.compile("m.onnx", "cuda -arch=sm_80")._plan
    kernels = tuple(replace(kernel, name="../" + kernel.name) for kernel in plan.kernels)
    tw.Model(replace(plan, kernels=kernels), 1).save("m.tw")
    facts = tilewright("inspect", "m.tw", "--source", "out", "--json").json()
    assert [step["nodes"] for step in facts["plans"][0]["steps"]] == [["first", "act"], ["y"]]
    assert sorted(folder.rglob("*.cu")) == [folder / file for file in facts["files"]] == sorted(folder.glob("out/*"))
    assert "__global__" in Path(facts["files"][0]).read_text()
    assert "already compiled" in tilewright("inspect", "m.tw", "--target", "cpu").err


def test_a_model_with_a_size_from_data(tilewright):
    net = Net()
    onnx.save(net.model(net.Neg(net.NonZero(net.input(4)), name="y")), "m.onnx")
    assert "y: int64 [1, ?]" in tilewright("inspect", "m.onnx").out
    assert "slot 1     size#" in tilewright("inspect", "m.onnx", "--compile").out
