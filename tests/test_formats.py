"""Files that users have kept must still open. tests/formats holds one of each version of each format.

Never rewrite one of a version that was released. After raising `saved.VERSION`, `python tests/test_formats.py` adds
that version's models; for a new format of logs, add a file with the same trial as the others. If an old version is to
be refused, say so here, and test the message.
"""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tvm
from flow_cases import EVERY_INSTRUCTION, FEEDS, RESULTS
from nets import Net
from tilewright.runtime import saved
from tilewright.tuning import log
from tilewright.tuning.ledger import LoggedChoices
from tvm import relay
from tvm._vm.executable import ENVELOPE
from tvm.runtime import archive, vm

KEPT = Path(__file__).with_name("formats")
ANY_X86 = "llvm -mtriple=x86_64-unknown-linux-gnu -mcpu=x86-64"
WEIGHTS = (np.arange(24, dtype="float32").reshape(4, 6) % 7 - 3) / 4


def layer(net):
    return net.Relu(net.MatMul(net.input("n", 4, name="x"), WEIGHTS))


MODELS = {
    "layer": (layer, lambda x: np.maximum(x @ WEIGHTS, 0)),
    "flow": (lambda net: net.Neg(net.NonZero(layer(net))), lambda x: -np.array(np.nonzero(x @ WEIGHTS > 0))),
}


holds_code = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="they hold x86-64 Linux code"
)


@holds_code
@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_still_runs(name, version):
    path = KEPT / f"{name}-{version}.tw"
    assert path.read_bytes()[8] == version
    model = tw.load(path, threads=2)
    assert model.inputs == (tw.TensorSpec("x", "float32", ("n", 4)),)
    for rows in (1, 50):
        x = np.random.default_rng(rows).integers(-9, 9, (rows, 4)).astype("float32")
        np.testing.assert_array_equal(model(x), MODELS[name][1](x))


@holds_code
@pytest.mark.parametrize("version", range(1, saved.VERSION + 1))
def test_saved_branches_loops_and_sequences_still_run(version, tmp_path):
    model = tw.load(KEPT / f"control-{version}.tw")
    model.save(tmp_path / "again.tw")
    for each in (model, tw.load(tmp_path / "again.tw")):
        assert [y.tolist() for y in each.run(FEEDS)] == RESULTS
        assert each.run(FEEDS | {"extra": np.float32([8, 9])})[1].tolist() == [[8, 9], [8, 9]]


def running_sums():
    """The host repeats its kernel for each row."""
    rows = tvm.te.var("rows")
    x, state = tvm.te.placeholder((rows, 8), name="x"), tvm.te.placeholder((rows, 8))
    first = tvm.te.compute((1, 8), lambda _, i: x[0, i])
    update = tvm.te.compute((rows, 8), lambda t, i: state[t - 1, i] + x[t, i])
    sums = tvm.te.scan(first, update, state, inputs=[x])
    schedule = tvm.te.create_schedule(sums.op)
    schedule[update].parallel(update.op.axis[1])
    return tvm.build(schedule, [x, sums], ANY_X86, name="sums")


@holds_code
@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_an_exported_module_still_runs(version):
    x = np.arange(40, dtype="float32").reshape(5, 8)
    sums = tvm.nd.array(np.zeros_like(x))
    tvm.runtime.load_module(str(KEPT / f"module-{version}.so"))["sums"](tvm.nd.array(x), sums)
    np.testing.assert_array_equal(sums.numpy(), x.cumsum(0))


def positive_places():
    x = relay.var("x", shape=(relay.Any(), 4))
    product = relay.nn.dense(x, relay.const(WEIGHTS.T))
    return relay.vm.compile(relay.Function([x], relay.argwhere(product > relay.const(0.0))), ANY_X86)


@holds_code
@pytest.mark.parametrize("version", range(1, ENVELOPE.version + 1))
def test_a_saved_executable_still_runs(version):
    x = np.random.default_rng(0).integers(-9, 9, (5, 4)).astype("float32")
    lib = tvm.runtime.load_module(KEPT / f"executable-{version}.o")
    executable = vm.Executable.load_exec((KEPT / f"executable-{version}.ro").read_bytes(), lib)
    np.testing.assert_array_equal(vm.VirtualMachine(executable, tvm.cpu()).run(x).numpy(), np.argwhere(x @ WEIGHTS > 0))


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_templates_log_still_opens(version):
    (record,) = log.read(KEPT / f"autotvm-{version}.log")
    assert record.workload == ("matmul", ("TENSOR", (64, 32), "float32"), 16, None)
    assert (record.index, record.outcome.seconds) == (7, pytest.approx(0.003))
    assert [(x.name, x.kind) for x in record.settings] == [
        ("tile", "sp"),
        ("order", "re"),
        ("marks", "an"),
        ("mode", "ot"),
    ]
    assert record.settings[0].value[1] == 8


def test_a_models_log_still_opens():
    ((key, candidate),) = LoggedChoices(log.read(KEPT / "model-0.2.log")).by_key.items()
    assert (key.operator, key.shapes) == ("matmul", "float32 50x4, 4x6 -> 50x6")
    assert key.machine.endswith("1 thread")
    assert candidate.startswith("tile=")


if __name__ == "__main__":
    for name, (build, _) in MODELS.items():
        if not (path := KEPT / f"{name}-{saved.VERSION}.tw").exists():
            net = Net()
            tw.compile(net.model(build(net)), ANY_X86, threads=2).save(path)
    if not (path := KEPT / f"control-{saved.VERSION}.tw").exists():
        tw.compile(EVERY_INSTRUCTION, ANY_X86, threads=2).save(path)
    if not (path := KEPT / f"module-{archive.VERSION}.so").exists():
        running_sums().export_library(str(path))
    if not (path := KEPT / f"executable-{ENVELOPE.version}.ro").exists():
        bytecode, lib = positive_places().save()
        path.write_bytes(bytecode)
        lib.save(path.with_suffix(".o"))
