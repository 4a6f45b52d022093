"""The generator of DCGAN (Radford et al., 2015), which makes images of 64 by 64 pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops.rules import one_of
from tvm.error import InvalidValue
from tvm.relay import op
from tvm.relay.expr import Expr, Function, as_function, var
from tvm.relay.op import nn
from tvm.relay.testing import layers
from tvm.relay.testing.init import Workload, create_workload


def deconv2d(
    data: Expr,
    ishape: Sequence[int],
    oshape: Sequence[int],
    kshape: Sequence[int],
    layout: str,
    name: str,
    stride: Sequence[int] = (2, 2),
) -> Expr:
    """Enlarges images from the shape `ishape` to `oshape`, which are (channels, height, width) in any layout."""
    one_of(layout, ("NCHW", "NHWC"), "layout")
    padding = [(size - 1) // 2 for size in kshape]
    axes = zip(ishape[-2:], oshape[-2:], kshape, stride, padding, strict=True)
    extra = [new - ((old - 1) * step + size - 2 * pad) for old, new, size, step, pad in axes]
    if not all(0 <= count < step for count, step in zip(extra, stride, strict=True)):
        raise InvalidValue(f"the strides {tuple(stride)} can't enlarge {tuple(ishape)} to {tuple(oshape)}")
    window = {"kernel_size": kshape, "strides": stride, "padding": padding, "output_padding": extra}
    layouts = {"data_layout": layout, "kernel_layout": "IOHW" if layout == "NCHW" else "HWOI"}
    return layers.conv2d_transpose(data, name=name, channels=oshape[0], **window, **layouts)


def deconv2d_bn_relu(data: Expr, prefix: str, **kwargs: Any) -> Expr:
    x = deconv2d(data, name=f"{prefix}_deconv", **kwargs)
    return layers.norm_relu(x, f"{prefix}_batch_norm", axis=kwargs["layout"].index("C"), scale=False)


def get_net(
    batch_size: int,
    random_len: int = 100,
    oshape: Sequence[int] = (3, 64, 64),
    ngf: int = 128,
    code: Expr | None = None,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Function:
    """`code` is the input, if that is not to be a new variable."""
    if tuple(oshape[1:]) != (64, 64):
        raise InvalidValue(f"DCGAN makes images of the shape (channels, 64, 64), not {oshape}")
    code = var("data", shape=(batch_size, random_len), dtype=dtype) if code is None else code
    x = nn.relu(nn.dense(code, var("dense_weight"), units=4 * 4 * ngf * 8))
    x = op.reshape(x, (-1, ngf * 8, 4, 4) if layout == "NCHW" else (-1, 4, 4, ngf * 8))
    shapes = [(ngf * 8 >> n, 4 << n, 4 << n) for n in range(4)]
    for n in range(3):
        x = deconv2d_bn_relu(x, f"g{n + 2}", ishape=shapes[n], oshape=shapes[n + 1], kshape=(4, 4), layout=layout)
    return as_function(op.tanh(deconv2d(x, shapes[-1], oshape, (4, 4), layout, "g5_deconv")))


def get_workload(
    batch_size: int,
    oshape: Sequence[int] = (3, 64, 64),
    ngf: int = 128,
    random_len: int = 100,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Workload:
    return create_workload(get_net(batch_size, random_len, oshape, ngf, layout=layout, dtype=dtype))
