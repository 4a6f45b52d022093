import math

import numpy as np
import pytest

from tilewright import Error
from tilewright.ir import Analyzer, Buffer, Var, as_dim, binary, cast, const, minimum, prove, simplify
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import Binary
from tilewright.ir.traverse import nodes


def ranged(**extents):
    analyzer, variables = Analyzer(), [Var(name) for name in extents]
    for var, extent in zip(variables, extents.values(), strict=True):
        analyzer.bind(var, extent)
    return analyzer, *variables


def test_truncating_division_is_not_flooring():
    x = Var("x", "int32")
    assert evaluate(simplify(binary("div", 10 * x + 5, 10)), {x: -1}) == 0
    assert simplify((10 * x + 5) // 10) is x


def test_a_negative_factor_does_not_pass_through_min():
    x = Var("x", "int32")
    assert evaluate(simplify(minimum(x * -2, -4)), {x: 3}) == -6


def test_unbounded_is_not_a_number():
    x, y, z = (Var(name, "int32") for name in "xyz")
    analyzer = Analyzer()
    analyzer.bind(y, 1024)
    simple = analyzer.simplify(x * 1024 + y < z * 7168)
    assert evaluate(simple, {x: [6, 7, -1], y: [1023, 0, 5], z: [1, 1, 0]}).tolist() == [True, False, True]
    assert analyzer.bounds(x * 1024 + y) == (-math.inf, math.inf)


@pytest.mark.parametrize("value", [-5, 0, 1, 2, 1000, 4_000_000])
def test_simplifying_adds_no_overflow(value):
    x = Var("x", "int32")
    simple = simplify(((x + 1073741826) // 3 - 357913942) * 1536)
    assert evaluate(simple, {x: value}) == value // 3 * 1536
    assert evaluate(simplify((x - 4) // 2147483647), {x: value}) == (value - 4) // 2147483647


def test_data_may_wrap():
    data = Buffer("data", "int32", [1])[0]
    assert not prove(data + 1 > data)
    assert simplify(data * 4 // 4) is not data
    assert simplify(data + 1 - 1) is data


def test_split_and_fused_indices_cancel():
    analyzer, outer, inner, fused = ranged(outer=10, inner=8, fused=80)
    assert analyzer.simplify((outer * 8 + inner) // 8) is outer
    assert analyzer.simplify((outer * 8 + inner) % 8) is inner
    assert analyzer.simplify(fused // 8 * 8 + fused % 8) is fused
    assert analyzer.simplify(fused // 2 // 4) is analyzer.simplify(fused // 8)


def test_symbolic_tiles_stay_within_their_extent():
    n = Var("n", is_size=True)
    analyzer, outer, inner, row = ranged(outer=n // 4, inner=4, row=n)
    assert analyzer.prove(outer * 4 + inner < n)
    assert not analyzer.prove(outer * 4 + inner + 1 < n)
    assert not any(
        isinstance(node, Binary) and node.op == "floordiv"
        for node in nodes(analyzer.simplify((outer * n + row) // n - outer))
    )


def test_an_assumption_ends_with_its_scope():
    analyzer, x = ranged(x=100)
    with analyzer.assuming(x < 10):
        assert analyzer.simplify(x % 10) is x
    assert analyzer.simplify(x % 10) is not x


def test_a_condition_on_an_outer_variable_counts_inside_one_on_an_inner():
    n, i, j = (Var(name, is_size=True) for name in "nij")
    analyzer = Analyzer()
    analyzer.bind(j, 8)
    with analyzer.assuming(n < 4), analyzer.assuming(j < i):
        assert analyzer.simplify(n // 4 + j // 8) is const(0, "int64")
        analyzer.bind(i, 3)  # it is older than `j`, but is bound only here
        assert analyzer.simplify(i % 3) is i
    with analyzer.assuming(j < i), analyzer.assuming(n < 4):
        assert analyzer.prove(n % 4 == n) and analyzer.prove(j + 1 <= i)
    assert not analyzer.prove(n % 4 == n) and not analyzer.prove(i % 3 == i)


def test_equal_sizes_are_one_object():
    n, m = Var("n", is_size=True), Var("m", is_size=True)
    assert as_dim((n + 1) * m) is as_dim(m + m * n)
    assert as_dim(n - n + 3) == 3


def test_folding_gives_what_running_gives():
    assert (1 * cast(cast(77, "bool"), "int32")).value == 1
    assert (const(127, "int8") + 1).value == -128
    assert (const(-7) // 2).value == -4
    assert (const(5) // 0).value == 0
    assert np.isnan(minimum(const(np.nan), 1.0).value)
    assert const(-0.0) is not const(0.0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x / 2, "ambiguous"),
        (lambda x: x < 1 and x > 0, "no truth value"),
        (lambda x: cast(x, "float32") & 1, "needs integers"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(Error, match=message):
        misuse(Var("x"))
