"""Attention with hard values, in each of its kernels and in its definition."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, check, in_float64, in_onnxruntime
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.passes import optimise
from tilewright.runtime.device import get_device

DEPTH = 16
LOWEST = float(np.finfo("float32").min)
SLOW = pytest.mark.slow


@dataclass(frozen=True)
class Kernel:
    """`mark` is in its source. On a CPU, the number of queries chooses between two kernels when the model runs."""

    target: str
    dtype: str
    mark: bytes = b""

    @property
    def largest(self):
        return {"float16": 65504.0, "float64": 1e300}.get(self.dtype, 3.3e38)

    def compile(self, model):
        compiled = tw.compile(model, self.target, threads=1)
        assert "attention" in [node.op.name for node in optimise(import_onnx(model)).nodes]
        if self.dtype != "float64":
            assert "attention" in [step.name for step in compiled._plan.steps]
        assert not self.mark or any(self.mark in each.source for each in compiled._plan.kernels)
        return compiled


KERNELS = {
    "cpu": Kernel("cpu", "float32"),
    "definition": Kernel("cpu", "float64"),
    "opencl": Kernel("opencl", "float32"),
    "cuda": Kernel("cuda", "float32"),
    "tensor cores": Kernel("cuda", "float16", b"mma.sync"),
    "tensor cores bfloat16": Kernel("cuda", "bfloat16", b"mma.sync"),
    "vulkan": Kernel("vulkan", "float32"),
}


@pytest.fixture
def kernel(request, require_gpu):
    chosen = KERNELS[request.param]
    if chosen.target == "cpu":
        return chosen
    is_emulated = getattr(get_device(require_gpu(chosen.target)), "emulated", False)
    return replace(chosen, target="cuda -arch=sm_90a") if is_emulated and chosen.mark else chosen


def on(*quick, slow=()):
    return pytest.mark.parametrize("kernel", [*quick, *(pytest.param(x, marks=SLOW) for x in slow)], indirect=True)


def operands(net):
    return [net.input("rows" if name == "q" else "keys", DEPTH, name=name) for name in "qkv"]


def scores_of(net, q, k, scale=0.25):
    return net.Mul(net.MatMul(q, net.Transpose(k)), scale)


def spoilt(feeds, **changes):
    """Each change is a place in an input, and its new value."""
    feeds = {name: array.copy() for name, array in feeds.items()}
    for name, (place, value) in changes.items():
        feeds[name][place] = value
    return feeds


def hard_feeds(net, kernel, rows, keys=70):
    """No query sees key 6, the first sees nothing if there are several, and all others see key 2."""
    feeds = net.feeds(rows=rows, keys=keys)
    feeds["seen"][:, 2], feeds["seen"][:, 6] = True, False
    feeds["seen"][0] &= rows == 1
    yield feeds
    for value in (math.nan, math.inf, min(kernel.largest, 1e33)):
        yield spoilt(feeds, k=((6, 0), value))
    yield spoilt(feeds, k=((2, 0), math.nan))
    yield spoilt(feeds, k=((2, 0), math.inf))
    yield spoilt(feeds, q=((0, 0), math.nan))
    yield spoilt(feeds, v=((6, 1), math.nan))
    yield spoilt(feeds, k=((2, 0), math.nan), v=((6, 1), math.inf))


def check_masking(kernel, weights_of):
    net = Net(dtype=kernel.dtype)
    (q, k, v), seen = operands(net), net.input("rows", "keys", dtype="bool", name="seen")
    model = net.model(net.MatMul(weights_of(net, scores_of(net, q, k), seen), v))
    compiled = kernel.compile(model)
    for rows in (1, 19):
        for feeds in hard_feeds(net, kernel, rows):
            assert_close(compiled.run(feeds), in_float64(model, feeds))
    np.testing.assert_array_equal(compiled(**net.feeds(rows=5, keys=0)).astype("float32"), np.zeros((5, DEPTH)))


def filled(fill):
    return lambda net, scores, seen: net.Softmax(net.Where(seen, scores, fill))


def without_nans(net, scores, seen):
    weights = net.Softmax(net.Where(net.Not(seen), -math.inf, scores))
    return net.Where(net.IsNaN(weights), 0.0, weights)


def without_blind_rows(net, scores, seen):
    logits = net.Where(seen, scores, -math.inf)
    return net.Where(net.Equal(net.ReduceMax(logits, [-1]), -math.inf), 0.0, net.Softmax(logits))


def without_chosen_rows(net, scores, seen):
    return net.Where(net.input("rows", 1, dtype="bool"), 0.0, net.Softmax(scores))


def added(net, scores, seen):
    return net.Softmax(net.Add(scores, net.Where(seen, 0.0, -math.inf)))


def filled_then_added(net, scores, seen):
    return net.Softmax(net.Add(net.Where(seen, scores, -3.0), net.input("keys")))


def added_then_filled(net, scores, seen):
    return net.Softmax(net.Where(seen, net.Add(net.input("keys"), scores), -1e4))


def filled_twice(net, scores, seen):
    inner = net.Where(net.input("keys", dtype="bool"), -2.0, scores)
    return net.Softmax(net.Where(seen, inner, -math.inf))


def filled_from_a_tensor(net, scores, seen):
    return net.Softmax(net.Where(seen, scores, net.input("keys")))


@on("cpu", "definition", "opencl", "cuda", "tensor cores", slow=["tensor cores bfloat16", "vulkan"])
def test_a_hidden_key_has_no_effect_and_a_visible_one_has(kernel):
    check_masking(kernel, filled(-math.inf))


@on("cpu", "definition", slow=["opencl", "cuda", "tensor cores"])
def test_a_finite_fill_replaces_scores_before_a_bias(kernel):
    check_masking(kernel, filled_then_added)


@on("cpu", "definition", "tensor cores", slow=["opencl", "cuda"])
def test_nan_weights_that_are_zeroed_still_meet_the_values(kernel):
    check_masking(kernel, without_nans)


@on("cpu", "definition", slow=["opencl", "cuda", "tensor cores"])
def test_zeroing_blind_rows_hides_no_other_nan(kernel):
    check_masking(kernel, without_blind_rows)


@on("cpu", slow=["opencl", "tensor cores"])
def test_an_added_mask_lets_a_nan_through(kernel):
    check_masking(kernel, added)


@on("cpu")
@pytest.mark.parametrize(
    "weights_of",
    [filled(-1e30), filled(LOWEST), added_then_filled, filled_twice, filled_from_a_tensor, without_chosen_rows],
)
def test_other_spellings(kernel, weights_of):
    check_masking(kernel, weights_of)


@on("cpu", "opencl", slow=["cuda", "tensor cores bfloat16"])
def test_extreme_scores_and_values(kernel):
    """The largest score has the weight 1 however it is scaled, and a mean of finite values is finite."""
    net = Net(dtype=kernel.dtype)
    q, k, v = operands(net)
    model = net.model(net.MatMul(net.Softmax(scores_of(net, q, k, 0.3)), v))
    compiled = kernel.compile(model)
    for rows in (1, 5):
        feeds = spoilt(net.feeds(rows=rows, keys=70), q=(..., np.eye(DEPTH)[0]))
        for changes in (
            {"k": ((40, 0), 1e10)},
            {"k": ((..., 0), -kernel.largest)},
            {"k": ((slice(3, 5), 0), [-kernel.largest, kernel.largest])},
            {"v": (slice(1, None), 3e38)},
            {"v": (..., feeds["v"] * 1e-33)},
        ):
            hard = spoilt(feeds, **changes)
            assert_close(compiled.run(hard), in_float64(model, hard))


@on("cpu", slow=["opencl", "cuda"])
def test_a_symbolic_width_runs_the_definition_with_one_value_for_each_score(kernel):
    net = Net(width=3)
    q, k, v = net.feed([[1.0]]), net.feed([[1e10], [0.0], [math.nan]]), net.input(3, "width", name="v")
    scores = net.Where(net.feed([True, True, False], "bool"), scores_of(net, q, k, 3.3), -math.inf)
    model, feeds = net.model(net.MatMul(net.Softmax(scores), v)), net.feeds()
    np.testing.assert_array_equal(tw.compile(model, kernel.target)(**feeds), feeds["v"][:1])


@on("cpu", slow=["opencl", "cuda"])
@pytest.mark.parametrize(("early", "late", "query", "key"), [(0.01, 1.0, 1e20, 1e20), (1.0, 1000.0, 1e37, 1e-37)])
def test_a_scale_does_not_overflow_by_moving(kernel, early, late, query, key):
    net = Net()
    q, k, v = operands(net)
    model = net.model(net.MatMul(net.Softmax(scores_of(net, net.Mul(q, early), k, late)), v))
    compiled = kernel.compile(model)
    for rows in (1, 5):
        feeds = spoilt(net.feeds(rows=rows, keys=9), q=((..., 0), query), k=((..., 0), np.linspace(0, key, 9)))
        feeds["q"][:, 1:] = 0
        assert_close(compiled.run(feeds), in_float64(model, feeds))


@pytest.mark.parametrize(
    ("kernel", "keys"),
    [("cpu", 300_000), ("opencl", 100_000), *(pytest.param(x, 70_000, marks=SLOW) for x in ("cuda", "tensor cores"))],
    indirect=["kernel"],
)
def test_long_rows_of_keys(kernel, keys):
    """Most weights are equal, so a running sum would round the same way at each. The largest comes late."""
    net = Net(dtype=kernel.dtype)
    q, k, v = operands(net)
    model = net.model(net.MatMul(net.Softmax(scores_of(net, q, k, 0.5)), v))
    compiled = kernel.compile(model)
    for rows, first, late in ((1, 0.7, 9.0), (5, 33.0, 0.0)):
        feeds = spoilt(net.feeds(rows=rows, keys=keys), q=(..., np.eye(DEPTH)[0]), k=(..., 0), v=(..., 0.7))
        feeds["k"][[0, -999], 0], feeds["v"][0], feeds["v"][: keys // 2, 1] = (first, late), 0, 0.1
        assert_close(compiled.run(feeds), in_float64(model, feeds))


@on("cpu", "opencl", "cuda", slow=["tensor cores"])
def test_causal_attention_of_onnx_ignores_later_keys(kernel):
    net = Net(opset=23, dtype=kernel.dtype)
    q, k, v = (net.input(1, 2, 8, DEPTH, name=name) for name in "qkv")
    model, feeds = net.model(net.Attention(q, k, v, is_causal=1)), net.feeds()
    (expected,) = in_float64(model, feeds)
    expected[:, :, 6:] = math.nan
    assert_close(kernel.compile(model).run(spoilt(feeds, k=((..., 6, 0), math.nan))), [expected])


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_onnx_hides_keys_by_bools_and_lengths_but_adds_other_masks(softcap):
    net = Net(opset=24)
    q, k, v = net.input(1, 4, 3, 8), net.input(1, 2, 8, 8, name="k"), net.input(1, 2, 8, 8)
    short = np.ones((4, 3, 5), bool)
    masks = [(net.feed(np.arange(8)[None] != 6),), (net.feed(short),), (None, None, None, net.feed([6], "int64"))]
    masks += [(net.input(3, 5),), (net.feed(np.where(np.arange(8)[None] != 6, 0, -np.inf), "float32"),)]
    model, feeds = net.model(*(net.Attention(q, k, v, *mask, softcap=softcap) for mask in masks)), net.feeds()
    expected = in_float64(model, feeds)
    expected[-1][...] = math.nan
    hard = spoilt(feeds, k=((..., 6, 0), math.nan))
    assert_close(evaluate_graph(optimise(import_onnx(model)), list(hard.values())), expected)


def test_the_operators_of_onnx_runtime_ignore_later_keys():
    net = Net()
    q, k, v = (net.input(1, 8, DEPTH, name=name) for name in "qkv")
    lengths = net.feed([7], "int32"), np.array(8, "int32")
    options = {"num_heads": 1, "domain": "com.microsoft"}
    grouped, _, _ = net.GroupQueryAttention(q, k, v, None, None, *lengths, kv_num_heads=1, outputs=3, **options)
    model, feeds = net.model(grouped, net.MultiHeadAttention(q, k, v, unidirectional=1, **options)), net.feeds()
    expected = np.array(in_onnxruntime(model, feeds))
    expected[:, :, 6:] = math.nan
    assert_close(tw.compile(model, threads=1).run(spoilt(feeds, k=((..., 6, 0), math.nan))), expected)


def test_onnx_runtimes_rotation_with_tables_as_wide_as_half_a_head():
    net = Net()
    options = {"rotary_embedding_dim": 4, "num_heads": 2, "domain": "com.microsoft"}
    y = net.RotaryEmbedding(net.input(1, 3, 16), net.feed([[1, 2, 8]], "int64"), *net.random(2, 9, 4), **options)
    check(net, y, reference=in_onnxruntime)


def test_a_mask_of_onnx_stretches_along_a_symbolic_axis():
    net = Net(opset=23, n=2)
    q, k, v = (net.input("n", 2, 3, 8) for _ in range(3))
    check(net, net.Attention(q, k, v, net.input("m", 1, 3, 3, dtype="bool")), sizes=[{"m": 1}, {"m": 2}])


@on("cpu")
@pytest.mark.parametrize(("rows", "keys"), [("rows", "keys"), pytest.param(70, 101, marks=SLOW)])
def test_keys_that_a_whole_block_of_queries_hides_change_only_what_they_must(kernel, rows, keys):
    """The kernel skips them, unless a value is not finite, which even a weight of zero turns into NaN."""
    net, rng = Net(), np.random.default_rng(0)
    q, k, v = (net.input(rows if name == "q" else keys, DEPTH, name=name) for name in "qkv")
    scores = net.Where(net.input(rows, keys, name="seen", dtype="bool"), scores_of(net, q, k), -math.inf)
    model = kernel.compile(net.model(net.MatMul(net.Softmax(scores), v)))
    q, k, v = (rng.normal(size=(count, DEPTH)).astype("float32") for count in (70, 101, 101))
    ahead = np.arange(101) - np.arange(70)[:, None]
    causal, scattered = ahead <= 31, rng.random((70, 101)) < 0.5
    for seen in (causal, causal & (ahead > 20), causal & scattered, causal & (np.arange(70) > 65)[:, None]):
        for last in (1, math.inf, math.nan):
            v[100, 3] = last
            with np.errstate(invalid="ignore"):
                weights = np.where(seen, np.exp(q.astype("float64") @ k.T / 4), 0)
                expected = ((weights / weights.sum(1, keepdims=True))[:, :, None] * v).sum(1)
            np.testing.assert_allclose(model(q=q, k=k, v=v, seen=seen), expected, atol=1e-5)
