"""Damaged, oversized and ill-meant input. `tools/fuzz-parsers` is the long form of the first test."""

import dataclasses
import json
import struct

import numpy as np
import onnx
import pytest

import tilewright as tw
import tvm
from nets import Net, assert_close, in_float64
from parser_fuzz.run import PARSERS, fuzz
from tilewright.frontends.mxnet.reader import read_params
from tilewright.frontends.onnx import reader
from tilewright.parsing import MOST_ARRAYS, MOST_NESTING, parse_json
from tilewright.runtime.plan import Launch, Pointer
from tilewright.target import parse_target


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_input_is_read_or_refused(name, tmp_path):
    tally = fuzz(*PARSERS[name](tmp_path), seed=0, numbers=range(25 if name in ("mxnet_symbol", "onnx_graph") else 80))
    assert not tally.faults
    assert tally.accepted, "the sample itself may not be valid"
    assert tally.refused or name == "rpc_tracker", "the changes may not reach the parser"


def test_the_fuzzer_notices_other_exceptions():
    tally = fuzz(lambda rng: rng.randrange(2), lambda number: 1 / number, seed=0, numbers=range(20))
    assert [place.split()[0] for place in tally.faults] == ["ZeroDivisionError"]


def test_json_nests_up_to_the_limit():
    assert parse_json("[" * MOST_NESTING + "]" * MOST_NESTING)
    for depth in (MOST_NESTING + 1, 10**6):
        with pytest.raises(ValueError, match=f"limit of {MOST_NESTING} levels"):
            parse_json('{"a":' * depth + "0" + "}" * depth)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_editors_save_it(encoding):
    assert parse_json('{"é":\r\n1}'.encode(encoding)) == parse_json('\ufeff{"é": 1}') == {"é": 1}


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        ("llvm" + " -system-lib" * 2000, "at most 16,384 characters"),
        ('{"host":' * 1500 + "0" + "}" * 1500, "limit of 64 levels"),
        ("cuda -host='opencl -host=llvm'", "host of its own"),
        (json.dumps({"tag": {}}), "no kind of target"),
        ("llvm -mtriple=bpf", "little-endian CPU"),
        ("llvm -mtriple=aarch64_be-linux-gnu", "little-endian CPU"),
        ("llvm -mtriple=riscv64-linux-gnu -mcpu=generic-rv32", "unknown processor"),
    ],
    ids=lambda value: value[:30],
)
def test_targets_that_once_ended_the_process_or_might(target, complaint):
    with pytest.raises(tw.Error, match=complaint):
        parse_target(target)


def test_a_count_of_arrays_is_not_believed(tmp_path):
    with pytest.raises(tw.Error, match="the limit is 1,000,000"):
        tvm.runtime.load_param_dict(tvm.runtime.save_param_dict({})[:16] + struct.pack("<Q", MOST_ARRAYS + 1))
    (tmp_path / "net.params").write_bytes(struct.pack("<QQQ", 0x112, 0, MOST_ARRAYS + 1))
    with pytest.raises(tw.Error, match="the limit is 1,000,000"):
        read_params(tmp_path / "net.params")


def test_the_entries_of_an_onnx_file_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_FIELDS", 100)
    (tmp_path / "model.onnx").write_bytes(b"\x08\x01" * 101)
    with pytest.raises(tw.Error, match="limit of 100 nodes"):
        tw.compile(tmp_path / "model.onnx")


@pytest.fixture
def scaling():
    net = Net()
    model, feeds = net.model(net.Mul(net.input(4), net.random(4))), net.feeds()
    return model, feeds, in_float64(model, feeds)


def test_a_saved_model_that_refers_to_nothing_is_refused(scaling, tmp_path):
    plan = tw.compile(scaling[0])._plan

    def launching(launch):
        return {"body": (dataclasses.replace(plan.steps[0], launches=(launch,)),)}

    for change in (
        launching(Launch(len(plan.kernels), ())),
        launching(Launch(0, (Pointer(-1),))),
        launching(Launch(0, (("pow", 1, 2),))),
        {"constants": plan.constants[:3]},
        {"inputs": (dataclasses.replace(plan.inputs[0], dtype="float33"),)},
        {"target": 1},
    ):
        tw.Model(dataclasses.replace(plan, **change), 1).save(tmp_path / "model.tw")
        with pytest.raises(tw.Error, match="damaged"):
            tw.load(tmp_path / "model.tw")


def test_links_to_external_data_stay_beside_the_model(scaling, tmp_path):
    model, feeds, expected = scaling
    store, view = tmp_path / "store", tmp_path / "view"
    store.mkdir(), view.mkdir()
    onnx.save(model, store / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for name in ("model.onnx", "weights.bin"):
        (view / name).symlink_to(store / name)
    assert_close(tw.compile(view / "model.onnx").run(feeds), expected)
    (store / "model.onnx").replace(view / "model.onnx")
    with pytest.raises(tw.Error, match="a link that leads outside the model's folder"):
        tw.compile(view / "model.onnx")


@pytest.mark.parametrize("target", ["cpu", "cuda", "rocm", "opencl", "vulkan"])
def test_no_name_of_a_model_reaches_source_or_code(target, require_gpu):
    odd = '*/"\\\n#error CANARY `CANARY` $(CANARY) {0} %s é'
    net = Net(**{f"size{odd}": 5})
    y = net.Softmax(net.Abs(net.input(f"size{odd}", 3, name=f"input{odd}"), name=f"first{odd}"), name=f"last{odd}")
    model, feeds = net.model(y), net.feeds()
    compiled = tw.compile(model, target if target == "cpu" else require_gpu(target))
    assert not any(
        b"#error" in text or b"(CANARY" in text for x in compiled._plan.kernels for text in (x.source, x.code)
    )
    assert (compiled.inputs[0].shape[0], compiled.outputs[0].name) == (f"size{odd}", y)
    if target == "cpu":
        np.testing.assert_allclose(compiled.run(feeds), in_float64(model, feeds), rtol=1e-5)
