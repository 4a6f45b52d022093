"""Each integer form that `FakeQuantizationToInteger` knows, in the pass and as a hook."""

import numpy as np
import pytest

import tvm
from tvm import relay
from tvm.relay import nn
from tvm.relay.qnn import op as qnn
from tvm.relay.testing import count_ops
from tvm.relay.testing.temp_op_attr import TempOpAttr
from tvm.relay.transform import FakeQuantizationToInteger
from tvm.relay.transform import fake_quantization_to_integer as hooks

KEY = "FTVMFakeQuantizationToInteger"
RANDOM = np.random.default_rng(0)
X = relay.var("x", shape=(1, 2, 4, 4), dtype="int8")
REAL = qnn.dequantize(X, relay.const(0.03), relay.const(-5))
OTHER = qnn.dequantize(relay.reverse(X, 3), relay.const(0.02), relay.const(7))


def weights(*shape, scale=0.01):
    values = relay.const(RANDOM.integers(-40, 40, shape).astype("int8"))
    return qnn.dequantize(values, relay.const(np.float32(scale)), relay.const(0), axis=0)


def quantized(*results):
    return tvm.IRModule.from_expr(relay.Tuple([qnn.quantize(x, relay.const(0.05), relay.const(2)) for x in results]))


def assert_within_a_step(before, after):
    assert "qnn.dequantize" not in count_ops(after["main"])
    x = relay.var("x", X.type_annotation)
    both = relay.Function([x], relay.Tuple([before["main"](x), after["main"](x)]))
    results = relay.create_executor("vm").evaluate(both)(RANDOM.integers(-60, 60, (1, 2, 4, 4)).astype("int8"))
    for wanted, got in zip(*results, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got.numpy().astype(int), wanted.numpy(), atol=1)


def layers():
    conv = nn.conv2d(REAL, weights(2, 2, 1, 1, scale=[0.01, 0.02]), channels=2, kernel_size=(1, 1))
    return {
        "nn.conv2d": (hooks.conv2d, conv),
        "nn.bias_add": (hooks.bias_add, nn.bias_add(conv, relay.const([0.5, -1.0]))),
        "nn.dense": (hooks.dense, nn.dense(nn.batch_flatten(REAL), weights(3, 32), units=3)),
        "nn.relu": (hooks.relu, nn.relu(REAL)),
        "nn.leaky_relu": (hooks.leaky_relu, nn.leaky_relu(REAL, 0.25)),
        "clip": (hooks.clip, relay.clip(REAL, -0.5, 1)),
        "nn.pad": (hooks.pad, nn.pad(REAL, ((0, 0), (0, 0), (1, 0), (0, 1)), 0.6)),
        "nn.avg_pool2d": (hooks.avgpool2d, nn.avg_pool2d(REAL, (2, 2))),
        "nn.global_avg_pool2d": (hooks.global_avgpool2d, nn.global_avg_pool2d(REAL)),
        "mean": (hooks.mean, relay.mean(REAL, 2)),
        "concatenate": (hooks.concat, relay.concatenate([REAL, OTHER], 1)),
        "split": (hooks.split, relay.split(REAL, 2, 1)[1]),
        "topk": (hooks.topk, relay.topk(REAL, 2, ret_type="values")),
    }


@pytest.mark.slow
def test_integers_follow_the_real_numbers():
    more = REAL + OTHER, REAL * OTHER, relay.maximum(REAL, OTHER), relay.tanh(REAL)
    mod = quantized(*(result for _, result in layers().values()), *more)
    assert_within_a_step(mod, FakeQuantizationToInteger(hard_fail=True)(mod))


@pytest.mark.parametrize("name", layers())
def test_a_rule_does_the_same_as_a_hook(name):
    hook, result = layers()[name]
    mod = quantized(result)
    with TempOpAttr(name, KEY, hook):
        hooked = FakeQuantizationToInteger(hard_fail=True)(mod)
    assert tvm.ir.structural_equal(hooked, FakeQuantizationToInteger(hard_fail=True)(mod))


def test_rules_made_of_other_operators():
    mod = quantized(relay.sigmoid(REAL), REAL - OTHER, relay.minimum(REAL, OTHER))
    try:
        hooks.register_unary_qnn("sigmoid", qnn.sigmoid)
        hooks.register_binary_qnn("subtract", qnn.subtract)
        hooks.register_binary_identity("minimum", relay.minimum)
        converted = FakeQuantizationToInteger(hard_fail=True)(mod)
    finally:
        for name in ("sigmoid", "subtract", "minimum"):
            relay.op.get(name).reset_attr(KEY)
    assert tvm.ir.structural_equal(converted, FakeQuantizationToInteger()(mod))


def test_a_region_with_no_integer_form():
    mod = quantized(relay.reverse(REAL, 1))
    optional = "FTVMOptionalFakeQuantizationToInteger"
    with TempOpAttr("reverse", optional, lambda expr, kinds: [expr, kinds[expr.args[0]]]):
        assert "qnn.dequantize" in count_ops(FakeQuantizationToInteger()(mod)["main"])
        assert_within_a_step(mod, FakeQuantizationToInteger(optional_qnn_ops=["reverse"])(mod))
    with pytest.raises(tvm.TVMError, match="reverse has no integer form"):
        FakeQuantizationToInteger(hard_fail=True)(mod)
    with TempOpAttr("reverse", KEY, lambda expr, _: expr), pytest.raises(tvm.TVMError, match="expression, affine type"):
        FakeQuantizationToInteger()(mod)
