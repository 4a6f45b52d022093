"""Gives a transformer's dense layers the form in which a GPU runs each as one launch, with what surrounds it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.graph.nodes import Graph, Node, Value, name_nodes, producers, typical
from tilewright.graph.passes.matching import New, either_order, made_by
from tilewright.ir.shapes import is_static, same_shape, same_size
from tilewright.ops.packed import packed_matmul
from tilewright.ops.rules import normal_axis
from tilewright.ops.transformer import gate_halves, rotate_heads


class Serves(Protocol):
    def __call__(self, node: Node, *, dtype: DType | None = None) -> bool:
        """Whether the node is a layer that has such kernels, or would be with activations of this type."""


def prepare_decoding(graph: Graph, serves: Serves) -> Graph:
    graph = _narrow_activations(graph, serves)
    return _join_rotations(_join_gates(graph, serves), serves)


def _narrow_activations(graph: Graph, serves: Serves) -> Graph:
    """Tensor cores take 16 bits. Where int8 would be allowed, so is bfloat16, which has float32's range."""

    @functools.cache
    def narrowed(x: Value) -> Value:
        widening = made_by(x, ops.cast)
        is_narrow = widening is not None and widening.operands[0].dtype in (FLOAT16, BFLOAT16)
        return widening.operands[0] if widening and is_narrow else ops.cast(x, dtype=BFLOAT16)

    def rule(node: Node, new: New) -> Value | None:
        if node.op is not packed_matmul or not node.attrs.get("may_quantise") or node.operands[0].dtype is not FLOAT32:
            return None
        if not serves(node, dtype=BFLOAT16):
            return None
        return packed_matmul(narrowed(new(node.operands[0])), node.operands[1], **{**node.attrs, "out_dtype": FLOAT32})

    return graph.rewrite(rule)


def _parts(graph: Graph, y: Value, serves: Serves) -> list[Value]:
    """If a layer's result, with its bias, is only cut along its columns, all the parts in their order."""
    source = y
    while source.node and source.node.op in (ops.add, ops.cast):
        source = min(source.node.operands, key=lambda x: x.is_constant)
    users = graph.users[y]
    if source.node is None or not serves(source.node) or y in graph.outputs or not all(map(_cuts_columns, users)):
        return []
    parts, start = [], 0
    for user in sorted(users, key=lambda node: node.attrs["start"]):
        if user.attrs["start"] != start:
            return []
        parts.append(user.output)
        start += user.attrs["size"]
    return parts if same_size(start, y.shape[-1]) else []


def _cuts_columns(node: Node) -> bool:
    if node.op is not ops.strided_view or node.attrs.get("step", 1) != 1:
        return False
    is_last = normal_axis(node.attrs["axis"], node.output.ndim) == node.output.ndim - 1
    return is_last and is_static([node.attrs["start"], node.attrs["size"]])


def _activation(value: Value) -> tuple[str, Value] | None:
    """Its name among `GATES`, and what it is applied to."""
    if node := made_by(value, ops.gelu):
        return "gelu_tanh" if node.attrs.get("approximate") else "gelu", node.operands[0]
    if node := made_by(value, ops.relu):
        return "relu", node.operands[0]
    if node := made_by(value, ops.multiply):
        for x, other in either_order(node):
            if (sigmoid := made_by(other, ops.sigmoid)) and sigmoid.operands[0] is x:
                return "silu", x
    return None


def _join_gates(graph: Graph, serves: Serves) -> Graph:
    def rule(node: Node, new: New) -> Value | None:
        for activated, up in either_order(node) if node.op is ops.multiply else ():
            found, view = _activation(activated), made_by(up, ops.strided_view)
            if found is None or view is None or not same_shape(found[1].shape, up.shape):
                continue
            if _parts(graph, view.operands[0], serves) == [found[1], up]:
                return gate_halves(new(view.operands[0]), activation=found[0])
        return None

    return graph.rewrite(rule)


def _join_rotations(graph: Graph, serves: Serves) -> Graph:
    """Queries and keys that are turned by the same angles, and the values beside them."""
    joined: dict[Node, tuple[Value, list[Node]]] = {}
    for y in dict.fromkeys(node.operands[0] for node in graph.nodes if node.op is ops.strided_view):
        lasts = _rotated_heads(graph, _parts(graph, y, serves))
        # The angles are needed where the first of the parts is met, before any of their own nodes is rewritten.
        if lasts and _are_independent(lasts[0].operands[1:], serves):
            joined.update(dict.fromkeys(lasts, (y, lasts)))
    results: dict[Node, Value] = {}

    def rule(node: Node, new: New) -> Value | None:
        if node in joined and node not in results:
            y, lasts = joined[node]
            counts = tuple(typical(last.output.shape[-2]) for last in lasts)
            rotated, (_, cos, sin) = sum(last.op is ops.rotate_pairs for last in lasts), lasts[0].operands
            heads = rotate_heads(new(y), new(cos), new(sin), heads=counts, rotated=rotated, **lasts[0].attrs)
            name_nodes(heads, lasts[0].origin)
            results.update(zip(lasts, heads, strict=True))
        return results.get(node)

    return graph.rewrite(rule)


def _are_independent(angles: Sequence[Value], serves: Serves) -> bool:
    return not any(serves(node) for node in producers(angles, lambda value: value.is_constant))


def _rotated_heads(graph: Graph, parts: Sequence[Value]) -> list[Node]:
    """For each part, the node that turns its heads, or for the last parts the one that only makes them."""
    lasts: list[Node] = []
    for part in parts:
        heads = _only_user(graph, part, ops.reshape)
        if heads is None or not same_shape(heads.output.shape[:-2], part.shape[:-1]):
            return []
        turn = _only_user(graph, heads.output, ops.rotate_pairs)
        is_turned = turn is not None and turn.operands[0] is heads.output
        lasts.append(turn if turn and is_turned and same_shape(turn.output.shape, heads.output.shape) else heads)
    turns = [node for node in lasts if node.op is ops.rotate_pairs]
    if not turns or turns != lasts[: len(turns)] or len({node.output.shape[-1] for node in lasts}) > 1:
        return []
    are_alike = all(node.operands[1:] == turns[0].operands[1:] and node.attrs == turns[0].attrs for node in turns)
    return lasts if are_alike and all(is_static(node.output.shape[-2:]) for node in lasts) else []


def _only_user(graph: Graph, value: Value, op: ops.Operator) -> Node | None:
    users = graph.users[value]
    return users[0] if graph.use_count(value) == len(users) == 1 and users[0].op is op else None
