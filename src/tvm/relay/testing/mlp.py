"""A perceptron with two hidden layers."""

from __future__ import annotations

from typing import Any

from tvm.relay.expr import var
from tvm.relay.op import nn
from tvm.relay.testing import layers


def get_net(batch_size: int, num_classes: int = 10, image_shape: Any = (1, 28, 28), dtype: str = "float32") -> Any:
    x = nn.batch_flatten(var("data", shape=(batch_size, *image_shape), dtype=dtype))
    for number, units in enumerate((128, 64), start=1):
        x = nn.relu(layers.dense_add_bias(x, units=units, name=f"fc{number}"))
    return layers.classifier(x, "fc3", num_classes)


get_workload = layers.workload(get_net)
