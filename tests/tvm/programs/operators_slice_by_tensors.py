"""One kernel cuts any window, since the bounds are tensors and the result's array gives the sizes."""

import numpy as np

import tvm
from tvm import te, topi

image = te.placeholder((4, 5), name="image")
bounds = [te.placeholder((2,), "int64", name) for name in ("begin", "end", "strides")]
window = topi.strided_slice(image, *bounds) + 1
with tvm.target.Target("llvm"):
    s = topi.x86.schedule_injective(window)
cut = tvm.build(s, [image, *bounds, window], "llvm")

data = np.arange(20, dtype="float32").reshape(4, 5)
for begin, end, strides in [([1, 0], [3, 5], [1, 2]), ([3, 1], [0, 2], [-1, 1])]:
    result = tvm.nd.empty(data[tuple(map(slice, begin, end, strides))].shape)
    cut(tvm.nd.array(data), *(tvm.nd.array(np.int64(x)) for x in (begin, end, strides)), result)
    print(result.numpy())
