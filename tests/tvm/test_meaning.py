"""Where TVM's meaning is not Tilewright's own. The expected values are those that TVM 0.19 gives."""

import numpy as np
import pytest

import tilewright as tw
import tvm
from classic_cases import runner
from tvm import relay, te, tir, topi

INPUTS = {
    "u": np.array([0, 100, 200, 255, 1, 2, 3, 4], "uint8"),
    "h": np.full(8, 300, "float16"),
    "f": np.array([np.nan, -1, 2, np.inf, -np.inf, 0, 0, 0], "float32"),
}
LOWEST = float(np.finfo("float32").min)
EXPRESSIONS = {
    "(u[i] - 128).astype('float32')": ("float32", [-128, -28, 72]),
    "u[i] * 3 // 4": ("int32", [0, 75, 150]),
    "u[i] + np.uint8(100)": ("int32", [100, 200, 300]),
    "u[i] + tir.const(100, 'uint8')": ("uint8", [100, 200, 44]),
    "u[i] << 1": ("uint8", [0, 200, 144]),
    "u[i] / 3": ("int32", [0, 33, 66]),
    "i.astype('uint8') - 1": ("int32", [-1, 0, 1]),
    "te.if_then_else(u[i] > 0, u[i], -1)": ("int32", [-1, 100, 200]),
    "h[i] * 1000.0": ("float32", [300_000] * 3),
    "h[i] * 2": ("float16", [600] * 3),
    "te.power(h[i], 2.0) > 89999": ("bool", [1, 1, 1]),
    "te.max(f[i], 0)": ("float32", [0, 0, 2, np.inf, 0]),
    "f[i] * 0": ("float32", [0, 0, 0, 0, 0]),
}
TENSORS = {
    "u - 128": ("int32", [-128, -28, 72]),
    "topi.multiply(h, 1000.0)": ("float32", [300_000] * 3),
    "topi.multiply(h, tir.const(2, 'float16'))": ("float16", [600] * 3),
    "topi.concatenate([u, h])": ("float16", [0, 100, 200]),
    "topi.nn.relu(f)": ("float32", [0, 0, 2]),
}
REDUCTIONS = {"te.max(f[k], axis=k, where=tir.all(k == 4, i > 0))": ("float32", [LOWEST] * 3)}


@pytest.fixture(params=["llvm", "opencl", "cuda"])
def target(request, require_gpu):
    return request.param if request.param == "llvm" else require_gpu(request.param)


def test_python_numbers_widen_what_they_meet(target):
    inputs = {name: runner.pack(x) for name, x in INPUTS.items()}
    tables = {"element": EXPRESSIONS, "topi": TENSORS, "reduction": REDUCTIONS}
    cases = [{"kind": kind, "program": text, "inputs": inputs} for kind, table in tables.items() for text in table]
    for case, (result,) in zip(cases, runner.run(cases, target, tvm.device(target)), strict=True):
        dtype, values = tables[case["kind"]][case["program"]]
        assert (result[0], runner.unpack(result)[: len(values)].tolist()) == (dtype, values), case["program"]


def test_the_rule_holds_wherever_an_expression_is_made():
    a, k = te.placeholder((4, 4), "uint8"), te.reduce_axis((0, 4))
    builder, seen = tir.ir_builder.create(), []
    te.comm_reducer(lambda x, y: seen.append(x) or x + y, lambda dtype: tir.const(0, dtype))(a[0, k], k)
    narrow = [a[0, 0], a[0][0], te.var("v", "uint8"), te.abs(a[0, 0]), tir.decl_buffer((4,), "uint8").vload(0), *seen]
    narrow += [builder.allocate("uint8", 4)[0], te.compute((4,), lambda i: a[i, i]).op.body[0], te.sum(a[0, k], k)]
    assert [(x - 128).dtype for x in narrow] == ["int32"] * 9


def test_tilewrights_own_expressions_keep_their_rule():
    own = tw.te.placeholder((4,), "uint8")
    inside = te.compute((4,), lambda i: own[i] - 128)
    assert (own[0] - 128).dtype == inside.dtype == topi.nn.relu(te.placeholder((4,), "uint8")).dtype == "uint8"


