"""Each of NNVM's operators against NumPy."""

import operator

import numpy as np
import pytest

import nnvm
import nnvm.symbol as sym
import tvm
from nets import assert_close
from nnvm._operators import OPERATORS
from tvm.contrib import graph_runtime
from tvm.topi import testing as reference

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


X, Y, ROW, IMAGE = normal(3, 4, 5) * 2, normal(3, 4, 5), normal(5), normal(2, 4, 6, 7)
POSITIVE, CHANNELS = np.abs(X) + 0.1, normal(4, 4)
WHOLE, SMALL = RANDOM.integers(-9, 9, (3, 5)).astype("int32"), np.int32([1, 2, 3, 4, 1])
FLAGS, MORE_FLAGS = X > 0, Y > 0
CASES = []


def case(name, expected, *inputs, **attrs):
    """`expected` is the result, a list of them, or a function of the inputs."""
    CASES.append(pytest.param(name, expected(*inputs) if callable(expected) else expected, inputs, attrs, id=name))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def windows(x, size, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * 2], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def conv(x, w, stride=1, padding=0):
    return np.einsum("nchwij,ocij->nohw", windows(x, w.shape[-1], stride, padding, 0).astype("float64"), w)


for name in ("abs", "ceil", "copy", "exp", "floor", "negative", "ones_like", "round", "tanh", "trunc", "zeros_like"):
    case(name, getattr(np, name), X)
case("log", np.log, POSITIVE)
case("sqrt", np.sqrt, POSITIVE)
case("round", np.float32([-2, 1, 3]), np.float32([-1.5, 0.5, 2.5]))
case("sigmoid", 1 / (1 + np.exp(-X)), X)
case("relu", np.maximum(X, 0), X)
case("leaky_relu", np.where(X < 0, X / 4, X), X)
case("prelu", np.where(X < 0, X * CHANNELS[0, :, None], X), X, CHANNELS[0])
case("block_grad", X, X)
case("dropout", X, X, rate=0.3)
case("clip", X.clip(-1, 0.5), X, a_min=-1, a_max=0.5)
case("cast", X.astype("int32"), X, dtype="int32")
case("logical_not", np.logical_not, FLAGS)
case("logical_and", np.logical_and, FLAGS, MORE_FLAGS)
case("logical_or", np.logical_or, FLAGS, MORE_FLAGS)
case("where", np.where(WHOLE[:, :1, None] > 0, X, Y), (WHOLE[:, 0] > 0).astype("float32"), X, Y)

ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "mod": np.fmod, "pow": np.power}
for name, function in ARITHMETIC.items():
    case(f"elemwise_{name}", function, POSITIVE, Y)
    case(f"broadcast_{name}", function, POSITIVE, ROW)
    case(f"__{name}_scalar__", function(POSITIVE, np.float32(1.5)), POSITIVE, scalar=1.5)
    case(f"__r{name}_scalar__", function(np.float32(1.5), POSITIVE), POSITIVE, scalar=1.5)
for short, name in (("lshift", "left_shift"), ("rshift", "right_shift")):
    case(f"broadcast_{name}", getattr(np, name), WHOLE, SMALL)
    case(f"__{short}_scalar__", getattr(np, name)(WHOLE, 2), WHOLE, scalar=2)
    case(f"__r{short}_scalar__", getattr(np, name)(40, SMALL), SMALL, scalar=40)
for name in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"):
    case(f"broadcast_{name}", getattr(np, name)(WHOLE % 4, SMALL).astype("int32"), WHOLE % 4, SMALL)
case("greater", (X > Y).astype("float32"), X, Y)
case("less", (X < Y).astype("float32"), X, Y)
case("broadcast_max", np.maximum, X, ROW)
case("broadcast_min", np.minimum, X, ROW)
case("elemwise_sum", X + Y + POSITIVE, X, Y, POSITIVE, num_args=3)

for name in ("sum", "prod", "mean", "max", "min"):
    case(name, getattr(np, name)(X, (0, 2)), X, axis=1, exclude=True)
case("sum", X.sum(keepdims=True), X, keepdims=True)
case("argmax", X.argmax(1).astype("int32"), X, axis=1)
case("argmin", X.argmin(-1)[..., None].astype("float32"), X, axis=(-1,), keepdims=True, dtype="float32")
case("collapse_sum", X.sum((0, 2))[:, None], X, normal(4, 1))

