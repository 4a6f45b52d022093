"""A dense layer's gradients from its tensor expressions, given the gradient at its result."""

import numpy as np

import tvm
from tvm import te, topi

x, w = te.placeholder((2, 3), name="x"), te.placeholder((4, 3), name="w")
y = topi.tanh(topi.nn.dense(x, w))
head = te.placeholder(y.shape, name="head")
dx, dw = te.gradient(y, [x, w], head)
backward = tvm.build(te.create_schedule([dx.op, dw.op]), [x, w, head, dx, dw], "llvm")

random = np.random.RandomState(0)
inputs = [tvm.nd.array(random.uniform(-1, 1, shape).astype("float32")) for shape in [(2, 3), (4, 3), (2, 4)]]
results = [tvm.nd.empty((2, 3)), tvm.nd.empty((4, 3))]
backward(*inputs, *results)
for tensor, result in zip([dx, dw], results, strict=True):
    print(tensor.shape, result.numpy().round(4))
