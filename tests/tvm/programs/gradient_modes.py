"""The type of a gradient, and what each mode makes of a result that is a tuple."""

import numpy as np

from tvm import relay
from tvm.relay.testing import run_infer_type

x, y = relay.var("x", shape=(2, 2)), relay.var("y", shape=(2,))
function = run_infer_type(relay.Function([x, y], relay.Tuple([x * y, relay.sum(x)])))

for mode in ("first_order", "higher_order"):
    backward = run_infer_type(relay.transform.gradient(function, mode=mode))
    results, gradients = backward.ret_type.fields
    print(mode, [kind.concrete_shape for kind in results.fields], [kind.concrete_shape for kind in gradients.fields])
    _, (dx, dy) = relay.create_executor().evaluate(backward)(np.float32([[1, 2], [3, 4]]), np.float32([10, 20]))
    print(dx.numpy().tolist(), dy.numpy().tolist())
