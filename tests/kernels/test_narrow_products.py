"""Narrow products on a CPU's matrix units. The interpreter runs them anywhere, and the hardware where there is any."""

import numpy as np
import pytest

import tilewright as tw
from interpreted import Interpreted
from narrow_cases import Whole, assert_exact, convolutions, integers, more, products, small
from nets import Net, assert_close, in_float64, run
from tilewright.ir.expr import Call
from tilewright.ir.traverse import block_nodes
from tilewright.runtime.cpu import host
from tilewright.target import parse_target

AMX, DOTS = (f"llvm -mtriple=x86_64-linux-gnu -mcpu={name}" for name in ("sapphirerapids", "znver4"))
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1"


def runs_here(target):
    return parse_target(target).features <= host.features()


def instructions(model):
    calls = (node for f in model.functions.values() for node in block_nodes(f.body) if isinstance(node, Call))
    return {call.intrinsic.name.removeprefix("llvm.x86.") for call in calls}


@pytest.mark.parametrize(
    ("make", "target", "instruction"),
    [
        (products, AMX, "tdpbf16ps"),
        (convolutions, AMX, "tdpbf16ps"),
        (integers, AMX, "tdpbusd"),
        (small, DOTS, "dot_bfloat16_bfloat16"),
        (small, ARM, "llvm.aarch64.neon.bfmmla"),
    ],
)
def test_sums_are_exact_and_a_nan_reaches_only_its_own_results(make, target, instruction):
    net = Whole()
    model = net.model(*make(net))
    interpreted = Interpreted(model, target)
    assert instruction in instructions(interpreted)
    for n in (1, 5):
        feeds = net.feeds(n=n)
        for x in feeds.values():
            if x.dtype.kind not in "iu" and n > 1:
                x.flat[x.size // 2 + 1] = np.nan
        assert_exact([interpreted, *[interpreted.compiled] * runs_here(target)], model, feeds)


def attention(net, queries, keys, depth, width, mask=None):
    q, k, v = net.input(1, 1, queries, depth), net.input(1, 1, keys, depth), net.input(1, 1, keys, width)
    return net.Attention(q, k, v, *[mask] * (mask is not None))


def test_attention():
    net = Net(opset=23, dtype="bfloat16")
    window = np.abs(np.arange(35)[:, None] * 2 - np.arange(70)) < 3
    outputs = [
        attention(net, 9, 21, 20, 40),
        attention(net, 35, 70, 32, 16, net.feed(window)),
        attention(net, "n", "m", 32, 16, net.input("n", "m")),
    ]
    model = net.model(*outputs)
    interpreted = Interpreted(model, AMX)
    assert {"tdpbf16ps"} <= instructions(interpreted)
    feeds = net.feeds(n=7, m=33)
    feeds["x2"][0, 0, 3, 5] = feeds["x4"][0, 0, 8, 0] = np.nan  # a value, and a query
    expected = in_float64(model, feeds)
    feeds["x5"][0, 0, 69, 1] = np.nan  # a key that only the last query sees
    expected[1][0, 0, 34] = np.nan
    for runner in [interpreted, *[interpreted.compiled] * runs_here(AMX)]:
        assert_close(runner.run(feeds), expected)


def test_only_code_that_uses_the_units_asks_for_them():
    net = Net()
    model = net.model(net.MatMul(net.input(4, 8), net.random(8, 4)))
    assert "amx-tile" not in tw.compile(model, AMX)._plan.host.features
    assert "amx-tile" in tw.compile(model, AMX, precision="bfloat16")._plan.host.features


@pytest.mark.skipif(
    "linux" not in host.triple() or not host.triple().startswith("x86_64"), reason="only Linux is asked"
)
def test_a_refusal_by_linux_is_an_error(monkeypatch):
    monkeypatch.setattr(host, "features", lambda: frozenset({"amx-tile"}))
    monkeypatch.setattr(host, "_arch_prctl", lambda *_: False)
    with pytest.raises(tw.Error, match="-mattr=-amx-tile"):
        host.require(host.triple(), ["amx-tile"])
    assert not any(name.startswith("amx") for name in parse_target(f"{AMX} -mattr=-amx-tile").features)


def test_rounding_to_bfloat16_keeps_subnormals_and_ties():
    bits = np.array([1 << 15, 3 << 15, 0x7F8000, 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x80000000, 0x80012345], "uint32")
    x, net = np.repeat(bits.view("float32"), 16), Net()
    (y,) = run(net, net.Cast(net.feed(x), to=16))
    np.testing.assert_array_equal(y.view("uint16"), x.astype("bfloat16").view("uint16"))


@pytest.mark.slow
@pytest.mark.parametrize("make", [more, products])
def test_larger_problems_on_this_machine(make):
    net = Whole()
    model = net.model(*make(net))
    compiled = tw.compile(model, threads=2)
    for n in (2, 70):
        assert_exact([compiled], model, net.feeds(n=n))
