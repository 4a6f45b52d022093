"""Kernels as classic programs write them, in the spellings of old and new releases, on every back end."""

from pathlib import Path

import numpy as np
import pytest
import topi.testing

import topi
import tvm
from classic_kernels import floats
from tvm import te

bx, tx, ty = (te.thread_axis(tag) for tag in ("blockIdx.x", "threadIdx.x", "threadIdx.y"))


@pytest.fixture(params=["llvm", "cuda", "rocm", "opencl"])
def target(request, require_gpu):
    name = request.param if request.param == "llvm" else require_gpu(request.param)
    assert tvm.context(name, 0).exist and tvm.module.enabled(name) and tvm.runtime.enabled(name)
    assert tvm.testing.device_enabled(name)
    return name


def spread(stage, target, outer, inner, thread=tx):
    if target == "llvm":
        stage.parallel(outer)
    else:
        stage.bind(outer, bx)
        stage.bind(inner, thread)


@pytest.mark.parametrize("api, size", [(tvm, tvm.var), (te, te.size_var)], ids=["0.6", "0.19"])
def test_a_factored_row_sum(target, api, size):
    rows, columns = size("rows"), size("columns")
    matrix = api.placeholder((rows, columns), name="matrix")
    k = api.reduce_axis((0, columns), "k")
    sums = api.compute((rows,), lambda i: api.sum(matrix[i, k], axis=k), name="sums")
    s = api.create_schedule(sums.op)
    partial = s.rfactor(sums, s[sums].split(sums.op.reduce_axis[0], factor=16)[1])
    spread(s[sums], target, *s[sums].split(s[sums].op.axis[0], factor=32), ty)
    s[partial].compute_at(s[sums], s[sums].op.reduce_axis[0])
    if target != "llvm":
        s[sums].bind(s[sums].op.reduce_axis[0], tx)
        s[sums].set_store_predicate(tx.var.equal(0))
    function, ctx = tvm.build(s, [matrix, sums], target), tvm.context(target, 0)
    assert function.get_source()
    for shape in [(128, 128), (45, 7)]:
        a, b = tvm.nd.array(floats(*shape, low=0), ctx), tvm.nd.array(np.zeros(shape[0], sums.dtype), ctx=ctx)
        function(a, b)
        tvm.testing.assert_allclose(b.asnumpy(), a.asnumpy().sum(1), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32", "int8", "bool"])
def test_copies(target, dtype):
    for count in (1, 777):
        values = floats(count, low=-90, high=90).astype(dtype)
        array = tvm.nd.empty((count,), dtype, tvm.device(target)).copyfrom(values)
        assert array.device == array.ctx == array.context == tvm.device(target)
        for copy in (array, array.copyto(tvm.cpu()), array.copyto(tvm.nd.empty(count, dtype, array.device))):
            np.testing.assert_array_equal(copy.asnumpy(), values, strict=True)


@pytest.mark.parametrize("dtype, lanes", [("float32", 2), ("float16", 2), ("int8", 4)])
def test_adding_vectors(target, dtype, lanes):
    x = te.placeholder((64,), name="x", dtype=f"{dtype}x{lanes}")
    y = te.compute((64,), lambda i: x[i] + tvm.tir.const(1, x.dtype), name="y")
    s = te.create_schedule(y.op)
    spread(s[y], target, *s[y].split(y.op.axis[0], factor=8))
    a = tvm.nd.empty((64,), x.dtype, tvm.device(target)).copyfrom(floats(64, lanes, high=50))
    b = tvm.nd.empty((64,), y.dtype, tvm.device(target))
    tvm.build(s, [x, y], target)(a, b)
    assert b.shape == (64,) and b.numpy().shape == (64, lanes)
    np.testing.assert_array_equal(b.numpy(), a.numpy() + 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_infinity_and_nan(target, value, dtype):
    unused, constant = tvm.placeholder((1,), name="unused", dtype=dtype), tvm.const(value, dtype=dtype)
    y = tvm.compute((1,), lambda i: constant, name="y")
    s = tvm.create_schedule(y.op)
    if target != "llvm":
        s[y].bind(s[y].op.axis[0], tx)
    a, b = (tvm.nd.array(np.zeros(1, dtype), tvm.context(target)) for _ in range(2))
    tvm.build(s, [unused, y], target)(a, b)
    np.testing.assert_array_equal(b.asnumpy(), [value])


@pytest.mark.parametrize("generic", [True, False], ids=["generic schedule", "bare schedule"])
def test_a_convolution_from_topi(target, generic):
    x, w = te.placeholder((1, 3, 20, 20), name="x"), te.placeholder((8, 3, 3, 3), name="w")
    if generic:
        y = topi.nn.conv2d_nchw(x, w, (1, 1), (1, 1))
        with tvm.target.create(target):
            s = topi.generic.schedule_conv2d_nchw([y])
        assert ("threadIdx" in str(tvm.lower(s, [x, w, y]))) == (target != "llvm")
        function = tvm.build(s, [x, w, y], target, target_host="llvm", name="conv2d")
    else:
        y = topi.nn.conv2d_nchw(x, w, (1, 1), (1, 1), (1, 1))
        function = tvm.build(te.create_schedule(y.op), [x, w, y], f"{target} --host=llvm")
    dev, shapes = tvm.device(target), [topi.util.get_const_tuple(tensor.shape) for tensor in (x, w, y)]
    a, b, c = (tvm.nd.array(floats(*shape), device=dev) for shape in shapes)
    assert function.time_evaluator(function.entry_name, dev, number=2)(a, b, c).mean > 0
    tvm.testing.assert_allclose(c.numpy(), topi.testing.conv2d_nchw_python(a.numpy(), b.numpy(), 1, 1), atol=1e-5)
    if target != "llvm":
        assert ("kernel" if target == "opencl" else "__global__") in function.imported_modules[0].get_source()


def test_devices_by_name(target):
    constructors = {"cpu": tvm.cpu, "gpu": tvm.gpu, "cl": tvm.opencl, "metal": tvm.metal, "rocm": tvm.rocm}
    constructors |= {"vulkan": tvm.vulkan, "vpi": tvm.vpi, "cuda": tvm.cuda, "opencl": tvm.cl}
    for name, constructor in constructors.items():
        assert tvm.context(name, 0) == constructor(0) == constructor() != constructor(1)
    assert [constructor().device_type for constructor in constructors.values()] == [1, 2, 4, 8, 10, 7, 9, 2, 4]
    present = [constructor() for constructor in constructors.values() if constructor().exist]
    assert tvm.device(target) in present and tvm.vpi() not in present


def test_devices_pass_through_packed_functions():
    def check(dev):
        assert dev == tvm.gpu(7)
        return tvm.cpu(0)

    assert tvm.convert(check)(tvm.gpu(7)) == tvm.cpu(0)
    for echo in (tvm._api_internal._context_test, tvm.testing.context_test, tvm.testing.device_test):
        assert echo(tvm.opencl(10), 4, 10) == tvm.opencl(10)
        with pytest.raises(tvm.TVMError, match="not the device"):
            echo(tvm.opencl(10), 4, 9)


def test_the_manuals_example():
    page = Path(__file__).parents[2] / "docs" / "classic-tvm.md"
    names = {}
    exec(page.read_text().split("```python")[1].split("```")[0], names)
    np.testing.assert_array_equal(names["b"].numpy(), 2 * np.arange(10))
