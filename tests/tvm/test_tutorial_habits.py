"""What classic tutorials and test suites do beside building kernels."""

import numpy as np
import pytest

import tvm
from classic_kernels import floats, run
from tvm import relay, te, tir
from tvm.contrib import clang, download


@pytest.mark.parametrize(
    "path, name",
    [
        ("tvm._ffi", "register_func"),
        ("tvm._ffi.runtime_ctypes", "TVMContext"),
        ("tvm.driver.build_module", "build"),
        ("tvm.ir.container", "Array"),
        ("tvm.ir.module", "IRModule"),
        ("tvm.make", "Select"),
        ("tvm.relay.backend.compile_engine", "get"),
        ("tvm.relay.frontend.onnx", "from_onnx"),
        ("tvm.relay.module", "Module"),
        ("tvm.relay.op.nn.nn", "conv2d"),
        ("tvm.target.codegen", "llvm_version_major"),
        ("tvm.target.target", "Target"),
        ("tvm.topi.cuda.injective", "schedule_injective"),
        ("tvm.topi.nn.conv2d", "conv2d_nchw"),
        ("topi.nn.pad", "pad"),
    ],
)
def test_names_are_imported_from_their_classic_files(path, name):
    scope = {}
    exec(f"import topi\nfrom {path} import {name}", scope)
    assert callable(scope[name]) and callable(scope["topi"].nn.pad)


def test_a_tensor_with_no_axes_is_an_expression():
    x = floats(5)
    (y,) = run(lambda a, z: te.compute((5,), lambda i: te.if_then_else(a[i] > z, te.exp(z), z)), x, np.float32(0.5))
    np.testing.assert_allclose(y, np.where(x > 0.5, np.exp(0.5), 0.5), rtol=1e-6)
    with pytest.raises(tvm.TVMError, match="'vector'"):
        te.exp(te.placeholder((3,), name="vector"))


def test_what_schedules_and_calls_tell():
    x = te.placeholder((2, 3), "int8")
    s = te.create_schedule(x.op)
    assert (x.op.shape, x.op.dtype, s.stage_map[x.op]) == ([2, 3], "int8", s[x])
    attrs = relay.nn.conv2d(relay.var("x"), relay.var("w"), strides=[2, 1]).attrs
    assert (attrs.get_int_tuple("strides"), attrs.get_int("groups"), attrs.get_str("data_layout")) == (
        (2, 1),
        1,
        "NCHW",
    )


def test_printing_between_passes(capsys):
    mod = tvm.IRModule.from_expr(relay.exp(relay.var("x", shape=(1,))))
    assert tvm.transform.Sequential([tvm.transform.PrintIR("before")])(mod) is mod
    assert capsys.readouterr().out == f"before\n{mod}\n"


def test_a_board_names_its_system():
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: x[i] + 1)
    function = tvm.build(te.create_schedule(y.op), [x, y], tvm.target.arm_cpu("rk3399"))
    assert "fadd" in function.get_source("asm")
    assert tvm.target.rasp().attrs["mtriple"].startswith("armv7") and "mtriple" not in tvm.target.arm_cpu().attrs


def test_downloads_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_DATA_ROOT_PATH", str(tmp_path))
    source, kept = tmp_path / "source", tmp_path / "data" / "cat.png"
    source.write_text("cat")
    assert download.download_testdata(source.as_uri(), "cat.png", module="data") == str(kept)
    source.unlink()
    download.download(source.as_uri(), kept)
    with pytest.raises(tvm.TVMError, match="can't download"):
        download.download(source.as_uri(), kept, overwrite=True)
    assert kept.read_text() == "cat"


@pytest.mark.skipif(not clang.find_clang(required=False), reason="needs clang")
def test_a_kernel_calls_what_clang_compiled():
    def schedule(outputs):
        s = te.create_schedule(outputs[0].op)
        code = clang.create_llvm('extern "C" float cube(float x) { return x * x * x; }')
        s[outputs[0]].pragma(outputs[0].op.axis[0], "import_llvm", code)
        return s

    x = floats(5)
    (y,) = run(
        lambda a: te.compute((5,), lambda i: tir.call_pure_extern("float32", "cube", a[i])), x, schedule=schedule
    )
    np.testing.assert_allclose(y, x**3, rtol=1e-6)
    with pytest.raises(tvm.TVMError, match="could not compile"):
        clang.create_llvm("not C++")


def test_writing_to_a_constants_data_changes_the_constant():
    weight = relay.const(np.float32([1, 2]))
    weight.data.copyfrom(np.float32([3, 4]))
    weight.data[:] = weight.data.numpy() * 2
    tvm.nd.array(weight.data.numpy() + 1).copyto(weight.data)
    assert relay.frontend.common.fold_constant(-weight).data.numpy().tolist() == [-7, -9]


def test_under_relay_build_only_the_chosen_branch_can_fail():
    x, i = relay.var("x", shape=(4,)), relay.var("i", shape=(), dtype="int32")
    picked, other = relay.gather(x, 0, relay.reshape(i, [1])), relay.const(np.float32([-1]))
    body = relay.If(i > relay.const(3), other, relay.If(i > relay.const(-50), picked, other))
    lib = relay.build(tvm.IRModule.from_expr(relay.Function([x, i], body)), "llvm")
    module = tvm.contrib.graph_executor.GraphModule(lib["default"](tvm.cpu()))
    for index, expected in ((9, -1), (2, 20), (-99, -1)):
        module.run(x=np.float32([0, 10, 20, 30]), i=np.int32(index))
        assert module.get_output(0).numpy() == expected
    with pytest.raises(tvm.TVMError, match="out of range"):
        module.run(i=np.int32(-9))
