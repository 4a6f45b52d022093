"""Products of bytes on x86 without VNNI, and Winograd's method in integers. Every sum must be exact."""

import numpy as np
import pytest

import tilewright as tw
from interpreted import Interpreted
from narrow_cases import Whole, assert_exact
from tilewright.ir.expr import Call
from tilewright.ir.traverse import block_nodes
from tilewright.runtime.cpu import host
from tilewright.target import parse_target

SSSE3, AVX2, AVX512 = (
    f"llvm -mtriple=x86_64-linux-gnu -mcpu={name}" for name in ("nehalem", "haswell", "skylake-avx512")
)
PADS = [1, 1, 1, 1]


def runners(model, target):
    interpreted = Interpreted(model, target)
    return [interpreted, *[interpreted.compiled] * (parse_target(target).features <= host.features())]


def in_pairs(model):
    calls = [[node for node in block_nodes(f.body) if isinstance(node, Call)] for f in model.functions.values()]
    return sum(any(call.intrinsic.name == "add_pairs" for call in each) for each in calls)


def extreme(net, *shape):
    """The first two outputs' weights saturate every pair."""
    w = net.random(*shape, dtype="int8")
    by_output = w if len(shape) > 2 else w.T
    by_output[0], by_output[1] = 127, -128
    return w


def hard_feeds(net, **sizes):
    """Any bytes, then mostly small ones, then only the largest."""
    feeds = net.feeds(**sizes)
    yield feeds
    yield {name: np.where(x > 240, x, x // 2) for name, x in feeds.items()}
    yield {name: np.full_like(x, np.iinfo(x.dtype).max) for name, x in feeds.items()}


def test_pairs_never_saturate():
    net = Whole()
    model = net.model(
        net.MatMulInteger(net.Max(net.input(2, 32, dtype="uint8"), np.uint8(1)), extreme(net, 32, 8)),  # not in pairs
        net.ConvInteger(net.image(1, 38, "n", dtype="uint8"), extreme(net, 9, 38, 1)),
        net.ConvInteger(net.image(1, 17, 2, 3, dtype="uint8"), extreme(net, 8, 17, 2, 2), pads=[1, 0, 0, 0]),
    )
    both = runners(model, AVX2)
    assert in_pairs(both[0]) == 2
    for feeds in hard_feeds(net, n=3):
        assert_exact(both, model, feeds)


def larger(net):
    def conv(channels, outputs, side, taps, dtype="uint8", *zero, images=1, **attributes):
        x = net.image(images, channels, side, side, dtype=dtype)
        w = extreme(net, outputs, channels // attributes.get("group", 1), taps, taps)
        return net.ConvInteger(x, w, *zero, **attributes)

    return [
        conv(1024, 50, "n", 1),
        conv(64, 24, 9, 1, strides=[2, 2]),
        conv(38, 40, 11, 3, strides=[2, 2], pads=PADS, group=2),
        conv(32, 16, "n", 3, dilations=[2, 2], pads=[2, 2, 2, 2]),
        conv(64, 64, 30, 3, pads=PADS),
        conv(50, 44, 13, 3, "int8", np.int8(-128), images=2, pads=[0, 1, 2, 0]),
        conv(64, 64, "n", 3, "uint8", net.input(dtype="uint8"), pads=PADS),
        conv(256, 256, 6, 3, "uint8", np.uint8(255), pads=PADS),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("target", [SSSE3, AVX2, AVX512])
def test_larger_problems(target):
    if not parse_target(target).features <= host.features():
        pytest.skip("this CPU lacks the instructions")
    net = Whole()
    model = net.model(*larger(net))
    compiled = tw.compile(model, target, threads=2)
    assert "winograd" in [step.name for step in compiled._plan.steps]
    for n in (1, 21):
        for feeds in hard_feeds(net, n=n):
            assert_exact([compiled], model, feeds)


@pytest.mark.parametrize(("channels", "family"), [(114, "winograd"), (116, "conv")])
def test_winograds_method_only_while_results_fit(channels, family):
    """255 * 128 * 9 * channels reaches 2**25 between these."""
    net = Whole()
    x = net.image(1, channels, 16, 16, dtype="uint8")
    model = net.model(net.ConvInteger(x, extreme(net, 64, channels, 3, 3), pads=PADS))
    compiled = tw.compile(model, AVX2)
    assert family in [step.name for step in compiled._plan.steps]
    for feeds in hard_feeds(net):
        assert_exact([compiled] * (parse_target(AVX2).features <= host.features()), model, feeds)
