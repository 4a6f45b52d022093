"""TFLite files through `compile`, the cache, the command and Relay, whole and otherwise."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
import tvm
from tilewright import compiling, model_cache
from tilewright.cli.app import app
from tilewright.frontends.tflite import import_tflite, schema
from tilewright.graph.constants import evaluate_graph
from tilewright.runtime.cache import Cache
from tvm import relay

SAMPLE = Path(__file__).parent / "fixtures" / "tflite" / "sample.tflite"


@pytest.fixture(scope="module")
def layer(lite):
    """A quantised layer's file, its feeds, and what LiteRT gives."""
    g = lite.Graph()
    x = g.input(1, 3, 3, 8, dtype="int8", coding=(0.02, -3), signature=[-1, 3, 3, 8])
    w = g.weights(4, 2, 2, 8, dtype="int8", coding=([0.01, 0.02, 0.03, 0.01], 0))
    bias = g.weights(4, dtype="int32", coding=([0.0002, 0.0004, 0.0006, 0.0002], 0))
    g.CONV_2D(x, w, bias, to="int8", coding=(0.3, 4), options="Conv2D", strideH=1, strideW=1)
    return g.content(), g.feeds, *lite.litert(g.content(), g.feeds)[0].values()


def test_the_schema_is_literts(lite):
    names = {number: name for name, number in vars(lite.schema.BuiltinOperator).items() if name.isupper()}
    assert schema.OPERATORS.items() <= names.items()
    assert all(getattr(lite.schema.TensorType, name.upper()) == number for number, name in schema.TYPES.items())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["MODEL.TFLITE", "no suffix", "bytes"])
def test_a_model_is_cached_whole(form, layer, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "1")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_cache, "_FEW_BYTES", 0)
    content, feeds, expected = layer
    (tmp_path / form).write_bytes(content)

    def check():
        source = bytearray(content) if form == "bytes" else tmp_path / form
        model = tw.compile(source, shapes={name: x.shape for name, x in feeds.items()})
        np.testing.assert_array_equal(*model.run(feeds), expected)

    check()
    monkeypatch.delattr(compiling.Compilation, "of_graph")
    check()
    monkeypatch.setattr(Cache, "read_weights", lambda *_: None)
    check()
    content = content.replace(np.float32(0.3).tobytes(), np.float32(0.6).tobytes())
    (tmp_path / form).write_bytes(content)
    with pytest.raises(AttributeError, match="of_graph"):
        check()


@pytest.mark.slow
def test_no_package_of_tflites_is_imported():
    script = "import sys, tilewright.frontends.tflite as f; f.import_tflite(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, SAMPLE], capture_output=True, text=True, check=True).stdout
    assert {"ai_edge_litert", "flatbuffers", "tensorflow", "tflite"}.isdisjoint(modules.split())


def test_from_tflite(layer):
    content, feeds, expected = layer
    ((name, x),), model = feeds.items(), SimpleNamespace(_tab=SimpleNamespace(Bytes=content))
    mod, params = relay.frontend.from_tflite(model, {name: (2, 3, 3, 8)}, {name: "int8"})
    result = relay.create_executor("graph", relay.fromtext(mod.astext())).evaluate()(np.concatenate([x, x]), **params)
    np.testing.assert_array_equal(result.numpy(), np.concatenate([expected, expected]))
    assert relay.frontend.from_tflite(content)[0]["main"].params[0].type_annotation.concrete_shape == x.shape
    with pytest.raises(tvm.TVMError, match="is int8, not float32"):
        relay.frontend.from_tflite(model, dtype_dict={name: "float32"})


def test_unsupported_operators_are_named_at_once(lite, tmp_path):
    g = lite.Graph()
    g.FlexErf(g.SVDF(g.SVDF(g.ABS(g.input(3)))), custom=b"")
    (path := tmp_path / "model.tflite").write_bytes(g.content())
    with pytest.raises(tw.Error, match="CUSTOM FlexErf: 'FlexErf_4'\n  SVDF: 'SVDF_2', 'SVDF_3'"):
        tw.compile(path)
    facts = json.loads(CliRunner().invoke(app, ["inspect", str(path), "--json"]).stdout)
    assert facts["unsupported"] == {"SVDF": ["SVDF_2", "SVDF_3"], "CUSTOM FlexErf": ["FlexErf_4"]}
    assert (facts["operators"]["ABS"], facts["inputs"][0]["shape"]) == (1, [3])


def test_an_option_that_would_be_ignored_is_refused(lite):
    for fields, complaint in [({"weightsFormat": 1}, "weights_format"), ({"activation": 5}, "fused activation")]:
        g = lite.Graph()
        g.FULLY_CONNECTED(g.input(1, 2), g.weights(2, 2), -1, options="FullyConnected", **fields)
        with pytest.raises(tw.Error, match=complaint):
            import_tflite(g.content())


def test_a_negative_index_is_an_error(lite):
    g = lite.Graph()
    g.GATHER(g.weights(4), g.feed([1, -1]), options="Gather")
    with pytest.raises(tw.Error, match="an index is negative"):
        tw.compile(g.content()).run(g.feeds)


def test_sparse_weights(lite):
    g = lite.Graph()
    g.ADD(g.input(4, 6), g.DENSIFY(g.sparse_weights()), options="Add")
    g.graph.outputs.pop(0)
    outputs = evaluate_graph(import_tflite(g.content()), list(g.feeds.values()))
    np.testing.assert_array_equal(outputs, list(lite.litert(g.content(), g.feeds)[0].values()))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\0\0PK\x03\x04" + bytes(40), "archive"),
        (b"\x08\x09\x12\x07pytorch", "some other format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file(content, complaint, tmp_path):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(tw.Error, match=f"is not a TFLite model: .*{complaint}"):
        tw.compile(tmp_path / "model.tflite")


def test_a_file_that_is_cut_short():
    content = SAMPLE.read_bytes()
    for length in range(8, len(content) - 8, 97):
        with pytest.raises(tw.Error, match="cut short"):
            import_tflite(content[:length])
