"""Small models at awkward sizes for each kernel family. Every back end can be checked on them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from nets import Net, in_float64, in_onnxruntime


@dataclass
class Case:
    """`sizes` are the values of the symbolic sizes at which one compilation is tried."""

    build: Callable
    dtype: str = "float32"
    sizes: list = field(default_factory=lambda: [{}])
    reference: Callable = in_float64

    def make(self):
        """The net, and the name of its output."""
        net = Net(dtype=self.dtype)
        return net, self.build(net)


def matmul(left, right, constant=True, transposed="", then=None):
    def build(net):
        a, b = net.input(*left), net.random(*right) if constant else net.input(*right)
        a, b = (
            net.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2]) if side in transposed else x
            for x, rank, side in ((a, len(left), "a"), (b, len(right), "b"))
        )
        return then(net, net.MatMul(a, b)) if then else net.MatMul(a, b)

    return build


def widened_matmul(left, right, stored):
    return lambda net: net.MatMul(net.input(*left), net.Cast(net.random(*right, dtype=stored), to=1))


def conv(image, weights, constant=True, channels_last=False, op="Conv", **attributes):
    """With `channels_last`, the input lies in memory as it does after another convolution."""

    def build(net):
        x = net.input(image[0], *image[2:], image[1]) if channels_last else net.input(*image)
        x = net.Transpose(x, perm=[0, len(image) - 1, *range(1, len(image) - 1)]) if channels_last else x
        bias = net.random(weights[0] if op == "Conv" else weights[1] * attributes.get("group", 1))
        return getattr(net, op)(x, net.random(*weights) if constant else net.input(*weights), bias, **attributes)

    return build


def attention(batch, queries, keys, depth, width, mask=None):
    def build(net):
        k = net.Transpose(net.input(*batch, keys, depth), perm=[*range(len(batch)), len(batch) + 1, len(batch)])
        scores = net.Div(net.MatMul(net.input(*batch, queries, depth), k), 4.0)
        scores = net.Add(scores, mask(net)) if mask else scores
        return net.MatMul(net.Softmax(scores), net.input(*batch, keys, width))

    return build


def causal(net):
    return np.triu(np.full((19, 19), -np.inf, "float32"), 1)


def one(op, shape, *operands, **attributes):
    return lambda net: getattr(net, op)(net.input(*shape), *operands, **attributes)


def layer_norm(shape):
    return lambda net: net.LayerNormalization(net.input(*shape), *net.random(2, shape[-1]))


def residual_gelu(net, y):
    return net.Add(net.Gelu(net.Add(y, net.random(30))), net.input(13, 30))


def at(names, *values):
    return [dict(zip(names, each, strict=True)) for each in values]


def without_images(model, feeds):
    """onnx.reference can't slide a window over an empty batch."""
    if all(map(len, feeds.values())):
        return in_float64(model, feeds)
    return [y[:0] for y in in_float64(model, {name: np.ones((1, *x.shape[1:])) for name, x in feeds.items()})]


IMAGES = at("nhw", (1, 3, 3), (2, 6, 11), (0, 5, 5))
SAME = [1, 1, 1, 1]

