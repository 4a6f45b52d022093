"""Attention, signals, random numbers, pooling and fused operators, beyond what the standard's own tests try."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close, check, in_onnxruntime, run
from tilewright import ir, ops
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.passes import optimise
from tilewright.ir.evaluate import evaluate
from tilewright.ops.random import threefry

needs_attention = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 25, reason="this release of onnx is too old")


def decoder_layer(net):
    """Rotary positions, grouped heads, a cache and a causal window."""
    angles, positions = net.random(9, 3), net.input("b", "s", dtype="uint8")
    tables = np.cos(angles), np.sin(angles), net.Cast(positions, to=onnx.TensorProto.INT64)
    q = net.RotaryEmbedding(net.input("b", "s", 32), *tables, num_heads=4, rotary_embedding_dim=6)
    k = net.RotaryEmbedding(net.input("b", "s", 16), *tables, num_heads=2, rotary_embedding_dim=6, interleaved=1)
    past = [net.input("b", 2, "p", 8) for _ in range(2)]
    options = dict(q_num_heads=4, kv_num_heads=2, is_causal=1, left_window_size=5, outputs=3)
    return net.Attention(q, k, net.input("b", "s", 16), None, *past, **options)


@needs_attention
@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_decoder_layer(target, require_gpu):
    net = Net(25, b=2)
    outputs = decoder_layer(net)
    assert ops.attention in [node.op for node in optimise(import_onnx(net.model(*outputs))).nodes]
    sizes = [dict(s=70, p=0), dict(s=1, p=90)]
    check(net, *outputs, sizes=sizes, target=target if target == "cpu" else require_gpu(target))


@needs_attention
def test_a_query_that_sees_nothing_gives_zero_but_nan_is_not_hidden():
    net = Net(25)
    q, mask = net.feed([[[[1], [np.nan], [1]]]]), net.feed([[0, 0], [1, 1], [0, 1]], "bool")
    y = net.Attention(q, net.feed([[[[1], [2]]]]), net.feed([[[[3], [4]]]]), mask)
    assert_close(run(net, y), [[[[[0], [np.nan], [4]]]]])


@needs_attention
def test_an_update_must_fit_its_cache():
    net = Net(24)
    with pytest.raises(tw.Error, match="out of range"):
        run(net, net.TensorScatter(net.input(1, 4, 2), net.input(1, 2, 2), net.feed([3], "int64")))


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def test_fourier_transforms():
    net = Net(20, n=7)
    long, short = net.input(2, 1000, 1), net.input("n", 3, 2)
    half = net.DFT(long, 1200, onesided=1)
    outputs = half, net.DFT(half, onesided=1, inverse=1), net.DFT(short, None, 0, inverse=1), net.DFT(short, 2)
    feeds = net.feeds()
    x, z = feeds[long][..., 0].astype("float64"), feeds[short] @ [1, 1j]
    expected = np.fft.rfft(x, 1200), np.pad(x, [(0, 0), (0, 200)]), np.fft.ifft(z, axis=0), np.fft.fft(z, 2)
    expected = [pairs(y) if np.iscomplexobj(y) else y[..., None] for y in expected]
    assert_close(tw.compile(net.model(*outputs), threads=2).run(feeds), expected)


def test_mel_spectrogram_of_any_length():
    net = Net(17)
    spectrum = net.STFT(net.input(1, "n", 1), 16, net.HannWindow(40))
    mels = net.MatMul(net.ReduceSumSquare(spectrum, axes=[3], keepdims=0), net.MelWeightMatrix(6, 40, 16000, 0.0, 7e3))
    check(net, spectrum, mels, reference=in_onnxruntime, sizes=[dict(n=40), dict(n=131)])


def test_determinants():
    net = Net()
    x = net.random(3, 7, 7)
    x[1, 0, 0], x[2, :, 3] = 0, 0
    assert_close(run(net, net.Det(net.feed(x))), [np.linalg.det(x.astype("float64"))])


def test_threefry_gives_the_published_values():
    counter = ir.Var("counter")
    for word, at, words in [(0, 0, [0x6B200159, 0x99BA4EFE]), (2**32 - 1, -1, [0x1CB996FC, 0xBB002BE7])]:
        key = [ir.const(word, "uint32")] * 2
        assert [evaluate(word, {counter: at}) for word in threefry(key, counter)] == words


def test_random_numbers():
    net = Net(n=20_000)
    like, chances = net.input("n"), np.float32([0.1, 0.0, 0.6, 0.3])
    with np.errstate(divide="ignore"):
        logits = net.feed(np.log(chances)[None] + 3)
    uniform, normal, coins, classes, fixed = run(
        net,
        net.RandomUniformLike(like, seed=1.0, low=2.0, high=5.0),
        net.RandomNormalLike(like, seed=2.0, mean=1.0, scale=3.0),
        net.Bernoulli(net.feed(np.full(20_000, 0.2, "float32")), seed=3.0),
        net.Multinomial(logits, seed=4.0, sample_size=20_000),
        net.RandomUniform(shape=[100], seed=1.0, low=2.0, high=5.0),
    )
    assert 2 <= uniform.min() < 2.01 and 4.99 < uniform.max() <= 5
    assert (uniform[:100] != fixed).all()
    np.testing.assert_allclose([uniform.mean(), normal.mean(), normal.std()], [3.5, 1, 3], atol=0.06)
    np.testing.assert_allclose([(abs(normal - 1) < 3).mean(), coins.mean()], [0.683, 0.2], atol=0.01)
    np.testing.assert_allclose(np.bincount(classes[0]) / 20_000, chances, atol=0.01)


def test_random_numbers_are_the_same_on_every_device(gpu):
    net = Net(n=70)
    y = net.RandomUniformLike(net.input("n", 3), seed=5.0)
    np.testing.assert_array_equal(run(net, y, target=gpu), run(net, y))


def test_pooling_and_its_inverses():
    net = Net(19, n=2)
    x, window = net.input("n", 4, 7, 6), dict(kernel_shape=[3, 2], strides=[2, 2])
    pooled, indices = net.MaxPool(x, outputs=2, **window)
    boxes = np.float32([[0.3, 1.2, 4.5, 9.0], [2, 2, 2.2, 2.1], [-3, -1, 2, 3]])
    regions = net.feed(boxes), net.feed([1, 0, 1], "int64")
    outputs = [
        indices,
        net.MaxPool(x, outputs=2, storage_order=1, pads=[1, 0, 1, 1], dilations=[1, 2], **window)[1],
        net.MaxUnpool(pooled, indices, **window),
        net.LpPool(x, p=3, ceil_mode=1, pads=[1, 0, 0, 0], **window),
        net.Col2Im(net.input("n", 12, 12), [7, 6], [3, 2], strides=[2, 2], pads=[1, 0, 1, 0]),
        net.RoiAlign(x, *regions, output_height=2, output_width=3),
        net.RoiAlign(x, *regions, mode="max", sampling_ratio=1, output_height=2),
        net.MaxRoiPool(x, net.feed(np.float32([[1, 0, 1, 4, 5]])), pooled_shape=[2, 2]),
    ]
    check(net, *outputs, reference=in_onnxruntime)


def test_deformable_convolution():
    net = Net(19)
    operands = net.input(2, 4, 5, 4), net.random(6, 2, 3, 2), net.input(2, 24, 3, 3), net.random(6)
    check(net, net.DeformConv(*operands, net.input(2, 12, 3, 3), group=2, offset_group=2))


def in_microsofts_domain(net):
    for node in net.nodes:
        node.domain = "com.microsoft"


def test_operators_that_onnxruntime_fuses():
    net = Net(17, n=3)
    x, (scale, shift, bias) = net.input(2, "n", 8), net.random(3, 8)
    skipped = net.SkipLayerNormalization(x, net.input(2, "n", 8), scale, shift, bias, outputs=4)
    outputs = [
        *skipped[::3],
        net.SkipSimplifiedLayerNormalization(x, skipped[0], scale, bias, epsilon=0.1),
        net.FastGelu(net.BiasGelu(net.QuickGelu(net.Gelu(x), alpha=1.5), bias), shift),
        net.FusedMatMul(x, net.input("n", 5, 2), transA=1, transB=1, transBatchA=1, alpha=0.5),
        net.FusedGemm(net.input("n", 8), net.random(8, 3), activation="LeakyRelu", activation_alpha=0.2),
        net.FusedConv(net.input(1, 2, 4, 4), net.random(3, 2, 3, 3), activation="Clip", activation_params=[0.0, 1.0]),
    ]
    in_microsofts_domain(net)
    check(net, *outputs, net.SimplifiedLayerNormalization(x, scale), reference=in_onnxruntime)


def test_encoder_that_onnxruntime_optimised():
    net = Net(17)
    words, segments, mask = (net.feed(x, "int32") for x in ([[1, 4, 0]] * 2, [[0, 1, 1]] * 2, [[1, 1, 0], [1, 1, 1]]))
    x, lengths = net.EmbedLayerNormalization(words, segments, *net.random(3, 5, 8), *net.random(2, 8), mask, outputs=2)
    y = net.Attention(x, net.random(8, 20) / 4, net.random(20), lengths, num_heads=2, qkv_hidden_sizes=[8, 8, 4])
    q = net.RotaryEmbedding(x, net.feed([4], "int64"), *net.random(2, 9, 2), interleaved=1)
    z = net.MultiHeadAttention(q, x, y, net.random(20), mask, num_heads=2, unidirectional=1)
    in_microsofts_domain(net)
    check(net, y, z, reference=in_onnxruntime)


def test_grouped_attention_with_a_cache_that_grows_or_has_room():
    net = Net(17)
    steering = net.input(1, dtype="int32", name="last"), net.input(dtype="int32", name="total")
    caches, options = [net.input(1, 2, "p", 16) for _ in range(2)], dict(do_rotary=1, local_window_size=3, outputs=3)
    operands = net.input(1, "s", 128), None, None, *caches, *steering, *net.random(2, 12, 8)
    outputs = net.GroupQueryAttention(*operands, num_heads=4, kv_num_heads=2, **options)
    in_microsofts_domain(net)
    model = net.model(*outputs)
    compiled = tw.compile(model, threads=2)
    for s, p, total in [(5, 0, 5), (1, 6, 7), (2, 9, 5)]:
        feeds = net.feeds(s=s, p=p) | {"last": np.int32([total - 1]), "total": np.array(total, "int32")}
        assert_close(compiled.run(feeds), in_onnxruntime(model, feeds))


def test_log_softmax_keeps_a_tiny_result():
    net = Net()
    (y,) = run(net, net.LogSoftmax(net.feed([[30, 0], [5, 5]])))
    np.testing.assert_allclose(y, [[-np.exp(-30), -30], [-np.log(2)] * 2], rtol=1e-6)
