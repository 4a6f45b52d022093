"""Extern tensors that call the registered sorts."""

import numpy as np

import tvm
from tvm import te

data = te.placeholder((2, 4), name="data")
counts = te.placeholder((2,), "int32", name="counts")


def call(name, inputs, shapes, dtypes, *options):
    def body(ins, outs):
        return tvm.tir.call_packed(f"tvm.contrib.sort.{name}", *ins, *outs, *options)

    return te.extern(shapes, inputs, body, dtype=dtypes, name=name)


outputs = [
    call("sort", [data], [(2, 4)], ["float32"], 0, True),
    call("argsort", [data], [(2, 4)], ["int32"], 1, False),
    call("argsort_nms", [data, counts], [(2, 4)], ["int32"], 1, False),
    *call("topk", [data], [(2, 2), (2, 2)], ["float32", "int64"], 2, 1, "both", False),
]
run = tvm.build(te.create_schedule([y.op for y in outputs[:4]]), [data, counts, *outputs], "llvm")
arrays = [tvm.nd.empty([int(n) for n in y.shape], y.dtype) for y in outputs]
run(tvm.nd.array(np.array([[3, 1, 3, 2], [0, 5, 5, 1]], "float32")), tvm.nd.array(np.array([2, 3], "int32")), *arrays)
for array in arrays:
    print(array.numpy())

for dtype in ("bool", "int8", "float16"):
    filled = tvm.nd.empty((64,), dtype)
    tvm.get_global_func("tvm.contrib.random.random_fill")(filled)
    print(dtype, np.count_nonzero(filled.numpy()))
