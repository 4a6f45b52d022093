"""Clears the way for attention: all between its scores and its softmax becomes the addition of one mask, and rows of
weights that are zeroed after the softmax are zeroed in the result instead."""

from __future__ import annotations

from tilewright import ops
from tilewright.graph.constants import scalar_value, uniform_value
from tilewright.graph.nodes import Graph, Node, Value, constant
from tilewright.graph.passes.matching import New, made_by, without_scale
from tilewright.ir.shapes import is_one, same_shape
from tilewright.ops.rules import normal_axis

_MOST_STEPS = 6
_HIDING = -1e30
"""Adding a score to a number below this leaves that number, so to add it is to put it in the score's place."""


def merge_masks(graph: Graph) -> Graph:
    def rule(node: Node, new: New) -> Value | None:
        y = node.output
        if node.op is ops.matmul:
            return _rows_zeroed_later(node, graph, new)
        if node.op is not ops.softmax or y.ndim < 2 or normal_axis(node.attrs.get("axis", -1), y.ndim) != y.ndim - 1:
            return None
        if not any(user.op in (ops.matmul, ops.isnan) for user in graph.users[y]):
            return None
        path = _from_scores(node.operands[0], graph, _MOST_STEPS)
        if not path or [step.op for step, _ in path] == [ops.add] or not same_shape(path[0][1].shape, y.shape):
            return None
        mask = None
        for step, scores in path:
            mask = _after(step, scores, mask, new)
        return mask and ops.softmax(ops.add(new(path[0][1]), mask), **node.attrs)

    return graph.rewrite(rule)


def _rows_zeroed_later(product: Node, graph: Graph, new: New) -> Value | None:
    """where(blind, 0, weights) @ values, which is how ONNX's definition treats the queries that see no key."""
    weights, values = product.operands
    choice = made_by(weights, ops.where)
    if choice is None or min(weights.ndim, values.ndim) < 2:
        return None
    blind, zero, softmax = choice.operands
    whole_rows = all(map(is_one, blind.shape[-1:])) and same_shape(softmax.shape, weights.shape)
    unshared = graph.use_count(weights) == graph.use_count(softmax) == 1
    if not (whole_rows and unshared and made_by(softmax, ops.softmax) and scalar_value(zero) == 0):
        return None
    y = ops.matmul(new(softmax), new(values), **product.attrs)
    return y if uniform_value(blind) == 0 else ops.where(new(blind), 0, y)


def _from_scores(value: Value, graph: Graph, steps: int) -> list[tuple[Node, Value]] | None:
    """The nodes that lead from a scaled product to `value`, each with its operand that holds the scores."""
    if graph.use_count(value) > 1:
        return None
    if made_by(without_scale(value)[0], ops.matmul):
        return []
    node = made_by(value, ops.add, ops.where, ops.reshape)
    if node is None or not steps:
        return None
    if node.op is ops.reshape:
        candidates = [x for x in node.operands if same_shape(x.shape[-2:], value.shape[-2:])]
    else:
        pairs = (node.operands[-2:], node.operands[:-3:-1])
        kept = (x for x, other in pairs if node.op is ops.add or (scalar_value(other) or 0) <= _HIDING)
        candidates = [x for x in kept if same_shape(x.shape, value.shape)]
    paths = ([*path, (node, x)] for x in candidates if (path := _from_scores(x, graph, steps - 1)) is not None)
    return min(paths, key=len, default=None)


def _after(step: Node, scores: Value, mask: Value | None, new: New) -> Value | None:
    """The mask that stands for the steps so far and this one."""
    if step.op is ops.reshape:
        if mask is None:
            return None
        last = (1, 1, *mask.shape)[-2:]
        whole = ops.broadcast_to(mask, shape=(*scores.shape[:-2], *last))
        return ops.reshape(whole, shape=(*step.output.shape[:-2], *last))
    if step.op is ops.where:
        return ops.where(*((mask or constant(0, x.dtype)) if x is scores else new(x) for x in step.operands))
    other = new(step.operands[step.operands[0] is scores])
    return other if mask is None else ops.add(mask, other)
