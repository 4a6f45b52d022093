"""ResNet for videos: that for images, with other defaults."""

from __future__ import annotations

from collections.abc import Sequence

from tvm.relay.expr import Expr, Function
from tvm.relay.testing import resnet as _images
from tvm.relay.testing.init import Workload


def residual_unit(
    data: Expr,
    num_filter: int,
    stride: int | Sequence[int],
    dim_match: bool,
    name: str,
    bottle_neck: bool = True,
    data_layout: str = "NCDHW",
    kernel_layout: str = "OIDHW",
) -> Expr:
    return _images.residual_unit(data, num_filter, stride, dim_match, name, bottle_neck, data_layout, kernel_layout)


def resnet(
    units: Sequence[int],
    num_stages: int,
    filter_list: Sequence[int],
    num_classes: int,
    data_shape: Sequence[int],
    bottle_neck: bool = True,
    layout: str = "NCDHW",
    dtype: str = "float32",
) -> Function:
    return _images.resnet(units, num_stages, filter_list, num_classes, data_shape, bottle_neck, layout, dtype)


def get_net(
    batch_size: int,
    num_classes: int,
    num_layers: int = 50,
    image_shape: Sequence[int] = (3, 16, 112, 112),
    layout: str = "NCDHW",
    dtype: str = "float32",
) -> Function:
    return _images.get_net(batch_size, num_classes, num_layers, image_shape, layout, dtype)


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Sequence[int] = (3, 16, 112, 112),
    layout: str = "NCDHW",
    dtype: str = "float32",
) -> Workload:
    return _images.get_workload(batch_size, num_classes, num_layers, image_shape, layout, dtype)
