"""The vendors' libraries: the bindings against a stand-in written in C, and our own kernels where there is none."""

import ctypes
import itertools
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import nets
import tilewright as tw
import tvm
from classic_kernels import assert_same, floats, ints, run
from tilewright.runtime.device import get_device
from tilewright.runtime.vendors import LIBRARIES
from tvm import relay, te
from tvm.contrib import cblas, cc, cublas, cudnn, graph_executor, miopen, rocblas
from tvm.topi import testing as ref

KINDS = {cblas: "llvm", rocblas: "rocm", cublas: "cuda", miopen: "rocm", cudnn: "cuda"}
IMAGE, KERNEL = floats(2, 4, 7, 8), floats(6, 2, 3, 2)
pytestmark = pytest.mark.filterwarnings("ignore:.*own kernels")


@pytest.fixture(scope="module")
def stand_in_path(tmp_path_factory):
    if cc.get_cc() is None:
        pytest.skip("the stand-in needs a C compiler")
    path = str(tmp_path_factory.mktemp("vendor") / "stand_in.so")
    source = Path(__file__).with_name("vendor_stand_in.c")
    cc.create_shared(path, [], ["-x", "c", str(source), "-lm"])
    return path


@pytest.fixture
def stand_in(stand_in_path, monkeypatch):
    """A function that gives one of its counters. It works on host memory, so the devices are emulated."""
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda,rocm")
    for library in KINDS:
        monkeypatch.setenv(f"TILEWRIGHT_{library.__name__.rpartition('.')[2].upper()}", stand_in_path)
    return lambda name: ctypes.c_int.in_dll(ctypes.CDLL(stand_in_path), name)


@pytest.fixture(params=["stand-in", "this machine"])
def check(request, require_gpu):
    counter = request.getfixturevalue("stand_in") if request.param == "stand-in" else None

    def check(library, define, expected, *arrays):
        before = counter and counter("computed").value
        assert_same(run(define, *arrays, target="llvm" if library is cblas else require_gpu(KINDS[library])), expected)
        assert not counter or (counter("computed").value > before and counter("live_descriptors").value == 0)

    return check


@pytest.mark.parametrize("library", [cblas, rocblas, cublas], ids=["cblas", "rocblas", "cublas"])
def test_products(check, library):
    a, b, flags = floats(2, 3, 5), floats(2, 5, 4), list(itertools.product((0, 1), repeat=2))
    arrays = [a, a.swapaxes(1, 2), b, b.swapaxes(1, 2)]
    check(library, lambda *x: [library.batch_matmul(x[i], x[2 + j], i, j) for i, j in flags], [a @ b] * 4, *arrays)
    check(library, lambda x, y: library.matmul(x, y, transb=True) + 1, a[0] @ b[0] + 1, a[0], b[0].T)
    check(library, library.batch_matmul, a[:1] @ b, a[:1], b)


@pytest.mark.parametrize("library", [miopen, cudnn], ids=["miopen", "cudnn"])
def test_softmax(check, library):
    expected = [ref.softmax_python(IMAGE, 2), ref.log_softmax_python(IMAGE, -1)]
    check(library, lambda x: [library.softmax(x, 2), library.log_softmax(x)], expected, IMAGE)


def test_miopen_convolutions(check):
    grouped = ref.conv2d_nchw_python(IMAGE, ref.dilate_python(KERNEL, (1, 1, 1, 2)), (2, 1), (1, 0), groups=2)
    check(miopen, lambda x, w: miopen.conv2d_forward(x, w, 2, 1, 1, 0, 1, 2, 2, group_count=2), grouped, IMAGE, KERNEL)
    transposed = ref.conv2d_transpose_nchw_python(IMAGE, KERNEL[:4], (2, 1), (1, 0))
    check(miopen, lambda x, w: miopen.conv2d_forward(x, w, 2, 1, 1, conv_mode=1), transposed, IMAGE, KERNEL[:4])


