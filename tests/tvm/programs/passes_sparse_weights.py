"""A pruned dense layer takes its weight transposed, and then in sparse blocks."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay import data_dep_optimization as ddo


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


weight = np.zeros((4, 4), "float32")
weight[2:, 1], weight[:2, 3] = (1, 2), (3, 4)
x, w = relay.var("x", shape=(1, 4)), relay.var("w", shape=(4, 4))
function = relay.Function([x, w], relay.nn.relu(relay.nn.dense(x, relay.transpose(w, (1, 0)))))

function, params = ddo.simplify_fc_transpose.convert(function, {"w": tvm.nd.array(weight)})
print(names(function), list(params))
function, params = ddo.bsr_dense.convert(function, params, (1, 2), sparsity_threshold=0.7)
print(names(function), [param.name_hint for param in function.params])
print({name: value.numpy().tolist() for name, value in sorted(params.items())})
print(
    relay.create_executor("graph", tvm.IRModule.from_expr(function), params=params)
    .evaluate()(np.float32([[1, 2, 3, 4]]))
    .numpy()
)