def test_constants():
    double, half = te.var("d", "float64"), te.var("h", "float16")
    assert (double * 0.1).b.value == (double * tir.const(0.1)).b.value == tir.const(0.1).value == 0.1
    assert (half + half.astype("bfloat16")).dtype == "float16"
    assert isinstance(te.max(half, 0), tir.Max) and not isinstance(te.max(half, 0), tir.Min)
    for too_large in [lambda: tir.const(300, "uint8"), lambda: te.var("u", "uint32") < -1, lambda: half + 2**31]:
        with pytest.raises(tvm.TVMError, match="doesn't fit in"):
            too_large()


def test_the_order_of_input_tensors():
    x, y = (te.placeholder((4,), name=name) for name in "xy")
    at, k = te.placeholder((4,), "int32", "at"), te.reduce_axis((0, 4))
    for element, order in [
        (lambda i: x[at[i]], [at, x]),
        (lambda i: y[i] + x[at[i]], [y, at, x]),
        (lambda i: x[i] > y[i], [x, y]),
        (lambda i: tir.Not(at[i] < x[i].astype("int32")), [at, x]),
        (lambda i: te.max(x[i], y[i]), [x, y]),
        (lambda i: te.if_then_else(at[i] > 0, y[i], x[i]), [at, y, x]),
        (lambda i: te.sum(x[k] * y[k], k, where=at[k] > 0), [x, y, at]),
    ]:
        assert te.compute((4,), element).op.input_tensors == order


def test_operators(target):
    steps = "C(1.0), C(0), C(10.0), C(0)"
    pair, square = np.float32([1, 0]), np.float32([[1, 2], [3, 4]])
    calls = {
        "relay.nn.conv1d_transpose(a, b, kernel_layout='OIW')": ([pair.reshape(1, 2, 1), square[..., None]], [1, 2]),
        "relay.nn.conv3d_transpose(a, b, kernel_layout='OIDHW')": (
            [pair.reshape(1, 2, 1, 1, 1), square.reshape(2, 2, 1, 1, 1)],
            [1, 2],
        ),
        f"relay.qnn.op.requantize(a, {steps}, rounding='UPWARD')": ([np.int32([-5, 5, 15, -15])], [0, 0, 1, -1]),
        f"relay.qnn.op.requantize(a, {steps}, compute_dtype='float32')": ([np.int32([-5, 5, 15, -15])], [0, 1, 2, -1]),
        "relay.nn.relu(a)": ([np.float32([np.nan, 1])], [0, 1]),
        "relay.sign(a)": ([np.float32([np.nan, -2])], [0, -1]),
        "relay.floor_mod(a, b)": ([np.float32([1, -1]), np.float32([0.1, 4])], [0, 3]),
        "relay.max(a)": ([np.float32([-np.inf, -np.inf])], [LOWEST]),
        "relay.nn.avg_pool1d(a, 1, padding=1)": ([np.float32([[[3]]])], [0, 3, 0]),
        "relay.image.resize1d(a, [4])": ([np.uint8([[[0, 3]]])], [0, 0, 2, 3]),
    }
    cases = [
        {"kind": "relay", "program": text, "inputs": dict(zip("ab", map(runner.pack, inputs), strict=False))}
        for text, (inputs, _) in calls.items()
    ]
    results = runner.run(cases, target, tvm.device(target))
    assert {text: runner.unpack(result).ravel().tolist() for text, (result,) in zip(calls, results, strict=True)} == {
        text: expected for text, (_, expected) in calls.items()
    }


def test_requantize_takes_scales_that_are_inputs():
    x, scale = relay.var("x", shape=(4,), dtype="int32"), relay.var("scale", shape=())
    result = relay.qnn.op.requantize(x, relay.const(1.0), relay.const(0), scale, relay.const(0))
    run = relay.create_executor().evaluate(relay.Function([x, scale], result))
    assert run(np.int32([-5, 5, 15, -15]), np.float32(10)).numpy().tolist() == [0, 0, 1, -1]
