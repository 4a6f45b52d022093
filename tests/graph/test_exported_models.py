"""Models as exporters write them with symbolic sizes: one compilation is right and well fused at every size."""

import numpy as np
import pytest

import tilewright as tw
from interpreted import Interpreted
from nets import Net, assert_close, check, in_float64, in_onnxruntime
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.passes import optimise
from tilewright.runtime.device import get_device

HEADS, DEPTH = 2, 16
WIDTH = HEADS * DEPTH


def size(net, x, axis):
    return net.Shape(x, start=axis, end=axis + 1)


def decoder(net):
    """One layer with a cache. As in exports, the mask's length has a name of its own."""
    x, mask = net.input("batch", "length", WIDTH), net.input("batch", 1, 1, "total")

    def heads():
        split = net.Reshape(net.MatMul(x, net.random(WIDTH, WIDTH) / 6), [0, 0, HEADS, DEPTH])
        return net.Transpose(split, perm=[0, 2, 1, 3])

    keys, values = (net.Concat(net.input("batch", HEADS, "past", DEPTH), heads(), axis=2) for _ in range(2))
    scores = net.Add(net.Div(net.MatMul(heads(), net.Transpose(keys, perm=[0, 1, 3, 2])), 4.0), mask)
    mixed = net.Transpose(net.MatMul(net.Softmax(scores), values), perm=[0, 2, 1, 3])
    logits = net.Tanh(
        net.Add(net.MatMul(net.Reshape(mixed, [0, 0, WIDTH]), net.random(WIDTH, 301) / 6), net.random(301))
    )
    return logits, keys, values


def steps(*sizes):
    return [{"batch": b, "past": p, "length": n, "total": p + n} for b, p, n in sizes]


STEPS = steps((1, 0, 7), (1, 7, 1), (1, 0, 1), (1, 8, 1), (3, 40, 1), (2, 3, 4), (2, 5, 30), (1, 9, 1))


def test_a_decoder_reaches_the_attention_kernel_and_copies_each_cache_once():
    net = Net()
    model = check(net, *decoder(net), sizes=STEPS)
    assert sorted(step.name for step in model._plan.steps) == ["attention", "map", "map", *["matmul"] * 4]
    assert all(len(step.launches) == 1 for step in model._plan.steps)
    with pytest.raises(tw.Error, match="total = 9"):
        model.run(net.feeds(batch=1, past=7, length=1, total=9))


@pytest.mark.slow
def test_a_decoder_on_a_gpu(require_gpu):
    net = Net()
    check(net, *decoder(net), sizes=STEPS[:2], target=require_gpu("opencl"))


def test_one_token_touches_only_its_own_memory():
    net = Net()
    model, feeds = net.model(*decoder(net)), net.feeds(**steps((1, 2, 1))[0])
    assert_close(Interpreted(model).run(feeds), in_float64(model, feeds))


def test_one_query_with_masked_and_invalid_keys():
    net = Net()
    keys, mask = net.Transpose(net.input(4, "keys", DEPTH), perm=[0, 2, 1]), net.input(4, 1, "keys", name="mask")
    weights = net.Softmax(net.Add(net.MatMul(net.input(4, 1, DEPTH), keys), mask))
    values = net.input(4, "keys", 70)
    model = net.model(net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), values))
    feeds = net.feeds(keys=11)
    feeds["mask"][0, 0, :9], feeds["mask"][1], feeds["mask"][2, 0, 3] = -np.inf, -np.inf, np.nan
    compiled = tw.compile(model)
    assert [step.name for step in compiled._plan.steps] == ["attention"]
    assert_close(compiled.run(feeds), in_float64(model, feeds))
    np.testing.assert_array_equal(compiled(**net.feeds(keys=0)), np.zeros((4, 1, 70)))


def test_sizes_that_creep_up_seldom_need_new_memory(monkeypatch):
    net, cpu, taken = Net(), get_device("cpu"), []
    model = net.model(*decoder(net))
    compiled, allocate = tw.compile(model, threads=2), cpu.allocate
    monkeypatch.setattr(cpu, "allocate", lambda nbytes: taken.append(nbytes) or allocate(nbytes))
    for sizes in steps((1, 0, 9), *((1, past, 1) for past in range(9, 90)), (1, 50, 1), (1, 9, 1)):
        feeds = net.feeds(**sizes)
        assert_close(compiled.run(feeds), in_float64(model, feeds))
    assert 0 < len(taken) < 12


def test_an_images_size_restated_by_the_exporter():
    """PyTorch writes a convolution's extent as (n - 1) / 4 + 1, and leaves the number of heads to a -1."""
    net = Net()
    y = image = net.input("batch", 3, "height", "width")
    for channels in (3, 8):
        y = net.Conv(y, net.random(8, channels, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1])
    height, width = (net.Add(net.Div(net.Sub(size(net, image, n), [1]), [4]), [1]) for n in (2, 3))
    y = net.Sub(y, net.Slice(net.Reshape(y, net.Concat([0, 8], height, width, axis=0)), [-1], [2**63 - 1], [2]))
    y = net.Transpose(net.Reshape(y, net.Concat([0, 8], net.Mul(height, width), axis=0)), perm=[0, 2, 1])
    y = net.Reshape(y, [0, 0, -1, 4])
    sizes = [{"batch": 2, "height": 9, "width": 14}, {"batch": 1, "height": 1, "width": 4}]
    assert check(net, y, sizes=sizes, reference=in_onnxruntime).outputs[0].shape[2:] == (2, 4)
    graph = optimise(import_onnx(net.model(y)))
    assert str(graph.outputs[0].shape[1]) == "(height + 3) // 4 * ((width + 3) // 4)"


