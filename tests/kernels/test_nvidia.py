"""The tensor-core kernels: on a GPU that has the instructions, and otherwise on the emulator.

NVRTC compiles every kernel here for the architecture that it was written for.
"""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from kernel_cases import extremes
from nets import Net, assert_close, in_float64
from tilewright import ops
from tilewright.compiler.model import compile_graph
from tilewright.frontends.onnx import import_onnx
from tilewright.graph import Graph, constant, graph_input
from tilewright.ir.summation import Blocks
from tilewright.kernels.nvidia import attention, costs, specialised_attention
from tilewright.kernels.nvidia.specialised_attention import Pipeline
from tilewright.kernels.nvidia.tile import Tile
from tilewright.matrix_instructions import FLOAT8
from tilewright.model import Model
from tilewright.ops.quantization import to_float8_on_nvidia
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
    return plan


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


BOXED_TILES = {
    "shared weights": Tile(128, 128, 8, 1, stages=3, teams=1, boxed=True, slabs=3, sharing=2),
    "split": Tile(64, 64, 4, 1, stages=2, splits=2, teams=1, resident=2, boxed=True),
}


@pytest.mark.parametrize(
    "name", [name if name == "shared weights" else pytest.param(name, marks=pytest.mark.slow) for name in BOXED_TILES]
)
def test_tma_reads_inputs_as_they_lie(name, target_for, monkeypatch):
    """Every edge is ragged, and an infinity just past one must not reach the sums."""
    monkeypatch.setattr(costs, "candidates", lambda *_: [BOXED_TILES[name]])
    net = Net(dtype="float16")
    wider = net.random(2, 80, 144)
    wider[:, 72:] = wider[..., 136:] = np.inf
    by_weights = net.Add(net.MatMul(net.input(2, 70, 72), net.random(72, 136)), net.input(2, 70, 136))
    by_rows = net.MatMul(net.input(2, "n", 72), net.Slice(net.feed(wider), [0, 0], [72, 136], [1, 2]))
    by_columns = net.Gemm(net.input(37, 70 + 2), net.input(131, 72), net.random(131), transB=1)
    sizes = [{"n": 130}, {"n": 1}, {"n": 0}]
    plan = check(net, by_weights, by_rows, by_columns, target=target_for("sm_90a"), sizes=sizes, family="bulk.tensor")
    assert [len(step.launches) for step in plan.steps] == [1] * 3


@pytest.mark.slow
def test_float8_is_rounded_as_ml_dtypes_does_and_summed_in_blocks(target_for, monkeypatch):
    """Products of one sign are the worst for the short sums of real tensor cores, which would lose 7% of these."""
    monkeypatch.setattr(costs, "candidates", lambda *_: [Tile(64, 32, 4, 1, stages=3, teams=2, boxed=True, slabs=1)])
    rng, target = np.random.default_rng(0), parse_target(target_for("sm_90a"))
    x = np.abs(rng.standard_normal((130, 4000), "float32"))
    x[0, :3840] = np.arange(0, 1 << 16, 17, "uint16")[:3840].view("float16")
    x[1, :3] = 464, np.inf, 2.0**-10
    w = np.abs(rng.standard_normal((4000, 32))).astype(FLOAT8.numpy)
    codes = to_float8_on_nvidia(given := graph_input("x", "float32", x.shape))
    outputs = [("codes", codes), ("y", ops.matmul(codes, constant(w), out_dtype="float32"))]
    small = dataclasses.replace(target, multiprocessors=1)
    ours, y = Model(compile_graph(Graph([given], outputs), Options(Placement.on(small), 1)), 1)(x)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -448, 448).astype(FLOAT8.numpy).astype("float64")
    np.testing.assert_array_equal(ours.astype("float64"), expected)
    np.testing.assert_allclose(y, expected @ w.astype("float64"), rtol=1e-5 if get_device("cuda").emulated else 0.025)


