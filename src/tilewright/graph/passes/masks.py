"""Attention's masks: gathers all that lies between its scores and its softmax into them, and keeps them small."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright import ops
from tilewright.graph.constants import scalar_value, uniform_value
from tilewright.graph.nodes import Graph, Node, Value, constant
from tilewright.graph.passes.matching import New, made_by, unbroadcast
from tilewright.ir.shapes import same_shape
from tilewright.ops.rules import accumulator


@dataclass(frozen=True)
class Masks:
    """Stands for where(seen, scores, fill) + bias. A hidden score is gone, where a bias would keep a NaN."""

    seen: Value | None = None
    fill: float = -math.inf
    bias: Value | None = None


class MaskMerger:
    """Layers that mask alike share what it makes."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Value] = {}

    def after(self, masks: Masks, step: Node, scores: Value, new: New) -> Masks:
        """The masks that stand for these and one more step, of which `scores` is an operand."""
        if step.op is ops.reshape:
            seen, bias = (mask and _reshaped(mask, scores, step.output) for mask in (masks.seen, masks.bias))
            return Masks(seen, masks.fill, bias)
        if step.op is ops.add:
            other = new(step.operands[1] if step.operands[0] is scores else step.operands[0])
            return replace(masks, bias=_sum(masks.bias, other))
        condition, when_true, when_false = step.operands
        if when_true is scores:
            return self._hiding(masks, new(condition), new(when_false))
        return self._hiding(masks, self._negated(new(condition)), new(when_true))

    def _hiding(self, masks: Masks, kept: Value, filler: Value) -> Masks:
        """For where(kept, the masked scores, filler)."""
        seen = kept if masks.seen is None else self._apply(ops.bitwise_and, masks.seen, kept)
        fill = scalar_value(filler)
        if masks.bias is None and fill is not None and (masks.seen is None or fill == masks.fill):
            return Masks(seen, float(fill))
        # Hidden scores become zero, and the bias brings what takes their place.
        bias = constant(0, filler.dtype)
        if masks.seen is not None:
            bias = _sum(masks.bias, ops.where(masks.seen, bias, masks.fill))
        elif masks.bias is not None:
            bias = masks.bias
        return Masks(seen, 0.0, ops.where(kept, bias, filler if bias.dtype is filler.dtype else _widened(filler)))

    def _negated(self, condition: Value) -> Value:
        inner = made_by(condition, ops.logical_not, ops.bitwise_not)
        if inner is not None and inner.operands[0].dtype.is_bool:
            return inner.operands[0]
        return self._apply(ops.logical_not, unbroadcast(condition))

    def _apply(self, op: ops.Operator, *operands: Value) -> Value:
        if (op, *operands) not in self._made:
            self._made[(op, *operands)] = op(*operands)
        return self._made[(op, *operands)]


def _sum(bias: Value | None, other: Value) -> Value:
    return other if bias is None else ops.add(_widened(bias), _widened(other))


def _widened(x: Value) -> Value:
    return x if accumulator(x.dtype) is x.dtype else ops.cast(x, dtype=accumulator(x.dtype))


def _reshaped(mask: Value, scores: Value, reshaped_scores: Value) -> Value:
    """Only the axes before the last two change."""
    last = (1, 1, *mask.shape)[-2:]
    whole = ops.broadcast_to(mask, shape=(*scores.shape[:-2], *last))
    return ops.reshape(whole, shape=(*reshaped_scores.shape[:-2], *last))


def simplify_masks(graph: Graph) -> Graph:
    """Attention broadcasts its masks itself, and needs none that changes nothing."""

    def smallest(mask: Value | None, neutral: float) -> Value | None:
        if mask is None or uniform_value(unbroadcast(mask)) == neutral:
            return None
        return unbroadcast(mask)

    def rule(node: Node, new: New) -> Value | None:
        if node.op is not ops.attention:
            return None
        *operands, seen, bias = (x and new(x) for x in node.inputs)
        masks = smallest(seen, True), smallest(bias, 0)
        if masks == (seen, bias):
            return None
        result = ops.attention(*operands, *masks, **node.attrs)
        return result if same_shape(result.shape, node.output.shape) else None

    return graph.rewrite(rule)
