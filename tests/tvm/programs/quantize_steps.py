"""Runs the steps of quantization one by one, and then parts the conversions from the integer core."""

import numpy as np

import tvm
from tvm import relay

random = np.random.RandomState(3)
x = relay.var("x", shape=(2, 8))
mod = tvm.IRModule.from_expr(relay.nn.dense(x, relay.const(random.uniform(-1, 1, (4, 8)).astype("float32")), units=4))
rows = random.uniform(-3, 3, (2, 8)).astype("float32")


def count(module, name):
    calls = []
    relay.analysis.post_order_visit(module["main"], calls.append)
    return sum(isinstance(call, relay.Call) and call.op.name == name for call in calls)


def show(module):
    result = relay.create_executor("vm", module, tvm.cpu(), "llvm").evaluate()(rows).numpy()
    print(np.round(result.astype("float64"), 4).tolist())


with relay.quantize.qconfig(skip_dense_layer=False, skip_conv_layers=[]), tvm.transform.PassContext(opt_level=3):
    with_marks = relay.quantize.annotate()(relay.quantize.prerequisite_optimize(mod))
    print(count(with_marks, "relay.op.annotation.simulated_quantize"))
    calibrated = tvm.transform.module_pass(relay.quantize.calibrate(), opt_level=1, name="Calibrate")(with_marks)
    realized = relay.quantize.realize()(relay.transform.InferType()(calibrated))
    print(count(realized, "relay.op.annotation.simulated_quantize"))
show(realized)

with relay.quantize.qconfig(skip_dense_layer=False, skip_conv_layers=[], partition_conversions="fully_integral"):
    parted = relay.quantize.quantize(mod)
print(sorted(name.name_hint for name in parted.get_global_vars()))
core = parted["quantized_main"]
print([param.checked_type.dtype for param in core.params], core.body.checked_type.dtype)
show(parted)
