"""Maps, reductions and pooling on GPUs."""

import numpy as np
import pytest

from nets import Net, check, run


def test_maps_of_odd_and_wide_shapes(require_gpu):
    net = Net()
    odd, wide = net.input(3, 5, 7), net.input(2, 6, 16)
    turned = net.Transpose(net.Mul(wide, net.random(6, 1)), perm=[2, 0, 1])
    check(
        net,
        net.Tanh(net.Add(odd, net.random(7))),
        turned,
        net.Greater(wide, net.random(16)),
        target=require_gpu("opencl"),
    )


def test_symbolic_and_empty_sizes(require_gpu):
    net = Net()
    x = net.input("n", "m", 8)
    outputs = net.Relu(x), net.Softmax(x, axis=1), net.ReduceSum(x, [0, 1]), net.Relu(net.input(4, 0))
    check(net, *outputs, target=require_gpu("cuda"), sizes=[{"n": 0, "m": 3}, {"n": 1, "m": 1}, {"n": 3, "m": 67}])


@pytest.mark.parametrize("kind", ["rocm", "vulkan"])
def test_row_reductions_with_and_without_shuffles(require_gpu, kind):
    net = Net()
    x, image = net.input(5, 203), net.input(2, 36, 7, 9)
    normal = net.LayerNormalization(net.input(3, 384), net.random(384), net.random(384))
    pooled = net.GlobalAveragePool(net.MaxPool(image, kernel_shape=[3, 3], pads=[1, 1, 1, 1]))
    check(net, net.Softmax(x), net.ReduceMean(x, [0]), net.ReduceMax(x), normal, pooled, target=require_gpu(kind))


def test_idle_threads_hold_the_identity(gpu):
    net = Net()
    values = -1 - np.abs(net.random(9, 43))
    values[2, 40] = values[3, 5] = values[3, 38] = np.nan
    values[4, [7, 33]] = -0.5
    x = net.feed(values)
    largest, where = run(net, net.ReduceMax(x, [1], keepdims=0), net.ArgMax(x, axis=1, keepdims=0), target=gpu)
    np.testing.assert_array_equal(largest, values.max(axis=1))
    np.testing.assert_array_equal(where, values.argmax(axis=1))


def test_operators_without_a_family(require_gpu):
    net = Net()
    x = net.input(3, 70)
    spread = net.ConvTranspose(net.input(1, 3, 4, 5), net.random(3, 2, 3, 3), strides=[2, 2])
    picked = net.Gather(x, net.feed([-1, 0, 33], "int64"), axis=1)
    check(net, net.CumSum(x, np.int64(1)), spread, picked, target=require_gpu("cuda"))


def test_parts_of_a_concatenation_at_any_alignment(require_gpu):
    net = Net()
    parts = [net.Relu(net.input(4, size)) for size in (8, 1, 8, 2, 8, 1)]
    check(net, net.Concat(*parts, axis=1), net.Add(parts[2], parts[4]), target=require_gpu("cuda"))


def test_kernels_keep_within_the_limit_on_arguments(require_gpu):
    net = Net()
    terms = [net.input(2, 3) for _ in range(16)]
    chain = net.Softmax(terms[0])
    for term in terms:
        chain = net.Add(chain, term)
    while len(terms) > 1:
        terms = [net.Mul(a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]
    target = require_gpu("opencl") + " -max_function_args=8"
    plan = check(net, chain, terms[0], target=target)._plan
    assert max(len(launch.arguments) for step in plan.steps for launch in step.launches) <= 8


def test_gelu(gpu):
    net = Net()
    check(net, net.Gelu(net.feed(np.linspace(-5, 5, 41, dtype="float32"))), target=gpu)
