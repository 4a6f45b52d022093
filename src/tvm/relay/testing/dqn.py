"""The deep Q-network that played Atari games (Mnih et al., 2015)."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_CONVOLUTIONS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
"""Each one's channels, window and stride."""


def get_net(
    batch_size: int,
    num_actions: int = 18,
    image_shape: Sequence[int] = (4, 84, 84),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Function:
    x: Expr = var("data", shape=(batch_size, *image_shape), dtype=dtype)
    for number, (channels, size, stride) in enumerate(_CONVOLUTIONS, start=1):
        x = layers.conv(x, f"conv{number}", channels, size, stride, layout, padding=(0, 0))
        x = nn.relu(nn.bias_add(x, var(f"conv{number}_bias"), layout.index("C")))
    x = nn.relu(layers.dense_add_bias(nn.batch_flatten(x), units=512, name="dense1"))
    return as_function(layers.dense_add_bias(x, units=num_actions, name="dense2"))


get_workload = layers.workload(get_net)
