"""An output of a convolution depends only on the pixels in its window, whichever algorithm computes it."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, check, in_onnxruntime

OUTLIERS = [np.nan, np.inf, 1e20, -3.4e38, 1e6]


def convolved(x, w, pads, dilation=1):
    """In float64, and without BLAS, which may skip a zero."""
    rank = x.ndim - 2
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    reach = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, x.ndim))
    windows = windows[(..., *[slice(None, None, dilation)] * rank)]
    places, taps = "xyz"[:rank], "ijk"[:rank]
    with np.errstate(all="ignore"):
        return np.einsum(f"nc{places}{taps},fc{taps}->nf{places}", windows, w.astype("float64"))


def assert_as_if_direct(actual, x, w, pads, dilation=1):
    """Each output is as near as the sizes of its own terms allow."""
    expected, sizes = convolved(x, w, pads, dilation), convolved(np.abs(x), np.abs(w), pads, dilation)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert np.all(np.abs(actual[finite] - expected[finite]) <= 1e-5 * sizes[finite])


def channels_last(net, x, w, **attributes):
    rank = w.ndim
    y = net.Conv(net.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]), w, **attributes)
    return net.Transpose(y, perm=[0, *range(2, rank), 1])


@pytest.mark.parametrize(
    ("image", "window", "pads", "dilation", "threads"),
    [
        ((22, 25), (3, 3), [1, 1, 1, 1], 1, 1),
        ((16, 19), (3, 3), [0, 2, 1, 0], 1, 5),
        ((17, 16), (3, 3), [4, 3, 3, 5], 1, 2),
        ((14, 15), (5, 5), [2, 2, 2, 2], 1, 2),
        ((301,), (3,), [1, 1], 1, 1),
        ((401,), (11,), [9, 9], 2, 1),
        ((4, 13, 14), (3, 3, 3), [1] * 6, 1, 1),
    ],
)
def test_outliers_and_holes_in_winograds_method(image, window, pads, dilation, threads):
    net, channels = Net(), 128 if len(image) == 1 else 64
    w = net.random(channels, channels, *window) / np.float32(32)
    y = channels_last(net, net.input(1, *image, channels), w, pads=pads, dilations=[dilation] * len(image))
    model = tw.compile(net.model(y), threads=threads)
    assert "winograd" in [step.name for step in model._plan.steps]
    x = net.random(1, channels, *image)
    for outlier in OUTLIERS:
        x[(0, *(net.rng.integers(size) for size in x.shape[1:]))] = outlier
    x[..., 2 : 3 + window[-1] * dilation] *= net.rng.random((*x.shape[2:-1], 1)) < 0.2
    result = np.moveaxis(model(np.ascontiguousarray(np.moveaxis(x, 1, -1))), -1, 1)
    assert_as_if_direct(result, x, w, pads, dilation)


@pytest.mark.parametrize("outlier", OUTLIERS[:4])
def test_one_pixel_changes_nine_positions(target, outlier):
    net = Net()
    w = net.random(64, 64, 3, 3) / np.float32(32)
    model = tw.compile(net.model(net.Conv(net.input(1, 64, 16, 16), w, pads=[1] * 4)), target, threads=2)
    x = net.random(1, 64, 16, 16)
    before = model(x)
    x[0, 5, 7, 8] = outlier
    changed = ~np.isclose(model(x), before, atol=1e-4).all(axis=(0, 1))
    assert changed.sum() == changed[6:9, 7:10].sum() == 9


def test_a_hole_in_a_mask_gives_exactly_zero(target):
    net, w = Net(), np.ones((64, 64, 3, 3), "float32")
    model = tw.compile(net.model(net.Conv(net.input(1, 64, 24, 24), w, pads=[1] * 4)), target, threads=2)
    for size in (3, 4, 9):
        mask = np.ones((1, 64, 24, 24), "float32")
        mask[:, :, size : 2 * size, size + 2 : 2 * size + 2] = 0
        np.testing.assert_array_equal(model(mask) == 0, convolved(mask, w, [1] * 4) == 0)


@pytest.mark.parametrize("weight", [np.inf, np.nan, 3e38])
def test_weights_that_the_transform_would_spoil(weight):
    net = Net()
    w, x = net.random(64, 64, 3, 3), net.random(1, 64, 20, 20) / np.float32(8)
    w[3, 4, 1, 1] = weight
    model = tw.compile(net.model(net.Conv(net.input(*x.shape), w, pads=[1] * 4)), threads=2)
    assert_as_if_direct(model(x), x, w, [1] * 4)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_weight_of_a_transposed_convolution_reaches_only_its_outputs(target, is_constant):
    net = Net()
    x, w = net.input(1, 4, 5, 6), net.random(4, 3, 3, 4)
    layers = [w, w.copy()]
    layers[1][1, 2, 0, 3], layers[1][0, 1, 2, 0] = np.nan, np.inf
    outputs = [net.Neg(net.ConvTranspose(x, w if is_constant else net.feed(w), strides=[2, 1])) for w in layers]
    check(net, *outputs, reference=in_onnxruntime, target=target)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("case", ["a loud channel", "separate channels"])
def test_a_channel_that_a_filter_hardly_reads_hides_nothing(case, is_constant):
    net = Net()
    x, w = net.random(1, 64, 40, 40), net.random(64, 64, 3, 3)
    if case == "a loud channel":
        x[0, 0], x[0, 1, 10, 10] = 1e6, 1e7
        w[:, 0] *= 1e-6
    else:
        x[0, :32, 5:9, 6:10] = w[3, 32:] = 0
    model = tw.compile(net.model(net.Conv(net.feed(x), w if is_constant else net.feed(w), pads=[1] * 4)), threads=2)
    assert "winograd" in [step.name for step in model._plan.steps]
    assert_as_if_direct(model.run(net.feeds())[0], x, w, [1] * 4)
