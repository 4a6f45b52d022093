"""SqueezeNet (Iandola et al., 2016)."""

from __future__ import annotations

from typing import Any

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_VERSIONS = {"1.0": (96, 7, (0, 3, 7)), "1.1": (64, 3, (0, 2, 4))}
"""The stem's channels and window, and the fire modules that come after a pooling."""


def get_net(
    batch_size: int = 1,
    num_classes: int = 1000,
    version: str = "1.0",
    image_shape: Any = (3, 224, 224),
    dtype: str = "float32",
) -> Any:
    if version not in _VERSIONS:
        raise InvalidValue(f"SqueezeNet's versions are '1.0' and '1.1', not {version!r}")
    channels, size, pooled = _VERSIONS[version]
    x = layers.conv_relu(var("data", shape=(batch_size, *image_shape), dtype=dtype), "conv1", channels, size, 2)
    for number in range(8):
        x = nn.max_pool2d(x, pool_size=(3, 3), strides=(2, 2)) if number in pooled else x
        name, width = f"fire{number + 1}", 16 * (number // 2 + 1)
        x = layers.conv_relu(x, f"{name}_input", width, 1)
        x = op.concatenate(
            [layers.conv_relu(x, f"{name}_{side}", 4 * width, n) for side, n in (("left", 1), ("right", 3))], 1
        )
    x = layers.conv_relu(nn.dropout(x), "conv_final", num_classes, 1)
    return as_function(nn.softmax(nn.batch_flatten(nn.global_avg_pool2d(x))))


get_workload = layers.workload(get_net)
