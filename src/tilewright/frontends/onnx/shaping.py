"""Converters for operators that make, rearrange and index tensors."""

from __future__ import annotations

import math
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes
from tilewright.graph import Value, apply, constant
from tilewright.graph.constants import elements
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import ceil_div, larger, product, same_size, smaller
from tilewright.ops.rules import normal_axis

CONVERTERS.update(
    Concat=lambda node, *parts: ops.concatenate(*parts, axis=node.attr("axis")),
    Expand=lambda node, x, shape: ops.broadcast_to(x, shape=known_sizes(shape, "shape")),
    Gather=lambda node, x, indices: ops.take(x, indices, axis=node.attr("axis", 0)),
    GatherElements=lambda node, x, indices: ops.take_along_axis(x, indices, axis=node.attr("axis", 0)),
    GatherND=lambda node, x, indices: ops.gather_nd(x, indices, batch_axes=node.attr("batch_dims", 0)),
    Shape=lambda node, x: apply(ops.sizes, values=x.shape[node.attr("start", 0) : node.attr("end", None)]),
    Size=lambda node, x: ops.reshape(apply(ops.sizes, values=(product(x.shape),)), shape=()),
    Squeeze=lambda node, x, axes=None: ops.squeeze(x, node.integers("axes", axes)),
    Tile=lambda node, x, repeats: ops.tile(x, repeats=known_sizes(repeats, "repeats")),
    Transpose=lambda node, x: ops.transpose(x, axes=node.attr("perm", tuple(reversed(range(x.ndim))))),
    Trilu=lambda node, x, k=None: ops.triangle(x, k or constant(0, "int64"), upper=bool(node.attr("upper", 1))),
    Unsqueeze=lambda node, x, axes=None: ops.expand_dims(x, node.integers("axes", axes)),
)


@converts("Constant")
def _constant(node: OnnxNode) -> Value:
    for name, dtype in (("value_float", "float32"), ("value_int", "int64")):
        for spelling in (name, name + "s"):
            if (numbers := node.attr(spelling, None)) is not None:
                return constant(numbers, dtype)
    if not isinstance(value := node.attr("value"), Value):
        raise Error("its value must be a tensor")
    return value


@converts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    fill = ops.reshape(node.attr("value", constant(0, "float32")), shape=())
    return ops.broadcast_to(fill, shape=known_sizes(shape, "shape"))


@converts("Range")
def _range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    found = [elements(x) for x in (start, limit, delta)]
    first, last, step = (None if numbers is None else numbers[0] for numbers in found)
    if first is None or last is None or not isinstance(step, int | float) or step == 0:
        raise Error("its bounds must be known from constants and shapes, and its step a constant other than zero")
    if not start.dtype.is_float:
        count = ceil_div((last - first) * (1 if step > 0 else -1), abs(step))
    elif isinstance(first, float) and isinstance(last, float):
        count = math.ceil((last - first) / step)
    else:
        raise Error("a range of floats must have constant bounds")
    positions = ops.cast(apply(ops.arange, size=larger(count, 0)), dtype=start.dtype)
    return ops.add(ops.multiply(positions, ops.reshape(delta, shape=())), ops.reshape(start, shape=()))


@converts("Reshape")
def _reshape(node: OnnxNode, x: Value, shape: Value) -> Value:
    sizes, copies = known_sizes(shape, "shape"), not node.attr("allowzero", 0)
    return ops.reshape(x, shape=[x.shape[n] if copies and same_size(size, 0) else size for n, size in enumerate(sizes)])


@converts("Flatten")
def _flatten(node: OnnxNode, x: Value) -> Value:
    axis = node.attr("axis", 1)
    return flattened(x, axis if axis == x.ndim else normal_axis(axis, x.ndim))


def flattened(x: Value, axis: int) -> Value:
    return ops.reshape(x, shape=(product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Slice")
def _slice(node: OnnxNode, x: Value, *inputs: Value | None) -> Value:
    starts, ends, axes, steps = [*inputs] + [None] * (4 - len(inputs))
    firsts = known_sizes(starts, "starts") if starts else node.attr("starts")
    lasts = known_sizes(ends, "ends") if ends else node.attr("ends")
    chosen, strides = node.integers("axes", axes, range(len(firsts))), node.integers("steps", steps, [1] * len(firsts))
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[normal_axis(axis, x.ndim)]
        # Unlike Python, a backward slice that starts before the beginning takes the first element.
        if step < 0 and isinstance(first, int) and first < -1:
            first = larger(first, smaller(as_dim(-size), -1))
        x = ops.slice_axis(x, axis, first, last, step)
    return x


@converts("Split")
def _split(node: OnnxNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis = normal_axis(node.attr("axis", 0), x.ndim)
    sizes = known_sizes(lengths, "split") if lengths else node.attr("split", None)
    if sizes is None:
        count, total = node.attr("num_outputs", node.output_count), x.shape[axis]
        each = ceil_div(total, count)
        sizes = [smaller(each, larger(as_dim(total - n * each), 0)) for n in range(count)]
    return ops.split(x, axis, sizes)


@converts("Pad")
def _pad(node: OnnxNode, x: Value, pads: Value | None = None, fill: Any = None, axes: Value | None = None) -> Value:
    amounts = known_sizes(pads, "pads") if pads else node.attr("pads")
    chosen = node.integers("axes", axes, range(x.ndim))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[normal_axis(axis, x.ndim)] = (before, after)
    fill, mode = fill or node.attr("value", None), node.attr("mode", "constant")
    if mode == "constant":
        return ops.pad(x, fill, widths=widths)
    # What is cropped is not there to be reflected or wrapped.
    cropped = ops.pad(x, widths=[(smaller(before, 0), smaller(after, 0)) for before, after in widths])
    return ops.pad(cropped, fill, widths=[(larger(before, 0), larger(after, 0)) for before, after in widths], mode=mode)
