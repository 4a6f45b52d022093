"""Fixed-point products, and bfloat16 kept in uint16."""

import numpy as np

import tvm
from tvm import te, tir

X = te.placeholder((8,), "int32", name="X")
outputs = [
    te.compute((8,), lambda i: tir.q_multiply_shift(X[i], tir.const(1518500250), tir.const(31), tir.const(-2))),
    te.compute((8,), lambda i: tir.q_multiply_shift(X[i], tir.const(1200000000), tir.const(31), tir.const(1))),
    te.compute((8,), lambda i: te.subtract(te.multiply(X[i], 3), te.add(i, 1))),
]
arrays = [tvm.nd.empty((8,), "int") for _ in outputs]
x = tvm.nd.array(np.array([0, 1, -1, 3, 17, -250, 99999, -(2**24)], "int32"))
tvm.build(te.create_schedule([y.op for y in outputs]), [X, *outputs], "llvm")(x, *arrays)
for array in arrays:
    print(array.dtype, array.numpy())

H = te.placeholder((3,), "bfloat16", name="H")
D = te.compute((3,), lambda i: H[i] + H[i], name="D")
bits = (np.array([1.5, -0.25, 96], "float32").view("uint32") >> 16).astype("uint16")
h, d = tvm.nd.empty((3,), "bfloat16").copyfrom(bits), tvm.nd.empty((3,), "bfloat16")
tvm.build(te.create_schedule(D.op), [H, D], "llvm")(h, d)
print(d.numpy().dtype, (d.numpy().astype("uint32") << 16).view("float32"))
for name in ("bool", "int8x4", "uint", "bfloat16", "float64"):
    kind = tvm.DataType(name)
    print(str(kind), kind.type_code, kind.bits, kind.lanes, kind.itemsize())
