"""Each kind of pattern, on what it should and should not match."""

import numpy as np

from tvm import relay
from tvm.relay import dataflow_pattern as dp

x, y, z = (relay.var(name, shape=(2, 3)) for name in "xyz")
X, Y, Z = map(dp.is_var, "xyz")
anything, one = dp.wildcard, relay.const(1.0)
conv = relay.nn.conv2d(relay.var("image", shape=(1, 2, 5, 5)), relay.var("w", shape=(4, 2, 3, 3)), kernel_size=(3, 3))
norm = relay.nn.batch_norm(x, *(relay.const(np.ones(3, "float32")) for _ in range(4)))
is_conv, same = dp.is_op("nn.conv2d")(anything(), anything()), anything()
cases = {
    "swapped": (X + Y, [x + y, y + x, x - y]),
    "not swapped": (X - Y, [x - y, y - x]),
    "regrouped": (X * Y / Z, [x * y / z, x / z * y, x * (y / z), x * z / y]),
    "regrouped product": (X / Z * Y, [x * y / z, y * (x / z), x * (y / z)]),
    "twice": (same + same, [x + x, x + y, relay.exp(x) + relay.exp(x)]),
    "either": ((dp.is_op("add") | dp.is_op("subtract"))(None), [x + y, x - y, x * y]),
    "constant": (anything() + dp.is_expr(relay.const(1.0)), [x + one, one + x, x + relay.const(2.0)]),
    "optional": (is_conv.optional(dp.is_op("nn.relu")), [conv, relay.nn.relu(conv), relay.tanh(conv)]),
    "attributes": (is_conv.has_attr({"kernel_size": [3, 3], "data_layout": "NCHW"}), [conv]),
    "other attributes": (is_conv.has_attr({"padding": [0, 0]}), [conv]),
    "kind": (dp.has_attr({"TOpPattern": 0})(anything()), [relay.exp(x), relay.sum(x)]),
    "shape": (dp.has_shape((1, 4, 3, 3)).has_dtype("float32"), [conv, x, conv.astype("int8")]),
    "type": (dp.has_type(relay.TensorType((2, 3), "float32")), [x + y, relay.Tuple([x])]),
    "tuple": (dp.is_tuple([X, anything()]), [relay.Tuple([x, y]), relay.Tuple([y, x]), relay.Tuple([x])]),
    "field": (dp.is_tuple_get_item(dp.is_op("nn.batch_norm")(None), 0), [norm[0], norm[1]]),
    "if": (dp.is_if(dp.is_op("less")(X, Y), X, Y), [relay.If(x < y, x, y), relay.If(x < y, y, x)]),
    "let": (dp.is_let(Z, X + Y, Z), [relay.Let(z, x + y, z), relay.Let(z, x + y, x)]),
    "function": (dp.FunctionPattern([X, Y], X * Y), [relay.Function([x, y], x * y), relay.Function([x], x * y)]),
}
for name, (pattern, exprs) in cases.items():
    print(name, [bool(pattern.match(expr)) for expr in exprs])

regrouped = (anything() * anything() / anything()).partition(x * (y / z))
print([arg.name_hint for arg in regrouped.args])
