"""The gradients that are operators of their own, and a numerical check of a pooling's."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.testing import check_grad

random = np.random.RandomState(2)
x = relay.const(random.randint(-9, 9, (1, 2, 5, 5)).astype("float32"))
g = relay.const(random.randint(-9, 9, (1, 2, 3, 3)).astype("float32"))
window = {"pool_size": (3, 3), "strides": (2, 2), "padding": (1, 1)}
results = [relay.nn.max_pool2d_grad(g, x, **window), relay.nn.avg_pool2d_grad(g, x, count_include_pad=True, **window)]
for result in relay.create_executor().evaluate(relay.Tuple(results)):
    print(result.numpy()[0, 1].round(3) + 0)

weight = relay.nn.conv2d_backward_weight(g, x, strides=(2, 2), padding=(1, 1), kernel_size=(3, 3), channels=2)
mod = tvm.IRModule.from_expr(weight)
print(relay.create_executor("graph", mod).evaluate()().numpy().ravel().tolist())

image = relay.var("image", shape=(1, 1, 4, 4), dtype="float64")
check_grad(relay.Function([image], relay.nn.avg_pool2d(image, (2, 2))), target_devices=[("llvm", tvm.cpu())])
print("checked")
