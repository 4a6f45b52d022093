"""A compute whose function calls a tensor intrinsic on parts of tensors."""

import numpy as np

import tvm
from tvm import te


def strided(tensor):
    strides = [te.var("stride"), 1][2 - len(tensor.shape) :]
    return tvm.tir.decl_buffer(tensor.shape, tensor.dtype, offset_factor=1, strides=strides)


def run(s, args):
    arrays = [np.arange(np.prod(list(map(int, x.shape))), dtype="int32").reshape(list(map(int, x.shape))) for x in args]
    arrays = [tvm.nd.array(each % 7) for each in arrays]
    tvm.build(s, args, "llvm")(*arrays)
    print(type(args[-1].op).__name__, len(args[-1].op.axis), len(args[-1].op.reduce_axis), arrays[-1].numpy().tolist())


x, y, scale = te.placeholder((4,), "int32", "x"), te.placeholder((4,), "int32", "y"), te.var("scale")
z = te.compute((4,), lambda i: x[i] * scale + y[i], "z")


def scaled_sum(ins, outs, scalars):
    ib = tvm.tir.ir_builder.create()
    with ib.for_range(0, 4) as i:
        ib.emit(outs[0].vstore([i], ins[0].vload([i]) * scalars[0] + ins[1].vload([i])))
    return ib.get()


axpy = te.decl_tensor_intrin(z.op, scaled_sum, binds={t: strided(t) for t in (x, y, z)}, scalar_params=[scale])
A, B = te.placeholder((3, 8), "int32", "A"), te.placeholder((3, 4), "int32", "B")
C = te.compute((3, 4), lambda i: axpy(A[i, 2:6], B[2 - i, 0:4], i + 2), "C")
run(te.create_schedule(C.op), [A, B, C])

a, b, r = te.placeholder((2, 2), "int32", "a"), te.placeholder((2, 2), "int32", "b"), te.reduce_axis((0, 2), "r")
c = te.compute((2, 2), lambda i, j: te.sum(a[i, r] * b[j, r], r), "c")


def product(ins, outs):
    def loops(resets, adds):
        ib = tvm.tir.ir_builder.create()
        with ib.for_range(0, 2, "i") as i, ib.for_range(0, 2, "j") as j:
            if resets:
                ib.emit(outs[0].vstore([i, j], tvm.tir.const(0, "int32")))
            for k in range(2 * adds):
                ib.emit(outs[0].vstore([i, j], outs[0].vload([i, j]) + ins[0].vload([i, k]) * ins[1].vload([j, k])))
        return ib.get()

    return loops(True, True), loops(True, False), loops(False, True)


gemm = te.decl_tensor_intrin(c.op, product, binds={t: strided(t) for t in (a, b, c)})
A, B = te.placeholder((2, 3, 2, 2), "int32", "A"), te.placeholder((4, 3, 2, 2), "int32", "B")
k = te.reduce_axis((0, 3), "k")
C = te.compute((2, 4, 2, 2), lambda i, j: gemm(A[i, k, 0:2, 0:2], B[j, k, 0:2, 0:2], reduce_axis=k), "C")
s = te.create_schedule(C.op)
outer, inner = s[C].split(C.op.axis[1], 2)
s[C].reorder(outer, C.op.axis[0], k, inner)
run(s, [A, B, C])
