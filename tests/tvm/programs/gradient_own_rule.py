"""A straight-through estimator: rounding is given the gradient of the identity."""

import numpy as np

from tvm import relay
from tvm.relay.testing import run_infer_type


@relay.op.register_gradient("round", level=11)
def straight_through(call, grad):
    print("rule for", call.op.name, call.args[0].checked_type.concrete_shape)
    return [grad]


x = relay.var("x", shape=(3,))
rounded = relay.round(x * relay.const(4.0))
backward = relay.transform.gradient(run_infer_type(relay.Function([x], rounded * rounded)), mode="first_order")
relay.op.get("round").reset_attr("FPrimalGradient")
y, (dx,) = relay.create_executor().evaluate(backward)(np.float32([0.3, -0.7, 1.1]))
print(y.numpy().tolist(), dx.numpy().tolist())
