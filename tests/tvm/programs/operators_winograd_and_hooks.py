"""A convolution with transformed weights, and a legalisation for one kind of target."""

import numpy as np

import tvm
from tvm import relay, topi
from tvm.contrib import graph_executor


def run(body, x, target="llvm"):
    with tvm.transform.PassContext(opt_level=3):
        lib = relay.build(tvm.IRModule.from_expr(body), target)
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.run(x=x)
    print(np.round(module.get_output(0).numpy().astype("float64"), 2).ravel().tolist())


@topi.nn.dense_legalize.register("doubling")
def doubled(attrs, inputs, types):
    return relay.nn.dense(inputs[0] + inputs[0], inputs[1])


x = relay.var("x", shape=(1, 2))
layer = relay.nn.dense(x, relay.const(np.float32([[1, 2], [3, 4]])))
for keys in ("cpu", "doubling,cpu"):
    run(layer, np.float32([[1, 10]]), f"llvm -keys={keys}")

image, kernel = np.arange(32, dtype="float32").reshape(1, 4, 4, 2) % 5, np.arange(54, dtype="float32") % 7 - 3
weight = relay.nn.contrib_conv2d_winograd_weight_transform(relay.const(kernel.reshape(3, 2, 3, 3)), 4)
y = relay.nn.contrib_conv2d_winograd_without_weight_transform(
    relay.var("x", shape=image.shape),
    weight,
    4,
    channels=3,
    kernel_size=(3, 3),
    data_layout="NHWC",
    kernel_layout="HWIO",
)
print(relay.transform.InferTypeLocal(y).shape, isinstance(relay.Any(), tvm.tir.Any))
