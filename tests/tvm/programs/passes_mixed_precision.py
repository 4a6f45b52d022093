"""ToMixedPrecision with its defaults, a rule of one's own, and the output's type kept."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.op import register_mixed_precision_conversion
from tvm.relay.transform import mixed_precision


def calls(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return found


def show(mod):
    print([(call.op.name, str(call.checked_type.dtype)) for call in calls(mod["main"])])


x, w = relay.var("x", shape=(1, 4)), relay.var("w", shape=(4, 4))
hidden = relay.nn.relu(relay.nn.dense(x, w) + relay.const(0.5))
y = relay.nn.dense(relay.concatenate([relay.nn.softmax(hidden), hidden], axis=0), w)
mod = relay.transform.InferType()(tvm.IRModule.from_expr(y))
show(relay.transform.ToMixedPrecision("float16")(mod))
with tvm.transform.PassContext(config={"relay.ToMixedPrecision.keep_orig_output_dtype": True}):
    show(relay.transform.ToMixedPrecision("bfloat16")(mod))


def accumulate_widely(call, narrow):
    return [mixed_precision.MIXED_PRECISION_ALWAYS, "float32", narrow]


def with_own_rule(expr):
    register_mixed_precision_conversion(expr.op.name, accumulate_widely, level=11)
    mixed = relay.transform.ToMixedPrecision()(relay.transform.InferType()(tvm.IRModule.from_expr(expr)))
    expr.op.reset_attr("FTVMMixedPrecisionConversionType")
    show(mixed)
    return mixed


with_own_rule(relay.nn.matmul(x, w))
mixed = with_own_rule(relay.nn.dense(x, w))
result = relay.create_executor("graph", mixed).evaluate()(np.float32([[2048, 1, 1, 0.1]]), np.tri(4, dtype="float32"))
print(result.dtype, result.numpy().astype("float32"))
