"""Losses, and the gradients that have names of their own."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.ops.rules import Requirements, accumulator, same_dtype
from tilewright.ops.windows import conv_weight_gradient
from tvm import topi
from tvm.error import TVMError
from tvm.relay._operator import operator
from tvm.relay.op.nn.windows import window_in_full
from tvm.topi._adapt import as_type, per_axis
from tvm.topi.nn.utils import window

__all__ = ["avg_pool2d_grad", "conv2d_backward_weight", "cross_entropy", "cross_entropy_with_logits", "max_pool2d_grad"]


def _mean_loss(predictions: Value, targets: Value, *, takes_log: bool) -> Value:
    dtype, requires = same_dtype(predictions, targets), Requirements()
    message = "the predictions and the targets must be matrices of one shape"
    requires.that(predictions.ndim == targets.ndim == 2, message)
    for sizes in zip(predictions.shape, targets.shape, strict=True):
        requires.equal(*sizes, message)
    scores, weights = (as_type(x, accumulator(dtype)) for x in (predictions, targets))
    terms = ops.multiply(ops.log(scores) if takes_log else scores, weights)
    return as_type(ops.negative(ops.reduce_mean(ops.reduce_sum(terms, axes=1))), dtype)


@operator("nn")
def cross_entropy(predictions: Value, targets: Value) -> Value:
    """The mean over the rows of -sum(targets * log(predictions))."""
    return _mean_loss(predictions, targets, takes_log=True)


@operator("nn")
def cross_entropy_with_logits(predictions: Value, targets: Value) -> Value:
    """The mean over the rows of -sum(targets * predictions). As in TVM, it takes the result of `log_softmax`."""
    return _mean_loss(predictions, targets, takes_log=False)


@operator("nn", in_full=window_in_full(2))
def conv2d_backward_weight(
    grad: Value,
    data: Value,
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
    channels: Any = None,
    kernel_size: Any = None,
    grad_layout: str = "NCHW",
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_dtype: str = "",
) -> Value:
    """The gradient at the weight of the `conv2d` of `data`, given that at its result."""
    if kernel_size is None:
        raise TVMError("it needs the kernel_size of the convolution")
    dtype = out_dtype or same_dtype(grad, data)
    g, x = ops.change_layout(grad, grad_layout, "NCHW"), ops.change_layout(data, data_layout, "NCHW")
    slides = window(per_axis(kernel_size, 2, "kernel_size"), strides, dilation, padding)
    weight = Value(x.dtype, (g.shape[1], x.shape[1] // max(groups, 1), *(slide.size for slide in slides)))
    shape = ops.conv(x, weight, window=slides, groups=groups).shape
    if all(isinstance(size, int) for size in (*shape, *g.shape)) and not same_shape(shape, g.shape):
        raise TVMError(f"the convolution's result has the shape {format_shape(shape)}, not {format_shape(g.shape)}")
    if channels is not None and isinstance(g.shape[1], int) and channels not in (g.shape[1], g.shape[1] // groups):
        raise TVMError(f"the gradient doesn't have channels={channels}")
    result = conv_weight_gradient(as_type(ops.reshape(g, shape=shape), dtype), as_type(x, dtype), slides, groups)
    return ops.change_layout(result, "OIHW", kernel_layout)


@operator("nn", in_full=window_in_full(2))
def max_pool2d_grad(
    out_grad: Value,
    data: Value,
    pool_size: Any = (1, 1),
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    layout: str = "NCHW",
    out_layout: str = "",
    ceil_mode: bool = False,
) -> Value:
    """The gradient at `data`, given that at the result of `max_pool2d`. Of equal maxima, the first gets it all."""
    result = topi.nn.pool_grad(out_grad, data, pool_size, strides, padding, "max", ceil_mode, False, layout)
    return ops.change_layout(result, layout, out_layout or layout)


@operator("nn", in_full=window_in_full(2))
def avg_pool2d_grad(
    out_grad: Value,
    data: Value,
    pool_size: Any = (1, 1),
    strides: Any = (1, 1),
    padding: Any = (0, 0),
    layout: str = "NCHW",
    out_layout: str = "",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Value:
    """The gradient at `data`, given that at the result of `avg_pool2d`."""
    result = topi.nn.pool_grad(out_grad, data, pool_size, strides, padding, "avg", ceil_mode, count_include_pad, layout)
    return ops.change_layout(result, layout, out_layout or layout)
