"""A schedule in topi's manner: `traverse_inline` finds the product behind its bias and activation."""

import numpy as np

import tvm
from tvm import te, topi

x, w, bias = te.placeholder((4, 8), name="x"), te.placeholder((6, 8), name="w"), te.placeholder((6,), name="bias")
k = te.reduce_axis((0, 8), "k")
product = te.compute((4, 6), lambda i, j: te.sum(x[i, k] * w[j, k], k), name="product", tag="dense")
out = topi.nn.relu(topi.add(product, bias))
s = te.create_schedule(out.op)


def callback(op):
    print(op.tag)
    if op.tag == "dense":
        s[op].compute_at(s[out], out.op.axis[0])


topi.utils.traverse_inline(s, out.op, callback)
arrays = [np.random.RandomState(0).randint(-3, 4, topi.utils.get_const_tuple(t.shape)) for t in (x, w, bias)]
result = tvm.nd.empty((4, 6))
tvm.build(s, [x, w, bias, out], "llvm")(*(tvm.nd.array(a.astype("float32")) for a in arrays), result)
print(result.numpy())
