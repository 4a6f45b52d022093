"""Global functions that call themselves twice, and each other."""

import numpy as np

import tvm
from tvm import relay

int32, boolean = relay.scalar_type("int32"), relay.scalar_type("bool")
zero, one, two = (relay.const(n) for n in range(3))
mod = tvm.IRModule()
fibonacci, is_even, is_odd = map(relay.GlobalVar, ["fibonacci", "is_even", "is_odd"])

n, builder = relay.var("n", int32), relay.ScopeBuilder()
with builder.if_scope(n < two):
    builder.ret(n)
with builder.else_scope():
    earlier = builder.let("earlier", fibonacci(n - two))
    builder.ret(earlier + fibonacci(n - one))
mod[fibonacci] = relay.Function([n], builder.get(), int32)

for name, other, at_zero in [(is_even, is_odd, True), (is_odd, is_even, False)]:
    n = relay.var("n", int32)
    mod[name] = relay.Function([n], relay.If(relay.equal(n, zero), relay.const(at_zero), other(n - one)), boolean)

n = relay.var("n", int32)
mod["main"] = relay.Function([n], relay.Tuple([fibonacci(n), is_even(n)]))
run = relay.create_executor("vm", mod=mod, device=tvm.cpu(), target="llvm").evaluate()
for value in (0, 1, 7, 12):
    print(value, [result.numpy().item() for result in run(np.array(value, "int32"))])
