"""A convolution whose element-wise users all meet again in a sum."""

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


x, w, other = map(relay.var, ("x", "w", "other"))
is_conv = dp.is_op("nn.conv2d")(dp.wildcard(), dp.wildcard())
is_unary = dp.wildcard().has_attr({"TOpPattern": 0})(dp.wildcard())
path = is_unary | dp.is_op("multiply")(dp.wildcard(), dp.wildcard())
pattern = dp.dominates(is_conv, path, dp.wildcard() + dp.wildcard())

conv = relay.nn.conv2d(x, w)
diamond = relay.nn.relu(relay.tanh(conv)) + relay.nn.leaky_relu(conv, 0.1)
twice = relay.nn.conv2d(diamond, w)
for expr in (diamond, conv * other + conv, relay.nn.softmax(conv) + conv, diamond * conv, relay.exp(twice) + twice):
    result = pattern.partition(expr)
    print(bool(pattern.match(expr)), names(result))
    if isinstance(result.op, relay.Function):
        print(result.op.attrs["PartitionedFromPattern"], [param.name_hint for param in result.op.params])


class Count(dp.DFPatternCallback):
    def __init__(self):
        super().__init__()
        self.pattern = pattern

    def callback(self, pre, post, node_map):
        print([call.op.name for call in node_map[is_unary]], len(node_map[is_conv]))
        return post


print(tvm.ir.structural_equal(Count().rewrite(diamond), diamond))
