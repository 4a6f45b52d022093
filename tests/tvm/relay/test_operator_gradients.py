"""Every operator's gradient, against finite differences. Most cases are those that check the operators themselves."""

import functools
import random

import numpy as np
import pytest

import tvm
from classic_cases.operators import WRITERS, operator_case
from classic_cases.runner import NAMES, unpack
from relay_cases import CUBE, GROUPS, IMAGE, ROW, A, K, f, ints, several
from tilewright.graph import constant
from tilewright.graph.constants import constant_array
from tvm import relay
from tvm.relay import nn, qnn
from tvm.relay._lower import Lowering, leaves
from tvm.relay._operator import get, operator_names

C = relay.const
STEP = 1e-6
KEY = relay.random.threefry_key(1)
ONE, TWO = np.array(1, "float32"), np.array(2, "float32")

WITHOUT_GRADIENT = """
    all any argmax argmin argwhere bitwise_and bitwise_not bitwise_or bitwise_xor dyn.ones dyn.zeros equal
    fixed_point_multiply greater greater_equal invert_permutation isfinite isinf isnan left_shift less less_equal
    logical_and logical_not logical_or logical_xor ndarray_size nn.bitpack nn.bitserial_conv2d nn.bitserial_dense
    not_equal ones qnn.abs qnn.add qnn.avg_pool2d qnn.batch_matmul qnn.concatenate qnn.contrib_dense_pack qnn.conv2d
    qnn.conv2d_transpose qnn.dense qnn.erf qnn.exp qnn.hardswish qnn.leaky_relu qnn.log qnn.mul qnn.quantize
    qnn.requantize qnn.rsqrt qnn.sigmoid qnn.softmax qnn.sqrt qnn.subtract qnn.tanh random.multinomial
    random.threefry_generate random.threefry_split reinterpret right_shift searchsorted shape_of sparse_reshape
    unravel_index vision.multibox_prior zeros
"""
"""They give no floats, or none that vary with the elements of floats."""

DRAWN = """
    argsort cast cast_like dft floor_divide floor_mod mod nn.contrib_conv2d_nchwc nn.contrib_dense_pack
    nn.contrib_conv2d_winograd_weight_transform nn.contrib_conv3d_winograd_weight_transform nn.correlation
    nn.contrib_depthwise_conv2d_nchwc nn.fifo_buffer nn.sparse_add nn.sparse_dense nn.sparse_transpose
    qnn.simulated_dequantize qnn.simulated_quantize sliding_window stft trunc_divide trunc_mod unique
    vision.all_class_non_max_suppression vision.proposal vision.regular_non_max_suppression
"""
"""Those that have no case with floats in `relay_cases`, but a random one in `classic_cases`."""

