import numpy as np
import onnx
import pytest
from onnx import parser

import tilewright as tw

OPTIONS = ["--state", "past=present", "--max-size", "length=4"]


@pytest.fixture(autouse=True)
def source(folder):
    text = """<ir_version: 10, opset_import: ["" : 21]>
        net (float[1] x, float[length] past) => (float[?] present, float[1] y) {
            present = Concat <axis = 0> (past, x)
            y = ReduceSum(present)
        }"""
    onnx.save(parser.parse_model(text), "net.onnx")
    np.savez("in.npz", x=np.float32([4]), past=np.float32([1, 2, 3]))


def test_a_compiled_file_keeps_its_state(tilewright):
    assert "past, appended to in place" in tilewright("compile", "net.onnx", *OPTIONS).out
    session = tw.load("net.tw").session()
    assert [session([n]).item() for n in range(4)] == [0, 1, 3, 6]
    with pytest.raises(tw.Error, match="at most 4"):
        session([0])
    assert tilewright("run", "net.tw", "in.npz", "-o", "out.npz").status == 0
    with np.load("out.npz") as outputs:
        assert {name: y.tolist() for name, y in outputs.items()} == {"present": [1, 2, 3, 4], "y": [10]}
    assert tilewright("bench", "net.tw", "in.npz", "--runs", "3", "--json").json()["runs"] == 3
    assert [x["name"] for x in tilewright("inspect", "net.tw", "--json").json()["inputs"]] == ["x", "past"]


@pytest.mark.slow
def test_a_session_is_profiled(tilewright):
    tilewright("compile", "net.onnx", *OPTIONS)
    kernels = tilewright("profile", "net.tw", "in.npz", "--runs", "3", "--json").json()["kernels"]
    assert [kernel["flops"] for kernel in kernels if kernel["name"] == "reduce"] == [4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--state", "past"], "as in past=present"),
        (["--state", "past=present", "--state", "past=y"], "given twice for 'past'"),
        (["--max-size", "length=many"], "as in past_length=4096"),
        (["--max-size", "length=0"], "positive whole number"),
    ],
)
def test_bad_options_are_refused(tilewright, options, message):
    result = tilewright("compile", "net.onnx", *options)
    assert result.status != 0
    assert message in result.err
