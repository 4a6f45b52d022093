"""The tensor-core kernels: on a GPU that has the instructions, and otherwise on the emulator.

NVRTC compiles every kernel here for the architecture that it was written for.
"""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
from kernel_cases import extremes
from nets import Net, assert_close, in_float64
from tilewright.compiler.model import compile_graph
from tilewright.frontends.onnx import import_onnx
from tilewright.kernels.nvidia import attention, costs
from tilewright.kernels.nvidia.tile import Tile
from tilewright.model import Model
from tilewright.options import Options
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.target import parse_target
from tilewright.target.placement import Placement


@pytest.fixture
def target_for(require_gpu, require_compiler, monkeypatch):
    """A function that gives a target with the instructions of an architecture, and a device on which it runs."""

    def choose(arch):
        require_compiler("cuda")
        device = get_device(require_gpu("cuda"))
        if not device.emulated and device.limits.arch != arch:
            monkeypatch.setenv("TILEWRIGHT_EMULATE", "cuda")
        return f"cuda -arch={require_gpu('cuda') and arch}"

    return choose


def check(net, *outputs, target, sizes=({},), family):
    """With two multiprocessors, so that a block of a small product takes several tiles."""
    model = net.model(*outputs)
    small = dataclasses.replace(parse_target(target), multiprocessors=2)
    plan = compile_graph(import_onnx(model, None), Options(Placement.on(small), 1))
    assert all(kernel.code for kernel in plan.kernels)
    assert any(family.encode() in kernel.source for kernel in plan.kernels)
    for each in sizes:
        feeds = net.feeds(**each)
        assert_close(Model(plan, 1).run(feeds), in_float64(model, feeds))


TILES = {
    "sm_80 staged": ("sm_80", Tile(64, 64, 2, 2, stages=3)),
    "sm_80 split": ("sm_80", Tile(32, 32, 2, 1, stages=2, splits=2)),
    "staged cluster": ("sm_90a", Tile(32, 64, 2, 2, stages=4, splits=2)),
    "specialised cluster": ("sm_90a", Tile(64, 32, 4, 1, stages=2, splits=3, teams=1, resident=2)),
    "two groups": ("sm_90a", Tile(128, 64, 8, 1, stages=3, teams=1)),
    "three groups": ("sm_90a", Tile(192, 32, 12, 1, stages=2, teams=1)),
    "two teams": ("sm_90a", Tile(128, 32, 4, 1, stages=4, teams=2)),
}


@pytest.mark.parametrize("name", TILES)
def test_each_kind_of_tile_convolves_with_an_epilogue(name, target_for, monkeypatch):
    arch, tile = TILES[name]
    monkeypatch.setattr(costs, "candidates", lambda *_: [tile])
    net = Net(dtype="float16")
    x = net.Transpose(net.input(3, 9, 11, 32), perm=[0, 3, 1, 2])
    y = net.Transpose(net.Conv(x, net.random(72, 32, 3, 3), net.random(72), pads=[1, 0, 1, 2]), perm=[0, 2, 3, 1])
    y = net.Relu(net.Add(y, net.input(3, 9, 11, 72)))
    check(net, y, target=target_for(arch), family="wgmma" if tile.teams else "mma.sync")


@pytest.mark.parametrize(
    "name", [name if name == "specialised cluster" else pytest.param(name, marks=pytest.mark.slow) for name in TILES]
)
def test_each_kind_of_tile_multiplies_bytes_exactly(name, target_for, monkeypatch):
    """The sums pass 2**24, so that float32 on their way would show."""
    arch, tile = TILES[name]
    monkeypatch.setattr(costs, "candidates", lambda *_: [tile])
    net = Net()
    x, w = net.rng.integers(200, 256, (37, 900), "uint8"), net.rng.integers(100, 128, (900, 42), "int8")
    w[:, ::2] = ~w[:, ::2]
    y = net.MatMulInteger(net.feed(x), w, np.uint8(3))
    check(net, y, target=target_for(arch), family=".s32.u8.s8")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_integer_convolutions_pad_with_the_zero_point(arch, target_for):
    net = Net()
    stem, plain, thin = (
        net.ConvInteger(
            net.feed(extremes(net, dtype, 2, channels * group, 9, 7)),
            extremes(net, "int8", 10 * group, channels, 3, 3),
            np.array(100, dtype),
            pads=[1, 1, 0, 2],
            strides=[2, 1],
            group=group,
        )
        for dtype, channels, group in (("uint8", 3, 1), ("int8", 20, 2), ("uint8", 2, 3))
    )
    check(net, stem, plain, thin, target=target_for(arch), family=".s32.u8.s8")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_odd_convolutions(arch, target_for):
    net = Net(dtype="float16")
    stem = net.Conv(net.input(3, 3, 13, 12), net.random(30, 3, 5, 5), strides=[2, 2], pads=[2, 1, 2, 2])
    grouped = net.Conv(net.input(1, 30, 17), net.random(10, 15, 3), group=2, dilations=[2], pads=[1, 3])
    check(net, stem, grouped, target=target_for(arch), family="mma")


