"""The usual steps before deployment: a batch norm ends up in the convolution's weights."""

import numpy as np

import tvm
from tvm import relay


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


def ramp(*shape):
    return relay.const(np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape) / 4)


def after(expr, *steps):
    with tvm.transform.PassContext(opt_level=4):
        return tvm.transform.Sequential([relay.transform.InferType(), *steps])(tvm.IRModule.from_expr(expr))[
            "main"
        ].body


T = relay.transform
x = relay.var("x", shape=(1, 2, 3, 3))
y = relay.nn.conv2d(relay.nn.pad(x, ((0, 0), (0, 0), (1, 0), (0, 2))), ramp(2, 2, 1, 1), channels=2, kernel_size=(1, 1))
y = relay.nn.dropout(relay.nn.relu(relay.nn.batch_norm(y, ramp(2), ramp(2), ramp(2), ramp(2))[0]))
print(names(after(y, T.SimplifyInference())))
body = after(y, T.SimplifyInference(), T.FoldConstant(), T.FoldScaleAxis(), T.FoldExplicitPadding())
conv = body.args[0].args[0]
print(names(body), [int(n) for n in conv.attrs.padding], conv.args[1].data.numpy().ravel())

for norm in (relay.nn.layer_norm(x, ramp(3), ramp(3)), relay.nn.group_norm(x, ramp(2), ramp(2), 2)):
    print(names(after(norm, T.SimplifyInference())))
print(names(after(relay.nn.bias_add(x, ramp(2)), T.CanonicalizeOps())))
shuffled = relay.layout_transform(relay.transpose(x, (0, 2, 3, 1)), "NHWC", "NCHW") * relay.ones_like(x)
print(names(after(relay.reshape(relay.reshape(shuffled, (2, 9)), (-1,)), T.SimplifyExpr())))
print(names(after(relay.nn.softmax(relay.exp(x)), T.FastMath())))
branches = relay.Tuple([relay.nn.conv2d(x, ramp(n, 2, 1, 1)) for n in (1, 2, 3)])
print(names(after(branches, T.CombineParallelConv2D())))
