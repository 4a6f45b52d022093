"""Layers that make their own weights, named after `name`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.relay.expr import as_function, var
from tvm.relay.op import nn
from tvm.relay.testing.init import create_workload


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


def conv(data: Any, name: str, channels: int, size: Any, stride: Any = 1, layout: str = "NCHW", groups: int = 1) -> Any:
    """Padded to keep the size, for an image or a video."""
    kernel = size if isinstance(size, tuple) else (size,) * (len(layout) - 2)
    return (conv2d if len(kernel) == 2 else conv3d)(
        data,
        name=name,
        channels=channels,
        kernel_size=kernel,
        strides=stride,
        padding=tuple(n // 2 for n in kernel),
        groups=groups,
        data_layout=layout,
        kernel_layout=conv_kernel_layout(layout, groups > 1),
    )


def conv_relu(data: Any, name: str, channels: int, size: int, stride: int = 1) -> Any:
    return nn.relu(nn.bias_add(conv(data, name, channels, size, stride), var(f"{name}_bias")))


def norm_relu(data: Any, name: str, layout: str = "NCHW", epsilon: float = 1e-5) -> Any:
    return nn.relu(batch_norm_infer(data, name=name, axis=layout.index("C"), epsilon=epsilon))


def classifier(features: Any, name: str, classes: int) -> Any:
    """The finished network."""
    return as_function(nn.softmax(dense_add_bias(nn.batch_flatten(features), units=classes, name=name)))


def workload(get_net: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the parameters of `get_net` that gives the network as a module, and random weights for it."""
    return lambda *args, **named: create_workload(get_net(*args, **named))
