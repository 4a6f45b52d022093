"""An int8 block: a transposed convolution, an activation and pooling, with two ways to round."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay import const, qnn

random = np.random.RandomState(0)
image, weights = (random.randint(-20, 20, shape).astype("int8") for shape in [(1, 2, 3, 3), (2, 1, 2, 2)])
steps = const(2.0), const(3)

for rounding in ("UPWARD", "TONEAREST"):
    with qnn.op.requantize_config(rounding=rounding):
        x = relay.var("x", shape=image.shape, dtype="int8")
        zeros_and_scales = const(1), const(0), const(1.0), const(0.5)
        y = qnn.op.conv2d_transpose(x, const(weights), *zeros_and_scales, channels=1, kernel_size=(2, 2))
        y = qnn.op.requantize(y, const(0.5), const(0), *steps, out_dtype="int8")
        z = qnn.op.leaky_relu(y, 0.25, *steps, *steps)
        z = qnn.op.avg_pool2d(z, *steps, *steps, (2, 2), (2, 2), (0, 0), (1, 1), layout="NCHW")
        results = relay.create_executor("graph", tvm.IRModule.from_expr(relay.Tuple([y, z]))).evaluate()(image)
    print(rounding, *(result.numpy().ravel() for result in results))
