"""A running sum over time, with symbolic sizes."""

import numpy as np

import tvm
from tvm import te

m, n = te.var("m"), te.var("n")
X = te.placeholder((m, n), name="X")
state = te.placeholder((m, n))
first = te.compute((1, n), lambda _, i: X[0, i])
step = te.compute((m, n), lambda t, i: state[t - 1, i] * 0.5 + X[t, i])
result = te.scan(first, step, state, inputs=[X])
s = te.create_schedule(result.op)
s[step].split(step.op.axis[1], factor=2)
run = tvm.build(s, [X, result], "llvm")

x = tvm.nd.array(np.arange(12, dtype="float32").reshape(4, 3))
y = tvm.nd.empty((4, 3))
run(x, y)
print(y.numpy(), y.dtype, y.shape)
