"""MobileNet (Howard et al., 2017)."""

from __future__ import annotations

from typing import Any

from tvm.relay.expr import var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
"""Each block's channels and stride."""


def get_net(
    batch_size: int = 1,
    num_classes: int = 1000,
    image_shape: Any = (3, 224, 224),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Any:
    x, width = var("data", shape=(batch_size, *image_shape), dtype=dtype), 32
    x = layers.norm_relu(layers.conv(x, "conv_block_1_conv", width, 3, 2, layout), "conv_block_1_bn", layout)
    for number, (channels, stride) in enumerate(_BLOCKS, start=1):
        name = f"separable_conv_block_{number}"
        x = layers.norm_relu(layers.conv(x, name, width, 3, stride, layout, groups=width), f"{name}_bn1", layout)
        x = layers.norm_relu(layers.conv(x, f"{name}_conv2", channels, 1, 1, layout), f"{name}_bn2", layout)
        width = channels
    return layers.classifier(nn.global_avg_pool2d(x, layout=layout), "fc", num_classes)


get_workload = layers.workload(get_net)