@pytest.mark.slow
def test_the_driver_is_given_each_tensor_map_once(cuda_driver, monkeypatch):
    """Maps hold no address and no count of rows, so a graph with a bounded size serves any inputs."""
    monkeypatch.setattr(costs, "candidates", lambda *_: [Tile(64, 64, 4, 1, stages=2, teams=1, boxed=True, slabs=1)])
    cuda_driver.capability, net = 90, Net()
    x, w = net.input("n", 144, dtype="uint8"), net.random(144, 40, dtype="int8")
    model = net.model(net.MatMulInteger(x, w), net.MatMulInteger(x, -w))
    compiled = tw.compile(model, "cuda", max_sizes={"n": 200})
    for rows in (70, 3, 200, 64):
        feeds = net.feeds(n=rows)
        assert_close(compiled.run(feeds), in_float64(model, feeds))
    assert (cuda_driver.calls["cuTensorMapEncodeTiled"], cuda_driver.calls["cuGraphInstantiate"]) == (2, 1)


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


@pytest.mark.slow
def test_quick_activations_round_as_the_exact_ones_do(target_for):
    """Values from all over float16's range go through a product that keeps them."""
    x, net = np.zeros((1024, 8), "float16"), Net(dtype="float16")
    x[:, 0] = np.arange(0, 1 << 16, 64, "uint16").view("float16")
    products = [net.Cast(net.MatMul(net.feed(x), np.ones((8, 8), "float16")), to=TensorProto.FLOAT) for _ in range(3)]
    results = net.Gelu(products[0]), net.Erf(products[1]), net.Sigmoid(products[2])
    model = net.model(*(net.Cast(y, to=TensorProto.FLOAT16) for y in results))
    compiled = tw.compile(model, target_for("sm_80"))
    assert not any(b"erff(" in kernel.source or b"expf(" in kernel.source for kernel in compiled._plan.kernels)
    for ours, exact in zip(compiled.run(net.feeds()), in_float64(model, net.feeds()), strict=True):
        np.testing.assert_allclose(ours.astype("float64"), exact, rtol=5e-4, atol=1.5e-6)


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


@pytest.mark.slow
def test_causal_attention_skips_only_what_has_no_effect(target_for, monkeypatch):
    """One head has huge scores. In the other, a value that most queries don't see is infinite, and so gives NaN."""
    monkeypatch.setattr(specialised_attention, "candidates", lambda *_: [Pipeline(2, 64, 2, 2, slabs=1)])
    net = Net(opset=23, dtype="float16")
    queries, keys, values = net.random(1, 4, 270, 32), net.random(1, 2, 270, 32), net.random(1, 2, 270, 40)
    queries[0, 0] *= 10000
    values[0, 1, 200, 3] = np.inf
    y = net.Attention(*map(net.feed, (queries, keys, values)), is_causal=1)
    check(net, y, target=target_for("sm_90a"), family="bulk.tensor")


@pytest.mark.slow
def test_attention_by_three_groups_under_any_mask(target_for, monkeypatch):
    """Steps are hidden at the start and in the middle, hidden keys are NaN, and the long sums are carried."""
    monkeypatch.setattr(specialised_attention, "candidates", lambda *_: [Pipeline(3, 16, 3, 1, slabs=3)])
    monkeypatch.setattr(specialised_attention, "SUM_BLOCKS", Blocks(32, 64))
    net = Net(dtype="float16")
    seen, keys = np.ones((2, 200, 150), bool), net.random(2, 72, 150)
    seen[0, :, :40] = seen[0, :, 70:100] = seen[1, 192:] = seen[1, 5] = False
    seen[1, :100, 120:] = net.random(100, 30, dtype="bool")
    keys[0, :, 30:40] = np.nan
    scores = net.Where(net.feed(seen), net.Mul(net.MatMul(net.input(2, 200, 72), net.feed(keys)), 0.125), -np.inf)
    y = net.MatMul(net.Softmax(scores), net.input(2, 150, 72))
    check(net, y, target=target_for("sm_90a"), family="bulk.tensor")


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
