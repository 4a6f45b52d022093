"""A workload's weights depend only on the seed, so a network's result does too."""

import numpy as np

from tvm import relay
from tvm.relay import testing
from tvm.relay.testing.temp_op_attr import TempOpAttr

mod, params = testing.lstm.get_workload(2, 3)
args = [testing.rand("float32", 1, 3) if p.name_hint == "data" else params[p.name_hint] for p in mod["main"].params]
print(relay.create_executor("debug", mod).evaluate()(*args).numpy().round(4))


class Ramp(testing.init.Initializer):
    def _init_weight(self, name, arr):
        arr[:] = np.arange(arr.size).reshape(arr.shape)


net = testing.layers.dense_add_bias(relay.var("data", shape=(1, 2)), units=2, name="fc")
for initializer in (Ramp(), testing.init.Constant(), testing.init.Xavier("uniform", "in", 2)):
    _, params = testing.create_workload(net, initializer, seed=3)
    print({name: value.numpy().ravel().round(4).tolist() for name, value in params.items()})

with TempOpAttr("nn.dense", "TOpPattern", 8):
    print(int(relay.op.get("nn.dense").get_attr("TOpPattern")))
print(int(relay.op.get("nn.dense").get_attr("TOpPattern")))