def test_cudnn_convolutions(check):
    expected = ref.conv2d_nchw_python(IMAGE, KERNEL, (2, 1), (1, 0), groups=2)
    geometry = [1, 0], [2, 1], [1, 1]
    assert cudnn.conv_output_shape(0, *geometry, IMAGE.shape, KERNEL.shape, "float32", "float32", 2) == [
        *expected.shape
    ]
    check(cudnn, lambda x, w: cudnn.conv_forward(x, w, *geometry, 1, 0, -1, None, 2), expected, IMAGE, KERNEL)
    last = [np.moveaxis(x, 1, 3) for x in (expected, IMAGE, KERNEL[:, :, ::-1, ::-1])]
    check(cudnn, lambda x, w: cudnn.conv_forward(x, w, *geometry, 0, 1, -1, None, 2), *last)


def test_a_failure_is_reported(stand_in, require_gpu, monkeypatch):
    monkeypatch.setattr(stand_in("failing"), "value", 1)
    with pytest.raises(tvm.TVMError, match="rocblas_sgemm_strided_batched of rocBLAS failed with the status 7"):
        run(rocblas.matmul, floats(2, 2), floats(2, 2), target=require_gpu("rocm"))


def test_our_own_kernel_warns_once(stand_in):
    a = ints(3, 4, low=-128, high=127, dtype="int16")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(run(lambda x: cblas.matmul(x, x, False, True, dtype="int32"), a), a.astype(int) @ a.T)
    assert ["own kernels" in str(warning.message) for warning in caught] == [True]


def test_probes_succeed_and_mistakes_are_refused():
    for name in ("rocblas.matmul", "rocblas.batch_matmul", "cblas.matmul", "miopen.conv2d.setup", "cublas.matmul"):
        assert tvm.get_global_func(f"tvm.contrib.{name}", True)
    with pytest.raises(tvm.TVMError, match="can't multiply"):
        cblas.matmul(te.placeholder((2, 3)), te.placeholder((2, 3)))
    square = tvm.nd.array(floats(2, 2))
    with pytest.raises(tvm.TVMError, match="gives a float32"):
        tvm.get_global_func("tvm.contrib.cblas.matmul")(square, square, tvm.nd.empty((1, 1)), False, False)
    with pytest.raises(tvm.TVMError, match="one rocm device"):
        run(rocblas.matmul, floats(2, 2), floats(2, 2))


@pytest.fixture
def libs(request, require_gpu):
    """A target with its libraries, and the names of the steps that call them."""
    kind, _, source = request.param.partition("-")
    if source == "stand-in":
        request.getfixturevalue("stand_in")
    names = {"cblas": ["cblas"], "rocm": ["rocblas", "miopen"], "cuda": ["cublas", "cudnn"]}[kind]
    device = get_device("cpu" if kind == "cblas" else require_gpu(kind))
    if not all(LIBRARIES[name].serves(device) for name in names):
        installed_by_ci = kind == "cblas" and os.environ.get("CI")
        (pytest.fail if installed_by_ci else pytest.skip)(f"this machine has no {' or '.join(names)}")
    steps = [f"{name}_{routine}" for name, routine in zip(names, ["matmul", "conv2d"], strict=False)]
    return f"{device.kind} -libs={','.join(names)}", steps


def library_steps(model):
    return [step.name for step in model._plan.steps if step.name.partition("_")[0] in LIBRARIES]


@pytest.mark.parametrize("libs", ["cblas-real", "cuda-stand-in", "cuda-real", "rocm-real"], indirect=True)
def test_a_models_products_go_to_the_library(libs, tmp_path):
    (target, steps), net = libs, nets.Net(n=2)
    x, square = net.input("n", 3, 4), net.input(4, 4)
    outputs = [
        net.Relu(net.Gemm(square, net.random(4, 4), net.random(4), transA=1, transB=1)),
        net.MatMul(x, net.random(4, 5)),
        net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])),
        net.MatMul(net.Transpose(x, perm=[0, 2, 1]), net.random(3, 2)),
        net.MatMul(net.input(2, 1, 2, 3), net.Neg(net.input(3, 3, 2))),
        net.MatMul(net.input(2, "n"), net.input("n", 3)),
    ]
    model = nets.check(net, *outputs, sizes=[{}, {"n": 3}, {"n": 1}, {"n": 0}], target=target)
    assert library_steps(model) == steps[:1] * len(outputs)
    assert [len(step.launches) for step in model._plan.steps].count(1) >= 4, "operands in memory are not copied"
    model.save(tmp_path / "model.tw")
    feeds = net.feeds()
    nets.assert_close(tw.load(tmp_path / "model.tw").run(feeds), nets.in_float64(net.model(*outputs), feeds))


