"""Every operator and type on every GPU, against the interpreter."""

import math
import random

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import apply_all, assert_same, check, launch, run
from tilewright.dtype import as_dtype
from tilewright.ir import Buffer, Builder, Var, binary, cast, const, intrinsics, select
from tilewright.ir.evaluate import evaluate

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMMON = ["add", "sub", "mul", "min", "max", "eq", "ne", "lt", "le"]
DIVISIONS = ["div", "mod", "floordiv", "floormod"]


def awkward(dtype):
    dtype = as_dtype(dtype)
    if dtype.is_float:
        return np.array([0, 1, -1, 0.5, -2.75, 3, 96, 1e-3, np.inf, -np.inf, np.nan]).astype(dtype.numpy)
    small = [value for value in (0, 1, 2, 7, 33, 100, -1, -7) if dtype.lowest <= value <= dtype.highest]
    return np.array([*small, dtype.lowest, dtype.highest, dtype.highest - 1], dtype.numpy)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def operators(names):
    return [lambda a, b, op=op: binary(op, a, b) for op in names]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_a_nan_that_the_compiler_can_see(gpu, dtype):
    formulas = [lambda a, f=f: f(a + const(math.nan, dtype)) for f in (intrinsics.floor, intrinsics.ceil)]
    assert all(np.isnan(actual).all() for _, actual, _ in apply_all(gpu, formulas, np.ones(2, dtype)))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_last_bit_of_a_wide_quotient(gpu, dtype):
    """NVIDIA's Vulkan driver has taken it for 1 in a product, as it has for any value that a branch chose."""
    numbers = np.array([*range(1, 40), *range(2**40, 2**40 + 40)], dtype)
    formulas = [
        lambda a, b: b * (binary("div", a, const(9, dtype)) & 1),
        lambda a, b: (binary("div", a, b) & 1) * 5,
        lambda a, b: (cast(binary("div", a, b), "int32") & 1) * cast(b, "int32"),
        lambda a, b: a // b % 2 * b,
        lambda a, b: binary("mod", a // b, const(2, dtype)) * b,
        lambda a, b: (a * a >> 41 & 1) * b,
        lambda a, b: (a // b - (a // b >> 1 << 1)) * b,
        lambda a, b: (a - (a >> 1 << 1)) * b,
        lambda a, b: (a & 1) * b,
        lambda a, b: (a % b & 1) * b,
        lambda a, b: (a // b & cast(b > 1, dtype)) * b,
        lambda a, b: (a // b << 63 >> 63) * b,
        lambda a, b: ((a // b | ~const(1, dtype)) + 2) * b,
        lambda a, b: cast(cast(a // b, "uint8") % 2, dtype) * b,
    ]
    results = apply_all(gpu, formulas, numbers, numbers % 7 + 1)
    assert not [name for name, actual, expected in results if actual.tolist() != expected.tolist()]


def test_the_last_bit_of_a_wide_sum(gpu):
    x, y = Buffer("x", "int64", [8]), Buffer("y", "int64", [8])
    with launch(1, 8) as (b, _, i):
        total = b.variable("total", const(0, "int64"))
        with b.loop(i) as k:
            b.store(total, total * 3 + x[k] + (total >> 40))
        b.store(y[i], (total & 1) * x[i])
    check(b.function("f", [x, y]), gpu, np.arange(2**40, 2**40 + 8), np.zeros(8, "int64"))


def test_one_threads_arithmetic_on_a_wide_size(gpu):
    """Each step of a gather from near the end of a symbolic axis, where all threads have the same values."""
    n, x, y = Var("n", "int64", is_size=True), Buffer("x", "int64", [3]), Buffer("y", "int64", [5])
    with launch(1, 32) as (b, _, thread), b.if_(thread < 1):
        index = b.let(intrinsics.checked_index(n * 3 - 701, n * 3))
        for row, value in enumerate([index, index % n, index // n, x[2] // x[0], x[2] // x[0] % x[1]]):
            b.store(y[row], value)
    check(b.function("f", [x, y, n]), gpu, np.int64([32, 9, 131]), np.zeros(5, "int64"), 275)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_division(gpu, dtype):
    """Operands of every length, and dividends on both sides of a multiple."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(2**64, size=(2, 4000), dtype="uint64").view(dtype) >> rng.integers(
        64, size=(2, 4000), dtype=dtype
    )
    b[b == 0] = 1
    multiples = a // b * b
    a, b = (
        np.concatenate([a, multiples, multiples - np.ones_like(b), np.full_like(a, np.iinfo(dtype).max)]),
        np.tile(b, 4),
    )
    formulas = operators(DIVISIONS) + [lambda a, b, n=n: a // const(n, dtype) for n in (3, 10**10)]
    for name, actual, expected in apply_all(gpu, formulas, a, b):
        assert_same(actual, expected, name)


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integers_wrap_and_never_trap(gpu, dtype):
    formulas = operators([*COMMON, "and", "or", "xor"])
    if dtype != "bool":
        formulas += operators([*DIVISIONS, "shl", "shr"])
        formulas += [
            lambda a, b: binary("max", a + b, 0),
            lambda a, b: a + 1 > a,
            lambda a, b: (a & 15) * (b & 7) // 3,
            lambda a, b: intrinsics.popcount(a),
            lambda a, b: select(a < b, const(a.dtype.lowest, dtype), const(a.dtype.highest, dtype)),
        ]
    formulas += [lambda a, b, to=to: cast(a, to) for to in [*INTEGERS, "bool", "float32"]]
    for name, actual, expected in apply_all(gpu, formulas, *pairs(dtype)):
        assert_same(actual, expected, name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_keep_nan_and_infinity(gpu, dtype):
    formulas = operators([*COMMON, "div"])
    formulas += [lambda a, b, x=x: select(a < b, const(x, dtype), a) for x in (math.inf, -math.inf, math.nan, 0.1)]
    formulas += [lambda a, b, to=to: cast(a, to) for to in ["bool", *FLOATS]]
    formulas += [lambda a, b: intrinsics.isnan(a), lambda a, b: intrinsics.isinf(a), lambda a, b: -a]
    formulas += [lambda a, b: cast(select(intrinsics.absolute(a) < 1000, a, 0), "int8")]
    formulas += [lambda a, b: intrinsics.reinterpret(select(a < b, a, 1), f"int{a.dtype.bits}")]
    formulas += [lambda a, b: intrinsics.round_even(a), lambda a, b: intrinsics.floor(a)]
    for name, actual, expected in apply_all(gpu, formulas, *pairs(dtype)):
        assert_same(actual, expected, name)


def test_narrow_floats_round_to_nearest_even(gpu):
    every = np.arange(0, 0x7C00, 7, dtype="uint16").view("float16").astype("float32")
    ties = (every + np.nextafter(every.astype("float16"), np.float16(np.inf))) / 2
    values = np.concatenate([every, -ties, np.nextafter(ties, np.float32(1e9)), np.float32([65520, 1e9])])
    formulas = [lambda x, to=to: cast(cast(x, to), "float32") for to in ("float16", "bfloat16")]
    for name, actual, expected in apply_all(gpu, formulas, values):
        assert_same(actual, expected, name)


MATHS = "exp exp2 expm1 log log2 log10 log1p sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh atanh ceil trunc"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_maths(gpu, dtype, tolerance):
    if (gpu, dtype) == ("vulkan", "float64"):
        with pytest.raises(tw.Error, match="'sin' of float64 is not supported on vulkan"):
            next(apply_all(gpu, [intrinsics.sin], np.ones(1)))
        values = np.r_[-np.inf, -30:30:0.7, 0, 1e-305, 700, 800, np.inf, np.nan]
        for name, actual, expected in apply_all(gpu, [intrinsics.exp, intrinsics.log], values):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=name)
        return
    formulas = [getattr(intrinsics, name) for name in MATHS.split()]
    formulas += [lambda x: intrinsics.acosh(x + 2), lambda x: intrinsics.power(x, x + 1), lambda x: (x - 3) % 0.25]
    formulas += [lambda x: intrinsics.atan2(x, x - 1), lambda x: intrinsics.copysign(x, x - 0.5)]
    for name, actual, expected in apply_all(gpu, formulas, np.linspace(0.05, 0.95, 20, dtype=dtype)):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=name)


def test_maths_at_the_edges(gpu):
    formulas = [intrinsics.power, intrinsics.atan2]
    for name in ("tanh", "erf", "exp", "expm1", "log", "log1p", "sqrt", "asin", "asinh", "atan", "sin", "cos", "tan"):
        formulas.append(lambda a, b, name=name: getattr(intrinsics, name)(a))
    values = np.float32([0, 1, -1, 2, -3, 0.5, 1e-6, 200, -200, np.nan])
    for name, actual, expected in apply_all(gpu, formulas, *(grid.ravel() for grid in np.meshgrid(values, values))):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37, err_msg=name)


def test_scalar_arguments_of_every_type(gpu):
    values = {"int8": -5, "uint16": 60000, "int32": -7, "int64": -(2**40), "bool": True}
    values |= {"float16": 1.5, "bfloat16": -2.5, "float32": -0.25}
    scalars = [Var("s", dtype) for dtype in values]
    y, b = Buffer("y", "float32", [len(values)]), Builder()
    for n, scalar in enumerate(scalars):
        b.store(y[n], cast(scalar, "float32"))
    (result,) = check(b.function("f", [y, *scalars]), gpu, np.zeros(len(values), "float32"), *values.values())
    assert result.tolist() == list(values.values())


def test_index_arithmetic_stays_wide_where_it_must(gpu):
    y = Buffer("y", "int64", [4, 8, 3])
    with launch(4, 8) as (b, block, thread):
        b.store(y[block, thread, 0], (block * 2**30 + thread) // 3)
        b.store(y[block, thread, 1], cast(cast(thread, "int32") * 1103515245 < 0, "int64"))
        b.store(y[block, thread, 2], (thread - 5) % 3 + ((block + 1) << (thread * 5)))
    check(b.function("f", [y]), gpu, np.zeros((4, 8, 3), "int64"))


def random_integer(rng, leaves, depth):
    """Sizes near 2**31 tempt the narrowing, and casts make values wrap. No 64-bit index overflows."""
    if depth == 0:
        return rng.choice([*leaves, const(rng.choice([0, 1, 3, -7, 255, 2**15, 2**31 - 1, -(2**31), 2**33]), "int64")])
    a, b = (random_integer(rng, leaves, rng.randrange(depth)) for _ in range(2))
    op = rng.choice([*COMMON[:5], *DIVISIONS, "and", "or", "xor", "shl", "shr", "cast", "select"])
    if op == "cast":
        narrow = rng.choice(["int8", "uint16", "uint32"])
        return cast(cast(a, narrow) * cast(b, narrow), "int64")
    if op == "select":
        return select(a < b, b, a - 1)
    return binary(op, a, b % 11 if op in ("shl", "mul") else b | 1 if op.endswith(("div", "mod")) else b)


def check_random_indices(gpu, seed, count=60):
    rng, n, y = random.Random(seed), Var("n", "int32"), Buffer("y", "int64", [count, 3, 5])
    with launch(3, 5) as (b, block, thread):
        exprs = [random_integer(rng, [block * 2**29, thread, thread - 2, cast(n, "int64")], 4) for _ in range(count)]
        for row, expr in enumerate(exprs):
            b.store(y[row, block, thread], expr)
    size = rng.choice([-(2**31), -5, 2**31 - 1])
    (result,) = run(b.function("f", [y, n]), gpu, np.zeros(y.shape, "int64"), size)
    for actual, expr in zip(result, exprs, strict=True):
        expected = evaluate(expr, {block: np.arange(3)[:, None], thread: np.arange(5), n: size})
        assert_same(actual, np.broadcast_to(expected, (3, 5)), f"{expr} at n = {size}")


def test_random_indices_keep_their_values(gpu):
    check_random_indices(gpu, seed=0)


def test_a_widened_integer_compares_by_its_sign(gpu):
    """In a variable, its range is unknown to us, but lavapipe has seen it and compared wrongly."""
    x, y = Buffer("x", "int32", [4]), Buffer("y", "int32", [3, 4])
    with launch(1, 4) as (b, _, i):
        wide = b.variable("wide", cast(x[i], "int64"))
        for row, value in enumerate([wide < 0, wide >= 7, wide.equal(-5)]):
            b.store(y[row, i], cast(value, "int32"))
    check(b.function("f", [x, y]), gpu, np.int32([-5, 0, 7, -(2**31)]), np.zeros((3, 4), "int32"))
