"""VGG (Simonyan and Zisserman, 2014)."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.error import InvalidValue
from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers as _layers
from tvm.relay.testing.init import Workload, create_workload

_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def get_feature(internal_layer: Expr, layers: Sequence[int], filters: Sequence[int], batch_norm: bool = False) -> Expr:
    """Stage n has `layers[n]` convolutions of `filters[n]` channels, and a pooling."""
    x = internal_layer
    for stage, (count, channels) in enumerate(zip(layers, filters, strict=False), start=1):
        for name in (f"{stage}_{n + 1}" for n in range(count)):
            x = nn.bias_add(_layers.conv(x, f"conv{name}", channels, 3), var(f"conv{name}_bias"))
            x = _layers.norm_relu(x, f"bn{name}") if batch_norm else nn.relu(x)
        x = nn.max_pool2d(x, pool_size=(2, 2), strides=(2, 2))
    return x


def get_classifier(input_data: Expr, num_classes: int) -> Expr:
    """The logits."""
    x = nn.batch_flatten(input_data)
    for name in ("fc6", "fc7"):
        x = nn.dropout(nn.relu(_layers.dense_add_bias(x, units=4096, name=name)))
    return _layers.dense_add_bias(x, units=num_classes, name="fc8")


def get_net(
    batch_size: int,
    image_shape: Sequence[int],
    num_classes: int,
    dtype: str,
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Function:
    if num_layers not in _CONVOLUTIONS:
        raise InvalidValue(f"VGG has 11, 13, 16 or 19 layers, not {num_layers}")
    data = var("data", shape=(batch_size, *image_shape), dtype=dtype)
    features = get_feature(data, _CONVOLUTIONS[num_layers], (64, 128, 256, 512, 512), batch_norm)
    return as_function(nn.softmax(get_classifier(features, num_classes)))


def get_workload(
    batch_size: int,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Workload:
    return create_workload(get_net(batch_size, image_shape, num_classes, dtype, num_layers, batch_norm))
