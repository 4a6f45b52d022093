"""Recovers attention from its products, its masks and its softmax, if nothing else needs the scores or the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import ops
from tilewright.graph.constants import scalar_value, uniform_value
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.passes.masks import MaskMerger, Masks
from tilewright.graph.passes.matching import New, made_by, without_scale
from tilewright.ir.shapes import is_one, same_shape
from tilewright.ops.rules import normal_axes, normal_axis

_MOST_STEPS = 6


@dataclass(frozen=True)
class _Weights:
    """A softmax of `logits` along their last axis, of which some rows may be zeroed."""

    logits: Value
    zero_rows: str | None = None
    """As `ops.attention` has it."""
    zeroed: Value | None = None
    """Or else the rows for which this is true."""


def recover_attention(node: Node, graph: Graph, new: New, merger: MaskMerger) -> tuple[Value, list[Value]] | None:
    """What can replace a product of weights and values, and the values of `graph` from which it is made."""
    weights, values = _weights(node.operands[0], graph), node.operands[1]
    steps = None if weights is None else _steps_from_scores(weights.logits, graph, _MOST_STEPS)
    if weights is None or steps is None:
        return None
    scores, scale = without_scale(steps[0][1] if steps else weights.logits)
    product = made_by(scores, ops.matmul)
    is_shared = scores is not weights.logits and graph.use_count(scores) > 1
    if product is None or is_shared:
        return None
    (queries, query_scale), (keys, key_scale) = map(without_scale, product.operands)
    has_one_type = queries.dtype is keys.dtype is values.dtype is scores.dtype
    if not (has_one_type and same_shape(scores.shape, weights.logits.shape)):
        return None
    masks = Masks()
    for step, operand in steps:
        masks = merger.after(masks, step, operand, new)
    attrs = {"scale": scale * query_scale * key_scale, "fill": masks.fill, "zero_rows": weights.zero_rows}
    result = ops.attention(new(queries), new(keys), new(values), masks.seen, masks.bias, **attrs)
    sources = [queries, keys, values, *(x for step, operand in steps for x in step.operands if x is not operand)]
    if weights.zeroed is None or uniform_value(weights.zeroed) == 0:
        return result, sources
    # Zero weights still pass on a NaN or an infinity among the values.
    weighed_by_zero = ops.reduce_sum(ops.multiply(new(values), 0), axes=-2, keepdims=True)
    return ops.where(new(weights.zeroed), weighed_by_zero, result), [*sources, weights.zeroed]


def _weights(value: Value, graph: Graph) -> _Weights | None:
    """Of softmax(x), or of where(condition, 0, softmax(x))."""
    choice = made_by(value, ops.where)
    softmax = made_by(choice.operands[2] if choice else value, ops.softmax)
    if softmax is None or graph.use_count(value) > 1 or not same_shape(softmax.output.shape, value.shape):
        return None
    logits = softmax.operands[0]
    if normal_axis(softmax.attrs.get("axis", -1), logits.ndim) != logits.ndim - 1:
        return None
    uses = graph.use_count(logits), graph.use_count(softmax.output)
    if choice is None:
        return _Weights(logits) if uses == (1, 1) else None
    condition, zero, _ = choice.operands
    if uniform_value(zero) != 0:
        return None
    test = made_by(condition, ops.isnan)
    if test is not None and test.operands[0] is softmax.output:
        return _Weights(logits, zero_rows="nan") if uses == (1, 2) else None
    if _finds_blind_rows(condition, logits):
        return _Weights(logits, zero_rows="blind") if uses == (2, 1) else None
    whole_rows = all(map(is_one, condition.shape[-1:]))
    return _Weights(logits, zeroed=condition) if whole_rows and uses == (1, 1) else None


def _finds_blind_rows(condition: Value, logits: Value) -> bool:
    """Whether it is max(logits) == -inf, along the last axis."""
    test = made_by(condition, ops.equal)
    if test is None or scalar_value(test.operands[1]) != -math.inf:
        return False
    peak = made_by(test.operands[0], ops.reduce_max)
    if peak is None or peak.operands[0] is not logits or not peak.attrs.get("keepdims"):
        return False
    return normal_axes(peak.attrs.get("axes"), logits.ndim) == (logits.ndim - 1,)


def _steps_from_scores(value: Value, graph: Graph, most: int) -> list[tuple[Node, Value]] | None:
    """The nodes that lead from a scaled product to `value`, each with its operand that holds the scores."""
    if made_by(without_scale(value)[0], ops.matmul):
        return []
    node = made_by(value, ops.add, ops.where, ops.reshape)
    if node is None or not most:
        return None
    if node.op is ops.reshape:
        candidates = [x for x in node.operands if same_shape(x.shape[-2:], value.shape[-2:])]
    else:
        candidates = [x for x in node.operands[-2:] if same_shape(x.shape, value.shape)]
    paths = []
    for x in candidates:
        is_used_once = graph.use_count(x) == 1 and node.operands.count(x) == 1
        if is_used_once and (path := _steps_from_scores(x, graph, most - 1)) is not None:
            paths.append([*path, (node, x)])
    return min(paths, key=len, default=None)
