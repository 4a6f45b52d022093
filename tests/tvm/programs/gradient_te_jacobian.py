"""Whole Jacobians: of a strided window, and of a maximum with a tie."""

import numpy as np

import tvm
from tvm import te

x = te.placeholder((7,), name="x")
k, r = te.reduce_axis((0, 3), "k"), te.reduce_axis((0, 3), "r")
window = te.compute((3,), lambda i: te.sum(x[2 * i + k] * x[2 * i + k], axis=k), name="window")
largest = te.compute((3,), lambda i: te.max(x[2 * i + r], axis=r), name="largest")

for y in (window, largest):
    [jacobian] = te.gradient(y, [x])
    function = tvm.build(te.create_schedule(jacobian.op), [x, jacobian], "llvm")
    result = tvm.nd.empty([int(size) for size in jacobian.shape])
    function(tvm.nd.array(np.float32([1, 5, 5, 2, 0, 3, 4])), result)
    print(result.numpy().tolist())
