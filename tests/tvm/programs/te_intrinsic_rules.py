"""Rules of our own for a built-in intrinsic and a new one."""

import numpy as np

import tvm
from tvm import te
from tvm.ir import register_intrin_lowering, register_op_attr

seen = set()


def by_libm(op):
    assert isinstance(op, tvm.tir.Call)
    seen.add(f"{op.op.name} {op.dtype} {len(op.args)}")
    return tvm.tir.call_pure_extern("float32", "asinhf", op.args[0]) if op.dtype == "float32" else op


register_intrin_lowering("tir.asinh", target="llvm", f=by_libm, level=99)
register_op_attr("tir.cube", "TCallEffectKind", tvm.tir.CallEffectKind.Pure)
register_intrin_lowering("tir.cube", target="llvm", f=lambda op: op.args[0] * op.args[0] * op.args[0], level=99)

A = te.placeholder((2, 3), name="A")
k = te.reduce_axis((0, 3), "k")
B = te.compute(A.shape, lambda i, j: te.asinh(A[i, j]), name="B")
C = te.compute((2,), lambda i: te.sum(tvm.tir.call_intrin("float32", "tir.cube", B[i, k]), k), name="C")
s = te.create_schedule(C.op)
s[B].compute_at(s[C], C.op.axis[0])
c = tvm.nd.empty((2,))
tvm.build(s, [A, C], "llvm")(tvm.nd.array(np.arange(6, dtype="float32").reshape(2, 3)), c)
print(c.numpy(), sorted(seen))
