"""Each converter, in the forms that it has had from opset 7 on."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from nets import Net, assert_close, check, in_float64, in_onnxruntime, run
from tilewright.frontends.onnx.functions import Functions
from tilewright.frontends.onnx.node import CONVERTERS

NEWEST = onnx.defs.onnx_opset_version()
ANY = "Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Round"
ANY += " Selu Sigmoid Sign Sin Sinh Softplus Softsign Swish Tan Tanh ThresholdedRelu"
DOMAINS = {
    **dict.fromkeys(ANY.split(), (-4, 4)),
    **dict.fromkeys(("Acos", "Asin", "Atanh"), (-0.9, 0.9)),
    **dict.fromkeys(("Acosh", "Log", "Reciprocal", "Sqrt"), (1, 9)),
}
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def net_for(op_type, opset=NEWEST, **options):
    if not onnx.defs.has(op_type) or opset > NEWEST:
        pytest.skip(f"this release of onnx has no {op_type} of opset {opset}")
    return Net(opset, **options)


@pytest.mark.parametrize("op_type", DOMAINS)
def test_unary(op_type):
    net = net_for(op_type)
    check(net, getattr(net, op_type)(net.feed(np.linspace(*DOMAINS[op_type], 19), "float32")))


@pytest.mark.parametrize(
    ("dtype", "op_types"),
    [
        ("float32", "Add Sub Mul Div Max Min Mean Sum PRelu"),
        ("int32", "Equal Greater GreaterOrEqual Less LessOrEqual BitwiseAnd BitwiseOr BitwiseXor Div Mod"),
        ("bool", "And Or Xor"),
    ],
)
def test_binary(dtype, op_types):
    net = Net(dtype=dtype)
    a, b = net.input(5, 4), net.feed([3, 0, 1, 0] if dtype == "bool" else [3, -2, 1, -7])
    check(net, *(getattr(net, op_type)(a, b) for op_type in op_types.split()))


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_reduction(name):
    net = Net(18)
    check(net, getattr(net, f"Reduce{name}")(net.feed(abs(net.random(3, 4, 5))), [0, -1], keepdims=0))


def ints(net, values):
    return net.feed(values, "int64")


def statistics(net, channels):
    return *net.random(3, channels), 0.5 + abs(net.random(channels))


# The operator, the opset, a function that gives its operands, and its attributes.
FORMS = [
    ("ArgMax", 7, lambda n: [n.input(3, 4)], {}),
    ("ArgMin", 13, lambda n: [n.feed([[1, 0, 0], [2, 2, 5]])], dict(axis=-1, keepdims=0, select_last_index=1)),
    ("BatchNormalization", 15, lambda n: [n.input(2, 3), *statistics(n, 3)], dict(epsilon=0.1)),
    ("BitShift", 11, lambda n: [n.input(5, dtype="uint8"), np.uint8([2])], dict(direction="LEFT")),
    ("BitShift", 11, lambda n: [n.feed([200, 7], "uint8"), np.uint8([2])], dict(direction="RIGHT")),
    ("BitwiseNot", 18, lambda n: [n.input(5, dtype="int16")], {}),
    ("Cast", 9, lambda n: [n.feed([-2.7, 0.5, 3.9])], dict(to=TensorProto.INT32)),
    ("CastLike", 19, lambda n: [n.feed([-2, 0, 0.5]), np.array(True)], {}),
    ("Clip", 7, lambda n: [n.input(9)], dict(min=-0.5, max=0.25)),
    ("Clip", 11, lambda n: [n.input(9), None, n.feed(0.25)], {}),
    ("Clip", 13, lambda n: [n.input(9), 1.0, -1.0], {}),
    ("Concat", 11, lambda n: [n.input(2, 3), n.random(2, 1), n.input(2, 0), "x0"], dict(axis=-1)),
    ("Constant", 9, lambda n: [], dict(value=np.float32([[1, 2]]))),
    ("Constant", 13, lambda n: [], dict(value_ints=[1, 2])),
    ("Constant", 13, lambda n: [], dict(value_float=1.5)),
    ("ConstantOfShape", 9, lambda n: [n.Shape(n.input("n", 2))], dict(value=np.int32([7]))),
    ("Conv", 11, lambda n: [n.input(1, 2, 6), n.random(3, 2, 4)], dict(auto_pad="SAME_LOWER")),
    ("Conv", 22, lambda n: [n.input(1, 2, 7), n.random(3, 2, 4)], dict(auto_pad="SAME_UPPER", strides=[2])),
    ("CumSum", 14, lambda n: [n.input(3, 4), -1], dict(exclusive=1, reverse=1)),
    ("Dropout", 7, lambda n: [n.input(5)], dict(ratio=0.5)),
    ("Dropout", 13, lambda n: [n.input(5), 0.5, False], dict(outputs=2)),
    ("Elu", 7, lambda n: [n.input(9)], dict(alpha=2.0)),
    ("Expand", 8, lambda n: [n.input(3, 1), [2, 1, 4]], {}),
    ("Flatten", 9, lambda n: [n.input(2, 3, 4)], dict(axis=0)),
    ("Flatten", 13, lambda n: [n.input("n", 3, 4)], dict(axis=-1)),
    ("Gather", 11, lambda n: [n.input(2, 5, 3), n.feed([[-1, 2], [0, -5]], "int32")], dict(axis=1)),
    ("GatherElements", 13, lambda n: [n.input(2, 3), ints(n, [[-1, 0], [1, -3]])], dict(axis=1)),
    ("GatherND", 13, lambda n: [n.input(2, 3, 4), ints(n, [[[-1]], [[1]]])], dict(batch_dims=1)),
    ("Gelu", 20, lambda n: [n.input(9)], dict(approximate="tanh")),
    ("Gemm", 7, lambda n: [n.input(4, 3), n.random(5, 4), n.random(3, 1)], dict(transA=1, transB=1, beta=0.5)),
    ("Gemm", 13, lambda n: [n.input(3, 4), n.input(4, 5)], dict(alpha=0.25)),
    ("Gemm", 13, lambda n: [n.input(*s, dtype="int32") for s in ((3, 4), (4, 5), (5,))], dict(alpha=0.5, beta=1.5)),
    ("Gemm", 29, lambda n: [n.input(4), n.random(5, 4), n.random(5)], dict(transA=1, transB=1)),
    ("GlobalAveragePool", 7, lambda n: [n.input(2, 3, 4, 5)], {}),
    ("GlobalMaxPool", 7, lambda n: [n.input(2, 3, 4, 5)], {}),
    ("GroupNormalization", 21, lambda n: [n.input(2, 6, 5), *n.random(2, 6)], dict(num_groups=2)),
    ("InstanceNormalization", 7, lambda n: [n.input(2, 3, 4, 5), *n.random(2, 3)], dict(epsilon=0.1)),
    ("IsInf", 10, lambda n: [n.feed([np.inf, -np.inf, np.nan, 1])], dict(detect_negative=0)),
    ("IsNaN", 9, lambda n: [n.feed([np.inf, np.nan, 1])], {}),
    ("LayerNormalization", 17, lambda n: [n.input(2, 3, 4), n.random(3, 4)], dict(axis=1, outputs=3)),
    ("MatMul", 9, lambda n: [n.input(4), n.input(2, 4, 3)], {}),
    ("MatMul", 9, lambda n: [n.input(4), n.random(4)], {}),
    ("Mod", 10, lambda n: [n.input(9), [-0.3]], dict(fmod=1)),
    ("Not", 7, lambda n: [n.input(9, dtype="bool")], {}),
    ("Pad", 7, lambda n: [n.input(2, 3)], dict(pads=[1, 0, 0, 2], value=1.5)),
    ("Pad", 11, lambda n: [n.input(2, 3), [0, 2, 1, 1]], dict(mode="reflect")),
    ("Pad", 18, lambda n: [n.input(2, 3), [2, 1], None, [-1]], dict(mode="edge")),
    ("Pad", 19, lambda n: [n.input(2, 3), [0, 2, 1, 1]], dict(mode="wrap")),
    ("Pow", 7, lambda n: [n.feed([0.5, 2, 3]), n.input(2, 3)], {}),
    ("Pow", 15, lambda n: [n.input(9), 3], {}),
    ("Pow", 15, lambda n: [ints(n, [3, -7, 0, -1]), ints(n, [39, 21, 0, 2**40 + 1])], {}),
    ("Range", 11, lambda n: [n.Squeeze(n.Shape(n.input("n")), axes=[0]), -4, -2], {}),
    ("Range", 11, lambda n: [0.5, 2.0, 0.4], {}),
    ("ReduceMax", 7, lambda n: [n.input(3, 4)], dict(axes=[1], keepdims=0)),
    ("ReduceMean", 13, lambda n: [n.input(3, 4)], {}),
    ("ReduceSum", 13, lambda n: [n.input(3, 4), []], dict(noop_with_empty_axes=1)),
    ("ReduceSum", 13, lambda n: [n.input()], {}),
    ("Reshape", 7, lambda n: [n.input(2, 3, 4), [0, -1, 2]], {}),
    ("Reshape", 14, lambda n: [n.input(3, 0), [0, 5]], dict(allowzero=1)),
    ("RMSNormalization", 23, lambda n: [n.input(3, 9), n.random(9)], {}),
    ("Shape", 15, lambda n: [n.input(2, "n", 4)], dict(start=-2, end=9)),
    ("Size", 7, lambda n: [n.input(2, "n", 4)], {}),
    ("Slice", 7, lambda n: [n.input(4, 5)], dict(starts=[1, -3], ends=[99, -1])),
    ("Slice", 13, lambda n: [n.input(4, 5), [9, 3], [-9, 1], [1, 0], [-2, 1]], {}),
    ("Split", 7, lambda n: [n.input(2, 5)], dict(axis=1, split=[2, 3], outputs=2)),
    ("Split", 13, lambda n: [n.input(5, 2), [1, 0, 4]], dict(outputs=3)),
    ("Split", 18, lambda n: [n.input(7)], dict(num_outputs=3, outputs=3)),
    ("Squeeze", 7, lambda n: [n.input(1, 3, 1)], {}),
    ("Squeeze", 13, lambda n: [n.input(1, 3, 1), [-1]], {}),
    ("Tile", 7, lambda n: [n.input(2, 3), [2, 3]], {}),
    ("Transpose", 7, lambda n: [n.input(2, 3, 4)], {}),
    ("Trilu", 14, lambda n: [n.input(2, 3, 4), ints(n, -1)], dict(upper=0)),
    ("Unsqueeze", 7, lambda n: [n.input(3)], dict(axes=[0, 2])),
    ("Unsqueeze", 13, lambda n: [n.input(3), [-1, 0]], {}),
    ("Where", 9, lambda n: [n.feed([[1], [0], [1]], "bool"), n.input(2), 0.5], {}),
]
POOL = dict(kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1)
# onnx.reference lacks these, or departs from the specification.
FORMS_FOR_ONNXRUNTIME = [
    ("AveragePool", 7, lambda n: [n.input(1, 2, 5)], dict(kernel_shape=[2], auto_pad="SAME_LOWER")),
    ("AveragePool", 19, lambda n: [n.input(1, 2, 6, 4)], dict(POOL, pads=[1, 1, 1, 1], count_include_pad=1)),
    ("AveragePool", 19, lambda n: [n.input(1, 2, 8, 7)], dict(POOL, dilations=[2, 1], count_include_pad=1)),
    ("AveragePool", 19, lambda n: [n.input(1, 2, 6, 4)], dict(POOL, pads=[1, 0, 0, 1])),
    ("BatchNormalization", 7, lambda n: [n.input(2, 3, 4), *statistics(n, 3)], dict(spatial=1, momentum=0.5)),
    ("ConvTranspose", 11, lambda n: [n.input(1, 2, 4), n.random(2, 3, 3)], dict(strides=[2], output_padding=[1])),
    ("ConvTranspose", 11, lambda n: [n.input(1, 2, 4), n.random(2, 3, 3)], dict(strides=[2], output_shape=[8])),
    ("ConvTranspose", 11, lambda n: [n.input(1, 2, 4), n.random(2, 3, 3)], dict(strides=[2], auto_pad="SAME_UPPER")),
    ("LogSoftmax", 11, lambda n: [n.input(2, 3, 4)], {}),
    ("LRN", 13, lambda n: [n.input(2, 5, 2, 3)], dict(size=3, alpha=0.5)),
    ("MaxPool", 10, lambda n: [n.input(1, 2, 6, 4)], dict(POOL, pads=[1, 1, 1, 1])),
    ("Pad", 13, lambda n: [n.input(3, 4), [-1, 2, 1, -3], 0.5], {}),
    ("Slice", 13, lambda n: [n.input("n"), [-9], [-99], [0], [-1]], {}),
    ("Softmax", 7, lambda n: [n.input(2, 3, 4)], {}),
    ("AffineGrid", 20, lambda n: [n.input(1, 2, 3), [1, 2, 3, 4]], dict(align_corners=1)),
    ("DepthToSpace", 13, lambda n: [n.input(1, 8, 2, 3)], dict(blocksize=2, mode="CRD")),
    ("Einsum", 12, lambda n: [n.input("n", 2, 4), n.input("n", 5, 4)], dict(equation="bik,bjk->bji")),
    ("GridSample", 16, lambda n: [n.input(1, 2, 4, 5), n.input(1, 3, 2, 2)], dict(padding_mode="border")),
    ("OneHot", 11, lambda n: [ints(n, [2, -1, 7]), [4], np.float32([0.5, 3])], dict(axis=0)),
    ("Resize", 10, lambda n: [n.input(1, 2, 3, 4), np.float32([1, 1, 2, 1.5])], dict(mode="linear")),
    ("Resize", 13, lambda n: [n.input("n", 2, 3, 4), None, np.float32([1, 1, 2, 2])], {}),
    ("Resize", 18, lambda n: [n.input(1, 2, 3, 4), None, None, [5, 3]], dict(mode="linear", axes=[2, 3])),
    ("ScatterElements", 16, lambda n: [n.input(4), ints(n, [3, -1, 0]), n.input(3)], dict(reduction="add")),
    ("ScatterND", 11, lambda n: [n.input(4, 2), ints(n, [[3], [1]]), n.input(2, 2)], {}),
    ("SpaceToDepth", 13, lambda n: [n.input(1, 2, 4, 6)], dict(blocksize=2)),
    ("TopK", 11, lambda n: [n.input(3, 7), [2]], dict(largest=0, outputs=2)),
    ("Upsample", 7, lambda n: [n.input(1, 2, 3, 4)], dict(scales=[1.0, 1.0, 2.0, 3.0])),
]


@pytest.mark.parametrize(
    ("op_type", "opset", "operands", "attributes", "reference"),
    [
        pytest.param(*form, reference, id=f"{form[0]}-{form[1]}")
        for forms, reference in ((FORMS, in_float64), (FORMS_FOR_ONNXRUNTIME, in_onnxruntime))
        for form in forms
    ],
)
def test_form(op_type, opset, operands, attributes, reference):
    net = net_for(op_type, opset, n=3)
    results = getattr(net, op_type)(*operands(net), **attributes)
    check(net, *([results] if isinstance(results, str) else results), reference=reference)


def test_pad_crops_beyond_the_data():
    net = Net()
    assert_close(run(net, net.Pad(net.feed([1, 2, 3]), [-4, 2], 9.0)), [[9]])


def test_float16_reductions_overflow_only_if_their_results_do():
    net = Net(dtype="float16")
    x = net.feed(np.full(70_000, 2), "float16")
    check(net, net.ReduceL2(net.feed([300, 400])), net.ReduceLogSum(x), net.ReduceLogSumExp(x), net.ReduceMean(x))


def test_float16_mean_overflows_only_if_its_result_does():
    net = Net(dtype="float16")
    check(net, net.Mean(net.feed([60_000]), net.feed([50_000])))


def test_the_manual_names_what_is_refused_and_what_is_not_standard():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
    named = {part.split("\n")[0]: set(re.findall(r"\w+", part)) for part in manual.split("\n## ")}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    functions = Functions(onnx.ModelProto())
    refused = {x for x in standard - set(CONVERTERS) if not functions.can_expand(onnx.NodeProto(op_type=x), NEWEST)}
    assert refused == named["Refused"] & standard - {"DequantizePacked"}  # in part
    assert {name.split(".")[-1] for name in CONVERTERS if "." in name} <= named["Operators of ONNX Runtime"]
