"""Calibrates on a dataset whose values are far outside the default global scale."""

import numpy as np

import tvm
from tvm import relay

random = np.random.RandomState(1)
weights = relay.const(random.uniform(-1, 1, (8, 8, 3, 3)).astype("float32"))
data = relay.var("data", shape=(1, 8, 32, 32))
mod = tvm.IRModule.from_expr(relay.nn.conv2d(data, weights, channels=8, kernel_size=(3, 3)))
images = (random.randn(9, 1, 8, 32, 32) * 30).astype("float32")


def dataset():
    for image in images[1:]:
        yield {"data": image}


def run(module):
    return relay.create_executor("graph", module, tvm.cpu(), "llvm").evaluate()(images[0]).numpy()


exact = run(mod)
for mode in ("global_scale", "kl_divergence", "percentile"):
    with relay.quantize.qconfig(calibrate_mode=mode, weight_scale="max", skip_conv_layers=[]):
        quantized = relay.quantize.quantize(mod, dataset=dataset())
    print(mode, np.linalg.norm(run(quantized) - exact) / np.linalg.norm(exact) < 0.05)
