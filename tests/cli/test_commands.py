import dataclasses

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import resnet
from tilewright.runtime.cpu import available_cores
from tilewright.runtime.saved import load_plan


@pytest.mark.parametrize("inputs", ["x.npy y.npy", "y=y.npy x=x.npy", "y.npy x=x.npy", "xy.npz"])
def test_run_takes_inputs_by_position_or_name(tilewright, example, inputs):
    x, y = example
    assert tilewright("run", "sub.onnx", *inputs.split(), "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), x - y)


def test_run_writes_every_output_under_its_name(tilewright, example):
    x, y = example
    report = tilewright("run", "both.onnx", "xy.npz", "-o", "out.npz", "--json").json()
    assert report["outputs"] == [{"name": name, "dtype": "float32", "shape": [4, 3]} for name in ("difference", "file")]
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["difference"], x - y)
        np.testing.assert_array_equal(outputs["file"], x * y)


def test_compiled_file_runs_without_its_source(tilewright, example, folder):
    x, y = example
    report = tilewright("compile", "sub.onnx", "--json").json()
    assert report["file"] == "sub.tw"
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 3]}
    (folder / "sub.onnx").unlink()
    assert tilewright("run", "sub.tw", "xy.npz", "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), x - y)


def test_shape_fixes_symbolic_sizes(tilewright, example):
    report = tilewright("compile", "sub.onnx", "--shape", "x=5x3", "--shape", "y=5,3", "--json").json()
    assert [output["shape"] for output in report["outputs"]] == [[5, 3]]


@pytest.mark.parametrize("model", ["sub.onnx", "sub.tw"])
def test_bench_makes_up_the_inputs_that_are_not_given(tilewright, example, model):
    tilewright("compile", "sub.onnx")
    report = tilewright("bench", model, "x.npy", "--shape", "y=4x3", "--runs", "7", "--threads", "1", "--json").json()
    assert [tensor["shape"] for tensor in report["inputs"]] == [[4, 3], [4, 3]]
    assert (report["runs"], report["threads"]) == (7, 1)


def test_one_shape_fixes_sizes_of_the_same_name_and_open_ones_are_listed_together(tilewright, example):
    tilewright("compile", "sub.onnx")
    for given in (["--shape", "y=4x3"], ["x.npy"]):
        report = tilewright("bench", "sub.tw", *given, "--runs", "1", "--json").json()
        assert [tensor["shape"] for tensor in report["inputs"]] == [[4, 3], [4, 3]]
    problem = " ".join(tilewright("bench", "sub.tw").err.split())
    assert "'x' has the symbolic shape [batch, 3]; input 'y' has" in problem and "as in --shape x=1x3." in problem


@pytest.mark.parametrize("threads", [None, 3])
def test_a_saved_model_keeps_the_threads_that_were_given(tilewright, example, threads):
    shown = tilewright("compile", "sub.onnx", *(["--threads", str(threads)] if threads else [])).out
    assert "llvm" in shown and "-mattr" not in shown
    assert load_plan("sub.tw").threads == threads and tw.load("sub.tw", threads=1).threads == 1
    report = tilewright("bench", "sub.tw", "xy.npz", "--runs", "1", "--json").json()
    assert report["threads"] == tw.load("sub.tw").threads == (threads or available_cores())


def test_demo_agrees_with_its_reference(tilewright):
    assert 0 < tilewright("demo", "--json").json()["relative_error"] < 1e-5


@pytest.mark.slow
def test_demo_fails_on_a_wrong_result(tilewright, monkeypatch):
    example = resnet.resnet18()
    monkeypatch.setattr(resnet, "resnet18", lambda: dataclasses.replace(example, expected=example.expected * 1.0001))
    result = tilewright("demo")
    assert (result.status, result.out) == (1, "")
    assert "result is wrong" in result.err


@pytest.mark.slow
def test_demo_output_depends_on_the_image():
    example = resnet.resnet18()
    (mirrored,) = tw.compile(example.model).run({"image": example.image[..., ::-1]})
    assert np.linalg.norm(mirrored - example.expected) > 0.01 * np.linalg.norm(example.expected)


def test_devices_lists_the_cpu(tilewright):
    cpu = tilewright("devices", "--json").json()["devices"][0]
    assert cpu["target"] == "cpu"
    assert cpu["cores"] >= 1
    assert cpu["name"] in tilewright("devices").out


def test_version(tilewright):
    assert tilewright("--version").out == f"tilewright {tw.__version__}\n"


def test_precision_reaches_the_compiler(tilewright, example):
    assert tilewright("compile", "sub.onnx", "--precision", "tf32").status != 0
    assert tilewright("compile", "sub.onnx", "--precision", "float16").status == 0
    assert tilewright("run", "sub.tw", "xy.npz", "--precision", "float16").status != 0
