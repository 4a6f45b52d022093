"""MobileNet (Howard et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay.expr import Expr, Function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers
from tvm.relay.testing.init import Workload, create_workload

_BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
"""Each block's channels and stride."""
_SHALLOW_BLOCKS = [*_BLOCKS[:6], (1024, 2), (1024, 2)]


def conv_block(
    data: Expr,
    name: str,
    channels: int,
    kernel_size: Sequence[int] = (3, 3),
    strides: Sequence[int] = (1, 1),
    padding: Sequence[int] = (1, 1),
    epsilon: float = 1e-5,
    layout: str = "NCHW",
) -> Expr:
    """As in TVM, whose weights must fit, its batch norm is along axis 1 in any layout."""
    x = layers.conv(data, f"{name}_conv", channels, tuple(kernel_size), strides, layout, padding=padding)
    return layers.norm_relu(x, f"{name}_bn", epsilon=epsilon)


def separable_conv_block(
    data: Expr,
    name: str,
    depthwise_channels: int,
    pointwise_channels: int,
    kernel_size: Sequence[int] = (3, 3),
    downsample: bool = False,
    padding: Sequence[int] = (1, 1),
    epsilon: float = 1e-5,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Expr:
    width, kernel_layout = depthwise_channels, layers.conv_kernel_layout(layout, True)
    sizes = dict(zip("OIHW", (width, 1, *kernel_size), strict=True))
    weight = var(f"{name}_weight", shape=[sizes[axis] for axis in kernel_layout], dtype=dtype)
    strides, norm = (2, 2) if downsample else (1, 1), {"axis": layout.index("C"), "epsilon": epsilon}
    window = {"kernel_size": kernel_size, "strides": strides, "padding": padding}
    x = nn.conv2d(data, weight, channels=width, groups=width, data_layout=layout, kernel_layout=kernel_layout, **window)
    x = layers.conv(layers.norm_relu(x, f"{name}_bn1", **norm), f"{name}_conv2", pointwise_channels, 1, 1, layout)
    return layers.norm_relu(x, f"{name}_bn2", **norm)


def mobile_net(
    num_classes: int = 1000,
    data_shape: Sequence[int] = (1, 3, 224, 224),
    dtype: str = "float32",
    alpha: float = 1.0,
    is_shallow: bool = False,
    layout: str = "NCHW",
) -> Function:
    """`alpha` scales the numbers of channels."""
    width = int(32 * alpha)
    x = conv_block(var("data", shape=data_shape, dtype=dtype), "conv_block_1", width, strides=(2, 2), layout=layout)
    for number, (full, stride) in enumerate(_SHALLOW_BLOCKS if is_shallow else _BLOCKS, start=1):
        name, channels = f"separable_conv_block_{number}", int(full * alpha)
        x = separable_conv_block(x, name, width, channels, downsample=stride == 2, layout=layout, dtype=dtype)
        width = channels
    return layers.classifier(nn.global_avg_pool2d(x, layout=layout), "fc", num_classes)


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Workload:
    return create_workload(mobile_net(num_classes, (batch_size, *image_shape), dtype, layout=layout))
