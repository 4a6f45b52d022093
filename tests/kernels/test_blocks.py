"""The CPU's products with block-quantised weights, for each way that a processor multiplies."""

import numpy as np
import pytest

from packed_cases import KINDS, assert_product, matrix_of, plan_of, require_cpu, rounded
from tilewright import ops
from tilewright.graph import Symbol, constant, graph_input
from tilewright.graph.packed import PackedMatrix
from tilewright.model import Model
from tilewright.target import parse_target

slow = pytest.mark.slow
OTHERS = ["llvm -mcpu=haswell", "llvm -mcpu=skylake-avx512", "llvm -mcpu=sandybridge", "llvm -mcpu=x86-64"]


def compiled(matrix, may_quantise, target="cpu"):
    """For any number of rows. Also gives what the kernel makes of the activations."""
    cpu = parse_target(require_cpu(target))
    x = graph_input("x", "float32", (Symbol("rows", 8), matrix.columns))
    plan = plan_of([x], [matrix.linear(x, may_quantise=may_quantise)], target)
    assert [step.name for step in plan.steps] == ["packed_matmul"]
    quantises = may_quantise and not cpu.features.isdisjoint({"ssse3", "dotprod"})
    return Model(plan, 2), rounded if quantises else np.asarray


def check(kind, may_quantise, target="cpu", **sizes):
    matrix, floats = matrix_of(kind, **sizes)
    (model, seen), rng = compiled(matrix, may_quantise, target), np.random.default_rng(1)
    for rows in (0, 1, 2, 5, 17, 23, 301):
        x = (rng.standard_normal((rows, matrix.columns)) * np.exp(rng.normal(0, 2, matrix.columns))).astype("float32")
        assert_product(model(x), seen(x), floats)


QUICK = ["q4_0", "int4 with zero points"]


@pytest.mark.parametrize("kind", [kind if kind in QUICK else pytest.param(kind, marks=slow) for kind in KINDS])
@pytest.mark.parametrize("may_quantise", [False, True])
def test_products(kind, may_quantise):
    check(kind, may_quantise)


@slow
@pytest.mark.parametrize("target", OTHERS)
def test_on_other_processors(target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1" if "haswell" in target else "0")
    check("iq4_nl", True, target)
    check("q2_k", True, target)
    check("q5_1", False, target)


@pytest.mark.parametrize("bits", [4, *(pytest.param(bits, marks=slow) for bits in (5, 6, 7, 8))])
def test_sums_in_16_bits_hold_the_largest_products(bits):
    codes, ones = np.full((16, 32), (1 << bits) - 1, "uint8"), constant(np.ones((16, 1), "float32"))
    matrix = PackedMatrix.from_codes(constant(codes), ones, 0, bits=bits, block=32, columns=32)
    x = np.float32([[127] * 32, [-127] * 32])
    np.testing.assert_array_equal(compiled(matrix, True, OTHERS[0])[0](x), x @ codes.T)


@pytest.mark.parametrize("may_quantise", [False, True])
def test_hard_values(may_quantise):
    matrix, floats = matrix_of("q4_0")
    x = np.random.default_rng(0).standard_normal((8, matrix.columns), "float32")
    x[0, 5], x[1, 40], x[2, 95] = np.nan, np.inf, -np.inf
    x[3:7] *= np.float32([[0], [1e-30], [1e37], [1e-41]])
    model, seen = compiled(matrix, may_quantise)
    y = model(x)
    assert not np.isfinite(y[:3]).any()
    assert (abs(y[6]) < 1e-38).all()
    assert_product(y[[3, 4, 5, 7]], seen(x[[3, 4, 5, 7]]), floats)


def test_a_long_sum_keeps_its_precision():
    codes, scales = np.ones((1, 1 << 16), "uint8"), np.full((1, 1), 0.1, "float32")
    matrix = PackedMatrix.from_codes(constant(codes), constant(scales), 0, bits=1, block=1 << 16, columns=1 << 16)
    y = compiled(matrix, False)[0](np.ones((1, 1 << 16), "float32"))
    np.testing.assert_allclose(y, 6553.6, rtol=5e-6)


def test_what_comes_before_and_after_is_fused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")
    (matrix, floats), rng = matrix_of("int4"), np.random.default_rng(0)
    x, bias = rng.standard_normal((matrix.columns, 3, 2), "float32"), rng.standard_normal(matrix.rows, "float32")
    given = graph_input("x", "float32", x.shape)
    product = matrix.linear(ops.transpose(ops.relu(given), axes=(2, 1, 0)), may_quantise=False)
    plan = plan_of([given], [ops.transpose(ops.add(product, constant(bias)), axes=(1, 2, 0))])
    assert len(plan.steps) == 1
    expected = (np.maximum(x, 0).T @ floats.T + bias).transpose(1, 2, 0)
    np.testing.assert_allclose(Model(plan, 2)(x), expected, atol=1e-5)
