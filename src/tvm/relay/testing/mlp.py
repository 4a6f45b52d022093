"""A perceptron with two hidden layers."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay.expr import Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers


def get_net(
    batch_size: int, num_classes: int = 10, image_shape: Sequence[int] = (1, 28, 28), dtype: str = "float32"
) -> Function:
    x = nn.batch_flatten(var("data", shape=(batch_size, *image_shape), dtype=dtype))
    for number, units in enumerate((128, 64), start=1):
        x = nn.relu(layers.dense_add_bias(x, units=units, name=f"fc{number}"))
    return as_function(nn.softmax(layers.dense_add_bias(x, units=num_classes, name="fc3")))


get_workload = layers.workload(get_net)
