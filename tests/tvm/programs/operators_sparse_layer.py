"""A pruned dense layer, held by rows of blocks, gives what the whole matrix does."""

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor

blocks = np.arange(12, dtype="float32").reshape(3, 2, 2) / 4 - 1
columns, starts = np.int32([0, 2, 1]), np.int32([0, 2, 2, 3])
whole = np.zeros((6, 6), "float32")
for row in range(3):
    for n in range(starts[row], starts[row + 1]):
        whole[2 * row : 2 * row + 2, 2 * columns[n] : 2 * columns[n] + 2] = blocks[n]

x = relay.var("x", shape=(2, 6))
sparse = relay.nn.sparse_dense(x, [relay.const(part) for part in (blocks, columns, starts)])
both = relay.Tuple([relay.nn.relu(sparse), relay.nn.relu(relay.nn.dense(x, relay.const(whole)))])
module = graph_executor.GraphModule(relay.build(tvm.IRModule.from_expr(both), "llvm")["default"](tvm.cpu()))
module.run(x=np.arange(12, dtype="float32").reshape(2, 6) - 4)
print(module.get_output(0).numpy())
print(module.get_output(1).numpy())
