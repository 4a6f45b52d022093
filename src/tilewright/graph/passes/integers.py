"""Moves the products of a quantised model into integers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32, as_dtype
from tilewright.graph.constants import constant_array, scalar_value
from tilewright.graph.nodes import Graph, Node, Value, constant, typical
from tilewright.graph.passes.matching import New, made_by
from tilewright.ir.shapes import is_one, product, same_shape
from tilewright.ops.quantization import steps_by_reciprocal, whole_steps
from tilewright.ops.rules import normal_axis

_INTEGER_FORM = {ops.conv: ops.integer_conv, ops.matmul: ops.integer_matmul}
_PLAIN_FORM = {integer: plain for plain, integer in _INTEGER_FORM.items()}
_MOST_VIEWS = 16
_MANY_CHANNELS = 16
_FLOAT_WINOGRAD_SIDE = 12
"""From here on, a quarter of the products in float32 beats all of them in int16."""
_MODERATE = 2.0**60
_LARGEST_TERM = 255 * 255
"""Of two bytes, each less its zero point."""


@dataclass(frozen=True)
class IntegerUnits:
    """How a target multiplies narrow integers."""

    byte_products: tuple[str, str] | None = None
    """The types of bytes that it multiplies."""
    sums_pairs: bool = False
    """Whether it multiplies bytes, but quickly only if they are small."""
    winograd_side: int | None = None
    """The least side of a result for which Winograd's method in int16 may be its fastest way."""


def recover_integer_products(graph: Graph, units: IntegerUnits) -> Graph:
    """A product of dequantised operands is an integer product, scaled."""

    def rule(node: Node, new: New) -> Value | None:
        has_fast_way = units.byte_products is not None or units.winograd_side is not None
        if node.op is ops.conv and not has_fast_way and _suits_winograd(node, _FLOAT_WINOGRAD_SIDE):
            return None
        return _integer_product(node, new) if node.op in _INTEGER_FORM else _pool_integers(node, new)

    return graph.rewrite(rule)


def skip_round_trips(graph: Graph) -> Graph:
    """A value that is quantised only to be dequantised is rounded where it is."""
    heavy_before = dict(
        zip(graph.nodes, itertools.accumulate(n.op.kind is ops.Kind.HEAVY for n in graph.nodes), strict=True)
    )

    def stays_in_registers(node: Node) -> bool:
        """Whether a result and its one user will be in one epilogue. In memory, bytes would be smaller."""
        users = graph.users[node.output]
        return [user.op.kind for user in users] == [ops.Kind.ELEMENTWISE] and heavy_before[users[0]] == heavy_before[
            node
        ]

    def rule(node: Node, new: New) -> Value | None:
        source = made_by(node.operands[0], ops.quantize) if node.op is ops.dequantize else None
        if source is None or graph.use_count(source.output) > 1 or source.output.dtype.bits > 16:
            return None
        x, scale, zero = source.operands
        offset, kind = scalar_value(zero), source.output.dtype
        if offset is None or offset != scalar_value(node.operands[2]) or {x.dtype, node.output.dtype} != {FLOAT32}:
            return None
        steps = whole_steps(new(x), new(scale), lowest=kind.lowest - offset, highest=kind.highest - offset)
        result = ops.multiply(steps, new(node.operands[1]))
        return result if same_shape(result.shape, node.output.shape) and stays_in_registers(node) else None

    return graph.rewrite(rule)


def quantise_without_dividing(graph: Graph) -> Graph:
    """Once products are quick, a division for each result would take longer than they do."""

    def rule(node: Node, new: New) -> Value | None:
        if node.op not in (ops.quantize, whole_steps) or node.output.is_constant:
            return None
        x, kind, scale = node.operands[0], node.output.dtype, scalar_value(node.operands[1])
        is_plain = x.dtype is node.operands[1].dtype is FLOAT32 and same_shape(x.shape, node.output.shape)
        if not is_plain or scale is None or not 1 / _MODERATE < scale < _MODERATE:
            return None
        if node.op is whole_steps:
            zero, lowest, highest = 0, node.attrs["lowest"], node.attrs["highest"]
        elif kind in ("int8", "uint8") and (zero := scalar_value(node.operands[2])) is not None:
            lowest, highest = kind.lowest - zero, kind.highest - zero
        else:
            return None
        if any(number != int(number) or abs(number) > 1 << 16 for number in (zero, lowest, highest)):
            return None
        limits = {"lowest": int(lowest), "highest": int(highest), "zero": int(zero)}
        return steps_by_reciprocal(new(x), scale=float(scale), **limits, dtype=kind)

    return graph.rewrite(rule)


