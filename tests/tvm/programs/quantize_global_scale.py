"""Quantizes a small residual network without data, and looks at which layers became integer ones."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor

random = np.random.RandomState(0)
params = {}


def weight(name, *shape, low=-0.2, high=0.2):
    params[name] = random.uniform(low, high, shape).astype("float32")
    return relay.var(name, shape=shape)


def block(x, name):
    y = relay.nn.conv2d(x, weight(name, 8, 8, 3, 3), padding=(1, 1), channels=8, kernel_size=(3, 3))
    norm = [weight(name + part, 8, low=0.5, high=1.0) for part in ("gamma", "beta", "mean", "var")]
    return relay.nn.relu(relay.nn.batch_norm(y, *norm)[0])


data = relay.var("data", shape=(1, 8, 6, 6))
first = block(data, "a")
net = relay.nn.batch_flatten(relay.nn.max_pool2d(block(block(first, "b"), "c") + first, (3, 3), (3, 3)))
mod = tvm.IRModule.from_expr(relay.nn.dense(net, weight("fc", 5, 32), units=5))
image = random.uniform(-2, 2, (1, 8, 6, 6)).astype("float32")


def layers(module):
    found = []

    def visit(expr):
        if isinstance(expr, relay.Call) and expr.op.name in ("nn.conv2d", "nn.dense"):
            found.append(f"{expr.op.name} {expr.args[0].checked_type.dtype} -> {expr.checked_type.dtype}")

    relay.analysis.post_order_visit(relay.transform.InferType()(module)["main"], visit)
    return found


def run(module, **weights):
    executor = graph_executor.GraphModule(relay.build(module, "llvm", **weights)["default"](tvm.cpu()))
    executor.run(data=image)
    return executor.get_output(0).numpy()


with relay.quantize.qconfig(calibrate_mode="global_scale", global_scale=8.0):
    quantized = relay.quantize.quantize(mod, params)
print([param.name_hint for param in quantized["main"].params], layers(quantized))
exact, actual = run(mod, params=params), run(quantized)
print(
    actual.dtype, actual.argmax() == exact.argmax(), 0 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < 0.08
)

for options in ({"skip_conv_layers": [], "skip_dense_layer": False}, {"skip_conv_layers": [0, 1]}):
    with relay.quantize.qconfig(**options):
        print(layers(relay.quantize.quantize(mod, params)))
print(len(relay.quantize.prerequisite_optimize(mod, params)["main"].params))