CASES = {
    "matmul of one element": Case(matmul((1, 1), (1, 1))),
    "matmul of one row": Case(matmul((1, 70), (70, 101))),
    "matmul of one column": Case(matmul((31, 12), (12, 1))),
    "matmul with an epilogue": Case(matmul((13, 17), (17, 30), then=residual_gelu)),
    "matmul of two inputs": Case(matmul((29, 30), (30, 35), constant=False)),
    "matmul transposed": Case(matmul((12, 7), (19, 12), constant=False, transposed="ab")),
    "matmul with batched weights": Case(matmul((2, 1, 5, 9), (3, 9, 12))),
    "matmul with a broadcast left": Case(matmul((5, 9), (2, 3, 9, 3), constant=False)),
    "matmul float16": Case(matmul((7, 33), (33, 12)), "float16"),
    "matmul bfloat16": Case(matmul((7, 33), (33, 12), constant=False), "bfloat16"),
    "matmul with 16-bit weights": Case(
        widened_matmul(("n", 33), (33, 70), "bfloat16"), sizes=at("n", (1,), (3,), (0,), (37,))
    ),
    "matmul float64": Case(matmul((7, 9), (9, 13)), "float64"),
    "matmul int32": Case(matmul((7, 9), (9, 13)), "int32"),
    "matmul int64": Case(matmul((3, 9), (9, 5), constant=False), "int64"),
    "matmul symbolic rows": Case(matmul(("n", "s", 12), (12, 30)), sizes=at("ns", (1, 1), (3, 7), (0, 4), (2, 0))),
    "matmul all symbolic": Case(
        matmul(("m", "k"), ("k", "n"), constant=False), sizes=at("mkn", (1, 1, 1), (9, 5, 27), (3, 0, 2), (3, 2, 0))
    ),
    "conv of one channel": Case(conv((1, 1, 7, 9), (1, 1, 3, 3), pads=SAME)),
    "conv of a picture": Case(conv((2, 3, 13, 19), (12, 3, 5, 5), strides=[2, 2], pads=[2, 2, 2, 2])),
    "conv 3x3": Case(conv((1, 12, 9, 10), (30, 12, 3, 3), channels_last=True, pads=SAME)),
    "conv 3x3 of many channels": Case(conv((1, 32, 13, 14), (35, 32, 3, 3), channels_last=True, pads=SAME)),
    "conv unpadded": Case(conv((2, 12, 6, 7), (3, 12, 2, 3), channels_last=True)),
    "conv pointwise": Case(conv((2, 30, 3, 5), (12, 30, 1, 1))),
    "conv pointwise strided": Case(conv((2, 12, 5, 7), (30, 12, 1, 1), channels_last=True, strides=[2, 3])),
    "conv padded beyond its window": Case(conv((1, 3, 3, 4), (3, 3, 1, 1), pads=[2, 0, 1, 3])),
    "conv dilated asymmetric": Case(conv((1, 12, 9, 8), (3, 12, 3, 2), dilations=[2, 3], pads=[0, 2, 1, 0])),
    "conv grouped": Case(conv((2, 12, 6, 5), (30, 4, 3, 3), channels_last=True, group=3, pads=[1, 0, 0, 1])),
    "conv with a channel multiplier": Case(conv((1, 3, 6, 7), (12, 1, 3, 3), group=3, pads=SAME)),
    "conv 1-D": Case(conv((2, 12, 31), (3, 12, 4), strides=[3], pads=[3, 1])),
    "conv 3-D": Case(conv((1, 3, 4, 5, 6), (12, 3, 2, 3, 3), strides=[1, 2, 1], pads=[1, 0, 1, 0, 1, 1])),
    "conv with weights as an input": Case(conv((1, 3, 6, 7), (12, 3, 3, 3), constant=False, pads=SAME)),
    "conv float16": Case(conv((1, 12, 5, 6), (12, 12, 3, 3), pads=SAME), "float16"),
    "conv float64": Case(conv((1, 3, 5, 6), (5, 3, 3, 3), pads=SAME), "float64"),
    "conv symbolic": Case(
        conv(("n", 3, "h", "w"), (12, 3, 3, 3), strides=[2, 2], pads=SAME), sizes=IMAGES, reference=without_images
    ),
    "conv transposed": Case(
        conv((1, 6, 4, 5), (6, 2, 3, 3), op="ConvTranspose", group=3, strides=[2, 2], pads=[1, 0, 0, 1]),
        reference=in_onnxruntime,
    ),
    "depthwise 3x3": Case(conv((2, 30, 5, 19), (30, 1, 3, 3), channels_last=True, group=30, pads=SAME)),
    "depthwise strided": Case(conv((1, 3, 9, 21), (3, 1, 5, 5), group=3, strides=[2, 2], pads=[2, 1, 2, 2])),
    "depthwise dilated": Case(conv((1, 12, 4, 26), (12, 1, 3, 3), group=12, dilations=[5, 9], pads=[5, 9, 5, 9])),
    "depthwise 1-D": Case(conv((2, 12, 17), (12, 1, 4), group=12, pads=[3, 0])),
    "depthwise 3-D float16": Case(conv((1, 12, 3, 4, 5), (12, 1, 2, 2, 2), group=12), "float16"),
    "depthwise symbolic": Case(
        conv(("n", 12, "h", "w"), (12, 1, 3, 3), group=12, pads=SAME), sizes=IMAGES, reference=without_images
    ),
    "max pool": Case(
        one("MaxPool", (2, 30, 8, 7), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1),
        reference=in_onnxruntime,
    ),
    "max pool dilated int8": Case(
        one("MaxPool", (1, 12, 15), kernel_shape=[3], dilations=[2], pads=[1, 2]), "int8", reference=in_onnxruntime
    ),
    "average pool 3-D": Case(
        one("AveragePool", (1, 3, 4, 5, 6), kernel_shape=[2, 3, 4], pads=[1, 1, 0, 0, 1, 2]), reference=in_onnxruntime
    ),
    "average pool symbolic": Case(
        one("AveragePool", ("n", 12, "h", "w"), kernel_shape=[3, 3], strides=[2, 2], pads=SAME),
        sizes=IMAGES,
        reference=in_onnxruntime,
    ),
    "attention": Case(attention((2, 3), 5, 7, 12, 30)),
    "attention of one query": Case(attention((), 1, 33, 3, 1)),
    "attention causal": Case(attention((2,), 19, 19, 8, 8, causal)),
    "attention float16": Case(attention((2,), 9, 9, 12, 12, lambda net: net.input(2, 1, 9)), "float16"),
    "attention float64": Case(attention((2,), 3, 5, 4, 3), "float64"),
    "attention symbolic": Case(
        attention(("n", 2), "s", "t", 8, 12, lambda net: net.input("n", 1, 1, "t")),
        sizes=at("nst", (1, 1, 1), (2, 18, 7), (0, 3, 3), (1, 0, 3)),
    ),
    "softmax of rows": Case(one("Softmax", (5, 77))),
    "softmax of columns float16": Case(one("Softmax", (2, 7, 30), axis=1), "float16"),
    "softmax symbolic": Case(one("Softmax", ("n", "s")), sizes=at("ns", (1, 1), (3, 75), (0, 3))),
    "layer norm": Case(layer_norm((3, 5, 30))),
    "log softmax float64": Case(one("LogSoftmax", (7, 3)), "float64"),
    "sum of everything": Case(one("ReduceSum", (3, 5, 71), keepdims=0)),
    "sum of outer axes int64": Case(one("ReduceSum", (5, 12, 3), [0, 2]), "int64"),
    "sum symbolic": Case(one("ReduceSum", ("n", "s"), [0]), sizes=at("ns", (1, 1), (3, 21), (0, 3), (3, 0))),
    "norm symbolic": Case(one("ReduceL2", ("n", "s"), [0]), sizes=at("ns", (3, 21))),
    "max of rows uint8": Case(one("ReduceMax", (30, 11), [1]), "uint8"),
    "argmax": Case(one("ArgMax", (12, 30), axis=1), "int32"),
    "cumsum": Case(one("CumSum", (3, 12, 9), 1, reverse=1)),
    "map broadcast": Case(lambda net: net.Tanh(net.Sub(net.input(3, 1, 30), net.input(12, 1)))),
    "map transposed int8": Case(lambda net: net.Abs(net.Transpose(net.input(3, 12, 30), perm=[2, 0, 1])), "int8"),
    "map float16": Case(lambda net: net.Sigmoid(net.Mul(net.input(7, 3), net.random(3))), "float16"),
    "map gather": Case(lambda net: net.Gather(net.random(9, 30), net.input(2, 5, dtype="int64"))),
    "map symbolic": Case(
        lambda net: net.Exp(net.Concat(net.input("n", "s"), net.input("n", 3), axis=1)),
        sizes=at("ns", (1, 1), (3, 21), (0, 3), (3, 0)),
    ),
}


