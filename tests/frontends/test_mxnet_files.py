"""On checkpoints that tests/frameworks/mxnet_fixture.py made with the real MXNet."""

import json
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.mxnet.reader import read_params
from tilewright.graph.constants import constant_array
from tvm import relay

FIXTURES = Path(__file__).parent / "fixtures/mxnet"


def recorded(name):
    return list(np.load(FIXTURES / f"{name}.npz").values())


def assert_results(outputs, expected):
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert output.shape == wanted.shape, number
        np.testing.assert_allclose(np.asarray(output), wanted, rtol=1e-5, atol=1e-6, err_msg=f"output {number}")


@pytest.fixture
def checkpoint(tmp_path):
    for suffix in ("symbol.json", "0000.params"):
        shutil.copy(FIXTURES / f"classifier-{suffix}", tmp_path / f"net-{suffix}")
    return tmp_path / "net-symbol.json", tmp_path / "net-0000.params"


def test_operators():
    x, *expected = recorded("operators")
    assert_results(tw.compile(FIXTURES / "operators-symbol.json", shapes={"data": x.shape}).run({"data": x}), expected)


def test_an_image_needs_no_shape_and_a_loss_no_label():
    x, expected = recorded("classifier")
    model = tw.compile(FIXTURES / "classifier-symbol.json")
    assert [(spec.name, spec.shape[:2]) for spec in model.inputs] == [("data", ("batch", 2))]
    assert_results([model(np.concatenate([x, x]))], [np.concatenate([expected, expected])])


@pytest.mark.parametrize("name", ["classifier", "operators"])
@pytest.mark.parametrize("with_weights", [True, False])
def test_through_relay(name, with_weights):
    x, *expected = recorded(name)
    symbol = SimpleNamespace(tojson=(FIXTURES / f"{name}-symbol.json").read_text)
    weights = {key: constant_array(value) for key, value in read_params(FIXTURES / f"{name}-0000.params").items()}
    mod, params = relay.frontend.from_mxnet(symbol, {"data": x.shape}, arg_params=weights if with_weights else None)
    assert params.keys() == (weights.keys() if with_weights else set())
    outputs = relay.create_executor("graph", mod).evaluate()(x, **weights)
    assert_results(outputs if len(expected) > 1 else [outputs], expected)


def test_the_last_epoch_is_taken_unless_one_is_named(checkpoint):
    symbol, params = checkpoint
    params.with_name("net-0012.params").write_bytes(b"not parameters, but long enough")
    with pytest.raises(tw.Error, match=r"net-0012\.params': it is not a file of MXNet parameters"):
        tw.compile(symbol)
    x, expected = recorded("classifier")
    assert_results([tw.compile(params, shapes={"data": x.shape})(x)], [expected])


def test_every_truncation_of_the_parameters_is_refused(checkpoint):
    _, params = checkpoint
    content = params.read_bytes()
    for length in range(0, len(content), 7):
        params.write_bytes(content[:length])
        with pytest.raises(tw.Error, match=r"cut short|empty"):
            read_params(params)


@pytest.mark.parametrize(
    "header",
    [struct.pack("<II", 1, 2), struct.pack("<Iiq", 0xF993FAC8, 1, 2), struct.pack("<Iiiq", 0xF993FACA, 0, 1, 2)],
)
def test_other_versions_of_an_array(header, tmp_path):
    record = header + struct.pack("<iii2i", 2, 0, 4, 7, -8)
    (tmp_path / "p").write_bytes(struct.pack("<QQQ", 0x112, 0, 1) + record + struct.pack("<QQ", 1, 5) + b"aux:w")
    assert constant_array(read_params(tmp_path / "p")["w"]).tolist() == [7, -8]


@pytest.mark.parametrize(
    ("node", "change", "message"),
    [
        ("conv", {"op": "RNN"}, "not supported, in these nodes:\n  RNN: 'conv'"),
        (
            "conv",
            {"attrs": {"kernel": "(3, 3)", "wobble": "1"}},
            r"node 'conv' \(Convolution\): the attribute 'wobble'",
        ),
        (
            "conv",
            {"attrs": {"kernel": "(5, 5)", "num_group": "2"}},
            r"node 'conv'.*weights of shape \(4, 1, 3, 3\) don't fit",
        ),
        ("conv", {"inputs": [[99, 0, 0]]}, "refers to a node that is not there"),
        ("fc_bias", {"name": "absent"}, "the parameters lack the weight 'absent'"),
    ],
)
def test_a_bad_symbol_is_explained(node, change, message, checkpoint):
    symbol, _ = checkpoint
    document = json.loads(symbol.read_text())
    next(entry for entry in document["nodes"] if entry["name"] == node).update(change)
    symbol.write_text(json.dumps(document))
    with pytest.raises(tw.Error, match=message):
        tw.compile(symbol, shapes={"data": (1, 2, 6, 7)})


def test_a_first_convolution_by_a_vector_is_explained(checkpoint):
    symbol, _ = checkpoint
    document = json.loads(symbol.read_text())
    nodes = document["nodes"]
    conv = next(entry for entry in nodes if entry["name"] == "conv")
    nodes[conv["inputs"][1][0]]["name"] = "fc_bias"
    symbol.write_text(json.dumps(document))
    with pytest.raises(tw.Error, match="node 'conv' can't convolve with weights of shape"):
        tw.compile(symbol)


def test_missing_and_foreign_files(checkpoint):
    symbol, params = checkpoint
    symbol.write_text(symbol.read_text()[:200])
    with pytest.raises(tw.Error, match="not an MXNet symbol, or is cut short"):
        tw.compile(symbol)
    params.unlink()
    with pytest.raises(tw.Error, match=r"no file of parameters, such as 'net-0000\.params'"):
        tw.compile(symbol)
    with pytest.raises(tw.Error, match="can't read"):
        tw.compile(params.with_name("other-symbol.json"))
