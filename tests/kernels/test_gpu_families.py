"""The portable kernel families, at awkward sizes."""

import numpy as np
import pytest

import tilewright as tw
from code_objects import ARCHITECTURES, metadata
from kernel_cases import CASES, MODELS, attention, conv, matmul
from nets import Net, assert_close, check, in_float64
from tilewright.cli.resnet import resnet18
from tilewright.kernels.gpu import contraction, grid, tiles
from tilewright.kernels.gpu.tiles import Problem, Tile
from tilewright.target import parse_target

SAME = [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("opencl", "matmul with batched weights"),
        ("rocm", "matmul float16"),
        ("cuda", "matmul all symbolic"),
        ("vulkan", "integer matmul"),
        ("cuda", "integer conv"),
        ("cuda", "conv pointwise"),
        ("vulkan", "conv grouped"),
        ("cuda", "conv 3-D"),
        ("cuda", "conv with weights as an input"),
        ("cuda", "conv symbolic"),
        ("cuda", "conv transposed"),
        ("vulkan", "conv with a channel multiplier"),
        ("opencl", "depthwise strided"),
        ("cuda", "depthwise symbolic"),
        ("cuda", "attention symbolic"),
    ],
)
def test_awkward_cases(require_gpu, kind, name):
    case = (CASES | MODELS)[name]
    check(*case.make(), target=require_gpu(kind), sizes=case.sizes, reference=case.reference)


def test_a_small_network_of_every_family(gpu):
    net = Net()
    x = net.Relu(net.Conv(net.input("n", 3, 9, 7), net.random(12, 3, 3, 3) / 5, strides=[2, 1], pads=SAME))
    x = net.Add(x, net.Conv(x, net.random(12, 1, 3, 3) / 3, group=12, pads=SAME))
    keys = net.Reshape(x, [0, 12, 35])
    tokens = net.Transpose(keys, perm=[0, 2, 1])
    mixed = net.MatMul(net.Softmax(net.Div(net.MatMul(tokens, keys), 8.0)), tokens)
    y = net.LayerNormalization(net.Flatten(mixed), *net.random(2, 420))
    check(net, y, target=gpu, sizes=[{"n": 2}])


@pytest.mark.parametrize("tile", [Tile(3, 2, 4, 8, 1, 8), Tile(1, 1, 1, 4, 16, 8), Tile(7, 1, 2, 4, 4, 8, splits=3)])
def test_each_way_to_share_the_depth(require_gpu, monkeypatch, tile):
    monkeypatch.setattr(contraction, "candidates", lambda *_: [tile])
    net = Net()
    transposed = matmul((150, 17), (70, 150), constant=False, transposed="ab")(net)
    convolved = conv((1, 20, 5, 4), (36, 20, 3, 3), channels_last=True, pads=SAME)(net)
    check(net, transposed, convolved, target=require_gpu("cuda"))


def test_depthwise_outputs_that_share_their_loads(require_gpu, monkeypatch):
    monkeypatch.setattr(grid, "saturating_threads", lambda _: 1)
    check(*CASES["depthwise 3x3"].make(), target=require_gpu("cuda"))


def test_float64(require_gpu):
    net = Net(dtype="float64")
    check(net, matmul((7, 9), (9, 13))(net), net.Softmax(net.input(2, 300)), target=require_gpu("cuda"))


def test_attention_past_blocks_of_masked_keys(require_gpu):
    net = Net()
    mask = net.random(3, 70)
    mask[0, :40] = mask[1] = -np.inf
    y = attention((), 3, 70, 6, 40, lambda _: mask)(net)
    model, feeds = tw.compile(net.model(y), require_gpu("cuda")), net.feeds()
    assert [step.name for step in model._plan.steps] == ["attention"]
    assert_close(model.run(feeds), in_float64(net.model(y), feeds))
    assert np.isnan(model.run(feeds)[0]).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "threads", "shared_bytes"),
    [("-device=mali", 64, 8 << 10), ("-device=intel_graphics", 128, 16 << 10), ("-max_num_threads=16", 16, 48 << 10)],
)
def test_kernels_fit_small_devices(options, threads, shared_bytes):
    net = Net()
    outputs = matmul((300, 256), (256, 512))(net), attention((4,), 99, 99, 32, 32)(net), net.Softmax(net.input(2, 999))
    for kernel in tw.compile(net.model(*outputs), f"opencl {options}")._plan.kernels:
        assert kernel.block[0] <= threads and kernel.shared_bytes <= shared_bytes


def test_a_small_product_is_spread_over_the_device():
    target = parse_target("cuda -arch=sm_90")
    best, second = tiles.candidates(Problem(1, 50, 500, 4000), target, 2)
    assert best != second and best.slices * best.splits > 4
    (large,) = tiles.candidates(Problem(1, 5000, 5000, 5000), target)
    assert large.sums >= 48 and large.splits == 1


@pytest.fixture(scope="module")
def resnet():
    return resnet18().model


@pytest.mark.parametrize(
    ("arch", "precision"),
    [("gfx90a", "float32"), *(pytest.param(arch, "float16", marks=pytest.mark.slow) for arch in ARCHITECTURES[1:])],
)
@pytest.mark.slow
def test_resnet18_compiles_for_amds_matrix_cores_without_spills(require_compiler, resnet, arch, precision):
    require_compiler("rocm")
    kernels = tw.compile(resnet, f"rocm -mcpu={arch}", precision=precision)._plan.kernels
    assert any(b"__builtin_amdgcn" in kernel.source for kernel in kernels)
    for code in {kernel.code for kernel in kernels}:
        threads = [kernel.block[0] for kernel in kernels if kernel.code == code]
        assert metadata(code, ".max_flat_workgroup_size") == threads
        for spills in (".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"):
            assert metadata(code, spills) == [0] * len(threads)


def test_a_convolution_whose_channels_only_the_weights_fix(gpu):
    net = Net(c=6)
    check(net, net.Conv(net.input(2, "c", 5), net.random(3, 6, 1), strides=[2]), target=gpu)