case("zeros", np.zeros((2, 3), "float32"), shape=(2, 3))
case("ones", np.ones(4, "int32"), shape=(4,), dtype="int32")
case("full", np.full((2, 3), 1.5, "float32"), shape=(2, 3), fill_value=1.5)
case("full_like", np.full_like(WHOLE, 7), WHOLE, fill_value=7)
case("flatten", X.reshape(3, 20), X)
case("reshape", X.reshape(3, 2, 2, 5), X, shape=(0, -4, 2, -1, -2))
case("reshape_like", X.reshape(6, 10), X, normal(6, 10))
case("expand_dims", X[:, None, None], X, axis=1, num_newaxis=2)
case("expand_like", np.broadcast_to(CHANNELS[0, :, None], X.shape), CHANNELS[0], X, axis=(1,), exclude=True)
case("expand_like", np.broadcast_to(WHOLE[:, None], X.shape), WHOLE, X, axis=(1,))
case("broadcast_to", np.broadcast_to(ROW, (2, 5)), ROW[None], shape=(2, 0))
case("squeeze", ROW, ROW[None, :, None])
case("squeeze", ROW[None], ROW[None, :, None], axis=2)
case("transpose", X.T, X)
case("transpose", X.transpose(1, 0, 2), X, axes=(1, 0, 2))
case("flip", X[:, ::-1], X, axis=1)
case("concatenate", np.concatenate([X, Y], 1), X, Y)
case("split", np.split(X, 2, 1), X, indices_or_sections=2)
case("split", np.split(X, [1, 3], 2), X, indices_or_sections=[1, 3], axis=2)
case("strided_slice", X[1:3, 3:0:-2], X, begin=(1, 3), end=(3, 0), stride=(1, -2))
case("slice_like", X[:, :2], X, normal(1, 2, 3), axis=(1,))
case("take", X.take(SMALL, 2), X, SMALL, axis=2)
case("take", X.take(SMALL), X, SMALL.astype("float32"))
case("gather_nd", X[[2, 0], [1, 3]], X, np.int32([[2, 0], [1, 3]]))
case("pad", np.pad(X, [(0, 1), (2, 0), (0, 0)], constant_values=3), X, pad_width=((0, 1), (2, 0), (0, 0)), pad_value=3)

case("dense", lambda x, w, b: x @ w.T + b, X[0], Y[0], CHANNELS[0], units=4)
case("dense", lambda x, w: x @ w.T, X, Y[0], units=4, use_bias=False)
case("matmul", lambda a, b: a.T @ b, X[0], Y[0], transpose_a=True)
case("softmax", softmax(X, 1), X, axis=1)
case("log_softmax", np.log(softmax(X, -1)), X)
gamma, beta, mean, variance = (row[:, None] for row in (*CHANNELS[:3], np.abs(CHANNELS[3])))
statistics = (row[:, 0] for row in (gamma, beta, mean, variance))
case("batch_norm", (X - mean) / np.sqrt(variance + 0.01) * gamma + beta, X, *statistics, epsilon=0.01)
case("l2_normalize", X / np.sqrt((X * X).sum(1, keepdims=True)), X, eps=1e-3, axis=(1,))
case("lrn", reference.lrn_python(IMAGE, 3, 1, 1.0, 0.5, 0.75), IMAGE, size=3, alpha=0.5, bias=1.0)

KERNEL, BIAS = normal(5, 4, 3, 3), normal(5)
WINDOW = {"kernel_size": (3, 3), "strides": (2, 2), "padding": (1, 1)}
CONVOLVED = conv(IMAGE, KERNEL, 2, 1) + BIAS[:, None, None]
case("conv2d", CONVOLVED, IMAGE, KERNEL, BIAS, channels=5, **WINDOW)
CHANNELS_LAST = IMAGE.transpose(0, 2, 3, 1), KERNEL.transpose(2, 3, 1, 0), BIAS
case(
    "conv2d", CONVOLVED.transpose(0, 2, 3, 1), *CHANNELS_LAST, channels=5, layout="NHWC", kernel_layout="HWIO", **WINDOW
)
DEPTHWISE = np.concatenate([conv(IMAGE[:, [n]], KERNEL[[n], :1], 2, 1) for n in range(4)], 1)
case("conv2d", DEPTHWISE, IMAGE, KERNEL[:4, :1], channels=4, groups=4, use_bias=False, **WINDOW)
SPREAD = reference.conv2d_transpose_nchw_python(IMAGE, KERNEL.swapaxes(0, 1), 2, 1, (1, 1)) + BIAS[:, None, None]
case("conv2d_transpose", SPREAD, IMAGE, KERNEL.swapaxes(0, 1), BIAS, channels=5, output_padding=(1, 1), **WINDOW)
SQUARE = reference.conv2d_transpose_nchw_python(IMAGE, KERNEL[:4], 2, 1)  # whose shape doesn't show the axes' order
case("conv2d_transpose", SQUARE, IMAGE, KERNEL[:4], channels=4, use_bias=False, **WINDOW)
POOL = {"pool_size": (3, 3), "strides": (2, 2), "padding": (1, 1)}
case("max_pool2d", windows(IMAGE, 3, 2, 1, -np.inf).max((4, 5)), IMAGE, **POOL)
case("avg_pool2d", np.nanmean(windows(IMAGE, 3, 2, 1, np.nan), (4, 5)), IMAGE, **POOL)
case("avg_pool2d", windows(IMAGE, 3, 2, 1, 0).mean((4, 5)), IMAGE, count_include_pad=True, **POOL)
case("global_max_pool2d", IMAGE.max((2, 3), keepdims=True), IMAGE)
case("global_avg_pool2d", IMAGE.mean((1, 2), keepdims=True), IMAGE, layout="NHWC")
case("upsampling", IMAGE.repeat(2, 2).repeat(2, 3), IMAGE, scale=2)
CORNERS = np.float32([[[[0, 2], [4, 10]]]])
case("resize", np.float32([[[[0, 1, 2], [2, 4, 6], [4, 7, 10]]]]), CORNERS, size=(3, 3), align_corners=True)
case("yolo_reorg", reference.reorg_python(IMAGE[..., :6], 2), IMAGE[..., :6], stride=2)

