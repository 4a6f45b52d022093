"""Indices between layouts, a float's neighbours, and fixed-point scales for each channel."""

import numpy as np

import tvm
from tvm import te, tir

blocked = tir.layout("NCHW16c")
print(blocked, len(blocked), blocked[-1], "c" in blocked, "w" in blocked, blocked.index_of("c"), blocked.index_of("x"))
print([blocked.factor_of(axis) for axis in "NCc"], tir.bijective_layout("NCHW", "ABC"))
for old, new, index, shape in [("NCHW", blocked, [0, 18, 6, 5], [1, 33, 7, 6]), ("NC4c", "CN8c", [1, 2, 3], [2, 3, 4])]:
    both = tir.bijective_layout(old, new)
    there, size = both.forward_index(index), both.forward_shape(shape)
    print([list(map(int, x)) for x in (there, both.backward_index(there), size, both.backward_shape(size))])


def run(function, *arrays):
    inputs = [te.placeholder(x.shape, str(x.dtype)) for x in arrays]
    result = te.compute(arrays[0].shape, lambda i: function(*(x[i] for x in inputs)))
    out = tvm.nd.empty(arrays[0].shape, result.dtype)
    tvm.build(te.create_schedule(result.op), [*inputs, result], "llvm")(*map(tvm.nd.array, arrays), out)
    return out.numpy()


x, y = np.float32([1, 1, -2, -2, 0, 0, 3, np.inf, 1]), np.float32([2, 0, 5, -9, 1, -1, 3, 0, np.nan])
near = run(tir.nextafter, x, y)
print(near[:-1].view("uint32").tolist(), near[-1])

numbers = np.int32([[100, -250, 99999, 7], [1518500250, 1200000000, 2**30, 2**30], [0, 1, 2, 0], [3, 0, 1, 1]])
for flags in [(1, 1), (0, 1), (1, 0)]:
    fixed = [tir.const(31), *(tir.const(flag, "bool") for flag in flags)]
    print(run(lambda *each, fixed=fixed: tir.q_multiply_shift_per_axis(*each, *fixed), *numbers))
print(int(tir.Add(tir.IntImm("int32", 2, None), tir.const(3), None).dtype == "int32"))
