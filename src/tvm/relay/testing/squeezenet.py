"""SqueezeNet (Iandola et al., 2016)."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers
from tvm.relay.testing.init import Workload, create_workload

_VERSIONS = {"1.0": (96, 7, (0, 3, 7)), "1.1": (64, 3, (0, 2, 4))}
"""The stem's channels and window, and the fire modules that come after a pooling."""


def _conv_relu(data: Expr, name: str, channels: int, size: int, stride: int = 1) -> Expr:
    return nn.relu(nn.bias_add(layers.conv(data, name, channels, size, stride), var(f"{name}_bias")))


def get_net(batch_size: int, image_shape: Sequence[int], num_classes: int, version: str, dtype: str) -> Function:
    if version not in _VERSIONS:
        raise InvalidValue(f"SqueezeNet's versions are '1.0' and '1.1', not {version!r}")
    channels, size, pooled = _VERSIONS[version]
    x = _conv_relu(var("data", shape=(batch_size, *image_shape), dtype=dtype), "conv1", channels, size, 2)
    for number in range(8):
        x = nn.max_pool2d(x, pool_size=(3, 3), strides=(2, 2)) if number in pooled else x
        name, width = f"fire{number + 1}", 16 * (number // 2 + 1)
        x = _conv_relu(x, f"{name}_input_conv", width, 1)
        sides = [_conv_relu(x, f"{name}_{side}_conv", 4 * width, n) for side, n in (("left", 1), ("right", 3))]
        x = op.concatenate(sides, 1)
    x = _conv_relu(nn.dropout(x), "conv_final", num_classes, 1)
    return as_function(nn.softmax(nn.batch_flatten(nn.global_avg_pool2d(x))))


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    version: str = "1.0",
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Workload:
    return create_workload(get_net(batch_size, image_shape, num_classes, version, dtype))
