"""A gradient through a call and an if."""

import numpy as np

from tvm import relay
from tvm.relay.testing import run_infer_type

x, limit, t = relay.var("x", shape=(3,)), relay.var("limit", shape=()), relay.var("t", shape=(3,))
cube = relay.Function([t], t * t * t)
y = relay.If(relay.less_equal(relay.sum(x), limit), cube(x), relay.log(x * x))
backward = relay.transform.gradient(run_infer_type(relay.Function([x, limit], y)))

run = relay.create_executor().evaluate(run_infer_type(backward))
for bound in (100, 1):
    y, (dx, dlimit) = run(np.float32([1, 2, 4]), np.array(bound, "float32"))
    print(y.numpy().round(4), dx.numpy().round(4), float(dlimit.numpy()))
