"""Recovers norms, GELU, softmax and attention from exports that arrive in pieces."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright import ops
from tilewright.graph.constants import uniform_value
from tilewright.graph.nodes import Graph, Node, Value, name_nodes, producers
from tilewright.graph.passes.matching import New, either_order, made_by, with_scalar, without_scale
from tilewright.ir.shapes import same_shape
from tilewright.ops.rules import normal_axes, normal_axis


def recover_composites(graph: Graph) -> Graph:
    def rule(node: Node, new: New) -> Value | None:
        if not node.output.dtype.is_float:
            return None
        found = _standardize(node) or _gelu(node) or _softmax(node) or _attention(node, graph)
        if found is None:
            return None
        op, inputs, attrs = found
        result = op(*(x and new(x) for x in inputs), **attrs)
        if result.dtype is not node.output.dtype or not same_shape(result.shape, node.output.shape):
            return None
        pieces = producers([node.output], lambda value: value.is_constant or value in inputs)
        name_nodes([result], list(dict.fromkeys(name for piece in pieces for name in piece.origin)))
        return result

    return graph.rewrite(rule)


_Found = tuple[ops.Operator, list[Value | None], Mapping[str, object]]


def _mean_of(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    node = made_by(value, ops.reduce_mean)
    if node is None or not node.attrs.get("keepdims"):
        return None
    return node.operands[0], normal_axes(node.attrs.get("axes"), value.ndim)


def _standardize(node: Node) -> _Found | None:
    """d / sqrt(mean(d ** 2) + epsilon), where d is x - mean(x), or for an RMS norm just x."""
    if node.op is ops.divide:
        pairs = [(node.operands[0], made_by(node.operands[1], ops.sqrt))]
    else:
        pairs = [(x, made_by(y, ops.rsqrt)) for x, y in either_order(node)] if node.op is ops.multiply else []
    for deviation, root in pairs:
        shifted = root and with_scalar(root.operands[0], ops.add)
        variance = shifted and _mean_of(shifted[0])
        square = variance and made_by(variance[0], ops.integer_power)
        if not (shifted and variance and square and square.attrs["exponent"] == 2 and square.operands[0] is deviation):
            continue
        difference = made_by(deviation, ops.subtract)
        centered = difference is not None and _mean_of(difference.operands[1]) == (difference.operands[0], variance[1])
        x = difference.operands[0] if difference and centered else deviation
        return ops.standardize, [x], {"axes": variance[1], "epsilon": shifted[1], "center": centered}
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
        if argument is x and math.isclose(scale, math.sqrt(0.5), rel_tol=2.0 ** -(22 if x.dtype.bits > 16 else 9)):
            return (ops.gelu, [x], {}) if x.dtype.bits <= 32 else None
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
    return ops.log_softmax if logarithm else ops.softmax, [x], {"axis": axes[0]}


def _attention(node: Node, graph: Graph) -> _Found | None:
    """softmax(queries @ keys * scale + mask) @ values, if nothing else needs the scores or the weights."""
    if node.op is not ops.matmul or graph.use_count(node.operands[0]) > 1:
        return None
    weights, values = node.operands
    guarded = _nans_zeroed(weights)
    softmax = made_by(guarded or weights, ops.softmax)
    if softmax is None or graph.use_count(softmax.output) > (2 if guarded else 1):
        return None
    logits = softmax.operands[0]
    if normal_axis(softmax.attrs.get("axis", -1), logits.ndim) != logits.ndim - 1:
        return None
    masking = made_by(logits, ops.add)
    choices: list[tuple[Value, Value | None]] = list(either_order(masking)) if masking else [(logits, None)]
    for scaled, mask in choices:
        scores, scale = without_scale(scaled)
        product = made_by(scores, ops.matmul)
        if product is None or max(map(graph.use_count, (logits, scores))) > 1:
            continue
        (queries, query_scale), (keys, key_scale) = map(without_scale, product.operands)
        if same_shape(scores.shape, logits.shape) and queries.dtype is keys.dtype is values.dtype is scores.dtype:
            attrs = {"scale": scale * query_scale * key_scale, "zero_nans": guarded is not None}
            return ops.attention, [queries, keys, values, mask], attrs
    return None


def _nans_zeroed(value: Value) -> Value | None:
    """The x of where(isnan(x), 0, x)."""
    choice = made_by(value, ops.where)
    if choice is None:
        return None
    condition, zero, x = choice.operands
    test = made_by(condition, ops.isnan)
    is_zero = uniform_value(zero) == 0
    return x if test and test.operands[0] is x and is_zero and same_shape(x.shape, value.shape) else None
