"""Folds a constant factor for each channel, such as a batch norm's, into the weights that come before it."""

from __future__ import annotations

import numpy as np

from tilewright import ops
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Graph, Node, Value, name_nodes
from tilewright.graph.passes.matching import New, either_order, made_by
from tilewright.ir.shapes import is_one, same_shape


def fold_scales(graph: Graph) -> Graph:
    def split_constant(value: Value, op: ops.Operator) -> tuple[Value, Value] | None:
        """`value` as `op(x, constant)`, where nothing else uses x."""
        node = made_by(value, op)
        for x, other in either_order(node) if node else ():
            if other.is_constant and graph.use_count(x) == 1 and same_shape(x.shape, value.shape):
                return x, other
        return None

    def rule(node: Node, new: New) -> Value | None:
        # Narrower weights would lose precision, and could overflow.
        if node.op not in (ops.multiply, ops.add) or not node.output.dtype.is_float or node.output.dtype.bits < 32:
            return None
        outer = split_constant(node.output, node.op)
        if outer is None:
            return None
        x, bias = split_constant(outer[0], ops.add) or (outer[0], None)
        linear = made_by(x, ops.conv, ops.matmul)
        if linear is None or not linear.operands[1].is_constant or linear.operands[1].dtype is not x.dtype:
            return None
        if node.op is ops.add:
            return bias and ops.add(new(x), ops.add(bias, outer[1]))
        weights = _scaled_weights(linear, outer[1])
        if weights is None:
            return None
        result = linear.op(new(linear.operands[0]), weights, **linear.attrs)
        name_nodes([result], linear.origin + node.origin)
        return result if bias is None else ops.add(result, ops.multiply(bias, outer[1]))

    return graph.rewrite(rule)


def _scaled_weights(linear: Node, factor: Value) -> Value | None:
    weights, rank = linear.operands[1], linear.output.ndim
    channel_axis = 1 if linear.op is ops.conv else rank - 1
    varies = [axis for axis, size in enumerate(factor.shape, start=rank - factor.ndim) if not is_one(size)]
    if set(varies) - {channel_axis} or factor.is_late or not np.isfinite(constant_array(factor)).all():
        return None
    return ops.multiply(weights, ops.along_axis(factor, 0 if linear.op is ops.conv else -1, weights.ndim))
