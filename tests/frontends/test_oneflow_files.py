"""On a graph and weights that tests/frameworks/oneflow_fixture.py made with the real OneFlow."""

import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.frontends.oneflow import import_oneflow
from tilewright.graph.passes import optimise
from tvm import relay

FIXTURES = Path(__file__).parent / "fixtures/oneflow"
JOB = (FIXTURES / "graph.txt").read_text()


@pytest.fixture
def weights(tmp_path):
    return shutil.copytree(FIXTURES / "weights", tmp_path / "weights")


def test_operators():
    x, *expected = np.load(FIXTURES / "expected.npz").values()
    mod, params = relay.frontend.from_oneflow(SimpleNamespace(_graph_proto=JOB), FIXTURES / "weights")
    assert "m.conv.weight" in params and "nn.conv2d(" in mod.astext()
    outputs = relay.create_executor("graph", mod).evaluate()(x, **params)
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_allclose(output.numpy(), wanted, rtol=1e-5, atol=1e-6, err_msg=f"output {number}")


def test_a_layer_norm_in_pieces_is_recognised():
    assert ops.standardize in {node.op for node in optimise(import_oneflow(JOB, FIXTURES / "weights")).nodes}


def test_a_pickle_runs_nothing(weights, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (weights / "pickled_data").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(tw.Error, match=r"it holds a .*save the model's state_dict"):
        import_oneflow(JOB, weights)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("pattern", ["pickled_data", "*/out", "*/meta"])
def test_truncated_weights(pattern, weights):
    for path in weights.glob(pattern):
        path.write_bytes(path.read_bytes()[:7])
    with pytest.raises(tw.Error, match="can't read the weights in"):
        import_oneflow(JOB, weights)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (JOB.replace("m.dense.weight", "m.other"), "the saved weights lack 'm.other'"),
        (JOB.replace('"mish"', '"swirl"'), "not supported, in these nodes:\n  swirl: "),
        (
            JOB.replace('"training" value { at_bool: false', '"training" value { at_bool: true'),
            r"call the model's eval\(\)",
        ),
        (JOB[:1000], "can't read the graph"),
        ("", "the graph has no outputs"),
    ],
    ids=["weight", "operator", "training", "truncated", "empty"],
)
def test_a_bad_graph_is_explained(job, message):
    with pytest.raises(tw.Error, match=message):
        import_oneflow(job, FIXTURES / "weights")
