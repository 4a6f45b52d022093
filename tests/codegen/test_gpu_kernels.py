"""Threads, shared memory, vectors and names on every GPU."""

import re

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import call, check, interpreted, launch, prepare, run
from tilewright.codegen import compile_kernels, kernel_source
from tilewright.dtype import as_dtype
from tilewright.ir import Attributes, Buffer, Builder, Scope, Var, cast, const, if_then_else, intrinsics, maximum
from tilewright.ir.gpu import shuffle, shuffle_xor
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.target import parse_target


def numbers(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 50, shape).astype(as_dtype(dtype).numpy)


def reversal(threads, size, barrier=True):
    """Each block reverses its row through shared memory, twice over."""
    x, y = Buffer("x", "float32", [2, size]), Buffer("y", "float32", [2, size])
    with launch(2, threads) as (b, block, thread), b.loop(2) as repeat:
        tile = b.allocate("tile", "float32", [size], Scope.SHARED)
        with b.loop(size // threads) as i:
            b.store(tile[i * threads + thread], x[block, i * threads + thread] + repeat)
        if barrier:
            b.evaluate(intrinsics.barrier())
        with b.loop(size // threads) as i:
            b.store(y[block, i * threads + thread], tile[size - 1 - i * threads - thread])
        b.evaluate(intrinsics.barrier())
    return b.function("reverse", [x, y, *([size] if isinstance(size, Var) else [])])


def test_shared_memory_and_barriers(gpu):
    x = numbers((2, 80))
    assert (check(reversal(40, 80), gpu, x, x * 0)[1] == x[:, ::-1] + 1).all()


def test_shared_memory_of_a_size_given_at_the_launch(gpu):
    x = numbers((2, 96))
    assert (run(reversal(32, Var("n", is_size=True)), gpu, x, x * 0, 96)[1] == x[:, ::-1] + 1).all()


def test_shared_memory_past_48_kibibytes(require_gpu):
    x = numbers((2, 15 << 10))
    assert (run(reversal(256, 15 << 10), require_gpu("cuda"), x, x * 0)[1] == x[:, ::-1] + 1).all()


def test_the_interpreter_shows_a_missing_barrier():
    x = numbers((2, 8))
    assert not (interpreted(reversal(8, 8, barrier=False), x, x * 0)[1] == x[:, ::-1] + 1).all()


def test_more_blocks_than_webgpu_has_along_an_axis(gpu):
    y = Buffer("y", "int32", [70001])
    with launch(70001, 1) as (b, block, _):
        b.store(y[block], y[block] + cast(block, "int32"))
    assert (run(b.function("f", [y]), gpu, np.ones(70001, "int32"))[0] == np.arange(1, 70002)).all()


def test_three_dimensions_and_symbolic_extents(gpu):
    n, b = Var("n", "int32", is_size=True), Builder()
    y = Buffer("y", "int32", [n, 3, 2, 2, n, 5])
    axes = ["blockIdx.z", "threadIdx.y", "blockIdx.x", "threadIdx.z", "threadIdx.x", "blockIdx.y"]

    def nest(indices):
        if len(indices) == len(axes):
            return b.store(y[indices], cast(y.offset(indices), "int32"))
        with b.threads(y.shape[len(indices)], axes[len(indices)]) as index:
            nest([*indices, index])

    nest([])
    (result,) = check(b.function("f", [y, n]), gpu, np.zeros(240, "int32"), 2)
    assert (result == np.arange(240)).all()
    assert run(b.function("f", [y, n]), gpu, np.zeros(0, "int32"), 0)[0].size == 0


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64", "bool"])
def test_vectorized_loops(gpu, dtype):
    x, y = Buffer("x", dtype, [70]), Buffer("y", dtype, [5, 64])
    with launch(2, 4) as (b, block, thread):
        start = block * 32 + thread * 8
        for row, value in enumerate(
            [
                lambda i: x[i] + x[i],
                lambda i: x[i + 3],
                lambda i: if_then_else(i < 61, x[i + 9], x[0]),
                lambda i: if_then_else(thread < 3, x[i + 8], const(1, dtype)),
                lambda i: x[i * 5 % 64],
            ]
        ):
            with b.vectorize(8) as lane:
                b.store(y[row, start + lane], value(start + lane))
    check(b.function("f", [x, y]), gpu, numbers(70, dtype), np.zeros((5, 64), as_dtype(dtype).numpy))


@pytest.mark.parametrize("dtype", ["float32x4", "float32x3", "float16x8"])
def test_vector_types(gpu, dtype):
    scalar, lanes = as_dtype(dtype).scalar, as_dtype(dtype).lanes
    x, y, z = Buffer("x", dtype, [6]), Buffer("y", dtype, [6]), Buffer("z", scalar, [6])
    with launch(1, 6) as (b, _, i):
        tile = b.allocate("tile", dtype, [6], Scope.SHARED)
        b.store(tile[i], maximum(x[i], 20))
        b.evaluate(intrinsics.barrier())
        total = b.variable("total", tile[5 - i] * 2)
        b.store(y[i], total)
        b.store(z[i], intrinsics.across_lanes("max", total) + intrinsics.extract(x[i], i % lanes))
    values = numbers((6, lanes), scalar)
    check(b.function("f", [x, y, z]), gpu, values, values * 0, values[:, 0].copy())


def copy_by_fours(shift=0, **attributes):
    x, y = Buffer("x", "float32", [64 + shift]), Buffer("y", "float32", [64])
    with launch(2, 8) as (b, block, thread), b.vectorize(4) as lane:
        b.store(y[block * 32 + thread * 4 + lane], x[block * 32 + thread * 4 + lane + shift])
    return b.function("copy", [x, y], Attributes(**attributes))


def test_loads_are_wide_only_where_they_are_aligned():
    def widths(function):
        return re.findall(r"= tw_load<(\d)>", kernel_source(function, parse_target("cuda -arch=sm_80")))

    assert widths(copy_by_fours()) == ["4"]
    assert widths(copy_by_fours(2)) == ["2", "2"]
    assert widths(copy_by_fours(1)) == widths(copy_by_fours(alignments=(4, 16))) == []


def test_small_indices_are_32_bit_and_the_block_is_declared():
    source = kernel_source(copy_by_fours(), parse_target("cuda -arch=sm_80"))
    assert "long" not in source and "__launch_bounds__(8)" in source and "#include" not in source
    assert "reqd_work_group_size(8, 1, 1)" in kernel_source(copy_by_fours(), parse_target("opencl"))


def test_aliases_loops_and_atomics(gpu):
    x, y, total = Buffer("x", "uint32", [8]), Buffer("y", "int32", [8]), Buffer("total", "float32", [1])
    with launch(1, 8) as (b, _, i):
        octets = b.alias("octets", "uint8", [28], x.address(1))
        rest = b.variable("rest", cast(octets[i * 3], "int32"))
        with b.while_(rest * rest > rest + 6):
            b.store(rest, rest // 2)
        b.store(y[i], rest)
        b.evaluate(intrinsics.atomic_add(total.address(0), cast(rest, "float32")))
    values = numbers(32, "uint8").view("uint32")
    check(b.function("f", [x, y, total]), gpu, values, np.zeros(8, "int32"), np.zeros(1, "float32"))


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_shuffles(require_gpu, kind):
    warp = parse_target(require_gpu(kind)).warp_size
    dtypes = ["float32", "float64", "float16", "int8"]
    buffers = [Buffer("x", dtype, [2, 2 * warp]) for dtype in dtypes]
    with launch(1, 2 * warp) as (b, _, i):
        for x in buffers:
            with b.unroll(warp.bit_length() - 1) as step:
                b.store(x[0, i], maximum(x[0, i], shuffle_xor(x[0, i], 1 << step)))
            b.store(x[1, i], shuffle(shuffle(x[1, i], warp - 1 - i % warp), i % 5))
    inputs = [-numbers((2, 2 * warp), dtype) for dtype in dtypes]
    result = check(b.function("f", buffers), kind, *inputs)[0]
    assert (result[0].reshape(2, warp) == inputs[0][0].reshape(2, warp).max(1, keepdims=True)).all()


def test_a_bad_index_is_reported_and_stays_in_bounds(gpu):
    x, at, y = Buffer("x", "float32", [5]), Buffer("at", "int32", [3]), Buffer("y", "float32", [3])
    with launch(1, 3) as (b, _, i):
        b.store(y[i], x[intrinsics.checked_index(at[i], 5)])
    arguments = [np.arange(1, 6, dtype="float32"), np.int32([4, 10**9, -1]), np.zeros(3, "float32")]
    job, (_, indices, result) = prepare(b.function("f", [x, at, y]), gpu, arguments)
    assert job.run() == 0 and result.numpy().tolist() == [5, 1, 1]
    indices.copy_from(np.int32([2, 1, 0]))
    assert job.run() is None and result.numpy().tolist() == [3, 2, 1]


def test_names_cannot_reach_the_source(gpu):
    names = ["float", "M_PI", "x]; } /*", "é\n#error", "__global", "", "9"]
    buffers = [Buffer(name, "float32", [1]) for name in names]
    b = Builder()
    with b.loop(2, "threadIdx"), b.loop(2, "threadIdx"):
        b.store(buffers[0][0], b.let(sum(buffer[0] for buffer in buffers), "min"))
    function = b.function('k"); system("x', buffers)
    check(function, gpu, *(np.float32([n]) for n in range(len(names))))
    assert not re.search(r"#error|/\*|system\(|é", kernel_source(function, parse_target(gpu)))


def test_a_batch_shares_one_unit_and_equal_functions_one_kernel(gpu, monkeypatch):
    monkeypatch.setattr("tilewright.codegen.gpu.kernel.available_cores", lambda: 1)
    kernels = compile_kernels([copy_by_fours(shift) for shift in (0, 1, 0)], parse_target(gpu))
    assert kernels[0] == kernels[2] != kernels[1]
    assert (kernels[0].source == kernels[1].source) == (gpu != "vulkan")
    device, values = get_device(gpu), numbers(65)
    x, y, z = (Array.from_numpy(values, device) for _ in range(3))
    device.load(kernels).job([call(kernels[1], [x.memory, y.memory]), call(kernels[0], [y.memory, z.memory])]).run()
    assert (z.numpy()[:64] == values[1:]).all()


@pytest.mark.parametrize(
    ("shape", "scope", "message"),
    [([Var("n")], Scope.LOCAL, "must be constant"), ([4], Scope.GLOBAL, "global"), ([10**6], Scope.LOCAL, "can hold")],
)
def test_memory_that_a_thread_cannot_have(shape, scope, message):
    b = Builder()
    b.allocate("work", "float32", shape, scope)
    with pytest.raises(tw.Error, match=f"'work'.*{message}"):
        kernel_source(b.function("f", [x for x in shape if isinstance(x, Var)]), parse_target("opencl"))


def test_thread_loops_must_be_outermost():
    y, b = Buffer("y", "int32", [4]), Builder()
    with b.loop(2), b.threads(4, "threadIdx.x") as i:
        b.store(y[i], 1)
    with pytest.raises(tw.Error, match="must enclose"):
        kernel_source(b.function("f", [y]), parse_target("opencl"))


def test_metal_gets_the_same_source_as_vulkan():
    source = kernel_source(reversal(40, 80), parse_target("metal"))
    assert "@workgroup_size(40, 1, 1)" in source and source == kernel_source(reversal(40, 80), parse_target("vulkan"))


def test_a_long_loop_is_right_or_refused(gpu):
    x = Buffer("x", "int32", [2])
    with launch(1, 1) as (b, _, _):
        total = b.variable("total", const(0))
        with b.loop(x[0]) as i:
            b.store(total, total + 1 + x[1] * cast(i, "int32"))
        b.store(x[1], total)
    function = b.function("count", [x])
    if getattr(get_device(gpu), "cuts_loops", False):
        with pytest.raises(tw.Error, match="65,535 loop iterations"):
            run(function, gpu, np.int32([100_000, 0]))
    else:
        assert run(function, gpu, np.int32([100_000, 0]))[0][1] == 100_000
    assert run(function, gpu, np.int32([60_000, 0]))[0][1] == 60_000
