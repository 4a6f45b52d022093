"""A closure that keeps a running total in a reference."""

import numpy as np

import tvm
from tvm import relay

vector = relay.TensorType((3,), "float32")
x, amount = relay.var("x", vector), relay.var("amount", vector)
builder = relay.ScopeBuilder()
total = builder.let("total", relay.RefCreate(relay.zeros((3,), "float32")))
add = builder.let("add", relay.Function([amount], relay.RefWrite(total, relay.RefRead(total) + amount)))
builder.let("first", add(x))
before = builder.let("before", relay.RefRead(total))
builder.let("second", relay.If(relay.sum(x) > relay.const(0.0), add(x * x), add(relay.abs(x))))
builder.ret(relay.Tuple([before, relay.RefRead(total)]))

mod = relay.transform.InferType()(tvm.IRModule.from_expr(relay.Function([x], builder.get())))
print(relay.pretty_print(mod["main"].body.value.checked_type), relay.pretty_print(mod["main"].ret_type))
run = relay.create_executor("debug", mod=mod).evaluate()
for values in ([1, 2, 3], [-4, 0.5, 1]):
    print([result.numpy().tolist() for result in run(np.float32(values))])
