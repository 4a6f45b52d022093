"""ResNet with pre-activation (He et al., 2016). Given the layout of a video, it is that of `resnet_3d`."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import Expr, Function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers
from tvm.relay.testing.init import Workload, create_workload

_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    269: (3, 30, 48, 8),
}


def _norm(layout: str) -> dict[str, float]:
    """As in TVM, whose weights must fit, a video's batch norms are along axis 1 in any layout."""
    return {"axis": 1 if "D" in layout else layout.index("C"), "epsilon": 2e-5}


def residual_unit(
    data: Expr,
    num_filter: int,
    stride: int | Sequence[int],
    dim_match: bool,
    name: str,
    bottle_neck: bool = True,
    data_layout: str = "NCHW",
    kernel_layout: str = "IOHW",
) -> Expr:
    """Without `dim_match`, the shortcut is a convolution too."""

    def conv(x: Expr, role: str, channels: int, size: int, step: int | Sequence[int]) -> Expr:
        return layers.conv(x, f"{name}_{role}", channels, size, step, data_layout, kernel_layout=kernel_layout)

    narrow = num_filter // 4
    steps = [(narrow, 1), (narrow, 3), (num_filter, 1)] if bottle_neck else [(num_filter, 3)] * 2
    x = shortcut = data
    for number, (channels, size) in enumerate(steps, start=1):
        x = layers.norm_relu(x, f"{name}_bn{number}", **_norm(data_layout))
        if number == 1 and not dim_match:
            shortcut = conv(x, "sc", num_filter, 1, stride)
        x = conv(x, f"conv{number}", channels, size, stride if number == 1 else 1)
    return op.add(x, shortcut)


def resnet(
    units: Sequence[int],
    num_stages: int,
    filter_list: Sequence[int],
    num_classes: int,
    data_shape: Sequence[int],
    bottle_neck: bool = True,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Function:
    """`units` has a count for each stage, and `filter_list` the channels of the stem and then of each stage."""
    if not len(units) == num_stages < len(filter_list):
        raise InvalidValue(f"{num_stages} stages need as many numbers of units, and one more of filters")
    is_video, kernel_layout = "D" in layout, layers.conv_kernel_layout(layout)
    x: Expr = var("data", shape=data_shape, dtype=dtype)
    x = layers.batch_norm_infer(x, name="bn_data", scale=False, **_norm(layout))
    if data_shape[layout.index("H")] <= 32:
        x = layers.conv(x, "conv0", filter_list[0], 3, 1, layout)
    else:
        x = layers.conv(x, "conv0", filter_list[0], (3, 7, 7) if is_video else 7, (1, 2, 2) if is_video else 2, layout)
        x = layers.norm_relu(x, "bn0", **_norm(layout))
        x = x if is_video else nn.max_pool2d(x, pool_size=(3, 3), strides=(2, 2), padding=(1, 1), layout=layout)
    for stage, count in enumerate(units, start=1):
        for unit in range(1, count + 1):
            name, stride = f"stage{stage}_unit{unit}", 2 if unit == 1 and stage > 1 else 1
            x = residual_unit(x, filter_list[stage], stride, unit > 1, name, bottle_neck, layout, kernel_layout)
    pool = nn.global_avg_pool3d if is_video else nn.global_avg_pool2d
    return layers.classifier(pool(layers.norm_relu(x, "bn1", **_norm(layout)), layout=layout), "fc1", num_classes)


def get_net(
    batch_size: int,
    num_classes: int,
    num_layers: int = 50,
    image_shape: Sequence[int] = (3, 224, 224),
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Function:
    shape = (batch_size, *image_shape)
    is_small = shape[layout.index("H")] <= 28
    bottleneck = num_layers >= (164 if is_small else 50)
    per_stage, rest = divmod(num_layers - 2, 9 if bottleneck else 6)
    if rest if is_small else num_layers not in _UNITS:
        raise InvalidValue(f"there is no ResNet of {num_layers} layers for images of this size")
    stem, units = (16, [per_stage] * 3) if is_small else (64, _UNITS[num_layers])
    filters = [stem, *((stem << n) * (4 if bottleneck else 1) for n in range(len(units)))]
    return resnet(units, len(units), filters, num_classes, shape, bottleneck, layout, dtype)


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Sequence[int] = (3, 224, 224),
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Workload:
    return create_workload(get_net(batch_size, num_classes, num_layers, image_shape, layout, dtype))
