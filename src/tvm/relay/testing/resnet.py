"""ResNet with pre-activation (He et al., 2016), for images and for videos."""

from __future__ import annotations

from typing import Any

from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import var
from tvm.relay.op import nn
from tvm.relay.testing import layers

_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    269: (3, 30, 48, 8),
}
_EPSILON = 2e-5


def _unit(x: Any, name: str, channels: int, stride: int, layout: str, *, first: bool, bottleneck: bool) -> Any:
    steps = [(channels // 4, 1), (channels // 4, 3), (channels, 1)] if bottleneck else [(channels, 3)] * 2
    shortcut = x
    for number, (width, size) in enumerate(steps, start=1):
        x = layers.norm_relu(x, f"{name}_bn{number}", layout, _EPSILON)
        if first and number == 1:
            shortcut = layers.conv(x, f"{name}_sc", channels, 1, stride, layout)
        x = layers.conv(x, f"{name}_conv{number}", width, size, stride if number == 1 else 1, layout)
    return op.add(x, shortcut)


def _stages(depth: int, small: bool) -> tuple[int, list[tuple[int, int]], bool]:
    """The stem's channels, each stage's units and channels, and whether the units are bottlenecks."""
    bottleneck = depth >= (164 if small else 50)
    per_stage, rest = divmod(depth - 2, 9 if bottleneck else 6)
    if rest if small else depth not in _UNITS:
        raise InvalidValue(f"there is no ResNet of {depth} layers for images of this size")
    stem, units = (16, [per_stage] * 3) if small else (64, _UNITS[depth])
    return stem, [(count, (stem << n) * (4 if bottleneck else 1)) for n, count in enumerate(units)], bottleneck


def get_net(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Any = (3, 224, 224),
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Any:
    shape, video = (batch_size, *image_shape), "D" in layout
    height, axis = shape[layout.index("H")], layout.index("C")
    stem, stages, bottleneck = _stages(num_layers, small=height <= 28)
    x = var("data", shape=shape, dtype=dtype)
    x = layers.batch_norm_infer(x, name="bn_data", axis=axis, epsilon=_EPSILON, scale=False)
    if height <= 32:
        x = layers.conv(x, "conv0", stem, 3, 1, layout)
    else:
        x = layers.conv(x, "conv0", stem, (3, 7, 7) if video else 7, (1, 2, 2) if video else 2, layout)
        x = layers.norm_relu(x, "bn0", layout, _EPSILON)
        x = x if video else nn.max_pool2d(x, pool_size=(3, 3), strides=(2, 2), padding=(1, 1), layout=layout)
    for stage, (units, channels) in enumerate(stages, start=1):
        for unit in range(1, units + 1):
            stride = 2 if unit == 1 and stage > 1 else 1
            x = _unit(x, f"stage{stage}_unit{unit}", channels, stride, layout, first=unit == 1, bottleneck=bottleneck)
    pool = nn.global_avg_pool3d if video else nn.global_avg_pool2d
    return layers.classifier(pool(layers.norm_relu(x, "bn1", layout, _EPSILON), layout=layout), "fc1", num_classes)


get_workload = layers.workload(get_net)
