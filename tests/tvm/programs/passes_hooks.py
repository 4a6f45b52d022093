"""Legalize, AlterOpLayout and ConvertLayout call a program's own rules, and so does a build."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay.testing.temp_op_attr import TempOpAttr


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


def cube(attrs, inputs, types):
    print("legalize", [kind.concrete_shape for kind in types])
    return inputs[0] * inputs[0] * inputs[0]


def channels_last(attrs, inputs, tinfos, wanted):
    print("hook", [[int(size) for size in tensor.shape] for tensor in tinfos], attrs.data_layout)
    options = {**dict(attrs), "data_layout": "NHWC", "kernel_layout": "HWIO"}
    return relay.nn.conv2d(inputs[0], inputs[1] * relay.const(2.0), **options)


x = relay.var("x", shape=(1, 2, 1, 2))
y = relay.sin(relay.nn.conv2d(x, relay.const(np.float32([1, 2, 3, 4, 5, 6]).reshape(3, 2, 1, 1))))
mod = relay.transform.InferType()(tvm.IRModule.from_expr(y))
with TempOpAttr("nn.conv2d", "FTVMAlterOpLayout", channels_last):
    print(names(relay.transform.AlterOpLayout()(mod)["main"]))
with TempOpAttr("nn.conv2d", "FTVMConvertOpLayout", channels_last):
    print(names(relay.transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]})(mod)["main"]))
with TempOpAttr("sin", "FTVMLegalize", cube):
    print(names(relay.transform.Legalize()(mod)["main"]))
    factory = relay.build(mod, "llvm")
module = graph_executor.GraphModule(factory["default"](tvm.cpu()))
module.run(x=np.float32([1, 0, -1, 0.5]).reshape(1, 2, 1, 2))
print(module.get_output(0).numpy().ravel())
