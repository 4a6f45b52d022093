"""Each TFLite operator against LiteRT's reference kernels. A case is one model with many outputs."""

import itertools
import struct

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.tflite import import_tflite
from tilewright.graph.constants import evaluate_graph

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
i32, f32 = np.int32, np.float32
NEARLY = ("LOGISTIC", "TANH", "SOFTMAX", "L2_NORMALIZATION", "GELU")
"""Quantised, these are within one step. All others are exact."""


def compare(outputs, expected):
    wrong = []
    for ours, (name, theirs) in zip(outputs, expected.items(), strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            wrong.append(f"{name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
            continue
        a, b = ours.astype(float), theirs.astype(float)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        allowed = 2e-6 * largest if ours.dtype.kind == "f" else int(name.rpartition("_")[0] in NEARLY)
        if not np.isclose(a, b, 0, allowed, equal_nan=True).all():
            wrong.append(f"{name} is off by {np.abs(a - b).max():.3g} in {np.mean(a != b):.1%}")
    assert not wrong, wrong


def window(padding, h, w, **more):
    return {"padding": padding, "strideH": h, "strideW": w, **more}


def layers(g):
    x = g.input(2, 9, 8, 4)
    dilated = {"dilationHFactor": 2, "dilationWFactor": 3}
    y = g.CONV_2D(x, g.weights(6, 3, 2, 4), g.weights(6), options="Conv2D", **window(SAME, 2, 3, activation=RELU6))
    g.CONV_2D(x, g.weights(6, 3, 2, 2), g.weights(6), options="Conv2D", **window(VALID, 1, 1, **dilated))
    depthwise = {"options": "DepthwiseConv2D", "activation": RELU_N1_TO_1}
    g.DEPTHWISE_CONV_2D(x, g.weights(1, 2, 3, 8), g.weights(8), **depthwise, **window(SAME, 1, 2, **dilated))
    for kind, padding in itertools.product(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), (SAME, VALID)):
        getattr(g, kind)(x, options="Pool2D", filterHeight=4, filterWidth=3, **window(padding, 2, 3))
    for padding, size in ((SAME, (18, 24)), (SAME, (17, 22)), (VALID, (19, 23)), (VALID, (20, 25))):
        filters = g.weights(3, 3, 2, 4)
        g.TRANSPOSE_CONV([2, *size, 3], filters, x, g.weights(3), options="TransposeConv", **window(padding, 2, 3))
    volume = g.input(1, 4, 5, 6, 2)
    g.CONV_3D(volume, g.weights(2, 3, 1, 2, 3), g.weights(3), options="Conv3D", strideD=2, **window(SAME, 1, 3))
    g.FULLY_CONNECTED(x, g.weights(5, 16), g.weights(5), options="FullyConnected", activation=RELU)
    g.FULLY_CONNECTED(x, g.weights(5, 4), -1, options="FullyConnected", keepNumDims=True)
    g.BATCH_MATMUL(x, g.input(1, 3, 8), options="BatchMatMul", adjX=True, adjY=True)
    # What follows a convolution is done with the channels first.
    g.PRELU(y, g.weights(1, 1, 6))
    g.SUB(g.input(5, 1, 1), y, options="Sub", activation=RELU)
    g.PAD(y, [[1, 0], [2, 0], [0, 3], [4, 1]])
    g.CONCATENATION(y, g.input(2, 5, 3, 1), options="Concatenation", axis=-1)
    g.MEAN(y, [2, 1], options="Reducer", keepDims=True)
    g.MEAN(y, [1, 2], options="Reducer")
    g.MUL(y, g.input(3, 1, 1, 1, 1), options="Mul")


def resizes(g, dtype="float32", coding=None):
    x = g.input(1, 6, 14, 2, dtype=dtype, coding=coding)
    modes = ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    for mode, size in itertools.product(modes, ([12, 28], [1, 46], [74, 5])):
        g.RESIZE_BILINEAR(x, size, to=dtype, coding=coding, options="ResizeBilinear", **mode)
        g.RESIZE_NEAREST_NEIGHBOR(x, size, to=dtype, coding=coding, options="ResizeNearestNeighbor", **mode)


def maths(g):
    x = g.feed([[-7.5, -3, -2.5, -1, -0.5, -0.0], [0.25, 0.5, 1, 1.5, 3, 6.5]])
    y, n, m = g.input(6), g.input(2, 6, dtype="int32"), g.feed([-4, -3, -1, 1, 2, 5])
    for operator in g.operators(
        "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1"
    ):
        operator(x)
    for operator in g.operators("RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE"):
        operator(x)
    for operator in g.operators("ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE"):
        operator(x, y)
        operator(n, m, to="int32")
    for operator in g.operators("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"):
        operator(n, m, to="bool")
    for operator in g.operators("SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN"):
        operator(x, [-1, 1], options="Reducer")
        operator(n, [0], to="int32", options="Reducer", keepDims=True)
    p, q = g.input(2, 6, dtype="bool"), g.input(6, dtype="bool")
    g.LOGICAL_NOT(g.LOGICAL_OR(g.LOGICAL_AND(p, q, to="bool"), g.input(2, 1, dtype="bool"), to="bool"), to="bool")
    g.REDUCE_ANY(p, [0], to="bool", options="Reducer")
    g.REDUCE_ALL(p, [0], to="bool", options="Reducer")
    g.SUM(x, np.zeros(0, i32), options="Reducer")
    g.POW(g.ABS(y), x)
    g.ATAN2(x, g.input(2, 6))
    g.ADD_N(x, x, g.input(2, 6))
    g.BITWISE_XOR(n, m, to="int32")
    g.RIGHT_SHIFT(n, g.feed([-1, 0, 1, 2, 31, 40]), to="int32")
    g.SELECT(g.feed([True, False]), x, g.input(2, 6))
    g.SELECT_V2(q, x, y)
    g.CAST(x, to="int32")
    g.CAST(x, to="bool")
    g.CAST(g.input(5, dtype="uint8", coding=(0.5, 3)))
    g.DEQUANTIZE(g.weights(7, dtype="float16"))
    g.LEAKY_RELU(x, options="LeakyRelu", alpha=1.5)
    g.SOFTMAX(x, options="Softmax", beta=0.7)
    g.GELU(x, options="Gelu")
    g.GELU(x, options="Gelu", approximate=True)
    g.L2_NORMALIZATION(g.feed([[3, 4.0], [0, 0], [1e-7, 0]]), options="L2Norm")
    g.ARG_MAX(g.feed([[1, 3, 3.0], [2, 2, 0]]), [1], to="int64", options="ArgMax", outputType=4)
    g.ARG_MIN(n, [-2], to="int32", options="ArgMin", outputType=2)
    g.CUMSUM(x, i32(-1), options="Cumsum", exclusive=True, reverse=True)
    g.TOPK_V2(n, i32(4), to=["int32", "int32"])


def shaping(g):
    x, v = g.input(2, 4, 6, 8), g.input(3, 1, 5)
    g.RESHAPE(x, [-1, 12])
    g.RESHAPE(x, options="Reshape", newShape=[8, -1])
    g.RESHAPE(g.input(1, 1), options="Reshape", newShape=[0])
    g.SQUEEZE(v, options="Squeeze")
    g.SQUEEZE(g.EXPAND_DIMS(v, i32(-1)), options="Squeeze", squeezeDims=[-3])
    g.TRANSPOSE(x, [2, 0, -1, 1])
    g.TILE(v, [2, 3, 1])
    g.BROADCAST_TO(v, g.BROADCAST_ARGS([2, 1, 4, 1], [3, 1, 5], to="int32"))
    g.FILL([2, 3], g.input())
    g.SHAPE(x, to="int64", options="Shape", outType=4)
    g.RANK(x, to="int32")
    g.REVERSE_V2(x, [1, 2])
    g.REVERSE_SEQUENCE(x, g.feed([0, 6, 3, 1]), options="ReverseSequence", seqDim=2, batchDim=1)
    g.PACK(v, g.input(3, 1, 5), options="Pack", valuesCount=2, axis=-1)
    g.UNPACK(v, to=["float32"] * 3, options="Unpack", num=3, axis=-3)
    g.SPLIT(i32(-2), x, to=["float32"] * 2, options="Split", numSplits=2)
    g.SPLIT_V(x, [1, -1, 2], i32(3), to=["float32"] * 3, options="SplitV", numSplits=3)
    g.PADV2(v, [[0, 1], [2, 0], [1, 1]], [2.5])
    for mode in (0, 1):
        g.MIRROR_PAD(v, [[2, 1], [0, 0], [0, 4]], options="MirrorPad", mode=mode)
    g.SLICE(x, [1, 0, 2, 3], [1, -1, 3, -1])
    sliced = {"options": "StridedSlice"}
    g.STRIDED_SLICE(x, [0, -1, 9, -20], [9, 0, -20, 5], [1, -2, -1, 3], **sliced)
    g.STRIDED_SLICE(x, [1, -2, 3], [0, 0, 1], [1, 1, -1], **sliced, beginMask=1, endMask=5, shrinkAxisMask=2)
    g.STRIDED_SLICE(x, [1, 0, 0, 2], [2, 0, 0, 7], [1, 1, 1, 2], **sliced, ellipsisMask=2, newAxisMask=4)
    g.STRIDED_SLICE(v, [1, 0, 2], [2, 1, 2], [1, 1, 1], **sliced, offset=True)
    g.DYNAMIC_UPDATE_SLICE(v, g.input(2, 1, 2), g.feed([5, 0, -1]))
    rows = g.feed([[3, 0, 1], [2, 2, 0]])
    g.GATHER(x, rows, options="Gather", axis=-2)
    g.GATHER(x, rows, options="Gather", axis=2, batchDims=1)
    g.GATHER_ND(x, g.feed([[1, 3], [0, 2]]))
    g.EMBEDDING_LOOKUP(g.feed([2, 0, 2]), g.weights(3, 4))
    g.SCATTER_ND(g.feed([[1], [3], [1]]), g.input(3, 2), [4, 2])
    g.ONE_HOT(g.feed([2, -1, 0, 7]), i32(3), f32(2), f32(-1), options="OneHot", axis=0)
    g.RANGE(i32(9), i32(-2), i32(-3), to="int32")
    g.RANGE(f32(0.5), f32(1.7), f32(0.3))
    g.DEPTH_TO_SPACE(x, options="DepthToSpace", blockSize=2)
    g.SPACE_TO_DEPTH(x, options="SpaceToDepth", blockSize=2)
    g.BATCH_TO_SPACE_ND(g.SPACE_TO_BATCH_ND(x, [2, 3], [[1, 1], [0, 3]]), [2, 3], [[0, 1], [2, 0]])


def quantised_layers(g, dtype="int8"):
    shift = 128 * (dtype == "uint8")
    x, out = g.input(2, 9, 8, 4, dtype=dtype, coding=(0.02, shift - 11)), {"to": dtype, "coding": (0.11, shift + 5)}

    def layer(*shape, axis=0):
        """Weights and a bias."""
        scales = f32(0.006 if shift else g.rng.uniform(0.002, 0.01, shape[axis]))
        w = g.constant(np.maximum(g.random(shape, dtype), -127 + shift), (scales, 120 * bool(shift), axis))
        return w, g.constant(g.rng.integers(-3000, 3000, shape[axis], i32), (scales * f32(0.02), 0))

    padded = g.PAD(x, [[0, 0], [1, 2], [0, 1], [0, 0]], to=dtype, coding=(0.02, shift - 11))
    for activation, image in ((0, x), (RELU, padded), (RELU6, x), (RELU_N1_TO_1, x)):
        g.CONV_2D(image, *layer(19, 3, 2, 4), **out, options="Conv2D", **window(SAME, 1, 2, activation=activation))
    for channels in (4, 8):
        g.DEPTHWISE_CONV_2D(
            x, *layer(1, 3, 3, channels, axis=3), **out, options="DepthwiseConv2D", **window(SAME, 1, 1)
        )
    w, bias = layer(5, 3, 2, 4)
    g.TRANSPOSE_CONV([2, 18, 23, 5], w, x, bias, **out, options="TransposeConv", **window(SAME, 2, 3))
    g.FULLY_CONNECTED(x, *layer(40, 8), **out, options="FullyConnected")
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        pool = {"options": "Pool2D", "filterHeight": 2, "filterWidth": 3, **window(SAME, 1, 2, activation=RELU_N1_TO_1)}
        getattr(g, kind)(x, to=dtype, coding=(0.02, shift - 11), **pool)
    for kind, scale in (("MEAN", 0.003), ("MEAN", 0.02), ("SUM", 0.11)):
        getattr(g, kind)(x, [1, 2], to=dtype, coding=(scale, shift - 11), options="Reducer", keepDims=True)
        getattr(g, kind)(x, [-1], to=dtype, coding=(scale, shift + 2), options="Reducer")
    if not shift:
        g.BATCH_MATMUL(x, g.input(1, 30, 4, dtype=dtype, coding=(0.01, 7)), **out, options="BatchMatMul", adjY=True)
        # Factors of 1/2 and more, and ones that make ties.
        small = g.feed(g.rng.integers(-4, 5, (1, 5, 5, 2), np.int8), (0.5, 1))
        scales = f32([0.25, 0.5, 1, 1.5, 2, 5, 1e-12, 0.125])
        w, bias = (
            g.constant(g.rng.integers(-4, 5, (8, 1, 1, 2), np.int8), (scales, 0)),
            g.constant([0] * 8, (scales / 2, 0)),
        )
        g.CONV_2D(small, w, bias, to=dtype, coding=(1, 0), options="Conv2D", **window(SAME, 1, 1))
        w = g.constant(g.rng.integers(-4, 5, (8, 2), np.int8), (scales, 0))
        g.FULLY_CONNECTED(small, w, bias, to=dtype, coding=(1, 0), options="FullyConnected")


def quantised_maths(g, dtype="int8"):
    shift = 128 * (dtype == "uint8")
    codes = (np.arange(-128, 128) + shift).astype(dtype)
    for scales in ((0.031, 0.017, 0.043), (0.25, 0.25, 0.5), (0.7, 0.003, 0.21)):
        first, second, third = zip(scales, (shift - 9, shift + 100, shift - 30), strict=True)
        x, y, out = g.feed(codes[:, None], first), g.feed(codes[None], second), {"to": dtype, "coding": third}
        g.ADD(x, y, **out, options="Add")
        g.SUB(x, y, **out, options="Sub", activation=RELU)
        g.MUL(x, y, **out, options="Mul")
        g.PRELU(g.feed(np.tile(codes[:, None], 256), first), y, **out)
        g.LESS(g.feed(codes, first), g.feed(codes[::-1], first), to="bool")
        g.LEAKY_RELU(x, **out, options="LeakyRelu", alpha=0.2)
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH", "QUANTIZE"):
            getattr(g, kind)(x, **out)
        g.QUANTIZE(x, to="int8" if shift else "uint8", coding=(scales[0], 119 - shift))
        g.QUANTIZE(g.feed(f32([*np.arange(-300, 300) / 2 * scales[2], 1e6, -1e6])), **out)
        g.DEQUANTIZE(x)
        g.LOGISTIC(x, to=dtype, coding=(1 / 256, shift - 128))
        g.TANH(x, to=dtype, coding=(1 / 128, shift))
        rows = g.input(20, 7, dtype=dtype, coding=first)
        g.SOFTMAX(rows, to=dtype, coding=(1 / 256, shift - 128), options="Softmax", beta=1.0)
        g.L2_NORMALIZATION(rows, to=dtype, coding=(1 / 128, shift), options="L2Norm")
        g.ARG_MAX(rows, [1], to="int32", options="ArgMax", outputType=2)
        if shift:
            g.CONCATENATION(x, g.feed(codes[:, None], third), **out, options="Concatenation", axis=1)
        else:
            g.SQUARED_DIFFERENCE(x, y, **out)
            g.ABS(x, **out)
            g.GELU(x, **out, options="Gelu")


def unsigned_layers(g):
    quantised_layers(g, "uint8")


def unsigned_maths(g):
    quantised_maths(g, "uint8")


def quantised_resizes(g):
    resizes(g, "int8", (0.1, 3))


def narrow_weights(g):
    codes = g.constant(g.rng.integers(0, 256, 18, np.uint8), ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], 0, 0))
    g[codes].type, g[codes].shape = 17, [6, 6]  # int4
    x = g.input(3, 6, dtype="int8", coding=(0.5, 2))
    g.FULLY_CONNECTED(x, codes, -1, to="int8", coding=(3, 0), options="FullyConnected")
    g.DEQUANTIZE(g.weights(2, 3, dtype="int8", coding=([0.1, 0.2, 0.3], 0, 1)))
    g.EMBEDDING_LOOKUP(g.feed([2, 0]), g.weights(3, 4, dtype="int8", coding=([0.1, 0.2, 0.3], 0)))


