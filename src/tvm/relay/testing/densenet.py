"""TVM's variant of DenseNet (Huang et al., 2017): a block is a chain of layers, joined at its end."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_SIZES = {
    121: (64, 32, (6, 12, 24, 16)),
    161: (96, 48, (6, 12, 36, 24)),
    169: (69, 32, (6, 12, 32, 32)),
    201: (64, 32, (6, 12, 48, 32)),
}
"""The stem's channels, the growth rate, and each block's layers. TVM does have 69."""


def get_net(
    densenet_size: int = 121,
    classes: int = 1000,
    batch_size: int = 4,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Function:
    if densenet_size not in _SIZES:
        raise InvalidValue(f"DenseNet has 121, 161, 169 or 201 layers, not {densenet_size}")
    channels, growth, blocks = _SIZES[densenet_size]
    x = layers.conv(var("data", shape=(batch_size, *image_shape), dtype=dtype), "conv1", channels, 7, 2)
    x = nn.max_pool2d(layers.norm_relu(x, "batch1"), pool_size=(3, 3), strides=(2, 2), padding=(1, 1))
    for block, count in enumerate(blocks):
        if block:
            channels //= 2
            x = layers.conv(layers.norm_relu(x, f"batch_t_{block - 1}"), f"conv_t_{block - 1}", channels, 1)
            x = nn.avg_pool2d(x, pool_size=(2, 2), strides=(2, 2))
        results = []
        for name in (f"{block}_{n}" for n in range(count)):
            x = layers.conv(layers.norm_relu(x, f"batch_1_{name}"), f"conv2d_1_{name}", 4 * growth, 1)
            x = layers.conv(layers.norm_relu(x, f"batch_2_{name}"), f"conv2d_2_{name}", growth, 3)
            results.append(x)
        x, channels = op.concatenate(results, 1), channels + count * growth
    features = nn.batch_flatten(nn.avg_pool2d(layers.norm_relu(x, "batch2"), pool_size=(7, 7)))
    return as_function(layers.dense_add_bias(features, units=classes, name="dense"))


get_workload = layers.workload(get_net)