OTHERS = {
    **{name: (get(name).call, A) for name in ("fast_erf", "fast_exp", "fast_tanh")},
    "arange": (relay.arange, ONE, TWO, ONE * 0.3),
    "one_hot": (lambda *x: relay.one_hot(*x, 3, -1, "float32"), ints(0, 2), ONE, TWO),
    "pad_value": (lambda x, value: nn.pad(x, [(1, 2)], value), ROW, ONE),
    "default_value": (lambda *x: relay.sparse_to_dense(C([3, 1]), [4], *x), f(2), ONE),
    "placements": (lambda x: relay.device_copy(relay.annotation.on_device(x, "cpu"), "cpu", "cpu"), A),
    "image.resize": (lambda x: relay.image.resize(x, (4, 9)), IMAGE),
    "qnn.dequantize": (lambda x, scale: relay.cast(qnn.dequantize(x, scale, C(1)), "float32"), K, TWO),
    "random.uniform": (lambda *x: relay.TupleGetItem(relay.random.uniform(KEY, (4,), "float32", *x), 1), ONE, TWO),
    "random.normal": (lambda *x: relay.TupleGetItem(relay.random.normal(KEY, (4,), "float32", *x), 1), ONE, TWO),
    "nn.sparse_conv2d": (get("nn.sparse_conv2d").call, f(1, 2, 2, 4), f(3, 2, 1), ints(0, 3, 1), ints(0, 2, 3)),
    "winograd": (lambda *x: nn.contrib_conv2d_winograd_without_weight_transform(*x, 2), f(1, 2, 4, 5), f(4, 4, 2, 3)),
    "simulated_quantize": (
        lambda *x: get("relay.op.annotation.simulated_quantize").call(*x, 1),
        A,
        ONE / 8,
        -TWO * 4,
        TWO * 4,
    ),
    "dyn.broadcast_to": (relay.broadcast_to, ROW, ints(2, 5)),
    "dyn.expand_dims": (relay.expand_dims, A, np.array(1, "int32")),
    "dyn.full": (lambda *x: relay.full(*x, "float32"), ONE, ints(2, 3)),
    "dyn.image.resize2d": (relay.image.resize2d, IMAGE, ints(3, 9)),
    "dyn.nn.pad": (nn.pad, ROW, ints([1, 2]), ONE),
    "dyn.nn.upsampling": (nn.upsampling, IMAGE, TWO, ONE),
    "dyn.nn.upsampling3d": (nn.upsampling3d, CUBE[None, None], TWO, ONE, TWO),
    "dyn.one_hot": (lambda *x: relay.one_hot(*x, -1, "float32"), ints(0, 2), ONE, TWO, np.array(3, "int32")),
    "dyn.reshape": (relay.reshape, A, ints(5, 3)),
    "dyn.sparse_to_dense": (relay.sparse_to_dense, ints(3, 1), ints(4), f(2), ONE),
    "dyn.squeeze": (relay.squeeze, A[None], ints(0)),
    "dyn.strided_slice": (relay.strided_slice, ROW, ints(4), ints(0), ints(-2)),
    "dyn.tile": (relay.tile, A, ints(2, 1)),
    "dyn.topk": (relay.topk, A, ints(2)),
}


def folded(function, args):
    """The results, from the operators' tensor expressions with NumPy."""
    return [constant_array(y) for y in leaves(Lowering({}).apply(function, list(map(constant, args))))]


def smooth(x, rng):
    """Away from ties and whole numbers, where there may be no derivative."""
    if x.dtype.kind != "f":
        return x
    return np.nan_to_num(x, nan=0.3, posinf=1.7, neginf=-1.2).astype("float64") + rng.uniform(1e-3, 4e-3, x.shape)


def loss_of(build, inputs, rng):
    """A function that sums the case's float results with random weights, and its arguments. None if there are none."""
    args = [np.asarray(smooth(x, rng)) for x in inputs]
    params = [relay.var(f"x{n}", shape=x.shape, dtype=x.dtype.name) for n, x in enumerate(args)]
    results = several(build(*params))
    values = leaves(Lowering({}).apply(relay.Function(params, relay.Tuple(results)), list(map(constant, args))))
    terms = [
        relay.sum(y * C(rng.uniform(0.5, 1.5, value.shape), "float64"))
        for y, value in zip(results, values, strict=True)
        if str(value.dtype) == "float64"
    ]
    return (relay.Function(params, sum(terms[1:], terms[0])), args) if terms else None


def in_float64(build):
    """The case, with its constants and the types that it names in float64 too."""

    class Widen(relay.ExprMutator):
        def visit_constant(self, constant):
            data = constant.data.numpy()
            return relay.const(data, "float64") if data.dtype.kind == "f" else constant

        def visit_call(self, call):
            is_narrow = lambda name, x: name.endswith("dtype") and x in ("float16", "float32")  # noqa: E731
            given = {name: "float64" if is_narrow(name, x) else x for name, x in call.attrs.items()}
            return relay.Call(call.op, list(map(self.visit, call.args)), given)

    return lambda *params: [Widen().visit(y) for y in several(build(*params))]