def wide_codes(g):
    for a, b, result in ((None, None, None), ((0.1, 3), (0.01, 2), (0.004, 0))):
        factors = g.input(2, 8, dtype="int8", coding=a), g.input(3, 8, dtype="int8", coding=b)
        g.BATCH_MATMUL(*factors, to="int32", coding=result, options="BatchMatMul", adjY=True)
    codes = np.arange(-9000, 9000, 25)
    for given, result, scale in (("int32", "int8", 0.05), ("int32", "int16", 0.002), ("int16", "int32", 0.0003)):
        g.QUANTIZE(g.feed(codes.astype(given), (0.001, 0)), to=result, coding=(scale, 0))
    g.QUANTIZE(g.feed(codes.astype("int16"), (0.001, 0)), to="int8", coding=(0.05, -7))
    g.QUANTIZE(g.input(200, dtype="int8", coding=(0.05, -7)), to="int16", coding=(0.00017, 0))


CASES = [layers, resizes, maths, shaping, narrow_weights, wide_codes]
CASES += [quantised_layers, quantised_maths, quantised_resizes, unsigned_layers, unsigned_maths]


@pytest.mark.parametrize("case", CASES)
def test_the_meaning_of_operators(case, lite):
    case(g := lite.Graph())
    graph = import_tflite(g.content())
    with np.errstate(all="ignore"):
        compare(evaluate_graph(graph, list(g.feeds.values())), *lite.litert(g.content(), g.feeds))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_compiled_operators(case, lite):
    case(g := lite.Graph())
    compare(tw.compile(g.content()).run(g.feeds), *lite.litert(g.content(), g.feeds))


