"""WGSL lets a driver compute loosely, and assume that every value is finite. Our kernels must not show that."""

import math

import numpy as np
import pytest

from gpu_kernels import apply_all
from tilewright.ir import cast, const, intrinsics, select
from tilewright.ir.expr import binary

TINY = np.finfo("float32").tiny
EDGES = [
    0,
    1,
    2,
    3,
    0.5,
    0.1,
    10,
    1000,
    1 + 2**-23,
    1 - 2**-24,
    88.7,
    89.2,
    1e10,
    2**24 + 2,
    3e38,
    1e-30,
    2e-38,
    math.inf,
]
EDGES = np.float32([*EDGES, *(-float(x) for x in EDGES), math.nan])
UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"


@pytest.fixture
def vulkan(require_gpu):
    return require_gpu("vulkan")


def every_pair(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def spread(count, seed=0):
    """Of every size, of ordinary sizes, and near 1."""
    rng = np.random.default_rng(seed)
    magnitudes = np.r_[2 ** rng.uniform(-125, 127, count), 2 ** rng.uniform(-4, 7, count), rng.normal(1, 0.1, count)]
    return (magnitudes * rng.choice([-1, 1], 3 * count)).astype("float32")


def assert_near(actual, expected, units, inputs, name):
    """Within so many units of the last place, with the signs of zeros. A result that is subnormal may be zero."""
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
        near = np.abs(actual - expected) <= units * np.spacing(np.abs(rounded)).astype("float64")
    flushed = (np.abs(rounded) < TINY) & (np.abs(actual) < TINY) & (actual.dtype == "float32")
    right = (near | flushed | (actual == rounded)) & (np.signbit(actual) == np.signbit(rounded))
    wrong = ~(right | (np.isnan(actual) & np.isnan(rounded)))
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} wrong: {np.transpose([*inputs, actual, rounded])[wrong][:6].tolist()}"
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_rule_of_real_numbers_is_applied(vulkan, dtype):
    def same(x):
        return intrinsics.copysign(x, x)  # which our own simplifier doesn't see through

    formulas = [
        lambda a, b: a - a,
        lambda a, b: a / a,
        lambda a, b: -a,
        lambda a, b: a + -a,
        lambda a, b: a * 0.0,
        lambda a, b: a + 0.0,
        lambda a, b: 0.0 - a,
        lambda a, b: -(a - b),
        lambda a, b: b - ((a + b) - a),
        lambda a, b: (a + 1e10) - 1e10,
        lambda a, b: a * 1e30 * 1e-30,
        lambda a, b: a * b + a * 3.0,
        lambda a, b: a * 0.3 - same(a * 0.3),
        lambda a, b: intrinsics.multiply_add(a, const(0, dtype), b),
        lambda a, b: select(a < b, a, b),
        lambda a, b: select(a.equal(same(a)), 1.0, b),
        lambda a, b: select(a <= same(a), 1.0, b),
        lambda a, b: select(~(a < b), 1.0, b),
        lambda a, b: select(intrinsics.absolute(a) >= 0.0, 1.0, b),
        lambda a, b: select(intrinsics.isnan(a * b), 1.0, b),
        lambda a, b: select(intrinsics.isinf(a * b), 1.0, b),
        lambda a, b: binary("min", binary("max", a, 0.25), 1.0),
        lambda a, b: binary("max", a, -math.inf),
        lambda a, b: cast(cast(select(intrinsics.absolute(a) < 9, a, 1), "int32"), dtype),
        lambda a, b: cast(cast(a, "float32") * cast(b, "float32"), dtype),
        *(lambda a, b, f=f: f(a) for f in (intrinsics.floor, intrinsics.ceil, intrinsics.trunc, intrinsics.round_even)),
    ]
    inputs = every_pair(EDGES[(np.abs(EDGES) > 1e-10) | ~(np.abs(EDGES) > 0)].astype(dtype))
    for name, actual, expected in apply_all(vulkan, formulas, *inputs):
        assert_near(actual, expected, 0, inputs, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_to_whole_numbers_is_exact(vulkan, dtype):
    near_powers = (2.0 ** np.arange(66)[:, None] + [-1.5, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 1, 1.5]).ravel()
    x = np.r_[near_powers, 0, 1e-30, np.nextafter(0.5, 0), np.nextafter(0.5, 1), np.inf, np.nan].astype(dtype)
    inputs = [np.r_[x, -x]] * 2
    roundings = (intrinsics.floor, intrinsics.ceil, intrinsics.trunc, intrinsics.round_even)
    for name, actual, expected in apply_all(vulkan, [lambda a, b, f=f: f(a) for f in roundings], *inputs):
        assert_near(actual, expected, 0, inputs, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_division_remainder_and_root_are_exact(vulkan, dtype):
    inputs = [np.r_[edges, spread(2000, seed)].astype(dtype) for seed, edges in enumerate(every_pair(EDGES))]
    formulas = [
        lambda a, b: a / b,
        lambda a, b: a / 0.38,
        lambda a, b: binary("mod", a, b),
        lambda a, b: intrinsics.sqrt(a),
    ]
    for name, actual, expected in apply_all(vulkan, formulas, *inputs):
        assert_near(actual, expected, 0, inputs, name)


def test_functions_of_any_number(vulkan):
    x = np.r_[EDGES, spread(1000), np.arange(1, 400) * (math.pi / 2)].astype("float32")
    results = apply_all(vulkan, [getattr(intrinsics, name) for name in UNARY.split()], x)
    for name, (_, actual, _) in zip(UNARY.split(), results, strict=True):
        function = (
            np.vectorize(math.erf) if name == "erf" else getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)
        )
        with np.errstate(all="ignore"):
            assert_near(actual, function(x.astype("float64")), 8 if name in ("erf", "tanh") else 5, [x], name)


def test_powers_and_angles_of_any_numbers(vulkan):
    a, b = (np.r_[edges, spread(2000, seed)] for seed, edges in enumerate(every_pair(EDGES)))
    results = apply_all(vulkan, [intrinsics.power, intrinsics.atan2], a, b)
    for function, (name, actual, _) in zip((np.power, np.arctan2), results, strict=True):
        with np.errstate(all="ignore"):
            assert_near(actual, function(a.astype("float64"), b.astype("float64")), 5, [a, b], name)


def test_whole_powers_and_their_logarithms_are_exact(vulkan):
    n = np.arange(11, dtype="float32")
    formulas = [lambda n, two, ten: intrinsics.exp2(n), lambda n, two, ten: intrinsics.power(10.0, n)]
    formulas += [lambda n, two, ten: intrinsics.log2(two), lambda n, two, ten: intrinsics.log10(ten)]
    twos, tens = (np.float32(base ** np.arange(11)) for base in (2, 10))
    results = [actual.tolist() for _, actual, _ in apply_all(vulkan, formulas, n, twos, tens)]
    assert results == [twos.tolist(), tens.tolist(), n.tolist(), n.tolist()]
