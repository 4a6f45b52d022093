"""--weights, and the options that only language models take."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser


@pytest.fixture
def dense():
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = parser.parse_model(header + "dense (float[1, 64] x) => (float[1, 32] y) { y = MatMul(x, w) }")
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, "dense.onnx")
    return weights


def test_weights_are_packed(tilewright, dense):
    tilewright("compile", "dense.onnx", "--weights", "int8", "--json").json()
    for arguments in (["dense.tw"], ["dense.onnx", "--weights", "int8"]):
        assert tilewright("inspect", *arguments, "--json").json()["plans"][0]["constant_bytes"] < dense.nbytes / 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--weights", "int8", "--check"], "needs a --tolerance"),
        (["bench", "--weights", "int3"], "int3"),
        (["bench", "--context", "8"], "not a language model, so --context"),
        (["inspect", "--context", "8"], "not a language model, so --context"),
        (["bench", "--batch", "2"], "not a language model, so --batch"),
        (["profile", "--prefill"], "not a language model, so --prefill"),
    ],
)
def test_no_option_goes_unheeded(tilewright, dense, arguments, message):
    result = tilewright(arguments[0], "dense.onnx", *arguments[1:])
    assert result.status == 1 and message in result.err