def test_what_the_reference_kernels_lack_or_get_wrong(lite):
    """Their local response norm leaves out a neighbour, unlike LiteRT's usual kernel and TensorFlow."""
    g = lite.Graph()
    g.Convolution2DTransposeBias(
        g.input(1, 5, 4, 3), g.weights(2, 2, 2, 3), g.weights(2), custom=struct.pack("3i", 1, 2, 2)
    )
    g[g.graph.outputs[0]].shape = [1, 10, 8, 2]
    response = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.7}
    g.LOCAL_RESPONSE_NORMALIZATION(g.input(1, 2, 2, 7), options="LocalResponseNormalization", **response)
    outputs = evaluate_graph(import_tflite(g.content()), list(g.feeds.values()))
    compare(outputs, *lite.litert(g.content(), g.feeds, kernels="AUTO"))


@pytest.mark.slow
@pytest.mark.parametrize("by_class", [False, True])
def test_the_last_step_of_a_detector(by_class, lite):
    from flatbuffers import flexbuffers

    g = lite.Graph()
    options = {"max_detections": 12, "max_classes_per_detection": 1, "detections_per_class": 5, "num_classes": 3}
    options |= {"use_regular_nms": by_class, "nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = g.constant(g.rng.uniform([0, 0, 0.2, 0.2], [1, 1, 0.5, 0.5], (60, 4)).astype(f32))
    scores = g.input(1, 60, 4, dtype="uint8", coding=(1 / 256, 0))
    encodings = g.input(1, 60, 4, dtype="uint8", coding=(0.02, 130))
    anchors = g.QUANTIZE(anchors, to="uint8", coding=(1 / 256, 0))
    g.graph.outputs = []
    g.TFLite_Detection_PostProcess(encodings, scores, anchors, to=["float32"] * 4, custom=flexbuffers.Dumps(options))
    model, name = tw.compile(g.content()), g[scores].name
    for feeds in (g.feeds, g.feeds | {name: np.where(g.feeds[name] > 250, 128, 127).astype("uint8")}):
        (expected,), outputs = lite.litert(g.content(), feeds), model.run(feeds)
        count = int(outputs[3][0])
        assert count > 0 and not any(y[:, count:].any() for y in outputs[:3])
        for y in list(expected.values())[:3]:
            y[:, count:] = 0  # LiteRT may leave them as they were
        compare(outputs, expected)


def test_sizes_that_are_open_or_come_from_data(lite):
    g = lite.Graph()
    x = g.input(1, 4, 4, 3, dtype="int8", coding=(0.1, 3), signature=[-1, -1, -1, 3])
    g.MEAN(x, [1, 2], to="int8", coding=(0.03, -2), options="Reducer")
    shape = g.SHAPE(x, to="int32", options="Shape", outType=2)
    batch = g.STRIDED_SLICE(shape, [0], [1], [1], to="int32", options="StridedSlice", shrinkAxisMask=1)
    rows = g.RESHAPE(x, g.PACK(batch, i32(-1), to="int32", options="Pack", valuesCount=2), to="int8", coding=(0.1, 3))
    g.WHERE(g.GREATER(g.DEQUANTIZE(rows), f32(-9), to="bool"), to="int64")
    g.SLICE(g.input(7), g.feed([2]), g.feed([-1]))
    model = tw.compile(g.content())
    for size in ((1, 1, 1, 3), (3, 7, 5, 3)):
        feeds = g.feeds | {g[x].name: g.random(size, "int8")}
        compare(model.run(feeds), *lite.litert(g.content(), feeds))


@pytest.mark.slow
def test_branches_and_loops(lite):
    g = lite.Graph()
    condition, body, then, otherwise = (lite.Graph(g) for _ in range(4))
    for part in (condition, body):
        count, x, w = part.feed(i32(0)), part.input(2, 3), part.input(3, 3)
    condition.graph.outputs = [condition.GREATER(count, i32(0), to="bool")]
    following = body.TANH(body.FULLY_CONNECTED(x, w, -1, options="FullyConnected"))
    body.graph.outputs = [body.SUB(count, i32(1), to="int32", options="Sub"), following, w]
    then.graph.outputs, otherwise.graph.outputs = [then.EXP(then.input(2, 3))], [otherwise.NEG(otherwise.input(2, 3))]
    count, flag, types = g.feed(i32(0)), g.feed([True]), ["int32", "float32", "float32"]
    called = {"options": "While", "condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    _, y, _ = g.WHILE(count, g.input(2, 3), g.weights(3, 3), to=types, **called)
    g.IF(flag, y, options="If", thenSubgraphIndex=3, elseSubgraphIndex=4)
    model = tw.compile(g.content())
    for iterations, taken in ((0, True), (3, False)):
        feeds = g.feeds | {g[count].name: np.array(iterations, i32), g[flag].name: np.array([taken])}
        compare(model.run(feeds), *lite.litert(g.content(), feeds))


@pytest.mark.slow
def test_variables_are_a_sessions_state(lite):
    g = lite.Graph()
    start, handle = lite.Graph(g), {"to": "resource", "options": "VarHandle", "sharedName": "total"}
    start.ASSIGN_VARIABLE(start.VAR_HANDLE(**handle), start.weights(2, 20, 3), to=[])
    g.CALL_ONCE(to=[], options="CallOnce", initSubgraphIndex=1)
    x, total = g.input(2, 20, 3), g.VAR_HANDLE(**handle)
    g.ASSIGN_VARIABLE(total, g.ADD(x, g.READ_VARIABLE(total), options="Add"), to=[])
    g[g.graph.outputs[0]].shape = [2, 20, 3]
    hidden, memory = g.tensor("float32", (2, 4)), g.tensor("float32", (2, 4))
    g[hidden].isVariable = g[memory].isVariable = True
    w, r, biases = ([g.weights(*shape) for _ in range(4)] for shape in ((4, 3), (4, 4), (4,)))
    options = {"options": "UnidirectionalSequenceLSTM", "activation": 4, "cellClip": 0.8}
    g.UNIDIRECTIONAL_SEQUENCE_LSTM(x, *w, *r, -1, -1, -1, *biases, -1, -1, hidden, memory, **options)
    session = tw.compile(g.content()).session()
    for expected in lite.litert(g.content(), g.feeds, g.feeds):
        compare(session.run(g.feeds), expected)
