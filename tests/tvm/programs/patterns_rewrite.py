"""Finds a batch norm that was written out, and simplifies with several callbacks."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


class FindBatchNorm(dp.DFPatternCallback):
    def __init__(self):
        super().__init__()
        self.parts = x, gamma, beta, mean, variance = [dp.wildcard() for _ in range(5)]
        self.epsilon = dp.is_constant()
        self.pattern = gamma * (x - mean) / dp.is_op("sqrt")(variance + self.epsilon) + beta

    def callback(self, pre, post, node_map):
        epsilon = float(node_map[self.epsilon][0].data.numpy())
        return relay.nn.batch_norm(*(node_map[part][0] for part in self.parts), epsilon=epsilon)[0]


class DropReshape(dp.DFPatternCallback):
    def __init__(self):
        super().__init__(require_type=True)
        self.pattern = dp.is_op("reshape")(dp.wildcard())

    def callback(self, pre, post, node_map):
        return post.args[0] if pre.checked_type == pre.args[0].checked_type else post


class Halve(dp.DFPatternCallback):
    def __init__(self):
        super().__init__(rewrite_once=True)
        self.pattern = dp.is_op("nn.relu")(dp.wildcard())

    def callback(self, pre, post, node_map):
        return post * relay.const(0.5)


x = relay.var("x", shape=(2, 3))
gamma, beta, mean, variance = (relay.const(np.float32([1, 2, 3]) * n) for n in (1, -1, 0.5, 2))
y = beta + (relay.reshape(x, (2, 3)) - mean) / relay.sqrt(variance + relay.const(0.25)) * gamma
y = relay.reshape(relay.nn.relu(y), (1, 2, 3))
after = dp.rewrite([FindBatchNorm(), DropReshape(), Halve()], y)
print(names(after))
run = relay.create_executor("graph", tvm.IRModule.from_expr(after)).evaluate()
print(run(np.float32([[4, 5, 6], [7, 0, 9]])).numpy())
