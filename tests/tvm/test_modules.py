"""Calling, timing, exporting and loading built functions; arrays, devices, targets and the registry."""

import copy
import ctypes
import importlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tvm
from classic_kernels import floats, run
from tvm import te
from tvm.contrib import cc, ndk, nvcc, pickle_memoize, random, util, utils

X = floats(10)
needs_linker = pytest.mark.skipif(cc.get_cc() is None, reason="linking needs a C compiler")


def adding(amount=1.0):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: x[i] + amount, name="y")
    return te.create_schedule(y.op), [x, y]


def result_of(function, dev=None):
    x, y = tvm.nd.array(X, dev), tvm.nd.empty(X.shape, device=dev)
    function(x, y)
    return y.numpy()


@pytest.mark.parametrize(
    "others, message",
    [
        (lambda: [], "takes 2 arguments, but got 1"),
        (lambda: [X], "no NumPy arrays"),
        (lambda: [tvm.nd.array(X.astype("float64"))], "float64"),
        (lambda: [tvm.nd.array(X[:9])], "9"),
        (lambda: [tvm.nd.array(X.reshape(2, 5))], r"\(2, 5\)|axes"),
        (lambda: [3], "must be an array"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(others, message):
    y = tvm.nd.array(X)
    with pytest.raises(tvm.error.TVMError, match=message):
        tvm.build(*adding())(*others(), y)
    np.testing.assert_array_equal(y.numpy(), X)


def test_the_wrong_device_is_refused(gpu):
    for target, dev in ((gpu, tvm.cpu()), ("llvm", tvm.device(gpu))):
        with pytest.raises(tvm.TVMError, match="was built for"):
            result_of(tvm.build(*adding(), target), dev)
    assert tvm.device(gpu).max_shared_memory_per_block > 0 and tvm.device(gpu).sync() is None
    assert gpu != "cuda" or nvcc.have_fp16(tvm.cuda().compute_version)


def test_several_functions_in_a_module():
    one, two = tvm.lower(*adding(1), name="one"), tvm.lower(*adding(2), name="two")
    assert isinstance(one, tvm.IRModule) and "for i in range(n)" in str(one["one"])
    for module in (tvm.build([one, two], target="llvm"), tvm.driver.build({"llvm": [one, two]})):
        np.testing.assert_array_equal(result_of(module.get_function("two")), X + 2)
        np.testing.assert_array_equal(result_of(module.entry_func), X + 1)
    assert module.type_key == "llvm" and "fadd" in module.get_source() and "ret" in module.get_source("asm")
    outer = tvm.build(*adding(), name="outer")
    outer.import_module(module)
    assert outer.get_function("two", query_imports=True) is module["two"]
    with pytest.raises(AttributeError, match="no function 'two'"):
        outer.get_function("two")
    with pytest.raises(tvm.TVMError, match="import itself"):
        module.import_module(outer)
    with pytest.raises(tvm.TVMError, match="two functions are named 'one'"):
        tvm.build([one, one])
    tvm.build(*adding(3), "llvm --system-lib", None, "three")
    np.testing.assert_array_equal(result_of(tvm.module.system_lib()["three"]), X + 3)


def test_time_evaluator_counts_its_runs():
    calls = []
    module = tvm.runtime.Module({"count": lambda: calls.append(1)})
    result = module.time_evaluator("count", ctx=tvm.cpu(), number=4, repeat=3)()
    assert len(calls) == 1 + 4 * 3 and len(result.results) == 3 and result.min <= result.median <= result.max
    module.time_evaluator("count", tvm.cpu(), number=1, min_repeat_ms=5)()
    assert len(calls) > 15
    known = tvm.runtime.module.BenchmarkResult([1, 2, 6])
    assert (known.mean, known.median, known.std) == (3, 2, pytest.approx(np.std([1, 2, 6]))) and "mean" in str(known)


@pytest.mark.slow
def test_an_export_runs_in_a_new_process(gpu):
    folder, suffix = utils.tempdir(), ".so" if gpu == "cuda" and cc.get_cc() else ".tar"
    module = tvm.build({gpu: tvm.lower(*adding(1), name="far"), "llvm": tvm.lower(*adding(2), name="near")})
    module.export_library(folder.relpath(f"lib{suffix}"))
    assert folder.listdir() == [f"lib{suffix}"]
    script = """if True:
        import sys, numpy, tvm
        module = tvm.runtime.load_module(sys.argv[1])
        for name, dev in (("far", tvm.device(sys.argv[2])), ("near", tvm.cpu())):
            x, y = tvm.nd.array(numpy.float32([5]), dev), tvm.nd.empty((1,), ctx=dev)
            module[name](x, y)
            print(y.numpy()[0])
        print(module.imported_modules[0].type_key)"""
    printed = subprocess.check_output([sys.executable, "-c", script, folder.relpath(f"lib{suffix}"), gpu], text=True)
    assert printed.split() == ["6.0", "7.0", module.imported_modules[0].type_key]


@needs_linker
def test_saved_objects_link_into_one_library(tmp_path, monkeypatch):
    objects = [str(tmp_path / f"{name}.o") for name in "ab"]
    for amount, (name, path) in enumerate(zip("ab", objects, strict=True)):
        tvm.build(*adding(amount + 1), name=name).save(path)
    cc.create_shared(str(tmp_path / "both.so"), objects)
    ctypes.CDLL(str(tmp_path / "both.so"))
    np.testing.assert_array_equal(result_of(tvm.module.load(tmp_path / "both.so")["b"]), X + 2)
    module = tvm.runtime.load(objects[0])
    monkeypatch.delenv("TVM_NDK_CC", raising=False)
    with pytest.raises(RuntimeError, match="TVM_NDK_CC"):
        module.export_library(tmp_path / "android.so", ndk.create_shared)
    monkeypatch.setenv("TVM_NDK_CC", cc.get_cc())
    module.export_library(tmp_path / "android.so", fcompile=ndk.create_shared)
    with pytest.raises(tvm.TVMError, match="could not link"):
        module.export_library(tmp_path / "android.so", options=["--no-such-option"])
    np.testing.assert_array_equal(result_of(tvm.runtime.load_module(tmp_path / "android.so")), X + 1)


def test_an_object_is_for_the_hosts_processor(tmp_path):
    module = tvm.build(*adding(), "opencl", target_host="llvm -mtriple=arm64-linux-android")
    module.save(tmp_path / "phone.o")
    assert int.from_bytes((tmp_path / "phone.o").read_bytes()[18:20], "little") == 183  # ELF's code for AArch64
    module.imported_modules[0].save(tmp_path / "phone.cl")
    assert tvm.runtime.load_module(tmp_path / "phone.cl").get_source() == module.imported_modules[0].get_source()


def test_bad_files_are_refused(tmp_path):
    tvm.build(*adding()).save(tmp_path / "good.o")
    content = (tmp_path / "good.o").read_bytes()
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for bad, message in ((content[:middle], "cut short"), (flipped, "damaged"), (b"\x7fELF", "built again")):
        (tmp_path / "bad.so").write_bytes(bad)
        with pytest.raises(tvm.TVMError, match=message):
            tvm.runtime.load_module(tmp_path / "bad.so")
    with pytest.raises(tvm.TVMError, match="can't read"):
        tvm.runtime.load_module(tmp_path / "absent.so")


def test_arrays():
    array = tvm.nd.array(np.arange(6.0).reshape(2, 3)[:, ::-1])
    assert isinstance(array, tvm.nd.NDArray) and (array.shape, array.dtype) == ((2, 3), "float64")
    assert tvm.nd.array(np.float32(2)).shape == () and tvm.nd.empty((tvm.const(2), 0)).numpy().shape == (2, 0)
    array.numpy()[:] = 0
    shared = tvm.runtime.ndarray.from_dlpack(array.to_dlpack())
    np.testing.assert_array_equal(shared.numpy(), [[2, 1, 0], [5, 4, 3]])
    shared.copyfrom([[1, 2, 3], [4, 5, 6]])
    np.testing.assert_array_equal(np.from_dlpack(array), [[1, 2, 3], [4, 5, 6]])
    with pytest.raises(ValueError, match=r"shape \(6,\) into one of shape \(2, 3\)"):
        array.copyfrom(np.zeros(6))
    with pytest.raises(tvm.TVMError, match="no device vpi"):
        array.copyto(tvm.vpi())
    pair = tvm.runtime.container.tuple_object([array, shared])
    assert isinstance(pair, tvm.runtime.container.ADT) and (pair.tag, len(pair), pair[1]) == (0, 2, shared)


def test_device_strings():
    assert tvm.device("llvm -mcpu=core-avx2") == tvm.device(1) == tvm.cpu() and tvm.device("nvptx", 2) == tvm.cuda(2)
    assert str(tvm.device("cl:3")) == "opencl(3)" and tvm.vpi().compute_version is None
    assert tvm.runtime.enabled("cuda") and not tvm.runtime.enabled("vpi") and not tvm.runtime.enabled("opengl")
    with pytest.raises(ValueError, match="unknown device"):
        tvm.device("abacus")


def test_targets():
    graphics = tvm.target.intel_graphics()
    assert (graphics.kind.name, graphics.target_name, graphics.thread_warp_size) == ("opencl", "opencl", 16)
    assert graphics.keys == ["intel_graphics", "opencl", "gpu"] and tvm.target.Target(str(graphics)) == graphics
    assert tvm.target.rocm(options="-libs=miopen,rocblas").libs == ["miopen", "rocblas"]
    assert tvm.target.cuda("t4", "sm_75").arch == "sm_75" and tvm.target.cuda("t4", "-libs=cudnn").libs == ["cudnn"]
    hosted = tvm.target.Target({"kind": "cuda", "max_num_threads": 64}, host=tvm.target.create("llvm -target=aarch64"))
    assert (hosted.max_num_threads, hosted.host.attrs["mtriple"]) == (64, "aarch64")

    describe = tvm.target.generic_func(lambda: "any")
    describe.register("gpu", lambda: "gpu")
    with graphics:
        with hosted:
            assert tvm.target.Target.current() is hosted
        assert tvm.target.current_target() is graphics and describe() == "gpu"
    assert tvm.target.Target.current() is None and describe() == "any"
    with pytest.raises(ValueError, match="no option -colour"):
        tvm.target.Target("cuda -colour=red")


def test_the_registry():
    @tvm.register_func
    def tests_doubled(x):
        return 2 * x

    assert isinstance(tests_doubled, tvm.Function) and tvm.get_global_func("tests_doubled")(4) == 8
    with pytest.raises(tvm.TVMError, match="override=True"):
        tvm.register_func("tests_doubled", abs)
    assert tvm.get_global_func("tests.absent", True) is None
    with pytest.raises(ValueError, match=r"tests\.absent"):
        tvm.get_global_func("tests.absent")


def test_passes_run_by_level_and_name():
    def appending(name, level):
        return tvm.transform.module_pass(
            lambda mod, context: tvm.IRModule({**mod.functions, name: None}), opt_level=level, name=name
        )

    passes = tvm.transform.Sequential([appending("a", 1), appending("b", 3), appending("c", 4), appending("d", 0)])
    assert list(passes(tvm.IRModule()).by_name) == ["a", "d"]
    with tvm.transform.PassContext(opt_level=3, required_pass=["c"], disabled_pass=["d"]):
        assert list(passes(tvm.IRModule()).by_name) == ["a", "b", "c"]


def test_random_tensors():
    def define():
        return [random.randint(-3, 4, (4000,)), random.uniform(1, 3, (4000,)), random.normal(5, 2, (40, 100))]

    np.random.seed(0)
    whole, even, bell = run(define)
    assert set(whole) == set(range(-3, 4)) and 1 <= even.min() < 1.01 and 2.99 < even.max() <= 3
    np.testing.assert_allclose([bell.mean(), bell.std()], [5, 2], atol=0.15)


def test_small_helpers():
    calls = []
    remembered = pickle_memoize.memoize("key")(lambda n: calls.append(n) or n * 2)
    assert [remembered(2), remembered(2), remembered(3)] == [4, 4, 6] and calls == [2, 3]
    path = util.tempdir().temp_dir
    assert not os.path.exists(path)
    assert nvcc.have_int8("6.1") and not nvcc.have_int8("6.0") and nvcc.have_bf16("12.0") and not nvcc.have_bf16("7.5")


def test_compile_cuda(require_compiler):
    require_compiler("cuda")
    source = 'extern "C" __global__ void fill(int* x) { *x = VALUE; }'
    ptx = nvcc.compile_cuda(source, "ptx", "sm_80", ["-DVALUE=1234"]).decode()
    assert ".entry fill" in ptx and "1234" in ptx


@pytest.mark.parametrize("name, feature", [("script", "TVMScript"), ("relax", "Relax"), ("micro", "microTVM")])
def test_what_is_left_out_says_so(name, feature):
    with pytest.raises(ImportError, match=f"{feature}.* is left out"):
        importlib.import_module(f"tvm.{name}")
    with pytest.raises(ImportError, match=f"{feature}.* is left out"):
        exec(f"from tvm import {name}")
    with pytest.raises(tvm.TVMError, match=f"{feature}.* is left out"):
        getattr(tvm, name)
    assert not hasattr(tvm, name) and not hasattr(tvm.topi.nn, name)


def test_a_copied_or_pickled_array_has_its_own_values():
    array = tvm.nd.empty((5,), "float32x2").copyfrom(X.reshape(5, 2))
    copies = copy.deepcopy(array), pickle.loads(pickle.dumps(array))
    array.copyfrom(np.zeros((5, 2)))
    for each in copies:
        assert (each.shape, each.dtype, each.numpy().ravel().tolist()) == ((5,), "float32x2", X.tolist())


def test_a_runtime_may_ask_for_the_system_library():
    a = te.placeholder((10,))
    b = te.compute(a.shape, lambda i: a[i] + 1)
    runtime = tvm.relay.backend.Runtime("cpp", {"system-lib": True})
    module = tvm.build(te.create_schedule(b.op), [a, b], "llvm", None, runtime, "by_runtime")
    assert tvm.runtime.system_lib()["by_runtime"] is module["by_runtime"]


def test_a_cross_compiler_links_its_own_files_too():
    link = cc.cross_compiler(lambda output, objects, options: objects, add_files=["extra.c"])
    assert link("out.so", ["model.o"]) == ["model.o", "extra.c"]


def test_scopes_of_different_kinds_nest():
    with tvm.target.Target("cuda") as outer, tvm.transform.PassContext(3) as context:
        with tvm.target.Target("llvm") as inner:
            assert (tvm.target.Target.current(), context.current()) == (inner, context)
        assert tvm.target.Target.current() is outer
    assert (tvm.target.Target.current(), context.current().opt_level) == (None, 2)
