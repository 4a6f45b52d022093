"""Loops whose length comes from data: Collatz's sequence, gathered in a tensor that grows."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.loops import while_loop


def int32(value):
    return relay.const(value, "int32")


def step(n, seen):
    following = relay.If(relay.equal(relay.mod(n, int32(2)), int32(0)), n / int32(2), n * int32(3) + int32(1))
    return following, relay.concatenate([seen, relay.reshape(following, (1,))], axis=0)


variables = [relay.var("n", shape=(), dtype="int32"), relay.var("seen", shape=(relay.Any(),), dtype="int32")]
loop = while_loop(lambda n, seen: n > int32(1), variables, step)
start = relay.var("start", shape=(), dtype="int32")
main = relay.Function([start], relay.TupleGetItem(loop(start, relay.reshape(start, (1,))), 1))
mod = relay.transform.InferType()(tvm.IRModule.from_expr(main))
print(relay.pretty_print(mod["main"].checked_type))

vm = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
print(vm.run(1).numpy().tolist(), vm.run(np.array(6, "int32")).numpy().tolist())
longest = vm.run(27).numpy()
print(len(longest), longest.max())