def test_a_mask_that_is_the_same_for_all_queries_stays_one_row():
    net = Net(n=2, length=5)
    x, seen = net.input("n", "length", 4), net.input("n", 1, "length", dtype="bool")
    length = size(net, x, 1)
    anything = net.GreaterOrEqual(net.Unsqueeze(net.Range(0, net.Squeeze(length), 1), [0, 2]), 0)
    square = net.Expand(net.And(net.And(True, anything), seen), net.Concat([1], length, length, axis=0))
    scores = net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), net.Where(square, 0.0, -1e4))
    y = net.MatMul(net.Softmax(scores), x)
    check(net, y, sizes=[{}])
    mask = optimise(import_onnx(net.model(y))).nodes[-1].inputs[4]
    assert mask.node.op.name == "where" and mask.shape[1] == 1


def test_a_size_that_is_at_most_one_stretches():
    net = Net()
    x = net.input("n", "m")
    y = net.Sub(net.Mul(net.Slice(x, [0], [1], [1]), x), net.Slice(x, [-1], [2**63 - 1], [0]))
    check(net, y, sizes=[{"n": 3, "m": 20}, {"n": 1, "m": 1}, {"n": 0, "m": 0}])


def test_a_slice_whose_bounds_allow_at_most_one_element_stretches():
    net = Net()
    x, other = net.input("n"), net.input("m")
    nothing = [net.Slice(x, [a], [b], [0], [step]) for a, b, step in [(8, 5, 3), (-2, -4, 1), (2, 6, -1)]]
    single = [net.Slice(x, [a], [b], [0], [step]) for a, b, step in [(3, 4, 1), (-4, -1, 3), (5, 3, -2)]]
    ones = [*single, *(net.Concat(each, net.random(1), axis=0) for each in nothing)]
    check(net, *(net.Add(other, each) for each in ones), sizes=[{"n": 9, "m": 3}, {"n": 5, "m": 0}])


def test_a_broadcast_is_checked_even_if_only_its_shape_is_wanted():
    net = Net(n=3, m=3)
    model = check(net, net.Shape(net.Relu(net.Add(net.input("n", 4), net.input("m", 4)))), sizes=[{}, {"n": 1}])
    with pytest.raises(tw.Error, match=r"n = 2, m = 3: .* don't broadcast"):
        model.run(net.feeds(n=2))


@pytest.mark.parametrize("logarithm", [False, True])
def test_softmax_in_pieces(logarithm):
    net = Net()
    x = net.input(3, 5, 4)
    shifted = net.Sub(x, net.ReduceMax(x, [1]))
    powers = net.Exp(shifted)
    total = net.ReduceSum(powers, [1])
    y = net.Sub(shifted, net.Log(total)) if logarithm else net.Div(powers, total)
    check(net, y)
    assert [node.op.name for node in optimise(import_onnx(net.model(y))).nodes] == ["log_" * logarithm + "softmax"]


def filled_then_added(net, scores, seen, bias):
    return net.Add(net.Where(seen, scores, float(np.finfo("float32").min)), bias)


def added_then_filled(net, scores, seen, bias):
    return net.Where(net.Not(seen), -np.inf, net.Add(bias, scores))


def added_by_head(net, scores, seen, bias):
    return net.Reshape(net.Add(net.Reshape(scores, [-1, 2, 3, 5]), net.input("n", 1, 1, 5)), [-1, 3, 5])


def filled_with_a_small_number(net, scores, seen, bias):
    return net.Where(seen, scores, -2.0)


@pytest.mark.parametrize("masked", [filled_then_added, added_then_filled, added_by_head, filled_with_a_small_number])
def test_other_spellings_of_a_mask(masked):
    net = Net(n=3)
    queries, keys = net.Reshape(net.input("n", 2, 3, 4), [-1, 3, 4]), net.Reshape(net.input("n", 2, 4, 5), [-1, 4, 5])
    seen, bias = net.feed(np.tri(3, 5, dtype=bool)), net.input(3, 5)
    weights = net.Softmax(masked(net, net.Div(net.MatMul(queries, keys), 2.0), seen, bias))
    model, feeds = net.model(net.MatMul(weights, net.input(5, 4))), net.feeds()
    graph = optimise(import_onnx(model))
    assert graph.nodes[-1].op.name == "attention"
    assert_close(evaluate_graph(graph, list(feeds.values())), in_float64(model, feeds))


def test_caches_with_lengths_of_their_own_share_kernels_and_stay_checked():
    net = Net()
    new = net.input("n", 4)
    grown = [net.Concat(net.input(past, 4), new, axis=0) for past in ("a", "b", "c")]
    model = net.model(*(net.MatMul(net.Transpose(grown[0]), each) for each in grown[1:]))
    compiled, feeds = tw.compile(model), net.feeds(n=2, a=3, b=3, c=3)
    first, second = (step.launches[-1].kernel for step in compiled._plan.steps if step.name == "matmul")
    assert first == second
    assert_close(compiled.run(feeds), in_float64(model, feeds))
    with pytest.raises(tw.Error):
        compiled.run(net.feeds(n=2, a=3, b=3, c=4))