def _suits_winograd(node: Node, least_side: int) -> bool:
    window, sizes = node.attrs["window"], node.output.shape[2:]
    dense = node.attrs.get("groups", 1) == 1 and min(map(typical, node.operands[1].shape[:2])) >= 16
    plain = len(window) == 2 and all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in window)
    return dense and plain and min(map(typical, sizes)) >= least_side


def _is_scalar(value: Value) -> bool:
    return all(map(is_one, value.shape))


def _dequantised(value: Value, new: New) -> list[Value] | None:
    """The bytes, the scale and the zero point that `value` stands for, the last two with all of its axes."""
    views: list[Node] = []
    while value.node and value.node.op in (ops.reshape, ops.transpose) and len(views) < _MOST_VIEWS:
        views.append(value.node)
        value = value.node.operands[0]
    if value.node is None or value.node.op is not ops.dequantize or value.dtype is not FLOAT32:
        return None
    integers, *rest = map(new, value.node.operands)
    if integers.dtype.bits != 8 or not same_shape(integers.shape, value.shape):
        return None
    parts = [integers, *(ops.reshape(x, shape=(*[1] * (value.ndim - x.ndim), *x.shape)) for x in rest)]
    for view in reversed(views):
        if view.op is ops.transpose:
            parts = [ops.transpose(x, **view.attrs) for x in parts]
        elif all(map(_is_scalar, parts[1:])):
            shapes = (view.output.shape, *[(1,) * view.output.ndim] * 2)
            parts = [ops.reshape(x, shape=shape) for x, shape in zip(parts, shapes, strict=False)]
        else:
            return None
    return parts


def _integer_product(node: Node, new: New) -> Value | None:
    left, right = (_dequantised(x, new) for x in node.operands)
    if not (left and right and right[0].is_constant and all(map(_is_scalar, left[1:]))) or "out_dtype" in node.attrs:
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = left, right
    depth = product(w.shape[1:]) if node.op is ops.conv else w.shape[-2]
    if not (isinstance(depth, int) and depth * _LARGEST_TERM <= INT32.highest):
        return None
    channels = node.op.properties.channels
    assert channels is not None
    channel_axis = normal_axis(channels.of_weights, w.ndim)
    if not all(is_one(size) for axis, size in enumerate(w_scale.shape) if axis != channel_axis):
        return None
    scale = ops.multiply(ops.reshape(w_scale, shape=(-1,)), ops.reshape(x_scale, shape=()))
    total = ops.cast(_INTEGER_FORM[node.op](x, w, x_zero, w_zero, **node.attrs), dtype=FLOAT32)
    return ops.multiply(total, ops.along_axis(scale, channels.of_result, total.ndim))


def _pool_integers(node: Node, new: New) -> Value | None:
    """The largest real number is the largest integer's."""
    source = made_by(node.operands[0], ops.dequantize) if node.op is ops.max_pool else None
    if source is None or not (scalar_value(source.operands[1]) or 0) > 0 or not _is_scalar(source.operands[2]):
        return None
    integers, scale, zero = map(new, source.operands)
    return ops.dequantize(ops.max_pool(integers, **node.attrs), scale, zero)


def _is_mostly_small(x: Value, zero: Value) -> bool:
    """Of a convolution's input. After a ReLU most activations lie near the lowest code, but an image's don't.

    Nor need a dense layer's, whose offset may have been taken out beforehand.
    """
    is_hidden = x.node is not None and typical(x.shape[1]) >= _MANY_CHANNELS
    return is_hidden and scalar_value(zero) == x.dtype.lowest


