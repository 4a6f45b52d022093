"""Quantised models. Scales are powers of two, so that every way of computing them must give the same integers."""

import numpy as np
import pytest

from nets import Net, check, in_onnxruntime, run

MICROSOFT = {"domain": "com.microsoft"}
PER_CHANNEL = np.float32([1 / 8, 1 / 4, 1 / 2, 1, 1 / 16])


def unsigned(net, *shape, zero=120):
    """Bytes, their scale and their zero point."""
    return net.feed(net.rng.integers(0, 256, shape), "uint8"), 1 / 16, np.uint8(zero)


def weights(net, *shape):
    """Small, since ONNX Runtime's AVX2 kernels saturate on large ones."""
    return net.random(*shape, dtype="int8"), PER_CHANNEL, np.zeros(5, "int8")


RESULT = (2.0, np.uint8(100))
FINE = (1 / 8, np.uint8(100))
FORMS = {
    "quantise": lambda n: n.QuantizeLinear(n.feed([0.25, 0.75, -0.25, 99, -99]), 0.5, np.int8(3)),
    "quantise with no zero point": lambda n: n.QuantizeLinear(n.input(2, 5), PER_CHANNEL),
    "quantise blocks": lambda n: n.QuantizeLinear(
        n.input(2, 5), PER_CHANNEL[:4].reshape(2, 2), n.random(2, 2, dtype="int16"), block_size=3
    ),
    "dequantise": lambda n: n.DequantizeLinear(
        n.input(5, 3, dtype="int8"), PER_CHANNEL, np.int8([1, 2, 3, 4, -5]), axis=0
    ),
    "dynamic": lambda n: n.DynamicQuantizeLinear(n.feed([-55, 200, 0.5, 1.5, 7]), outputs=3),
    "dynamic zeros": lambda n: n.DynamicQuantizeLinear(n.feed([0, 0]), outputs=3),
    "matmul integer": lambda n: n.MatMulInteger(
        unsigned(n, 2, 3, 9)[0], n.input(9, 5, dtype="uint8"), n.feed(7, "uint8"), np.uint8([1, 2, 3, 4, 5])
    ),
    "conv integer": lambda n: n.ConvInteger(
        unsigned(n, 1, 4, 5, 6)[0], n.random(4, 1, 3, 3, dtype="uint8"), np.uint8(9), np.uint8(4), group=4, pads=[1] * 4
    ),
    "conv": lambda n: n.QLinearConv(
        *unsigned(n, 2, 3, 6, 7), *weights(n, 5, 3, 3, 3), *RESULT, n.random(5, dtype="int32") * 99, pads=[1, 0, 1, 2]
    ),
    "matmul": lambda n: n.QLinearMatMul(*unsigned(n, 2, 3, 9), *weights(n, 9, 5), *RESULT),
    "gemm": lambda n: n.QGemm(
        *unsigned(n, 3, 9), *weights(n, 5, 9), n.random(5, dtype="int32") * 99, *RESULT, transB=1, **MICROSOFT
    ),
    "add": lambda n: n.QLinearAdd(*unsigned(n, 3, 9), *unsigned(n, 9, zero=7), *FINE, **MICROSOFT),
    "mul": lambda n: n.QLinearMul(*unsigned(n, 3, 9), *unsigned(n, 9), *FINE, **MICROSOFT),
    "concat": lambda n: n.QLinearConcat(*FINE, *unsigned(n, 3, 9), *unsigned(n, 3, 2, zero=7), axis=1, **MICROSOFT),
    "leaky relu": lambda n: n.QLinearLeakyRelu(*unsigned(n, 19), *FINE, alpha=0.25, **MICROSOFT),
    "sigmoid": lambda n: n.QLinearSigmoid(*unsigned(n, 19), 1 / 256, np.uint8(0), **MICROSOFT),
    "softmax": lambda n: n.QLinearSoftmax(*unsigned(n, 2, 5), 1 / 256, np.uint8(0), axis=-1, opset=13, **MICROSOFT),
    "average pool": lambda n: n.QLinearAveragePool(*unsigned(n, 1, 3, 4, 5), *FINE, kernel_shape=[2, 2], **MICROSOFT),
    "global pool": lambda n: n.QLinearGlobalAveragePool(*unsigned(n, 1, 3, 4, 4), *FINE, **MICROSOFT),
}


@pytest.mark.parametrize("name", FORMS)
def test_operator(name):
    net = Net()
    results = FORMS[name](net)
    check(net, *([results] if isinstance(results, str) else results), reference=in_onnxruntime)


def test_a_network_between_conversions():
    net = Net()

    def rounded(x, scale, zero):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)

    x = rounded(net.input("n", 3, 9, 8), 1 / 32, np.uint8(128))
    x = net.Conv(x, net.DequantizeLinear(*weights(net, 5, 3, 3, 3), axis=0), pads=[1] * 4)
    x = net.MaxPool(rounded(net.Relu(x), 1 / 4, np.uint8(0)), kernel_shape=[3, 2], strides=[3, 2])
    x = rounded(net.Flatten(x), 1 / 4, np.uint8(0))
    y = rounded(net.Gemm(x, net.DequantizeLinear(*weights(net, 5, 60), axis=0), transB=1), 16.0, np.int8(-3))
    check(net, y, sizes=[{"n": 1}, {"n": 3}], reference=in_onnxruntime)


def test_quantising_by_a_constant_rounds_as_division_does():
    """Around every tie, where a product with the reciprocal would differ."""
    net, outputs, expected = Net(), [], []
    scales = np.array([0.1, 1 / 3, 0.9999999, 1.0, 0.25, 7e-13, 0.0234567, 1.9999999], "float32")
    for scale, zero in zip(scales, [*np.uint8([0, 3, 128, 255]), *np.int8([0, -128, 5, 127])], strict=True):
        ties = (np.arange(-260, 260, dtype="float32") + 0.5) * scale
        near = (ties.view("int32")[:, None] + np.arange(-3, 4, dtype="int32")).view("float32")
        x, limits = (
            np.append(near, np.float32([np.inf, -np.inf, 3e38, -3e38, -0.0, 1e-44, np.nan])),
            np.iinfo(zero.dtype),
        )
        with np.errstate(over="ignore"):
            codes = np.clip(np.nan_to_num(np.rint(x / scale), nan=-1e9) + zero, limits.min, limits.max)
        outputs.append(net.QuantizeLinear(net.feed(x), scale, zero))
        outputs.append(net.Neg(net.DequantizeLinear(net.QuantizeLinear(net.feed(x), scale, zero), scale, zero)))
        expected += [codes.astype(zero.dtype), -((codes - zero) * scale)]
    for ours, theirs in zip(run(net, *outputs), expected, strict=True):
        assert ours.tobytes() == theirs.tobytes()
