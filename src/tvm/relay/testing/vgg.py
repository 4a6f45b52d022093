"""VGG (Simonyan and Zisserman, 2014)."""

from __future__ import annotations

from typing import Any

from tvm.error import InvalidValue
from tvm.relay.expr import var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def get_net(
    batch_size: int,
    num_classes: int = 1000,
    image_shape: Any = (3, 224, 224),
    dtype: str = "float32",
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Any:
    if num_layers not in _CONVOLUTIONS:
        raise InvalidValue(f"VGG has 11, 13, 16 or 19 layers, not {num_layers}")
    x = var("data", shape=(batch_size, *image_shape), dtype=dtype)
    for stage, count in enumerate(_CONVOLUTIONS[num_layers], start=1):
        for name in (f"{stage}_{n + 1}" for n in range(count)):
            x = nn.bias_add(layers.conv(x, f"conv{name}", min(32 << stage, 512), 3), var(f"conv{name}_bias"))
            x = layers.norm_relu(x, f"bn{name}") if batch_norm else nn.relu(x)
        x = nn.max_pool2d(x, pool_size=(2, 2), strides=(2, 2))
    for name in ("fc6", "fc7"):
        x = nn.dropout(nn.relu(layers.dense_add_bias(nn.batch_flatten(x), units=4096, name=name)))
    return layers.classifier(x, "fc8", num_classes)


get_workload = layers.workload(get_net)
