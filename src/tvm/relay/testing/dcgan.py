"""The generator of DCGAN (Radford et al., 2015), which makes images of 64 by 64 pixels."""

from __future__ import annotations

from typing import Any

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers


def get_net(
    batch_size: int,
    oshape: Any = (3, 64, 64),
    ngf: int = 128,
    random_len: int = 100,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Any:
    if tuple(oshape[1:]) != (64, 64):
        raise InvalidValue(f"DCGAN makes images of the shape (channels, 64, 64), not {oshape}")
    x = nn.dense(var("data", shape=(batch_size, random_len), dtype=dtype), var("dense_weight"), units=4 * 4 * ngf * 8)
    x = op.reshape(nn.relu(x), (batch_size, ngf * 8, 4, 4) if layout == "NCHW" else (batch_size, 4, 4, ngf * 8))
    doubling = {"kernel_size": (4, 4), "strides": (2, 2), "padding": (1, 1), "data_layout": layout}
    for number, channels in enumerate((ngf * 4, ngf * 2, ngf), start=2):
        x = layers.conv2d_transpose(x, name=f"g{number}_deconv", channels=channels, **doubling)
        x = layers.norm_relu(x, f"g{number}_batch_norm", layout)
    return as_function(op.tanh(layers.conv2d_transpose(x, name="g5_deconv", channels=oshape[0], **doubling)))


get_workload = layers.workload(get_net)
