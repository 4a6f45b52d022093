"""Storing inputs, intermediate tensors and outputs in another order."""

import numpy as np

import tvm
from tvm import te

LAYOUTS = {
    "blocks": [lambda n, h, c: [n, c // 4, h, c % 4]],
    "reversed": [lambda *indices: list(indices)[::-1]],
    "fused": [lambda n, h, c: [c * 3 + h, n]],
    "twice": [lambda n, h, c: [h, n * 8 + c], lambda h, x: [x % 4, h, x // 4]],
    "three digits": [lambda n, h, c: [c % 2, n, c // 4, h * 2 + c // 2 % 2]],
}
SHAPES = {"blocks": (2, 2, 3, 4), "reversed": (8, 3, 2), "fused": (24, 2), "twice": (4, 3, 4)}
SHAPES["three digits"] = (2, 2, 2, 6)


def laid_out(name, mappings):
    A = te.placeholder((2, 3, 8), "int32", "A")
    k = te.reduce_axis((0, 2), "k")
    B = te.compute(A.shape, lambda n, h, c: te.sum(A[k, h, c] * (n + k + 1), k), "B")
    C = te.compute(A.shape, lambda n, h, c: B[n, h, 7 - c] + h * 100, "C")
    s = te.create_schedule(C.op)
    for mapping in mappings:
        print(s[A].transform_layout(mapping))
    s[B].transform_layout(mappings[0])
    loops = s[C].transform_layout(mappings[0])
    s[C].unroll(loops[-1])
    c = tvm.nd.empty([int(loop.dom.extent) for loop in loops], "int32")
    tvm.build(s, [A, C], "llvm")(tvm.nd.array(np.arange(48, dtype="int32").reshape(SHAPES[name])), c)
    print(name, c.shape, c.numpy().ravel().tolist())


for each in LAYOUTS.items():
    laid_out(*each)

A = te.placeholder((12,), "int32", "A")
B = te.compute((10,), lambda i: A[i] * A[i + 2], "B")
C = te.compute((8,), lambda i: B[i] + B[i + 2], "C")
s = te.create_schedule(C.op)
s[B].compute_at(s[C], s[C].split(C.op.axis[0], 4)[0])
s[B].rolling_buffer()
c = tvm.nd.empty((8,), "int32")
tvm.build(s, [A, C], "llvm")(tvm.nd.array(np.arange(12, dtype="int32")), c)
print(c.numpy())
