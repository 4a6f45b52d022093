"""Recovers norms, GELU, softmax and attention from exports that arrive in pieces."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright import ops
from tilewright.graph.nodes import Graph, Node, Value, name_nodes, producers
from tilewright.graph.passes.attention import recover_attention
from tilewright.graph.passes.canonical import half_power
from tilewright.graph.passes.masks import MaskMerger
from tilewright.graph.passes.matching import New, either_order, made_by, with_scalar, without_scale
from tilewright.ir.shapes import same_shape
from tilewright.ops.rules import normal_axes


def recover_composites(graph: Graph) -> Graph:
    merger = MaskMerger()

    def recover(node: Node, new: New) -> tuple[Value, list[Value]] | None:
        if node.op is ops.matmul:
            return recover_attention(node, graph, new, merger)
        found = _standardize(node) or _gelu(node) or _softmax(node)
        if found is None:
            return None
        op, x, attrs = found
        return op(new(x), **attrs), [x]

    def rule(node: Node, new: New) -> Value | None:
        recovered = recover(node, new) if node.output.dtype.is_float else None
        if recovered is None:
            return None
        result, inputs = recovered
        if result.dtype is not node.output.dtype or not same_shape(result.shape, node.output.shape):
            return None
        pieces = producers([node.output], lambda value: value.is_constant or value in inputs)
        name_nodes([result], list(dict.fromkeys(name for piece in pieces for name in piece.origin)))
        return result

    return graph.rewrite(rule)


_Found = tuple[ops.Operator, Value, Mapping[str, object]]


def _mean_of(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    node = made_by(value, ops.reduce_mean)
    if node is None or not node.attrs.get("keepdims"):
        return None
    return node.operands[0], normal_axes(node.attrs.get("axes"), value.ndim)


def _standardize(node: Node) -> _Found | None:
    """d / sqrt(mean(d ** 2) + epsilon), where d is x - mean(x), or for an RMS norm just x."""
    if node.op is ops.divide:
        pairs = [(node.operands[0], made_by(node.operands[1], ops.sqrt, half_power))]
    else:
        pairs = [(x, made_by(y, ops.rsqrt)) for x, y in either_order(node)] if node.op is ops.multiply else []
    for deviation, root in pairs:
        shifted = root and with_scalar(root.operands[0], ops.add)
        variance = shifted and _mean_of(shifted[0])
        square = variance and made_by(variance[0], ops.integer_power)
        if not (shifted and variance and square and square.attrs["exponent"] == 2 and square.operands[0] is deviation):
            continue
        if not math.isfinite(shifted[1]):
            continue
        difference = made_by(deviation, ops.subtract)
        centered = difference is not None and _mean_of(difference.operands[1]) == (difference.operands[0], variance[1])
        x = difference.operands[0] if difference and centered else deviation
        return ops.standardize, x, {"axes": variance[1], "epsilon": shifted[1], "center": centered}
    return None


def _gelu(node: Node) -> _Found | None:
    """0.5 * x * (1 + erf(x / sqrt(2))), with the factors in any order."""
    if node.op is not ops.multiply:
        return None
    unscaled, outer = without_scale(node.output)
    product = made_by(unscaled, ops.multiply)
    for left, right in either_order(product) if product else ():
        (x, first), (gate, second) = without_scale(left), without_scale(right)
        shifted = with_scalar(gate, ops.add)
        erf = made_by(shifted[0], ops.erf) if shifted and shifted[1] == 1 else None
        if erf is None or outer * first * second != 0.5:
            continue
        argument, scale = without_scale(erf.operands[0])
        if argument is x and math.isclose(scale, math.sqrt(0.5), rel_tol=2.0 ** -(22 if x.dtype.bits > 16 else 12)):
            return (ops.gelu, x, {}) if x.dtype.bits <= 32 else None
    return None


def _softmax(node: Node) -> _Found | None:
    """exp(s) / sum(exp(s)), or its logarithm s - log(sum(exp(s))), where s is x - max(x) along the same axis."""
    if node.op not in (ops.divide, ops.subtract):
        return None
    top, bottom = node.operands
    logarithm = made_by(bottom, ops.log) if node.op is ops.subtract else None
    total = made_by(logarithm.operands[0] if logarithm else bottom, ops.reduce_sum)
    powers = total and made_by(total.operands[0], ops.exp)
    shift = powers and made_by(powers.operands[0], ops.subtract)
    peak = shift and made_by(shift.operands[1], ops.reduce_max)
    if not (total and powers and shift and peak and peak.operands[0] is shift.operands[0]):
        return None
    x = shift.operands[0]
    axes, other = (normal_axes(n.attrs.get("axes"), x.ndim) if n.attrs.get("keepdims") else () for n in (peak, total))
    wanted = (ops.subtract, shift.output) if logarithm else (ops.divide, powers.output)
    if len(axes) != 1 or axes != other or (node.op, top) != wanted:
        return None
    return ops.log_softmax if logarithm else ops.softmax, x, {"axis": axes[0]}
