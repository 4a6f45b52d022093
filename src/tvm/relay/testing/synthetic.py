"""A small network with one of each common kind of layer, for tests that need just some model."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay import op
from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers
from tvm.relay.testing.init import Constant, Workload, create_workload


def get_net(input_shape: Sequence[int] = (1, 3, 24, 12), dtype: str = "float32", wtype: str | None = None) -> Function:
    """The result has the shape of the input. `wtype` is the type of the weights, if that is not `dtype`."""
    data, channels, width = var("data", shape=input_shape, dtype=dtype), input_shape[1], input_shape[3]

    def weight(name: str, *shape: int) -> Expr:
        variable = var(f"{name}_weight", shape=shape, dtype=wtype or dtype)
        return variable if wtype in (None, dtype) else op.cast(variable, dtype)

    def block(x: Expr, suffix: str) -> Expr:
        rows = nn.relu(nn.dense(op.reshape(x, (-1, width)), weight(f"dense{suffix}", width, width)))
        image = nn.conv2d(x, weight(f"conv{suffix}", channels, channels, 3, 3), padding=1, kernel_size=3)
        return op.add(op.reshape_like(rows, data), nn.softmax(image))

    x = layers.batch_norm_infer(nn.bias_add(block(data, ""), var("bias")), name="batch_norm")
    return as_function(block(x, "2"))


def get_workload(
    input_shape: Sequence[int] = (1, 3, 24, 12), dtype: str = "float32", wtype: str | None = None
) -> Workload:
    return create_workload(get_net(input_shape, dtype, wtype), Constant())