ANCHORS = np.float32([[[0.15, 0.3, 0.35, 0.7], [0.65, 0.3, 0.85, 0.7]]])
case("multibox_prior", ANCHORS, normal(1, 3, 1, 2), sizes=(0.4,))
SCORES, MOVES = np.float32([[[0.9, 0.1], [0.1, 0.2], [0, 0.7]]]), np.float32([[0, 0, 0, 0, 1, 0, 0, 5 * np.log(0.5)]])
FOUND = np.float32([[[1, 0.7, 0.67, 0.4, 0.87, 0.6], [-1] * 6]])
case("multibox_transform_loc", [FOUND, np.int32([1])], SCORES, MOVES, ANCHORS, threshold=0.5)
BOXES = np.float32([[[0, 0.6, 0, 0, 10, 10], [0, 0.9, 1, 1, 11, 11], [1, 0.5, 0, 0, 10, 10], [0, 1, 50, 50, 60, 60]]])
case("non_max_suppression", np.int32([[1, 2, -1, -1]]), BOXES, np.int32([3]))
KEPT = np.float32([[BOXES[0, 1], *[[-1] * 6] * 3]])
case("non_max_suppression", KEPT, BOXES, np.int32([3]), return_indices=False, force_suppress=True)


def run(symbol, inputs, target="llvm"):
    shapes, dtypes = ({name: getattr(x, field) for name, x in inputs.items()} for field in ("shape", "dtype"))
    graph, library, _ = nnvm.compiler.build(
        nnvm.graph.load_json(nnvm.graph.create(symbol).json()), target, shapes, dtypes
    )
    module = graph_runtime.create(graph, library, tvm.device(target))
    module.run(**inputs)
    return [module.get_output(n).asnumpy() for n in range(len(symbol.list_output_names()))]


def check(cases, target):
    inputs, symbols, expected = {}, [], []
    for name, results, arrays, attrs in cases:
        named = {f"x{len(inputs) + n}": array for n, array in enumerate(arrays)}
        inputs |= named
        symbols.append(getattr(sym, name)(*map(sym.Variable, named), **attrs))
        expected += results if isinstance(results, list) else [results]
    actual = run(sym.Group(symbols), inputs, target)
    assert_close(actual, expected)
    assert [y.dtype for y in actual] == [np.float32 if y.dtype.kind == "f" else y.dtype for y in expected]


@pytest.mark.parametrize(("name", "expected", "inputs", "attrs"), CASES)
def test_operator(name, expected, inputs, attrs):
    check([(name, expected, inputs, attrs)], "llvm")


def test_every_operator_has_a_case():
    assert {each.values[0] for each in CASES} == set(OPERATORS) - {"_gradient"}


def test_a_few_kinds_on_a_gpu(gpu):
    kinds = ("broadcast_pow", "argmax", "concatenate", "take")
    check({each.values[0]: each.values for each in CASES if each.values[0] in kinds}.values(), gpu)


def test_pythons_operators():
    def formulas(x, y, n):
        arithmetic = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
        return [-x, n << 1, n >> 1, n % 3, sum(f(x, y) + f(x, 2) * f(np.float32(3), y) for f in arithmetic)]

    inputs = {"x": POSITIVE, "y": ROW, "n": SMALL}
    assert_close(run(sym.Group(formulas(*map(sym.Variable, inputs))), inputs), formulas(*inputs.values()))


def test_a_transposed_convolutions_weight_has_its_inputs_first():
    y = sym.conv2d_transpose(sym.Variable("x"), channels=5, kernel_size=(3, 3))
    assert nnvm.compiler.graph_util.infer_shape(y, x=(1, 2, 4, 4))[0][1] == [2, 5, 3, 3]
