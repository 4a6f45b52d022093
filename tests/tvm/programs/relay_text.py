"""A program written as text, printed, read again and run."""

import numpy as np

import tvm
from tvm import relay

SOURCE = """
#[version = "0.0.5"]
def @halve(%x: Tensor[(?, 2), float32], %times: int32) -> Tensor[(?, 2), float32] {
  if (%times <= 0) { %x } else { @halve(%x / 2f, %times - 1) }  // a loop
}

def @main(%x: Tensor[(?, 2), float32], %times: int32) {
  let %y = nn.leaky_relu(%x, alpha=0.5f);
  %0 = @halve(%y, %times);
  (sum(%0, axis=[0]), cast(%0, dtype="int32"))
}
"""
mod = relay.fromtext(SOURCE)
print(mod.astext(show_meta_data=False, annotate=lambda expr: ""))
print(tvm.ir.structural_equal(tvm.relay.parse(mod.astext()), mod))

vm = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
print([result.numpy().tolist() for result in vm.run(np.float32([[16, -40], [6, 100], [1, 2]]), 2)])

image = relay.var("image", shape=(1, 2, 6, 6))
weight = relay.const(np.ones((4, 2, 3, 3), "float32"))
net = relay.nn.max_pool2d(relay.nn.conv2d(image, weight, padding=(1, 1)), pool_size=(2, 2), strides=(2, 2))
net = relay.transform.InferType()(tvm.IRModule.from_expr(net))
print(net)
print(tvm.ir.structural_equal(relay.parse(net.astext(show_meta_data=True)), net))