def drawn(name):
    """The first random call of an operator that has float results."""
    turn = max(n for n, (each, _) in enumerate(WRITERS) if each == name)
    for seed in range(100):
        case = operator_case(random.Random(seed), turn)
        inputs = list(map(unpack, case["inputs"].values()))

        def build(*params, case=case):
            return eval(case["program"], NAMES | dict(zip(case["inputs"], params, strict=True)))

        if has_floats(inputs) and loss_of(in_float64(build), inputs, np.random.default_rng(0)):
            return build, *inputs
    raise AssertionError(f"{name} has no random case with floats")


def has_floats(arrays):
    return any(x.dtype.kind == "f" for x in arrays)


@functools.cache
def losses(group):
    if group in GROUPS:
        cases = {name: (build, *inputs) for name, (build, _, *inputs) in GROUPS[group].items()}
    else:
        cases = OTHERS if group == "others" else {name: drawn(name) for name in DRAWN.split()}
    rng = np.random.default_rng(0)
    return [
        (name, *found)
        for name, (build, *inputs) in cases.items()
        if has_floats(inputs) and name != "reinterpret" and (found := loss_of(in_float64(build), inputs, rng))
    ]


QUICK = ["binary", "reductions", "indexing", "layers", "others"]
ALL = [*GROUPS, "others", "drawn"]


@pytest.mark.slow
def test_no_operator_is_missed():
    checked = {name for group in ALL for _, loss, _ in losses(group) for name in relay.testing.count_ops(loss)}
    assert set(operator_names()) - checked == {*WITHOUT_GRADIENT.split(), "sparse_fill_empty_rows"}


@pytest.mark.parametrize("group", [g if g in QUICK else pytest.param(g, marks=pytest.mark.slow) for g in ALL])
def test_gradients_match_finite_differences(group):
    rng, wrong = np.random.default_rng(1), []
    for name, loss, args in losses(group):
        _, *gradients = folded(relay.transform.gradient(loss), args)
        for n, (x, gradient) in enumerate(zip(args, gradients, strict=True)):
            assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), name
            if x.dtype.kind != "f":
                assert not gradient.any(), name
                continue
            direction = rng.standard_normal(x.shape)
            above, below = (folded(loss, [*args[:n], x + s * direction, *args[n + 1 :]])[0] for s in (STEP, -STEP))
            slope, expected = (gradient * direction).sum(), (above - below) / (2 * STEP)
            if not np.isclose(slope, expected, rtol=1e-6, atol=1e-8 * max(abs(above), 1)):
                wrong.append((name, n, slope, expected))
    assert not wrong


@pytest.mark.slow
@pytest.mark.parametrize("group", ["indexing", "layers", "convolutions"])
def test_compiled_gradients_are_those_of_the_definitions(group):
    for name, loss, args in losses(group):
        function = relay.transform.gradient(loss)
        _, gradients = relay.create_executor(device=tvm.cpu()).evaluate(function)(*args)
        for gradient, expected in zip(gradients, folded(function, args)[1:], strict=True):
            np.testing.assert_allclose(gradient.numpy(), expected, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.slow
def test_filling_empty_rows():
    """Apart from the others, because NumPy can't fold a result whose size comes from data."""
    values, default = (
        relay.var("values", shape=(2,), dtype="float64"),
        relay.var("default", shape=(1,), dtype="float64"),
    )
    filled = relay.sparse_fill_empty_rows(C([[0, 1], [2, 0]], "int64"), values, C([5, 2], "int64"), default)[1]
    function = relay.Function([values, default], filled * filled)
    relay.testing.check_grad(function, scale=1, rtol=1e-6, target_devices=[("llvm", tvm.cpu())])


def test_the_region_of_a_resize():
    """Its coordinates are float32, too coarse for finite differences. On a ramp, the slopes are known."""
    ramp, roi = C(np.float32([[[[0, 1, 2], [10, 11, 12]]]])), relay.var("roi", shape=(4,))
    cropped = relay.image.resize2d(ramp, (2, 3), roi, "NCHW", "linear", "tf_crop_and_resize")
    _, slopes = folded(relay.transform.gradient(relay.Function([roi], cropped)), [np.float32([0.1, 0.2, 0.7, 0.9])])
    np.testing.assert_allclose(slopes, [30, 6, 30, 6], rtol=1e-6)
