"""A small network with one of each common kind of layer, for tests that need just some model."""

from __future__ import annotations

from typing import Any

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers


def get_net(input_shape: Any = (1, 3, 24, 12), dtype: str = "float32", wtype: str | None = None) -> Any:
    """The result has the shape of the input. The weights have its type."""
    if wtype not in (None, dtype):
        raise InvalidValue(f"the weights have the input's type, {dtype}, so wtype can't be {wtype!r}")
    data = var("data", shape=input_shape, dtype=dtype)
    x = layers.conv(data, "conv", input_shape[1], 3)
    x = layers.norm_relu(op.add(x, data), "bn")
    rows = op.reshape(x, (-1, input_shape[-1]))
    rows = nn.softmax(layers.dense_add_bias(rows, units=input_shape[-1], name="dense"))
    return as_function(op.add(op.reshape_like(rows, data), x))


get_workload = layers.workload(get_net)
