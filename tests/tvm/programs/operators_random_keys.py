"""A key is split, and its halves give the numbers that they give in TVM."""

import tvm
from tvm import relay

left, right = relay.TupleWrapper(relay.random.threefry_split(relay.random.threefry_key(7)), 2)
left, uniform = relay.TupleWrapper(relay.random.uniform(left, (2, 4), low=-1.0, high=1.0), 2)
_, words = relay.TupleWrapper(relay.random.threefry_generate(left, (4,)), 2)
_, normal = relay.TupleWrapper(relay.random.normal(right, (4,), mean=10.0), 2)

module = tvm.IRModule.from_expr(relay.Function([], relay.Tuple([uniform, words, normal])))
for result in relay.create_executor("graph", module).evaluate()():
    print(result.dtype, result.numpy())