def test_an_infinity_reaches_only_the_windows_that_hold_it(target_for):
    net, image = Net(dtype="float16"), np.ones((1, 3, 9, 9), "float16")
    image[0, 0, 3, 5] = np.inf
    y = net.Conv(net.feed(image), np.ones((8, 3, 3, 3), "float16"), strides=[2, 2])
    check(net, y, target=target_for("sm_90a"), family="mma")


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "float16"), ("sm_90a", "bfloat16")])
def test_products_of_symbolic_sizes(arch, dtype, target_for):
    net = Net(dtype=dtype)
    dense = net.Gelu(net.MatMul(net.input(3, "n", 72), net.random(72, 40)))
    batched = net.MatMul(net.input(2, 1, 5, "n"), net.input(3, "n", 30))
    check(net, dense, batched, target=target_for(arch), sizes=[{"n": 37}, {"n": 1}, {"n": 0}], family="mma")


def attend(net, tokens, head, mask=None):
    queries, keys, values = (net.input(3, count, 2, head) for count in (37, tokens, tokens))
    scores = net.MatMul(net.Transpose(queries, perm=[0, 2, 1, 3]), net.Transpose(keys, perm=[0, 2, 3, 1]))
    scores = net.Mul(scores, 0.25)
    weights = net.Softmax(scores if mask is None else net.Add(scores, mask))
    return net.MatMul(weights, net.Transpose(values, perm=[0, 2, 1, 3]))


def test_attention_over_several_steps(target_for, monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *_: [attention.Blocking(4, 1, 32)])
    net = Net(dtype="float16")
    check(net, attend(net, "n", 24), target=target_for("sm_80"), sizes=[{"n": 70}, {"n": 3}], family="ex2")


def test_masked_attention_with_the_keys_divided(target_for, monkeypatch):
    monkeypatch.setattr(attention, "candidates", lambda *_: [attention.Blocking(2, 2, 32)])
    net = Net(dtype="float16")
    mask = net.random(3, 1, 1, 75)
    mask[0, ..., :40] = mask[1, ..., 5:] = -np.inf
    check(net, attend(net, 75, 32, net.feed(mask)), target=target_for("sm_90a"), family="ex2")


def test_norms(target_for):
    net = Net(opset=23, dtype="float16")
    centered = net.LayerNormalization(net.Add(net.input("n", 3, 264), 3.0), net.random(264), net.random(264))
    rms = net.RMSNormalization(net.input(1, 128), net.random(128))
    check(net, centered, rms, target=target_for("sm_90a"), sizes=[{"n": 3}], family="scale")


def relative_error(compiled, net, model):
    feeds = net.feeds()
    (ours,), (expected,) = compiled.run(feeds), in_float64(model, feeds)
    assert ours.dtype == np.float32
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def test_tf32_rounds_to_nearest(target_for):
    net = Net()
    model = net.model(net.MatMul(net.feed(np.abs(net.random(37, 100))), np.abs(net.random(100, 30))))
    compiled = tw.compile(model, target_for("sm_90a"), precision="tf32")
    assert 1e-6 < relative_error(compiled, net, model) < 1e-4  # cutting bits off would give 7e-4


def test_a_transformer_layer_in_float16_takes_few_launches(target_for):
    net = Net()

    def dense(x, columns):
        return net.Add(net.MatMul(x, net.random(32, columns) / 6), net.random(columns))

    x = net.LayerNormalization(net.input(1, 37, 32), net.random(32))
    heads = (net.Reshape(dense(x, 32), [1, 37, 2, 16]) for _ in range(3))
    q, k, v = (net.Transpose(y, perm=[0, 2, 3, 1] if n == 1 else [0, 2, 1, 3]) for n, y in enumerate(heads))
    attended = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.25)), v)
    model = net.model(net.Add(dense(net.Reshape(net.Transpose(attended, perm=[0, 2, 1, 3]), [1, 37, 32]), 32), x))
    compiled = tw.compile(model, target_for("sm_90a"), precision="float16")
    assert 1e-5 < relative_error(compiled, net, model) < 1e-3
    assert [len(step.launches) for step in compiled._plan.steps] == [1] * 4
    assert all(kernel.starts_early for kernel in compiled._plan.kernels)


def test_later_runs_replay_a_graph_with_new_inputs_and_outputs(target_for):
    net = Net(dtype="float16")
    model = net.model(net.MatMul(net.Relu(net.MatMul(net.input(3, 16), net.random(16, 8))), net.random(8, 8)))
    compiled, feeds = tw.compile(model, target_for("sm_90a")), [net.feeds() for _ in range(4)]
    inputs = [Array.from_numpy(each["x0"], get_device("cuda")) for each in feeds]
    for each, result in zip(feeds, list(map(compiled, inputs)), strict=True):
        assert_close([np.asarray(result)], in_float64(model, each))
