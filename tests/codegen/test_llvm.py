"""Machine code computes what the interpreter does."""

import contextlib

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen import compile_kernel
from tilewright.compiler.roofline import kernel_plan
from tilewright.dtype import as_dtype
from tilewright.ir import (
    Attributes,
    Buffer,
    Builder,
    Loop,
    Var,
    binary,
    cast,
    const,
    if_then_else,
    intrinsics,
    ramp,
    select,
)
from tilewright.ir.expr import load
from tilewright.ir.interpreter import interpret
from tilewright.runtime.array import Array
from tilewright.runtime.executor import Executor
from tilewright.target import cpu_target, host_cpu

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *FLOATS]
COMPARISONS = ["eq", "ne", "lt", "le"]
SIZE = 120


@pytest.fixture(params=["native", "x86-64"])
def target(request):
    if request.param == "x86-64" and host_cpu().architecture != "x86_64":
        pytest.skip("this machine is not an x86")
    return cpu_target(name=request.param)


def run(function, arguments, target, threads=1):
    arrays = [Array.wrap(each) for each in arguments if isinstance(each, np.ndarray)]
    plan = kernel_plan(compile_kernel(function, target), target, arrays, arguments[len(arrays) :])
    Executor(plan, threads).run_in_place(arrays, ())


def compare(values, inputs, target, lanes, rtol=0):
    """`values(i, *buffers)` are each stored at `i`, in a loop with vectors of that many lanes."""
    b, sources = Builder(), [Buffer("x", array.dtype, array.shape) for array in inputs]
    with b.loop(SIZE // lanes) as outer, b.loop(lanes, kind=Loop.VECTORIZED) as lane:
        results = values(outer * lanes + lane, *sources)
        sinks = [Buffer("y", value.dtype, [SIZE]) for value in results]
        for sink, value in zip(sinks, results, strict=True):
            b.store(sink[outer * lanes + lane], value)
    function = b.function("f", sources + sinks, Attributes(tiled=True))
    expected, actual = ([np.zeros(SIZE, sink.dtype.numpy) for sink in sinks] for _ in range(2))
    interpret(function, [*inputs, *expected])
    run(function, [*inputs, *actual], target)
    for value, found, wanted in zip(results, actual, expected, strict=True):
        if value.dtype.is_float:
            np.testing.assert_allclose(found.astype("float64"), wanted.astype("float64"), rtol, err_msg=str(value))
        else:
            np.testing.assert_array_equal(found, wanted, str(value))


def samples(name, seed):
    dtype = as_dtype(name)
    edges = [0, 1, 2, 3, 7, 100, dtype.lowest, dtype.highest]
    edges += [-1, -2, -7] * (dtype.kind == "int") + [-0.5, 2.5, -3.0, np.nan] * dtype.is_float
    return np.random.default_rng(seed).choice(np.array(edges, dtype.numpy), SIZE)


@pytest.mark.parametrize("dtype", TYPES)
def test_operators(dtype, target):
    ops = ["add", "sub", "mul", "min", "max", *COMPARISONS]
    ops += ["div", "mod", "floordiv", "floormod"] * (dtype != "bool") + ["and", "or", "xor"] * (dtype not in FLOATS)
    ops += ["shl", "shr"] * (dtype in INTEGERS)

    def values(i, x, y):
        return [*(binary(op, x[i], y[i]) for op in ops), select(x[i] < y[i], y[i], x[i]), x[i] * (y[i] > 0)]

    compare(
        values,
        [samples(dtype, 1), samples(dtype, 2)],
        target,
        lanes=[1, 3, 8][(TYPES.index(dtype) + len(target.features)) % 3],
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_casts(dtype, target):
    # A float that an integer type can't hold has no defined conversion.
    x = np.linspace(0, 127, SIZE).astype(as_dtype(dtype).numpy) if dtype in FLOATS else samples(dtype, 0)
    compare(lambda i, x: [cast(x[i], other) for other in TYPES], [x], target, lanes=[5, 1][TYPES.index(dtype) % 2])


@pytest.mark.parametrize(
    ("dtype", "rtol", "lanes"), [("float16", 1e-3, 1), ("float32", 1e-6, 3), ("float64", 1e-14, 2)]
)
def test_maths(dtype, rtol, lanes, target):
    names = (
        "exp exp2 expm1 log log2 log1p sqrt erf sin cos tan atan tanh floor ceil trunc round_even absolute isnan isinf"
    )

    def values(i, x):
        return [getattr(intrinsics, name)(x[i]) for name in names.split()] + [intrinsics.power(x[i], 2.0)]

    compare(
        values, [np.append(np.linspace(-4, 4, SIZE - 4), [0.5, 2.5, np.inf, np.nan]).astype(dtype)], target, lanes, rtol
    )


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float32", 8), ("float32", 5), ("int8", 3), ("bool", 15), ("float16", 4), ("int64", 6)]
)
def test_strided_gathered_and_masked_loads(dtype, lanes, target):
    def values(i, x, order):
        far = order[i] * 2**40  # a masked lane must not be touched
        return [
            x[SIZE - 1 - i],
            x[i // 2],
            x[i * 3 % SIZE],
            x[order[i]],
            if_then_else(i >= 3, x[i - 3], x[0]),
            if_then_else(i * 2 < SIZE, x[i * 2], const(1, dtype)),
            if_then_else(i % 3 > 0, if_then_else(far.equal(0), x[far], x[i]), x[1]),
        ]

    compare(values, [samples(dtype, 0), np.random.default_rng(0).integers(0, 9, SIZE)], target, lanes)


@pytest.mark.parametrize("lanes", [3, 8])
def test_reductions_across_lanes(lanes, target):
    def values(i, x):
        vector = load(x, ramp(i, 1, lanes))
        return [*(intrinsics.across_lanes(op, vector) for op in ("add", "min", "max")), intrinsics.extract(vector, 2)]

    x = np.random.default_rng(0).integers(-9, 9, SIZE + lanes).astype("float32")
    x[50] = np.nan
    compare(values, [x], target, 1)


def test_tasks_have_scratch_memory_of_their_own(target):
    n, b = Var("n", is_size=True), Builder()
    x, y = Buffer("x", "int32", [64, n]), Buffer("y", "int32", [64, n])
    with b.parallel(64) as row:
        copy = b.allocate("copy", "int32", [n])
        with b.loop(n) as i:
            b.store(copy[i], x[row, i])
        with b.loop(n) as i:
            b.store(y[row, i], copy[n - 1 - i])
    source, result = np.arange(64 * 5001, dtype="int32").reshape(64, -1), np.zeros((64, 5001), "int32")
    run(b.function("reverse", [x, y, n]), [source, result, 5001], target, threads=3)
    assert np.array_equal(result, source[:, ::-1])


@pytest.mark.parametrize(("index", "faults"), [(3, False), (4, True), (-1, True)])
def test_an_index_from_data_is_checked(index, faults, target):
    x, b = Buffer("x", "int64", [4]), Builder()
    b.store(x[1], x[intrinsics.checked_index(x[0], 4)])
    with pytest.raises(tw.Error, match="out of range") if faults else contextlib.nullcontext():
        run(b.function("f", [x]), [np.array([index, 0, 0, 9])], target)
