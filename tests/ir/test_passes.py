"""Each pass keeps what the interpreter computes."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from tilewright.dtype import BFLOAT16, FLOAT16
from tilewright.ir import Buffer, Builder, Function, Var, binary, cast, const, if_then_else, intrinsics
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import Binary, Cast, Load, Ramp
from tilewright.ir.interpreter import interpret
from tilewright.ir.passes.approximate import approximate_maths
from tilewright.ir.passes.division import lower_divisions
from tilewright.ir.passes.narrow_floats import widen_narrow_floats
from tilewright.ir.passes.simplify import simplify_function
from tilewright.ir.passes.vectorize import vectorize_loops
from tilewright.ir.stmt import Evaluate, Store
from tilewright.ir.traverse import block_nodes, nodes, statements
from tilewright.ir.verify import verify

X, Y = Buffer("x", "int64", [64]), Buffer("y", "int64", [64])


def results(function):
    verify(function)
    y = np.zeros(64, "int64")
    interpret(function, [np.random.default_rng(0).integers(0, 64, 64), y])
    return y.tolist()


def vectorized(write, lanes=4):
    b = Builder()
    with b.loop(3) as i, b.vectorize(lanes) as lane:
        write(b, i * lanes + lane)
    function = b.function("f", [X, Y])
    result = vectorize_loops(simplify_function(function))
    assert results(result) == results(function)
    return result


def widest_store(function):
    return max(stmt.value.dtype.lanes for stmt in statements(function.body) if isinstance(stmt, Store))


def through(rewrite, expr):
    return rewrite(Function("f", (), (Evaluate(expr),))).body[0].value


@pytest.mark.parametrize("lanes", [2, 3, 8])
@pytest.mark.parametrize(
    "value",
    [
        lambda i: X[i] * 2 + i,
        lambda i: X[63 - 2 * i],
        lambda i: X[X[i]],
        lambda i: X[i // 2] + X[i % 5],
        lambda i: if_then_else(i > 0, X[i - 1], 9),
    ],
)
def test_vectorizing_keeps_values(value, lanes):
    assert widest_store(vectorized(lambda b, i: b.store(Y[i], value(i)), lanes)) == lanes


@pytest.mark.parametrize(("modulus", "stays_a_ramp"), [(8, True), (4, True), (6, False), (3, False)])
def test_a_remainder_is_a_ramp_only_if_no_lane_wraps(modulus, stays_a_ramp):
    function = vectorized(lambda b, i: b.store(Y[i], X[i % modulus]))
    (load,) = (node for node in block_nodes(function.body) if isinstance(node, Load))
    assert isinstance(load.index, Ramp) == stays_a_ramp


def test_a_guarded_tail_runs_lane_by_lane():
    def write(b, i):
        with b.if_(i < 10):
            b.store(Y[i], X[i] + 1)

    assert widest_store(vectorized(write)) == 4


def test_private_buffers_get_a_copy_for_each_lane():
    def write(b, i):
        total = b.variable("total", const(0, "int64"))
        with b.loop(5) as k:
            b.store(total, total + X[i + k])
        b.store(Y[i], total)

    assert widest_store(vectorized(write)) == 4


def test_lanes_that_share_an_element_stay_serial():
    assert widest_store(vectorized(lambda b, i: b.store(Y[0], Y[0] + X[i]))) == 1


def test_simplifying_drops_what_never_runs():
    b = Builder()
    with b.loop(1) as once, b.loop(8, "j") as j:
        with b.if_(j < 8):
            b.store(Y[once + j % 8], 1)
        with b.else_():
            b.store(Y[0], 2)
        with b.loop(0):
            b.store(Y[0], 3)
    assert str(simplify_function(b.function("f", [Y]))).splitlines()[1:] == [
        "    for j in range(8):",
        "        y[j] = 1",
    ]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize("op", ["div", "mod", "floordiv", "floormod", "shl", "shr"])
def test_lowered_divisions_and_shifts_never_trap(op, dtype):
    limits = np.iinfo(dtype)
    edges = [number for number in (limits.min, -7, -2, -1, 0, 1, 2, 7, 64, limits.max) if number >= limits.min]
    a, b = Var("a", dtype, is_data=True), Var("b", dtype, is_data=True)
    points = dict(zip((a, b), np.array(list(itertools.product(edges, edges)), dtype).T, strict=True))
    lowered = through(lower_divisions, binary(op, a, b))
    assert np.array_equal(evaluate(lowered, points), evaluate(binary(op, a, b), points))
    for node in (node for node in nodes(lowered) if isinstance(node, Binary)):
        right = evaluate(node.b, points)
        assert not node.op.startswith("floor")
        assert node.op not in ("div", "mod") or not np.isin(right, [0, -1]).any()
        assert node.op not in ("shl", "shr") or np.all((right >= 0) & (right < limits.bits))


@pytest.mark.parametrize(("dtype", "native"), [(FLOAT16, np.float16), (BFLOAT16, ml_dtypes.bfloat16)])
def test_narrow_floats_convert_by_integer_arithmetic(dtype, native):
    def converted(values, source, result):
        x = Var("x", source, is_data=True)
        expr = through(lambda function: widen_narrow_floats(function, [dtype], [dtype]), cast(x, result))
        assert not any(isinstance(node, Cast) and dtype in (node.dtype, node.value.dtype) for node in nodes(expr))
        return evaluate(expr, {x: values}).astype("float32")

    every = np.arange(1 << 16, dtype="uint16").view(native)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        # Ties, and the numbers next to them.
        halfway = wide[:-1] / 2 + wide[1:] / 2
        samples = np.concatenate(
            [wide, halfway, np.nextafter(halfway, np.inf), np.nextafter(halfway, -np.inf), wide * 2]
        )
        np.testing.assert_array_equal(converted(every, dtype, "float32"), wide)
        np.testing.assert_array_equal(converted(samples, "float32", dtype), samples.astype(native).astype("float32"))


@pytest.mark.parametrize("function", [intrinsics.exp, intrinsics.erf, intrinsics.tanh])
def test_approximations_are_within_a_few_units_of_the_last_place(function):
    x = Var("x", "float32", is_data=True)
    values = np.concatenate(
        [np.linspace(-9, 9, 4001), np.linspace(-87, 88, 999), [1e-20, 200, -200, np.inf, -np.inf, np.nan]]
    )
    points = {x: values.astype("float32")}
    exact = evaluate(cast(function(cast(x, "float64")), "float32"), points)
    np.testing.assert_allclose(evaluate(through(approximate_maths, function(x)), points), exact, rtol=6e-7)


def test_one_plus_erf_does_not_cancel():
    x = Var("x", "float32", is_data=True)
    values = np.float32([*np.linspace(-4, 9, 4001), -1e30, 1e30, np.inf, -np.inf, np.nan])
    ours = evaluate(through(approximate_maths, 1 + intrinsics.erf(x)), {x: values})
    exact = [math.erfc(-value) for value in values]
    np.testing.assert_allclose(ours, exact, rtol=1e-4)
    np.testing.assert_allclose(ours, exact, rtol=0, atol=3e-7)
