"""Exported libraries, as a classic runtime sees them."""

import ctypes
import re
import subprocess
import tarfile

import numpy as np
import pytest

import tvm
from classic_loader import CPU, OPENCL, CallFailed, Loader, read_blob, read_opencl
from tilewright.runtime.cpu import host
from tvm import relay, te
from tvm.contrib import cc, ndk
from tvm.topi.testing import conv2d_nchw_python

ANDROID = "llvm -mtriple=arm64-linux-android"
RNG = np.random.default_rng(0)
X, W, V = (RNG.standard_normal(shape).astype("float32") for shape in ((1, 4, 6, 6), (8, 4, 3, 3), (4, 8, 1, 1)))
TABLE = RNG.standard_normal((260, 36)).astype("float32")
PICKS = np.int32([259, 0, 100, 3])


@pytest.fixture(autouse=True)
def linker(require_programs, monkeypatch):
    require_programs("ld")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)


def build_network(target, host="llvm"):
    """It has parameters, a constant that stays in the library, and a concatenation."""
    x, w, v = (relay.var(name, shape=array.shape) for name, array in (("x", X), ("w", W), ("v", V)))
    y = relay.nn.conv2d(relay.nn.relu(relay.nn.conv2d(x, w, padding=1)), v)
    rows = relay.take(relay.const(TABLE), relay.var("picks", shape=(4,), dtype="int32"), axis=0)
    result = relay.concatenate([y, relay.sin(relay.reshape(rows, (1, 4, 6, 6)))], axis=1)
    function = relay.Function(relay.analysis.free_vars(result), result)
    return relay.build(tvm.IRModule.from_expr(function), target, target_host=host, params={"w": W, "v": V})


def scaling():
    """It has a symbolic size, two numbers, a temporary, and a loop on the host."""
    n, factor, shift = te.var("n"), te.var("factor", "float32"), te.var("shift", "int8")
    x = te.placeholder((n, 3), name="x")
    scaled = te.compute((n, 3), lambda i, j: x[i, j] * factor + shift.astype("float32"), name="scaled")
    state = te.placeholder((n, 3), name="state")
    first = te.compute((1, 3), lambda _, j: scaled[0, j])
    sums = te.scan(first, te.compute((n, 3), lambda i, j: state[i - 1, j] + scaled[i, j]), state, [scaled], name="sums")
    return te.create_schedule(sums.op), [x, factor, shift, sums]


@pytest.mark.parametrize("target", ["llvm", "opencl", "opencl -device=adreno"])
def test_a_classic_runtime_runs_a_model(target, require_gpu, tmp_path):
    graph, library, params = build_network(target)
    library.export_library(tmp_path / "net.so")
    loader = Loader(tmp_path / "net.so", CPU if target == "llvm" else require_gpu("opencl") and OPENCL)
    (actual,) = loader.run_graph(graph, {"x": X, "picks": PICKS} | {name: p.numpy() for name, p in params.items()})
    y = conv2d_nchw_python(np.maximum(conv2d_nchw_python(X, W, 1, 1), 0), V, 1, 0)
    np.testing.assert_allclose(actual, np.hstack([y, np.sin(TABLE[PICKS]).reshape(1, 4, 6, 6)]), atol=1e-4)
    assert ("global.texture" in graph) == ("adreno" in target)


def test_a_classic_runtime_finds_a_factory_whose_weights_are_stored_once(tmp_path):
    factory, path = build_network("llvm"), tmp_path / "net.so"
    factory.export_library(path)
    size = ctypes.c_uint64.in_dll(Loader(path).library, "__tvm_dev_mblob")
    items = read_blob(ctypes.string_at(ctypes.addressof(size) + 8, size.value))
    graph, params, name = items["GraphExecutorFactory"]
    assert (graph, name, items["_import_tree"]) == (factory.graph_json, "default", [[0, 1, 1], [1]])
    loaded, content = tvm.runtime.load_module(path).get_params(), path.read_bytes()
    assert list(params) == list(factory.params) == list(loaded) != []
    for key, values in params.items():
        assert values.tobytes() == factory.params[key].numpy().tobytes() == loaded[key].numpy().tobytes()
        assert content.count(values.tobytes()) == 1
    (tmp_path / "damaged.so").write_bytes(content.replace(values.tobytes(), bytes(values.nbytes)))
    with pytest.raises(tvm.TVMError, match="damaged"):
        tvm.runtime.load_module(tmp_path / "damaged.so")


@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_a_classic_runtime_calls_a_schedule(target, require_gpu, tmp_path):
    tvm.build(*scaling(), target, name="scale é").export_library(tmp_path / "scale.so")
    loader = Loader(tmp_path / "scale.so", CPU if target == "llvm" else require_gpu("opencl") and OPENCL)
    values = X.reshape(-1, 3)[:5]
    x, y = loader.array(values), loader.array(np.zeros_like(values))
    loader.call("__tvm_main__", x, 0.5, -3, y)
    np.testing.assert_allclose(loader.read(y), np.cumsum(values * 0.5 - 3, axis=0), rtol=1e-6)
    x.byte_offset, x.shape[0], y.shape[0], x.strides = 48, 1, 1, (ctypes.c_int64 * 2)(99, 1)
    loader.call("scale é", x, 2, 0, y)
    np.testing.assert_array_equal(loader.read(y), values[4:] * 2)

    strided, elsewhere = loader.array(values[:1]), loader.array(values[:1])
    strided.strides, elsewhere.device[0] = (ctypes.c_int64 * 2)(6, 2), 2
    wrong = (strided, elsewhere, 7, loader.array(values[0]), loader.array(values[:1].astype("int32")))
    for arguments, message in (
        ((x, y), "takes 4 arguments"),
        ((x, y, 0, y), "'factor' .* must be a number"),
        ((x, 1.0, 128, y), "'shift' .* must be a number of type int8"),
        ((x, 1.0, 0, loader.array(values)), "'sums' .* another shape"),
        *(((each, 1.0, 0, y), "'x' .* must be a row-major array") for each in wrong),
    ):
        with pytest.raises(CallFailed, match=message):
            loader.call("scale é", *arguments)


