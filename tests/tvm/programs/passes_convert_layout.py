"""Converts a small NHWC network to NCHW, and counts the transforms that are left."""

import numpy as np

import tvm
from tvm import relay


def calls(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return found


def show(mod):
    for call in calls(mod["main"]):
        keys = [
            key
            for key in ("data_layout", "kernel_layout", "layout", "src_layout", "dst_layout")
            if hasattr(call.attrs, key)
        ]
        print(call.op.name, call.checked_type.concrete_shape, *(getattr(call.attrs, key) for key in keys))


def weights(*shape):
    return relay.const(np.cos(np.arange(np.prod(shape))).reshape(shape).astype("float32"))


x = relay.var("x", shape=(1, 4, 5, 2))
y = relay.nn.conv2d(x, weights(1, 2, 2, 3), data_layout="NHWC", kernel_layout="HWIO")
y = relay.nn.pad(relay.nn.relu(relay.nn.bias_add(y, weights(3), axis=3)), ((0, 0), (1, 1), (0, 0), (0, 0)))
y = relay.nn.max_pool2d(relay.concatenate([y, -y], axis=3), (2, 2), (2, 2), layout="NHWC")
y = relay.nn.conv2d(
    y, weights(1, 1, 6, 1), groups=6, channels=6, kernel_size=(1, 1), data_layout="NHWC", kernel_layout="HWOI"
)
mod = tvm.IRModule.from_expr(relay.mean(y, axis=1))

convert = relay.transform.ConvertLayout({"nn.conv2d": ["NCHW", "default"]})
with tvm.transform.PassContext(opt_level=3):
    converted = tvm.transform.Sequential([relay.transform.RemoveUnusedFunctions(), convert])(mod)
show(converted)
with relay.transform.LayoutConfig(skip_layers=[0]):
    show(convert(relay.transform.InferType()(mod)))
folded = relay.transform.FoldConstant()(converted)
print([call.op.name for call in calls(folded["main"])].count("layout_transform"))
print(
    relay.create_executor("graph", folded)
    .evaluate()(np.sin(np.arange(40, dtype="float32")).reshape(1, 4, 5, 2))
    .numpy()
)
