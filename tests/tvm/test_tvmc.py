import runpy
import tarfile

import numpy as np
import onnx
import pytest

import tvm
from classic_kernels import floats
from tilewright.tuning import log
from tvm import autotvm, relay, rpc
from tvm.driver import tvmc
from tvm.driver.tvmc.main import main
from tvm.rpc.tracker import Tracker

X, W = floats(2, 24), floats(24, 40)
EXPECTED = np.maximum(X @ W, 0)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        layer (float[batch, 24] x) => (float[batch, 40] y) { product = MatMul(x, w)  y = Relu(product) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, "my model.onnx")
    np.savez("inputs.npz", x=X)


@pytest.fixture
def tracked(monkeypatch):
    """The key, the host and the port by which a tracker on loopback lends a server."""
    monkeypatch.delenv("TILEWRIGHT_RPC_SECRET", raising=False)
    tracker = Tracker(port=0, silent=True)
    server = rpc.Server(port=0, key="board", tracker_addr=("127.0.0.1", tracker.port), silent=True)
    assert autotvm.measure.check_remote("llvm", "board", "127.0.0.1", tracker.port, timeout=120)
    yield "board", "127.0.0.1", tracker.port
    server.terminate()
    tracker.terminate()


def command(text, *more):
    main([*text.split(), *more])


def test_in_python(capsys):
    tvmc.load("my model.onnx", shape_dict={"x": [2, 24]}).save("saved.tar")
    model = tvmc.TVMCModel(model_path="saved.tar")
    tvmc.compile(model, "llvm", package_path="package.tar", dump_code="relay,ll")
    result = tvmc.run(tvmc.TVMCPackage("package.tar"), "cpu", inputs={"x": X}, benchmark=True, profile=True)
    np.testing.assert_allclose(result.get_output("output_0"), EXPECTED, atol=1e-5)
    assert len(result.times.results) == 10 and "matmul" in capsys.readouterr().out
    assert tvmc.result_utils.get_top_results(result, 3)[0].tolist() == np.argsort(-EXPECTED[0])[:3].tolist()
    with tarfile.open("package.tar") as package:
        assert package.getnames() == ["mod.json", "mod.params", "mod.so"]

    narrow = tvmc.run(
        tvmc.compile(model, "llvm", mixed_precision=True, mixed_precision_acc_type="float32"), "cpu", inputs={"x": X}
    )
    assert 1e-5 < np.abs(narrow.outputs["output_0"] - EXPECTED).max() < 2e-2

    open_batch = tvmc.compile(tvmc.load("my model.onnx"), "llvm", use_vm=True)
    np.testing.assert_allclose(
        tvmc.run(open_batch, "cpu", inputs={"x": X[1:]}).outputs["output_0"], EXPECTED[1:], atol=1e-5
    )


@pytest.mark.slow
def test_a_round_trip_through_a_tracker(tracked, capsys, monkeypatch):
    key, host, port = tracked
    remote, model = f"--rpc-key {key} --rpc-tracker {host}:{port}", ["--input-shapes", "x:[2,24]", "my model.onnx"]
    command(f"tune --target llvm --tuner xgb --trials 1 --output tuned.json {remote}", *model)
    assert [record.workload[0] for record in log.read("tuned.json")].count("tilewright.choice") == 1
    command("compile --target llvm --tuning-records tuned.json -o tuned.tar", *model)
    command(f"run tuned.tar -i inputs.npz -o remote.npz --print-time --print-top 2 {remote}")
    printed = capsys.readouterr()
    assert "mean (ms)" in printed.out and not printed.err
    monkeypatch.setattr("sys.argv", ["tvmc", "run", "tuned.tar", "--inputs", "inputs.npz", "--output", "local.npz"])
    runpy.run_module("tvm.driver.tvmc", run_name="__main__")
    for name in ("remote.npz", "local.npz"):
        np.testing.assert_allclose(np.load(name)["output_0"], EXPECTED, atol=1e-5)


def test_bad_input_is_one_line_and_writes_nothing(capsys, tmp_path):
    whole = (tmp_path / "my model.onnx").read_bytes()
    (tmp_path / "m.onnx").write_bytes(whole)
    (tmp_path / "cut.onnx").write_bytes(whole[: len(whole) // 2])
    fixed = "m.onnx --input-shapes x:[2,24]"
    command(f"compile {fixed} -f tar -o good.tar")
    (tmp_path / "cut.tar").write_bytes((tmp_path / "good.tar").read_bytes()[:-12000])
    np.savez("other.npz", y=X)
    np.savez("short.npz", x=X[:1])
    np.save("bare.npy", X)
    for arguments, message in [
        ("compile none.onnx", "no such file"),
        ("compile cut.onnx", "cut.onnx"),
        ("compile inputs.npz", "doesn't tell its format"),
        ("compile m.onnx", "fixed sizes"),
        ("compile m.onnx --input-shapes x=2x24", "shapes are written as"),
        ("compile m.onnx --model-format pytorch", "no shapes"),
        (f"compile {fixed} --target gpu", "no kind of target"),
        (f"compile {fixed} --target-cuda-arch sm_80", "options for the target cuda"),
        (f"compile {fixed} --target-llvm-mcpu pentium9", "pentium9"),
        (f"compile {fixed} --tuning-records inputs.npz", "line 1 of the log"),
        (f"compile {fixed} --dump-code ptx", "can't dump"),
        (f"compile {fixed} --pass-config tir.disable_vectorize=maybe", "true, false"),
        (f"tune {fixed} -o log --tasks 7", "numbers below 1"),
        (f"tune {fixed} -o log --rpc-key board", "go together"),
        ("run cut.tar", "cut.tar"),
        ("run m.onnx", "can't unpack"),
        ("run good.tar -o out -i other.npz", "no input 'y', only ['x']"),
        ("run good.tar -o out -i short.npz", "(2, 24)"),
        ("run good.tar -o out -i bare.npy", "no name"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            command(arguments)
        assert message in (error := capsys.readouterr().err) and error.startswith("error: "), arguments
    assert not {"module.tar", "log", "out.npz"} & {path.name for path in tmp_path.iterdir()}


def test_the_texts_of_options():
    shapes = tvmc.shape_parser.parse_shape_string("a:[1,2] scope/b:0:[-1, 3]")
    assert shapes["a"] == [1, 2] and isinstance(shapes["scope/b:0"][0], relay.Any)
    assert tvmc.autotuner.filter_tasks(range(9), "0,2,4-5,-1,7-") == ([0, 1, 2, 4, 5, 7, 8], False)
    target, _ = tvmc.target.target_from_cli("cuda, llvm -mattr=+avx,+fma", {"cuda": {"arch": "sm_80"}})
    assert (target.arch, list(target.host.attrs["mattr"])) == ("sm_80", ["+avx", "+fma"])
    assert isinstance(target, tvm.target.Target)
