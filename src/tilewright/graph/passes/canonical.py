"""Removes steps that do nothing, and gives one spelling to what has several."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright import ops
from tilewright.graph.constants import scalar_value, uniform_value
from tilewright.graph.nodes import Graph, Node, Value, constant
from tilewright.graph.passes.matching import New, either_order, made_by, unbroadcast
from tilewright.ir import Expr, as_dim, select
from tilewright.ir.intrinsics import sqrt
from tilewright.ir.shapes import same_shape, same_size
from tilewright.ops.pointwise import elementwise
from tilewright.ops.rules import normal_axis, replaced


def canonicalise(graph: Graph) -> Graph:
    def rule(node: Node, new: New) -> Value | None:
        same = _unchanged_operand(node)
        if same is not None and same.dtype is node.output.dtype and same_shape(same.shape, node.output.shape):
            return new(same)
        rewrite = _REWRITES.get(node.op)
        found = rewrite(node, new) if rewrite else None
        return found or (_broadcast_later(node, new) if node.op.kind is ops.Kind.ELEMENTWISE else None)

    return graph.rewrite(rule)


def _unchanged_operand(node: Node) -> Value | None:
    """The operand that the result equals, provided that it has the same type and shape."""
    op = node.op
    if op in (ops.add, ops.multiply) or (op is ops.bitwise_and and node.output.dtype.is_bool):
        if op is ops.add and node.output.dtype.is_float:
            return None  # adding zero turns -0.0 into 0.0
        neutral = 0 if op is ops.add else 1
        return next((x for x, other in either_order(node) if uniform_value(other) == neutral), None)
    return node.operands[0] if op.properties.is_identity(node) else None


def _broadcast_later(node: Node, new: New) -> Value | None:
    """Each element is then computed once, and a mask that is the same for all queries stays one row."""
    given = [x and new(x) for x in node.inputs]
    small = [x and unbroadcast(x) for x in given]
    if small == given:
        return None
    result = node.op(*small, **node.attrs)
    return result if same_shape(result.shape, node.output.shape) else ops.broadcast_to(result, shape=node.output.shape)


def _bitwise_and(node: Node, new: New) -> Value | None:
    kept = _unchanged_operand(node)
    return kept and ops.broadcast_to(new(kept), shape=node.output.shape)


def _greater_equal(node: Node, new: New) -> Value | None:
    """A position is never negative. Exporters spell a mask that hides nothing so."""
    x, bound = node.operands
    view = made_by(x, ops.reshape)
    if made_by(view.operands[0] if view else x, ops.arange) and scalar_value(bound) == 0:
        return ops.broadcast_to(constant(True), shape=node.output.shape)
    return None


def _reshape(node: Node, new: New) -> Value | None:
    inner = made_by(node.operands[0], ops.reshape)
    return ops.reshape(new(inner.operands[0]), shape=node.output.shape) if inner else None


def _transpose(node: Node, new: New) -> Value | None:
    inner = made_by(node.operands[0], ops.transpose)
    if inner is None:
        return None
    return ops.transpose(new(inner.operands[0]), axes=[inner.attrs["axes"][n] for n in node.attrs["axes"]])


def _concatenate(node: Node, new: New) -> Value | None:
    parts = [x for x in node.operands if not same_size(x.shape[node.attrs["axis"]], 0)]
    return ops.concatenate(*map(new, parts), **node.attrs) if 0 < len(parts) < len(node.operands) else None


def _take(node: Node, new: New) -> Value | None:
    """One known index is a slice."""
    x, axis = node.operands[0], normal_axis(node.attrs.get("axis", 0), node.operands[0].ndim)
    index, size = scalar_value(node.operands[1]), x.shape[axis]
    if index is None or not isinstance(size, int) or not -size <= index < size:
        return None
    return ops.reshape(ops.strided_view(new(x), axis=axis, start=index % size, size=1), shape=node.output.shape)


def _power(node: Node, new: New) -> Value | None:
    base, exponent = node.operands[0], scalar_value(node.operands[1])
    if exponent is None or not same_shape(base.shape, node.output.shape):
        return None
    if exponent == 0.5 and base.dtype.is_float:
        return half_power(new(base))
    return ops.integer_power(new(base), exponent=int(exponent)) if exponent in range(5) else None


@elementwise
def half_power(x: Expr) -> Expr:
    """It differs from the root at -0.0 and at minus infinity."""
    return select(x.equal(-math.inf), math.inf, sqrt(x) + 0.0)


def _multiply(node: Node, new: New) -> Value | None:
    a, b = node.operands
    return ops.integer_power(new(a), exponent=2) if a is b and a.dtype.is_float else None


def _inverse(node: Node, new: New) -> Value | None:
    root = made_by(node.operands[-1], ops.sqrt)
    inverts = node.op is ops.reciprocal or scalar_value(node.operands[0]) == 1
    if root and inverts and same_shape(root.output.shape, node.output.shape):
        return ops.rsqrt(new(root.operands[0]))
    return None


def _conv(node: Node, new: New) -> Value | None:
    """A convolution pads with zeros itself."""
    padding = made_by(node.operands[0], ops.pad)
    if padding is None or padding.attrs.get("mode", "constant") != "constant":
        return None
    widths = padding.attrs["widths"]
    zeros = len(padding.operands) == 1 or scalar_value(padding.operands[1]) == 0
    grows = all(isinstance(width, int) and width >= 0 for pair in widths for width in pair)
    if not (zeros and grows and not any(map(any, widths[:2]))):
        return None
    window = node.attrs["window"]
    for axis, (before, after) in enumerate(widths[2:]):
        slide = window[axis]
        wider = replace(slide, before=as_dim(slide.before + before), after=as_dim(slide.after + after))
        window = replaced(window, axis, wider)
    return ops.conv(new(padding.operands[0]), new(node.operands[1]), **{**node.attrs, "window": window})


_REWRITES = {
    ops.reshape: _reshape,
    ops.transpose: _transpose,
    ops.concatenate: _concatenate,
    ops.take: _take,
    ops.power: _power,
    ops.multiply: _multiply,
    ops.divide: _inverse,
    ops.reciprocal: _inverse,
    ops.conv: _conv,
    ops.bitwise_and: _bitwise_and,
    ops.greater_equal: _greater_equal,
}