@pytest.mark.parametrize("libs", ["cuda-stand-in", "rocm-stand-in", "cuda-real", "rocm-real"], indirect=True)
def test_a_models_convolutions_go_to_the_library(libs):
    (target, steps), net = libs, nets.Net(n=2)
    geometry = {"pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2], "group": 2}
    first = net.Relu(net.Conv(net.input("n", 4, 7, 8), net.random(6, 2, 3, 2), net.random(6), **geometry))
    second = net.Conv(first, net.input(4, 6, 2, 3))
    uneven = net.Conv(second, net.random(2, 4, 1, 2), pads=[0, 1, 0, 0])
    assert library_steps(nets.check(net, uneven, sizes=[{}, {}, {"n": 1}], target=target)) == steps[1:] * 2


@pytest.mark.parametrize("libs", ["cblas-real", "rocm-stand-in", "cuda-real"], indirect=True)
def test_relay_calls_the_libraries(libs, tmp_path):
    (target, steps), weights = libs, floats(5, 6 * 5 * 7)
    x, k, w = (relay.var(name, shape=array.shape) for name, array in zip("xkw", (IMAGE, KERNEL, weights), strict=True))
    y = relay.nn.dense(relay.nn.batch_flatten(relay.nn.relu(relay.nn.conv2d(x, k, groups=2))), w)
    factory = relay.build(tvm.IRModule.from_expr(relay.Function([x, k, w], y)), target, params={"w": weights})
    assert all(step in factory.get_graph_json() for step in steps)
    factory.export_library(str(tmp_path / "model.tar"))
    loaded = tvm.runtime.load_module(str(tmp_path / "model.tar"))
    module = graph_executor.GraphModule(loaded["default"](tvm.device(target.split()[0])))
    module.run(x=IMAGE, k=KERNEL)
    expected = np.maximum(ref.conv2d_nchw_python(IMAGE, KERNEL, 1, 0, groups=2), 0).reshape(2, -1) @ weights.T
    nets.assert_close([module.get_output(0).numpy()], [expected])


def test_a_model_keeps_our_kernels_unless_a_library_is_asked_for_and_able(stand_in):
    for dtype, target in [("float32", "cpu"), ("float32", "llvm -libs=cublas,thrust"), ("int32", "llvm -libs=cblas")]:
        net = nets.Net(dtype=dtype)
        assert not library_steps(nets.check(net, net.MatMul(net.input(2, 3), net.input(3, 2)), target=target))


def test_an_absent_library_warns_once_and_a_saved_model_says_that_it_needs_it(stand_in, monkeypatch, tmp_path):
    net = nets.Net()
    y = net.MatMul(net.MatMul(net.input(2, 3), net.random(3, 4)), net.random(4, 2))
    model = nets.check(net, y, target="llvm -libs=cblas")
    model.save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match="can't call cblas"):
        model.save(tmp_path / "model.so")
    monkeypatch.delenv("TILEWRIGHT_CBLAS")
    monkeypatch.setitem(vars(LIBRARIES["cblas"]), "_installed", None)
    monkeypatch.setattr(LIBRARIES["cblas"], "_warned", set())
    with pytest.warns(UserWarning, match="CBLAS was not found") as caught:
        assert not library_steps(nets.check(net, y, target="llvm -libs=cblas"))
    assert len(caught) == 1
    with pytest.raises(tw.Error, match="-libs=cblas, but there is no CBLAS"):
        tw.load(tmp_path / "model.tw").run(net.feeds())
