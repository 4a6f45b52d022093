"""Layers that make their own weights, named after `name`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing.init import Workload, create_workload

_Parameters = ParamSpec("_Parameters")


def _weighted(operator: Callable[..., Any]) -> Callable[..., Any]:
    def layer(data: Any, weight: Any = None, *, name: str = "", **attrs: Any) -> Any:
        return operator(data, weight or var(f"{name}_weight"), **attrs)

    return layer


conv2d, conv3d, conv2d_transpose = map(_weighted, (nn.conv2d, nn.conv3d, nn.conv2d_transpose))


def batch_norm_infer(
    data: Any, gamma: Any = None, beta: Any = None, moving_mean: Any = None, moving_var: Any = None, **attrs: Any
) -> Any:
    name = attrs.pop("name", "")
    given = {"gamma": gamma, "beta": beta, "moving_mean": moving_mean, "moving_var": moving_var}
    return nn.batch_norm(data, *(x or var(f"{name}_{role}") for role, x in given.items()), **attrs)[0]


def dense_add_bias(
    data: Any, weight: Any = None, bias: Any = None, units: Any = None, *, name: str = "", **attrs: Any
) -> Any:
    product = nn.dense(data, weight or var(f"{name}_weight"), units, **attrs)
    return nn.bias_add(product, bias or var(f"{name}_bias"), axis=-1)


def conv_kernel_layout(data_layout: str, is_depthwise: bool = False) -> str:
    if data_layout.startswith("NC"):
        return "OI" + data_layout[2:]
    return data_layout[1:-1] + ("OI" if is_depthwise else "IO")


def conv(
    data: Expr,
    name: str,
    channels: int,
    size: int | tuple[int, ...],
    stride: int | Sequence[int] = 1,
    layout: str = "NCHW",
    **attrs: object,
) -> Expr:
    """For an image or a video. Unless `attrs` say otherwise, it is padded to keep the size."""
    kernel = size if isinstance(size, tuple) else (size,) * (len(layout) - 2)
    usual = {"padding": tuple(n // 2 for n in kernel), "kernel_layout": conv_kernel_layout(layout)}
    layer = conv2d if len(kernel) == 2 else conv3d
    return layer(
        data, name=name, channels=channels, kernel_size=kernel, strides=stride, data_layout=layout, **usual | attrs
    )


def norm_relu(data: Expr, name: str, **attrs: object) -> Expr:
    return nn.relu(batch_norm_infer(data, name=name, **attrs))


def classifier(features: Expr, name: str, classes: int) -> Function:
    """The finished network."""
    return as_function(nn.softmax(dense_add_bias(nn.batch_flatten(features), units=classes, name=name)))


def workload(get_net: Callable[_Parameters, Function]) -> Callable[_Parameters, Workload]:
    """A function with the parameters of `get_net` that gives the network as a module, and random weights for it."""

    @functools.wraps(get_net, assigned=("__module__",))
    def get_workload(*args: _Parameters.args, **named: _Parameters.kwargs) -> Workload:
        return create_workload(get_net(*args, **named))

    return get_workload