def remove_zero_points(graph: Graph, units: IntegerUnits) -> Graph:
    """Leaves plain products of narrow integers: of bytes, if the target and the weights allow, else of int16."""
    shifted: dict[tuple[Any, ...], Value] = {}

    def shift(x: Value, zero: Value, dtype: str) -> Value:
        """x - zero, which all the products that read `x` share."""
        number = scalar_value(zero)
        key = (x, zero if number is None else number, dtype)
        if key not in shifted:
            wide = as_dtype("int16") if x.dtype.bits == 8 else INT32
            difference = x if number == 0 else ops.subtract(ops.cast(x, dtype=wide), ops.cast(zero, dtype=wide))
            shifted[key] = difference if difference.dtype == dtype else ops.cast(difference, dtype=dtype)
        return shifted[key]

    def in_bytes(node: Node, x: Value, w: Value, x_zero: Value, w_zero: Value, kinds: tuple[str, str]) -> Value | None:
        """The sum of x * w, less x's zero point times the sum of w."""
        is_conv = node.op is ops.integer_conv
        known = all(value.is_constant and not value.is_late for value in (w, w_zero))
        if not (known and _is_scalar(x_zero)) or (is_one(w.shape[1]) if is_conv else w.ndim != 2):
            return None
        weights = constant_array(w).astype(np.int16) - constant_array(w_zero)
        if not np.array_equal(weights, weights.astype(kinds[1])):
            return None
        offset = constant(x.dtype.lowest - as_dtype(kinds[0]).lowest, "int16")
        moved, attrs = shift(x, offset, kinds[0]), dict(node.attrs)
        zero = ops.subtract(ops.cast(ops.reshape(x_zero, shape=()), dtype="int16"), offset)
        widths = [(0, 0), (0, 0), *((slide.before, slide.after) for slide in attrs.get("window", ()))]
        if scalar_value(zero) != 0 and not all(same_shape(pair, (0, 0)) for pair in widths):
            moved = ops.pad(moved, ops.cast(zero, dtype=kinds[0]), widths=widths)
            attrs["window"] = tuple(replace(slide, before=0, after=0) for slide in attrs["window"])
        total = _PLAIN_FORM[node.op](moved, constant(weights.astype(kinds[1])), **attrs, out_dtype=INT32)
        sums = weights.sum(axis=tuple(range(1, w.ndim)) if is_conv else 0, dtype=np.int32)
        excess = ops.multiply(constant(sums), ops.cast(zero, dtype=INT32))
        return (
            total
            if scalar_value(zero) == 0
            else ops.subtract(total, ops.along_axis(excess, 1 if is_conv else -1, total.ndim))
        )

    def bounded(node: Node, x: Value, w: Value, x_zero: Value, w_zero: Value) -> Value | None:
        """What `ops.bounded_conv` computes, if its promises hold for any activations."""
        known = all(value.is_constant and not value.is_late for value in (w, w_zero))
        if not (known and units.winograd_side and _suits_winograd(node, units.winograd_side)) or w.shape[1] % 2:
            return None
        weights, zero = constant_array(w).astype(np.int16) - constant_array(w_zero), scalar_value(x_zero)
        lowest, highest = (-255, 255) if zero is None else (x.dtype.lowest - zero, x.dtype.highest - zero)
        above, below = (np.maximum(each, 0).sum(axis=(1, 2, 3), dtype=np.int64) for each in (weights, -weights))
        largest = np.maximum(above * highest - below * lowest, below * highest - above * lowest).max()
        if x_zero.dtype is not x.dtype or np.abs(weights).max() > 1 << 7 or largest >= 1 << 25:
            return None
        return ops.bounded_conv(shift(x, x_zero, "int16"), shift(w, w_zero, "int16"), window=node.attrs["window"])

    def rule(node: Node, new: New) -> Value | None:
        if node.op not in _PLAIN_FORM:
            return None
        x, w, x_zero, w_zero = map(new, node.operands)
        are_bytes = x.dtype.bits == w.dtype.bits == 8
        if are_bytes and node.op is ops.integer_conv and (result := bounded(node, x, w, x_zero, w_zero)):
            return result
        in_pairs = units.sums_pairs and node.op is ops.integer_conv and _is_mostly_small(x, x_zero)
        kinds = ("uint8", "int8") if in_pairs else units.byte_products
        result = in_bytes(node, x, w, x_zero, w_zero, kinds) if kinds and are_bytes else None
        wide = "int16" if are_bytes else "int32"
        return result or _PLAIN_FORM[node.op](
            shift(x, x_zero, wide), shift(w, w_zero, wide), **node.attrs, out_dtype=INT32
        )

    return graph.rewrite(rule)
