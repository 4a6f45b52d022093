"""The small tools of tvm.contrib, and the classic names that no program's output can check."""

import io
import json
import os
import tarfile
import time

import numpy as np
import pytest

import nnvm.compiler
import tvm
from classic_kernels import assert_same, floats, ints, run
from nnvm import symbol
from nnvm.compiler import graph_attr
from tvm import relay, te, topi
from tvm.contrib import cc, cudnn, dnnl, mkl, peak, popen_pool, tar, utils
from tvm.contrib.debugger import debug_executor
from tvm.topi import testing as ref

pytestmark = pytest.mark.filterwarnings("ignore:.*own kernels")


def test_intels_libraries_have_stand_ins():
    a, b = ints(3, 40, low=0, high=255, dtype="uint8"), ints(5, 40, low=-128, high=127, dtype="int8")
    assert_same(run(lambda x, y: mkl.matmul_u8s8s32(x, y, transb=True, dtype="int32"), a, b), a.astype(int) @ b.T)
    image, kernel = floats(1, 4, 7, 8), floats(6, 2, 3, 2)
    expected = ref.conv2d_nchw_python(image, kernel, (2, 1), (1, 0), 2)
    assert_same(run(lambda x, w: dnnl.dnnl_conv2d(x, w, (2, 1), (1, 0), 1, 2), image, kernel), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode, channels_last", [(1, 0), (0, 1)])
def test_cudnns_backward_convolutions_are_the_forward_ones_adjoints(mode, channels_last, require_gpu):
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    x, w, dy = (floats(*shape).transpose(order).copy() for shape in [(2, 4, 8, 7), (6, 2, 3, 2), (2, 6, 4, 5)])
    setting = (1, 0), (2, 1), (1, 2), mode, channels_last

    def define(x, w, dy):
        return [
            cudnn.conv_forward(x, w, *setting, groups=2),
            cudnn.conv_backward_data(dy, w, *setting, "float32", 2, (1, 0)),
            cudnn.conv_backward_filter(dy, x, (3, 2), *setting, "float32", 2),
        ]

    y, dx, dw = run(define, x, w, dy, target=require_gpu("cuda"))
    assert (dx.shape, dw.shape) == (x.shape, w.shape)
    np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(y, dy), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "bfloat16", "float32"])
def test_random_fill_leaves_no_zero(dtype):
    array = tvm.nd.empty((512,), dtype)
    tvm.get_global_func("tvm.contrib.random.random_fill")(array)
    assert array.numpy().astype("float32").all()


def test_a_whole_scale_keeps_a_symbolic_size_simple():
    image = te.placeholder((1, 1, te.var("h"), te.var("w")))
    assert str(topi.nn.upsampling(image, 2, 3.0).shape) == "[1, 1, h * 2, w * 3]"


def test_an_archive_is_not_unpacked_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "bad.tar", "w") as bundle:
        for name in ("fine", "../outside"):
            bundle.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(tvm.TVMError, match="outside"):
        tar.untar(tmp_path / "bad.tar", tmp_path / "folder")
    assert os.listdir(tmp_path) == ["bad.tar"]


def test_an_exported_archive_becomes_a_static_library():
    a = te.placeholder((4,))
    b = te.compute((4,), lambda i: a[i] + 1)
    with utils.tempdir() as folder:
        tvm.build(te.create_schedule(b.op), [a, b], "llvm", name="bump").export_library(folder / "bump.tar")
        cc.create_staticlib(folder / "bump.a", [folder / "bump.tar"])
        assert cc.get_global_symbol_section_map(folder / "bump.a")["bump"] == "T"


@pytest.mark.slow
def test_a_pool_outlives_errors_crashes_and_hangs():
    def job(number):
        return {0: lambda: 1 / 0, 1: lambda: os._exit(1), 2: lambda: time.sleep(600)}.get(number, lambda: -number)()

    kinds, pool = popen_pool.StatusKind, popen_pool.PopenPoolExecutor(1, timeout=5)
    results = list(pool.map_with_error_catching(job, range(4)))
    assert [result.status for result in results] == [kinds.EXCEPTION, kinds.EXCEPTION, kinds.TIMEOUT, kinds.COMPLETE]
    assert [type(result.value) for result in results[:3]] == [ZeroDivisionError, ChildProcessError, TimeoutError]
    assert results[3].value == -3


@pytest.mark.slow
def test_peak_rates_are_measured_here_and_on_a_server(require_gpu):
    target, server = require_gpu("opencl"), tvm.rpc.Server("127.0.0.1", port=0)
    assert peak.measure_bandwidth_sum(4096, 4, 64, "float", 32, 4, target, None, None, tvm.opencl(), 1) > 0
    with tvm.rpc.connect(server.host, server.port) as remote:
        assert peak.measure_compute_mad(256, 64, "int", 32, 2, target, "llvm", remote, remote.cl(), 1) > 0
    server.terminate()


def test_a_debug_executor_leaves_a_trace_of_its_nodes(tmp_path):
    factory = relay.build(relay.nn.softmax(relay.var("x", shape=(2, 3))), "llvm")
    module = debug_executor.create(factory.get_graph_json(), factory.get_lib(), tvm.cpu(), tmp_path)
    module.run(x=floats(2, 3))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [node["name"] for node in module.debug_datum.get_graph_nodes() if node["op"] != "param"]
    assert [(event["name"], event["ph"]) for event in events] == [(name, phase) for name in names for phase in "BE"]
    assert events[-1]["ts"] == pytest.approx(sum(call["Time (us)"] for call in module.debug_datum.report.calls))


def test_nnvm_infers_the_shape_and_type_of_each_entry():
    graph = nnvm.graph.create(symbol.cast(symbol.dense(symbol.Variable("x"), units=3, name="fc"), dtype="int32"))
    graph = graph_attr.set_dtype_inputs(graph_attr.set_shape_inputs(graph, {"x": (2, 5)}), "float64")
    graph = graph.apply("InferShape").apply(["InferType"])
    assert graph.json_attr("shape")[graph.index.entry_id("fc_weight")] == [3, 5]
    assert [graph_attr.TCODE_TO_DTYPE[code] for code in graph.json_attr("dtype")] == ["float64"] * 4 + ["int32"]
    with pytest.raises(tvm.TVMError, match="PlanMemory is left out"):
        graph.apply("PlanMemory")
