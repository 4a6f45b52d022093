"""A program that looks at its own expressions and schedule."""

import tvm
from tvm import te

A = te.placeholder((8, 8), "float", name="A")
k = te.reduce_axis((0, 8), "k")
with te.tag_scope("scale"):
    B = te.compute((8, 8), lambda i, j: te.exp(A[i, j]) * 2, name="B")
C = te.compute((8,), lambda i: te.sum(B[i, k], k), name="C")
print(A.dtype, B.op.tag, [x.name for x in C.op.input_tensors], isinstance(A, tvm.Object))

call, total = B.op.body[0].a, C.op.body[0]
print(call.op.name, isinstance(call.args[0], tvm.tir.ProducerLoad), call.args[0].producer.name)
print(isinstance(total, tvm.tir.Reduce), [axis.var.name for axis in total.axis], total.source[0].producer.name)

s = te.create_schedule(C.op)
outer, inner = s[C].split(C.op.axis[0], factor=4)
s[C].parallel(outer)
s[C].unroll(inner)
s[B].compute_at(s[C], outer)
print([(int(stage.attach_type), len(stage.all_iter_vars)) for stage in s.stages])
print(s[B].attach_stage.op.name, s[B].attach_ivar.same_as(outer), s[C].attach_stage)
(split,) = s[C].relations
print(isinstance(split, te.schedule.Split), int(split.factor), split.nparts, split.inner.same_as(inner))
print([int(s[C].iter_var_attrs[axis].iter_type) for axis in (outer, inner)])
print(type(te.var("h") + te.placeholder((), "int")).__name__)
