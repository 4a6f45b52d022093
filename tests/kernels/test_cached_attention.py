"""The CPU's attention over a float16 cache, against its definition in float64."""

import numpy as np
import pytest

from packed_cases import plan_of, require_cpu
from tilewright import ops
from tilewright.graph import Symbol, graph_input
from tilewright.model import Model


def compiled(heads, group, depth, threads=2, target="cpu"):
    batch, length, past = Symbol("batch", 1), Symbol("length", 128), Symbol("keys", 512)
    q = graph_input("q", "float16", (batch, heads, group, length, depth))
    k, v = (graph_input(name, "float16", (batch, heads, 1, past, depth)) for name in "kv")
    seen = graph_input("seen", "bool", (batch, 1, 1, length, past))
    y = ops.attention(q, ops.swap_last_axes(k), v, seen, None, scale=0.25, skips_hidden=True)
    plan = plan_of([q, k, v, seen], [y], require_cpu(target), threads)
    assert [len(step.launches) for step in plan.steps] == [2]
    return Model(plan, min(threads, 2))


def operands(heads, group, depth, length, keys, window=1000):
    """The second sequence's window is half as long."""
    rng = np.random.default_rng(length)
    shapes = (2, heads, group, length, depth), *[(2, heads, 1, keys, depth)] * 2
    behind = np.arange(keys - length, keys)[:, None] - np.arange(keys)
    seen = (behind >= 0) & (behind < np.reshape([window, window // 2], (2, 1, 1, 1, 1)))
    return *(rng.standard_normal(shape).astype("float16") for shape in shapes), seen


def assert_attends(model, q, k, v, seen):
    with np.errstate(invalid="ignore"):
        scores = np.where(seen, q.astype("float64") @ k.astype("float64").swapaxes(-1, -2) * 0.25, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        expected = weights @ v.astype("float64") / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(model(q, k, v, seen), expected, rtol=6e-4, atol=2e-6 * abs(v).max())


def check_lengths(model, *sizes):
    for length, keys, window in [(1, 1, 9), (1, 64, 99), (1, 201, 999), (2, 300, 70), (7, 130, 4), (90, 131, 80)]:
        assert_attends(model, *operands(*sizes, length, keys, window))


@pytest.fixture(scope="module")
def model():
    return compiled(3, 3, 32)


def test_prompts_and_single_tokens(model):
    check_lengths(model, 3, 3, 32)


@pytest.mark.parametrize("length", [1, 9])
def test_hard_values(model, length):
    q, k, v, seen = operands(3, 3, 32, length, 150)
    assert_attends(model, q * 1000, k * 1000, np.full_like(v, 65504), seen)
    k[0, 0, 0, 70, 3], k[0, 1, 0, 5], q[0, 2, 1, 0, 0] = np.nan, np.inf, np.nan
    seen[1, ..., 0, :] = False
    assert_attends(model, q, k, v, seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "threads", "target"),
    [((1, 1, 80), 5, "cpu"), ((2, 7, 128), 1, "cpu"), ((1, 4, 24), 2, "llvm -mcpu=haswell")],
)
def test_other_heads_stay_inside_their_buffers(sizes, threads, target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")
    check_lengths(compiled(*sizes, threads, target), *sizes)
