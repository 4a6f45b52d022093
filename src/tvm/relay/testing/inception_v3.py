"""Inception v3 (Szegedy et al., 2016), for images of 299 by 299 pixels."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ops.rules import one_of
from tvm.relay import op
from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers

Pair = Sequence[int]
_POINT, _SQUARE, _ROW, _COLUMN = (1, 1), (3, 3), (1, 7), (7, 1)


def Conv(
    data: Expr,
    num_filter: int,
    kernel: Pair = (1, 1),
    stride: Pair = (1, 1),
    pad: Pair = (0, 0),
    name: str | None = None,
    suffix: str = "",
) -> Expr:
    """With a batch norm and a ReLU."""
    x = layers.conv(data, f"{name}{suffix}_conv1", int(num_filter), tuple(kernel), stride, padding=pad)
    return layers.norm_relu(x, f"{name}{suffix}_bn", epsilon=2e-5, scale=False)


def Pooling(data: Expr, kernel: Pair, stride: Pair, pad: Pair, pool_type: str, name: str) -> Expr:
    """A pooling has no weights for `name` to name."""
    one_of(pool_type, ("max", "avg"), "pool_type")
    if pool_type == "max":
        return nn.max_pool2d(data, pool_size=kernel, strides=stride, padding=pad)
    return nn.avg_pool2d(data, pool_size=kernel, strides=stride, padding=pad, count_include_pad=True)


def _tower(x: Expr, name: str, *steps: tuple[int, Pair], halves: bool = False) -> Expr:
    """Convolutions, each of some channels and a window, that keep the size. The last may halve it."""
    for n, (channels, kernel) in enumerate(steps):
        is_strided = halves and n == len(steps) - 1
        stride, pad = ((2, 2), (0, 0)) if is_strided else ((1, 1), [size // 2 for size in kernel])
        x = Conv(x, channels, kernel, stride, pad, name, f"_conv_{n}" if n else "_conv")
    return x


def _pooled(data: Expr, pool: str, channels: int, name: str) -> Expr:
    return _tower(Pooling(data, _SQUARE, (1, 1), (1, 1), pool, name), f"{name}_tower_2", (channels, _POINT))


def _forked(x: Expr, name: str, row_channels: int, column_channels: int) -> list[Expr]:
    return [
        Conv(x, row_channels, (1, 3), pad=(0, 1), name=name, suffix="_mixed_conv"),
        Conv(x, column_channels, (3, 1), pad=(1, 0), name=name, suffix="_mixed_conv_1"),
    ]


def Inception7A(
    data: Expr,
    num_1x1: int,
    num_3x3_red: int,
    num_3x3_1: int,
    num_3x3_2: int,
    num_5x5_red: int,
    num_5x5: int,
    pool: str,
    proj: int,
    name: str,
) -> Expr:
    wide = _tower(data, f"{name}_tower", (num_5x5_red, _POINT), (num_5x5, (5, 5)))
    deep = _tower(data, f"{name}_tower_1", (num_3x3_red, _POINT), (num_3x3_1, _SQUARE), (num_3x3_2, _SQUARE))
    return op.concatenate([_tower(data, name, (num_1x1, _POINT)), wide, deep, _pooled(data, pool, proj, name)], 1)


def Inception7B(
    data: Expr, num_3x3: int, num_d3x3_red: int, num_d3x3_1: int, num_d3x3_2: int, pool: str, name: str
) -> Expr:
    steps = (num_d3x3_red, _POINT), (num_d3x3_1, _SQUARE), (num_d3x3_2, _SQUARE)
    towers = _tower(data, name, (num_3x3, _SQUARE), halves=True), _tower(data, f"{name}_tower", *steps, halves=True)
    return op.concatenate([*towers, Pooling(data, _SQUARE, (2, 2), (0, 0), pool, name)], 1)


def Inception7C(
    data: Expr,
    num_1x1: int,
    num_d7_red: int,
    num_d7_1: int,
    num_d7_2: int,
    num_q7_red: int,
    num_q7_1: int,
    num_q7_2: int,
    num_q7_3: int,
    num_q7_4: int,
    pool: str,
    proj: int,
    name: str,
) -> Expr:
    double = _tower(data, f"{name}_tower", (num_d7_red, _POINT), (num_d7_1, _ROW), (num_d7_2, _COLUMN))
    steps = (num_q7_red, _POINT), (num_q7_1, _COLUMN), (num_q7_2, _ROW), (num_q7_3, _COLUMN), (num_q7_4, _ROW)
    towers = _tower(data, name, (num_1x1, _POINT)), double, _tower(data, f"{name}_tower_1", *steps)
    return op.concatenate([*towers, _pooled(data, pool, proj, name)], 1)


def Inception7D(
    data: Expr,
    num_3x3_red: int,
    num_3x3: int,
    num_d7_3x3_red: int,
    num_d7_1: int,
    num_d7_2: int,
    num_d7_3x3: int,
    pool: str,
    name: str,
) -> Expr:
    short = _tower(data, f"{name}_tower", (num_3x3_red, _POINT), (num_3x3, _SQUARE), halves=True)
    steps = (num_d7_3x3_red, _POINT), (num_d7_1, _ROW), (num_d7_2, _COLUMN), (num_d7_3x3, _SQUARE)
    deep = _tower(data, f"{name}_tower_1", *steps, halves=True)
    return op.concatenate([short, deep, Pooling(data, _SQUARE, (2, 2), (0, 0), pool, name)], 1)


def Inception7E(
    data: Expr,
    num_1x1: int,
    num_d3_red: int,
    num_d3_1: int,
    num_d3_2: int,
    num_3x3_d3_red: int,
    num_3x3: int,
    num_3x3_d3_1: int,
    num_3x3_d3_2: int,
    pool: str,
    proj: int,
    name: str,
) -> Expr:
    short = _forked(_tower(data, f"{name}_tower", (num_d3_red, _POINT)), f"{name}_tower", num_d3_1, num_d3_2)
    stem = _tower(data, f"{name}_tower_1", (num_3x3_d3_red, _POINT), (num_3x3, _SQUARE))
    deep = _forked(stem, f"{name}_tower_1", num_3x3_d3_1, num_3x3_d3_2)
    return op.concatenate([_tower(data, name, (num_1x1, _POINT)), *short, *deep, _pooled(data, pool, proj, name)], 1)


def get_net(
    batch_size: int = 1, num_classes: int = 1000, image_shape: Sequence[int] = (3, 299, 299), dtype: str = "float32"
) -> Function:
    x = Conv(var("data", shape=(batch_size, *image_shape), dtype=dtype), 32, _SQUARE, (2, 2), name="conv")
    x = Conv(Conv(x, 32, _SQUARE, name="conv_1"), 64, _SQUARE, pad=(1, 1), name="conv_2")
    x = Conv(Pooling(x, _SQUARE, (2, 2), (0, 0), "max", "pool"), 80, name="conv_3")
    x = Pooling(Conv(x, 192, _SQUARE, name="conv_4"), _SQUARE, (2, 2), (0, 0), "max", "pool1")
    for name, projected in (("mixed", 32), ("mixed_1", 64), ("mixed_2", 64)):
        x = Inception7A(x, 64, 64, 96, 96, 48, 64, "avg", projected, name)
    x = Inception7B(x, 384, 64, 96, 96, "max", "mixed_3")
    for number, n in enumerate((128, 160, 160, 192), start=4):
        x = Inception7C(x, 192, n, n, 192, n, n, n, n, 192, "avg", 192, f"mixed_{number}")
    x = Inception7D(x, 192, 320, 192, 192, 192, 192, "max", "mixed_8")
    for name, pool in (("mixed_9", "avg"), ("mixed_10", "max")):
        x = Inception7E(x, 320, 384, 384, 384, 448, 384, 384, 384, pool, 192, name)
    features = nn.batch_flatten(Pooling(x, (8, 8), (1, 1), (0, 0), "avg", "global_pool"))
    return as_function(nn.softmax(layers.dense_add_bias(features, bias=var("fc2_bias"), units=num_classes, name="fc1")))


get_workload = layers.workload(get_net)