def layer(net, x, channels_in, channels_out, size, stride=1, group=1):
    weights = net.random(channels_out, channels_in // group, size, size) / (size * (channels_in // group) ** 0.5)
    attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
    return net.Conv(x, weights, net.random(channels_out), **attributes)


def residual_network(net):
    x = net.Relu(layer(net, net.input(1, 3, 61, 54), 3, 36, 7, stride=2))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=SAME)
    x = net.Relu(net.Add(layer(net, net.Relu(layer(net, x, 36, 36, 3)), 36, 36, 3), x))
    return net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(10, 36), net.random(10), transB=1)


def inverted_bottleneck(net):
    x = net.Clip(layer(net, net.input(2, 5, 83, 45), 5, 60, 1), 0.0, 6.0)
    x = net.HardSwish(layer(net, x, 60, 60, 3, stride=2, group=60))
    return layer(net, net.Mul(x, net.Sigmoid(layer(net, net.GlobalAveragePool(x), 60, 60, 1))), 60, 12, 1)


def encoder(net):
    """A transformer layer as exporters write it, with its shapes computed by nodes."""
    tokens = net.input("batch", "length", dtype="int64")
    length = net.Gather(net.Shape(tokens), 1)
    x = net.Add(net.Gather(net.random(9, 12), tokens), net.Gather(net.random(40, 12), net.Range(0, length, 1)))
    in_heads = net.Concat(net.Shape(x, end=2), [2, 6], axis=0)
    q, k, v = (
        net.Transpose(net.Reshape(net.MatMul(x, net.random(12, 12) / 4), in_heads, allowzero=1), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mixed = net.MatMul(net.Softmax(net.Add(net.MatMul(q, k), net.Unsqueeze(net.input("batch", "length"), [1, 2]))), v)
    joined = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), net.Shape(x), allowzero=1)
    return net.LayerNormalization(net.Add(x, joined), *net.random(2, 12))


def extremes(net, dtype, *shape):
    """Bytes whose products overflow 16 bits when two are added."""
    limits = np.iinfo(dtype)
    return net.rng.choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)


def integer_matmul(net):
    a, b = net.feed(extremes(net, "uint8", 7, 70)), extremes(net, "int8", 70, 30)
    return net.MatMulInteger(a, b, np.uint8(3), np.int8(-2))


def integer_conv(net):
    x, w = net.feed(extremes(net, "uint8", 1, 12, 6, 7)), extremes(net, "int8", 30, 12, 3, 3)
    return net.ConvInteger(x, w, np.uint8(100), pads=SAME)


# Large enough for the algorithms that the cost model keeps for real layers.
MODELS = {
    "residual network": Case(residual_network, reference=in_onnxruntime),
    "inverted bottleneck": Case(inverted_bottleneck, reference=in_onnxruntime),
    "encoder": Case(encoder, sizes=at(("batch", "length"), (1, 1), (3, 37), (2, 8))),
    "integer matmul": Case(integer_matmul),
    "integer conv": Case(integer_conv),
}