def test_threads_get_their_own_scratch(tmp_path):
    x = te.placeholder((7, 4000), name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    y = te.compute(x.shape, lambda i, j: doubled[i, j] - doubled[i, 3999 - j])
    schedule = te.create_schedule(y.op)
    schedule[y].parallel(y.op.axis[0])
    schedule[doubled].compute_at(schedule[y], y.op.axis[0])
    tvm.build(schedule, [x, y], name="mirror").export_library(tmp_path / "mirror.so", cc="ld")
    loader, values = Loader(tmp_path / "mirror.so"), RNG.standard_normal((7, 4000)).astype("float32")
    loader.call("mirror", loader.array(values), result := loader.array(values))
    np.testing.assert_array_equal(loader.read(result), values * 2 - values[:, ::-1] * 2)


def test_a_function_that_needs_python_says_so(tmp_path):
    x = te.placeholder((2,), name="x")
    y = te.extern((2,), [x], lambda ins, outs: tvm.tir.call_packed("mine", ins[0], outs[0]), dtype="float32")
    tvm.build(te.create_schedule(y.op), [x, y], name="outside").export_library(tmp_path / "outside.so")
    with pytest.raises(CallFailed, match="calls a Python function, so only Tilewright's"):
        Loader(tmp_path / "outside.so").call("outside")


def test_the_objects_of_a_tar_link_to_the_same_library(tmp_path):
    tvm.build(*scaling(), name="scale").export_library(tmp_path / "scale.tar")
    with tarfile.open(tmp_path / "scale.tar") as bundle:
        for member in bundle:
            (tmp_path / member.name).write_bytes(bundle.extractfile(member).read())
    cc.create_shared(str(tmp_path / "scale.so"), list(tmp_path.glob("*.o")))
    loader = Loader(tmp_path / "scale.so")
    loader.call(
        "scale", loader.array(np.ones((2, 3), "float32")), 2.0, 1, y := loader.array(np.zeros((2, 3), "float32"))
    )
    assert loader.read(y).tolist() == [[3] * 3, [6] * 3]


@pytest.mark.parametrize("target", [ANDROID, "opencl -device=adreno"])
def test_a_library_for_android_needs_only_what_a_phone_has(target, require_programs, tmp_path, monkeypatch):
    require_programs("ld.lld", "readelf")
    monkeypatch.setenv("TVM_NDK_CC", "ld.lld")
    factory, path = build_network(target, ANDROID), tmp_path / "phone.so"
    factory.export_library(path, ndk.create_shared)
    listing = subprocess.check_output(["readelf", "-W", "-h", "-l", "-d", "--dyn-syms", path], text=True)
    assert re.search(r"Machine: +AArch64", listing) and "TEXTREL" not in listing
    assert re.findall(r"NEEDED.*\[(.*)\]", listing) == ["libc.so", "libm.so"]
    assert set(re.findall(r" UND (\w+)", listing)) <= {"memcpy", "memmove", "memset", "sinf"}
    assert all(int(alignment, 16) >= 16 << 10 for alignment in re.findall(r"LOAD .* (0x\w+)\n", listing))
    assert all(f" {name}\n" in listing for name in ("__tvm_main__", *factory.lib.functions))
    if target != ANDROID:
        start = int(re.search(r": (\w+) .* __tvm_dev_mblob", listing)[1], 16)
        size = int.from_bytes(path.read_bytes()[start:][:8], "little")
        assert len(read_opencl(path.read_bytes()[start + 8 :][:size])) >= 3


def test_a_foreign_host_needs_no_compiler(require_programs, tmp_path):
    require_programs("ld.lld")
    tvm.build(*scaling(), "opencl --host='llvm -mtriple=aarch64-linux-gnu'").export_library(tmp_path / "board.so")
    assert int.from_bytes((tmp_path / "board.so").read_bytes()[18:20], "little") == 183  # ELF's code for AArch64


@pytest.mark.skipif(host.architecture(host.triple()) != "x86_64" or "tbm" in host.features(), reason="it needs no TBM")
@pytest.mark.parametrize(("feature", "message"), [("tbm", "this CPU lacks"), ("ndd", "only Tilewright's own runtime")])
def test_instructions_that_the_cpu_may_lack_are_not_run(tmp_path, feature, message):
    tvm.build(*scaling(), f"llvm -mcpu=x86-64 -mattr=+{feature}", name="scale").export_library(tmp_path / "scale.so")
    loader = Loader(tmp_path / "scale.so", CPU)
    x = loader.array(np.ones((2, 3), "float32"))
    with pytest.raises(CallFailed, match=message):
        loader.call("scale", x, 0.5, -3, x)
