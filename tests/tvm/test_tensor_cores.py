"""The wmma scopes and intrinsics in hand-written schedules."""

import os

import numpy as np
import pytest

import tensor_cores
import tvm
from tvm import te, topi


def run(schedule, args, kind):
    """The inputs and the result. They are small integers, whose sums every type holds exactly."""
    rng, device = np.random.default_rng(0), tvm.device(kind)
    inputs = [rng.integers(0 if x.dtype == "uint8" else -3, 4, list(map(int, x.shape))) for x in args[:-1]]
    arrays = [tvm.nd.array(values.astype(x.dtype.numpy), device) for values, x in zip(inputs, args, strict=False)]
    result = tvm.nd.empty(args[-1].shape, args[-1].dtype, device)
    function = tvm.build(
        schedule, args, "cuda -arch=sm_80" if "cuda" in os.environ.get("TILEWRIGHT_EMULATE", "") else kind
    )
    function(*arrays, result)
    return *inputs, result.numpy(), function.imported_modules[0].get_source()


def check_matmul(kind, size=(64, 128, 64), **options):
    a, b, c, source = run(*tensor_cores.matmul(size, **options), kind)
    a, b = (x.T if flipped else x for x, flipped in zip((a, b), options.get("transposed", (0, 0)), strict=True))
    np.testing.assert_array_equal(c, a @ b)
    return source


def slow(**options):
    return pytest.param(options, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow(transposed=(True, True), sums="float16"),
        slow(mnk=(32, 8, 16), dtype="bfloat16", transposed=(False, True), tiles=1),
        slow(mnk=(8, 32, 16), shared=False),
        slow(dtype="int8", sums="int32", transposed=(False, True)),
        slow(pad=2, transposed=(True, False)),
    ],
    ids=str,
)
def test_matmul(require_gpu, options):
    assert "mma.sync" in check_matmul(require_gpu("cuda"), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind, options", [("cuda", {"dtype": "uint8", "sums": "int32"}), ("opencl", {})])
def test_without_an_instruction_the_sums_are_plain(require_gpu, kind, options):
    with pytest.warns(UserWarning, match="plain sums"):
        check_matmul(require_gpu(kind), (32, 64, 32), tiles=1, **options)


@pytest.mark.slow
def test_convolution(require_gpu):
    x, w, y, source = run(*tensor_cores.convolution(2, 3, 2, 4), require_gpu("cuda"))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    np.testing.assert_array_equal(y, np.einsum("nhwcakyx,yxcokb->nhwoab", windows, w, optimize=True))
    assert "ldmatrix" in source


def test_misused_fragments_are_refused():
    def refused(match, change, target="cuda -arch=sm_80"):
        s, args = tensor_cores.matmul((64, 64, 32))
        change({stage.op.name: stage for stage in s.stages})
        with pytest.raises(tvm.TVMError, match=match):
            tvm.build(s, args, target)

    refused("must be tensorized", lambda stages: setattr(stages["C"].native, "tensorized", None))
    refused("Tensorize its stage", lambda stages: setattr(stages["A.shared.wmma.matrix_a"].native, "tensorized", None))
    refused("threadIdx.y or", lambda s: s["C"].bind(s["C"].leaf_iter_vars[4], te.thread_axis("threadIdx.x")))
    refused("a CPU has no", lambda stages: None, "llvm")
    with pytest.raises(tvm.TVMError, match=r"no fragments for \(m, n, k\) = \(4, 4, 4\)"):
        tensor_cores.multiply_intrinsic((4, 4, 4), "float16", "float32")


@pytest.mark.slow
def test_topis_intrinsics_with_a_bias_after_them(require_gpu):
    mnk, tile, wide = (16, 16, 16), (16, 16), [te.var("stride"), 1]
    a, w, bias = te.placeholder((32, 32), "float16"), te.placeholder((64, 32), "float16"), te.placeholder((64,))
    k = te.reduce_axis((0, 32))
    c = te.compute((32, 64), lambda i, j: te.sum(a[i, k].astype("float32") * w[j, k].astype("float32"), k))
    d = te.compute(c.shape, lambda i, j: c[i, j] + bias[j])
    s = te.create_schedule(d.op)
    left, right = s.cache_read(a, "wmma.matrix_a", [c]), s.cache_read(w, "wmma.matrix_b", [c])
    total = s.cache_write(c, "wmma.accumulator")
    block, _ = s[d].split(d.op.axis[0], 16)
    s[d].bind(block, te.thread_axis("blockIdx.x"))
    s[d].bind(s[d].split(d.op.axis[1], 32)[1], te.thread_axis("threadIdx.x"))
    s[c].set_scope("shared")
    s[c].compute_at(s[d], block)
    warp, column = s[c].split(c.op.axis[1], 16)
    s[c].reorder(warp, c.op.axis[0], column)
    s[c].bind(warp, te.thread_axis("threadIdx.y"))
    s[c].tensorize(c.op.axis[0], topi.cuda.intrin_wmma_store_matrix(wide, [16, 1], mnk, "float32", tile, tile))
    s[total].compute_at(s[c], warp)
    step, inner = s[total].split(k, 16)
    s[total].reorder(step, *total.op.axis, inner)
    s[total].tensorize(total.op.axis[0], tensor_cores.multiply_intrinsic(mnk, "float16", "float32", (False, True)))
    for factor, layout in ((left, "row_major"), (right, "col_major")):
        s[factor].compute_at(s[total], step)
        load = topi.cuda.intrin_wmma_load_matrix_A([16, 1], wide, mnk, layout, tile, tile, "float16")
        s[factor].tensorize(factor.op.axis[0], load)
    a, w, bias, result, _ = run(s, [a, w, bias, d], require_gpu("cuda"))
    np.testing.assert_array_equal(result, a @ w.T + bias)
