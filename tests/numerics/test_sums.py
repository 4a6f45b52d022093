"""The error of a sum doesn't grow with its length, along any axis and in any layout."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from nets import Net, run
from tilewright.runtime.device import get_device

TENTH = np.float32(0.1)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_twenty_million_ones(target):
    count = 20_000_000 if target != "vulkan" else 10_000_000  # lavapipe's limit for a tensor
    net = Net()
    (total,) = run(net, net.ReduceSum(net.feed(np.ones((count, 2), "float32")), [0], keepdims=0), target=target)
    np.testing.assert_array_equal(total, count)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300_000,), [0]),
        ((50_000, 20), [0]),
        ((3, 200_001), [1]),
        ((9000, 2, 17), [0, 2]),
        ((4000, 2, 150), [0, 2]),
        ((30_000, 2, 3), [0, 2]),
    ],
)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_sums_in_any_layout(target, shape, axes, is_symbolic):
    net = Net()
    x = net.input(*(f"n{axis}" if is_symbolic and axis in axes else size for axis, size in enumerate(shape)))
    model = tw.compile(net.model(net.ReduceSum(x, axes)), target, threads=2)
    values = np.full(shape, TENTH)
    np.testing.assert_allclose(model(values), values.sum(tuple(axes), "float64", keepdims=True), rtol=2e-6)


@pytest.mark.parametrize(("shape", "axis"), [((2**22,), 0), ((2**16, 3), 0), ((2**14, 40), 0)])
def test_cumulative_sums(target, shape, axis):
    net = Net()
    values = np.full(shape, TENTH)
    (sums,) = run(net, net.CumSum(net.feed(values), axis), target=target)
    np.testing.assert_allclose(sums, values.cumsum(axis, "float64"), rtol=2e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_cumulative_sum_stands_still_at_zeros(axis):
    """Or a search of it would find a class whose chance is zero."""
    net = Net()
    values = np.maximum(net.random(1000, 1000), 0)
    (sums,) = run(net, net.CumSum(net.feed(values), axis))
    steps = np.diff(sums, axis=axis, prepend=0)
    assert steps.min() == 0 and not steps[values == 0].any()


def test_infinities_and_nan_pass_through_the_blocks(target):
    net = Net()
    values = np.ones((5000, 4), "float32")
    values[100] = np.inf, -np.inf, np.nan, np.inf
    values[3000, 3] = -np.inf
    x = net.feed(values)
    total, sums = run(net, net.ReduceSum(x, [0], keepdims=0), net.CumSum(x, 0), target=target)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(total, values.sum(0))
        np.testing.assert_array_equal(sums, values.cumsum(0))


@pytest.mark.parametrize("depth", [2**19, "depth"])
def test_deep_products(target, depth):
    net = Net()
    model = tw.compile(net.model(net.MatMul(net.input(4, depth), net.input(depth, 16))), target, threads=2)
    result = model(np.full((4, 2**19), TENTH), np.ones((2**19, 16), "float32"))
    np.testing.assert_allclose(result, 2**19 * float(TENTH), rtol=1e-5)


@pytest.mark.parametrize("depth", [2**17, "depth"])
@pytest.mark.slow
def test_deep_products_on_tensor_cores(require_gpu, depth):
    net, device = Net(), get_device(require_gpu("cuda"))
    y = net.MatMul(net.input(2, depth), net.input(depth, 8))
    model = tw.compile(net.model(y), "cuda -arch=sm_80" if device.emulated else "cuda", precision="float16")
    assert any(b"mma" in kernel.source for kernel in model._plan.kernels)
    result = model(np.full((2, 2**17), TENTH), np.full((2**17, 8), TENTH))
    np.testing.assert_allclose(result, 2**17 * float(np.float16(TENTH)) ** 2, rtol=1e-5)


def white_page(net, height, width):
    x = net.feed(np.ones((1, 3, height, width), "float32"))
    for channels in (3, 32):
        x = net.Conv(x, net.random(32, channels, 3, 3) / np.float32(channels), pads=[1] * 4)
        x = net.Relu(net.InstanceNormalization(x, net.random(32), net.random(32)))
    return x


def from_a_small_page(net, height, width):
    """All the pixels more than two from the edge are alike, so a page of 5 by 5 stands for it if they are weighted."""
    weights = [np.asarray(w, "float64") for w in map(numpy_helper.to_array, net.weights)]
    rows, columns = (np.clip(np.arange(n), None, 2) + np.clip(np.arange(n) - n + 3, 0, None) for n in (height, width))
    share = np.outer(np.bincount(rows), np.bincount(columns)) / (height * width)
    x = np.ones((3, 5, 5))
    for w, scale, bias in (weights[:3], weights[3:]):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        x = np.einsum("chwij,fcij->fhw", windows, w)
        x -= (x * share).sum((1, 2), keepdims=True)
        x /= np.sqrt((x * x * share).sum((1, 2), keepdims=True) + 1e-5)
        x = np.maximum(x * scale[:, None, None] + bias[:, None, None], 0)
    return x.astype("float32")[None, :, rows][..., columns]


@pytest.mark.parametrize(
    "size", [pytest.param((135, 240), id="small"), pytest.param((1080, 1920), id="1080p", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)
def test_instance_norms_of_a_white_page(target, size):
    net = Net()
    (result,) = run(net, white_page(net, *size), target=target)
    assert relative_error(result, from_a_small_page(net, *size)) < 1e-5


@pytest.mark.parametrize("length", [7, 768, 5000])
def test_norms_of_constant_rows_and_large_means(target, length):
    net = Net()
    values = np.stack([np.full(length, 12345.678), 1e6 + np.arange(length) % 3]).astype("float32")
    y = net.LayerNormalization(net.feed(values), np.ones(length, "float32"))
    centred = values - values.mean(1, "float64", keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run(net, y, target=target)[0], expected, atol=2e-6)


def test_a_quantised_product_too_deep_for_int32(target):
    net, depth = Net(), 34_000
    x = net.DequantizeLinear(net.feed(np.full((2, depth), 255, "uint8")), 0.01)
    w = net.DequantizeLinear(np.full((depth, 16), 255, "uint8"), 0.01)
    np.testing.assert_allclose(run(net, net.MatMul(x, w), target=target)[0], 221_085, rtol=1e-5)
