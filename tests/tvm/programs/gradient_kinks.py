"""What a gradient is where a function has a kink or a tie."""

import numpy as np

from tvm import relay
from tvm.relay.testing import run_infer_type

x = relay.var("x", shape=(1, 1, 2, 2))
cases = [relay.nn.relu(x), relay.abs(x), relay.clip(x, 0, 1), relay.max(x), relay.nn.max_pool2d(x, (2, 2))]
for y in cases:
    backward = relay.transform.gradient(run_infer_type(relay.Function([x], y)), mode="first_order")
    _, (dx,) = relay.create_executor().evaluate(backward)(np.float32([[[[0, 1], [1, -1]]]]))
    print(y.op.name, dx.numpy().ravel().tolist())
