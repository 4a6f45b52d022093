"""Cuts a graph into groups, each of which becomes one step of the Plan.

A group is built around an anchor. Cheap nodes before it are computed where it reads them. Elementwise nodes after it,
and the reshapes and transposes among those, are its epilogue: they take each result before it is stored.
A concatenation is in no group, since its parts are written in their places.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright import ops
from tilewright.graph.constants import scalar_value
from tilewright.graph.devices import device_copy
from tilewright.graph.layout import Prefix
from tilewright.graph.nodes import Graph, Node, Value, apply, producers
from tilewright.graph.passes.matching import New
from tilewright.ir.expr import Call
from tilewright.ir.shapes import same_shape
from tilewright.ir.traverse import nodes
from tilewright.ops import Kind
from tilewright.ops.rules import normal_axis
from tilewright.ops.transformer import rotate_heads
from tilewright.te.tensor import ComputeOp

_LONGEST_CHAIN = 24
"""Bounds the size of a kernel, and the depth of its expressions."""
_MOST_VIEWS = 4
"""A node's code is repeated for each position at which a kernel reads it, and those can double with each layer."""


@dataclass(eq=False)
class Group:
    anchor: Node
    epilogue: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """All that it computes, in order. A node that is computed where it is read may be in several groups."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    lead: Group | None = None
    """A group inside this one, whose result is the anchor's first operand and is never stored whole."""

    @property
    def parts(self) -> list[Group]:
        """Itself, its lead, and any lead of that."""
        return [self, *(self.lead.parts if self.lead else ())]


def separate_storage(graph: Graph) -> Graph:
    """Adds copies, so that each output and each part of a concatenation is a value that a kernel can write there."""
    arrived = {node.output for node in graph.nodes if node.op is device_copy}
    claimed = {*graph.outputs, *arrived, *(value.node.operands[0] for value in arrived if value.node)}
    joins: dict[tuple[int | Value, ...], Value] = {}

    def own(value: Value, taken: set[Value], new: New) -> Value:
        shared = value.node is None or value.is_constant or value in taken
        taken.add(value)
        return _copy(new(value)) if shared and not isinstance(value, Prefix) else new(value)

    def rule(node: Node, new: New) -> Value | None:
        if node.op is not ops.concatenate:
            return None
        axis, parts = normal_axis(node.attrs["axis"], node.output.ndim), node.operands
        # A join that extends an earlier one, as in a dense block, grows it in place.
        earlier = joins.get((axis, *parts[:-1]))
        joins[(axis, *parts)] = node.output
        parts = parts if earlier is None else (earlier, parts[-1])
        return ops.concatenate(*(own(part, claimed, new) for part in parts), axis=axis)

    graph = graph.rewrite(rule)
    returned = {node.output for node in graph.nodes if node.op is device_copy}
    outputs = [own(value, returned, lambda same: same) for value in graph.outputs]
    return Graph(graph.inputs, list(zip(graph.output_names, outputs, strict=True)), graph.requires)


def _copy(value: Value) -> Value:
    """A copy that is made when the model runs, even of a constant."""
    result = apply(ops.copy, value)
    result.is_constant = result.is_late = False
    return result


def fuse(graph: Graph, most_values: float = math.inf, *, apart: bool = False) -> list[Group]:
    """The groups of a graph that has been through `separate_storage`, in an order in which they can run.

    A group with more than `most_values` inputs and outputs is cut in two, for as long as it can be.
    With `apart`, each node is a group of its own.
    """
    cuts = set(graph.nodes if apart else ())
    while True:
        groups = _fuse(graph, cuts)
        more = {cut for group in groups if _count_values(group) > most_values for cut in _middle(group)} - cuts
        if not more:
            return groups
        cuts |= more


def _count_values(group: Group) -> int:
    return len(group.outputs) + sum(scalar_value(x) is None for x in group.inputs)


def _middle(group: Group) -> list[Node]:
    """The node, if there is one, that parts a group's inputs most evenly when it is stored."""
    if group.epilogue:
        return [group.epilogue[len(group.epilogue) // 2]]
    behind = {x: {x} for x in group.inputs}
    for node in group.nodes:
        behind.update(dict.fromkeys(node.outputs, set().union(*(behind[x] for x in node.operands))))
    inner = [node for node in group.nodes if node is not group.anchor and len(behind[node.output]) > 1]
    return sorted(inner, key=lambda node: abs(2 * len(behind[node.output]) - len(group.inputs)))[:1]


def _fuse(graph: Graph, cuts: set[Node]) -> list[Group]:
    in_memory = [node for node in graph.nodes if node.op in (ops.concatenate, device_copy)]
    placed = {*graph.outputs, *(x for node in in_memory for x in node.operands)}
    placed.update(y for node in cuts for y in node.outputs)
    groups = _attach_epilogues(graph, cuts)
    for group in groups:
        _drop_trailing_views(group, graph, placed)
    groups += _choose_stored_nodes(graph, groups, placed)
    owner = {value: group for group in groups for node in (group.anchor, *group.epilogue) for value in node.outputs}
    for group in groups:
        _collect(group, owner)
    read = placed | {value for group in groups for value in group.inputs}
    for group in groups:
        group.outputs = [y for node in (group.anchor, *group.epilogue) for y in node.outputs if y in read]
    return _in_order(graph, owner)


def _weight(node: Node) -> int:
    op = node.definition.outputs[0].op
    return 3 if isinstance(op, ComputeOp) and any(isinstance(part, Call) for part in nodes(*op.body)) else 1


def _attach_epilogues(graph: Graph, cuts: set[Node]) -> list[Group]:
    groups: list[Group] = []
    latest: defaultdict[Value, int] = defaultdict(lambda: -1)  # the last group that a value depends on
    frame: dict[Value, Value] = {}  # values in one frame hold each result of their anchor at the same indices
    for node in graph.nodes:
        number = max((latest[x] for x in node.operands), default=-1)
        if node.op is device_copy:
            groups.append(Group(node))
        elif node.op.kind is Kind.HEAVY:
            number = len(groups)
            groups.append(Group(node))
            if len(node.outputs) == 1 or node.op is rotate_heads:  # its kernels store each result by itself
                frame.update((y, y) for y in node.outputs)
        elif number >= 0 and node not in cuts and sum(map(_weight, groups[number].epilogue)) < _LONGEST_CHAIN:
            fresh = [x for x in node.operands if latest[x] == number]
            if all(x in frame and frame[x] is frame[fresh[0]] for x in fresh):
                if node.op.properties.destination:
                    frame[node.output] = node.output
                elif node.op.kind is Kind.ELEMENTWISE and same_shape(fresh[0].shape, node.output.shape):
                    frame[node.output] = frame[fresh[0]]
            if node.output in frame:
                groups[number].epilogue.append(node)
        latest.update(dict.fromkeys(node.outputs, number))
    return groups


def _drop_trailing_views(group: Group, graph: Graph, placed: set[Value]) -> None:
    """A reshape or a transpose at the end of an epilogue is left to its readers, and so is widening."""
    for node in reversed(list(group.epilogue)):
        needed = node.output in placed or any(user in group.epilogue for user in graph.users[node.output])
        if (node.op.kind is Kind.MOVEMENT or node.op.properties.widens(node)) and not needed:
            group.epilogue.remove(node)


def _choose_stored_nodes(graph: Graph, groups: Iterable[Group], placed: set[Value]) -> list[Group]:
    """New groups for the cheap nodes that must be stored, or that would otherwise be computed again and again."""
    homes = {node: {group} for group in groups for node in (group.anchor, *group.epilogue)}
    depth: defaultdict[Node, int] = defaultdict(int)
    views: defaultdict[Node, set[tuple[Node, ...]]] = defaultdict(lambda: {()})  # the movements it is read through
    repeated: set[Node] = set()
    stored = []
    for node in reversed(graph.nodes):
        if node in homes or node.op is ops.concatenate:
            continue
        users = [user for y in node.outputs for user in graph.users[y] if user.op is not ops.concatenate]
        homes[node] = set().union(*(homes[user] for user in users))
        depth[node] = _weight(node) + max((depth[user] for user in users), default=0)
        views[node] = {(*view, *[user] * (user.op.kind is Kind.MOVEMENT)) for user in users for view in views[user]}
        if len(homes[node]) > 1 or any(user in repeated or _rereads(user, node.output) for user in users):
            repeated.add(node)
        computes = (node.op.kind is Kind.ELEMENTWISE or len(node.operands) > 1) and not node.op.properties.widens(node)
        too_large = depth[node] > _LONGEST_CHAIN or (computes and len(views[node]) > _MOST_VIEWS)
        if not placed.isdisjoint(node.outputs) or too_large or (computes and node in repeated):
            stored.append(Group(node))
            homes[node], depth[node], views[node] = {stored[-1]}, 0, {()}
            repeated.discard(node)
    return stored


def _rereads(user: Node, value: Value) -> bool:
    """Whether `user` reads each element of `value` many times."""
    if user.op.properties.reread:
        return value in user.op.properties.reread(user)
    return user.op.kind is Kind.ELEMENTWISE and not same_shape(value.shape, user.output.shape)


def _is_joined(value: Value) -> bool:
    return value.node is not None and value.node.op is ops.concatenate and not value.is_constant


def _collect(group: Group, owner: dict[Value, Group]) -> None:
    def is_input(value: Value) -> bool:
        return value.is_constant or value.node is None or _is_joined(value) or owner.get(value, group) is not group

    group.nodes = producers([node.output for node in (group.anchor, *group.epilogue)], is_input)
    group.inputs = list(dict.fromkeys(x for node in group.nodes for x in node.operands if is_input(x)))


def _in_order(graph: Graph, owner: dict[Value, Group]) -> list[Group]:
    """Depth first from the outputs, so that values are made shortly before they are used."""

    def writers(values: Sequence[Value]) -> list[Group | Value]:
        """A concatenation stands for the writers of its parts, which are then looked up once for all its readers."""
        joins = [value for value in values if _is_joined(value)]
        return [*reversed(joins), *(owner[value] for value in reversed(values) if value in owner)]

    order: dict[Group | Value, None] = {}
    stack = [(each, False) for each in writers(graph.outputs)]
    while stack:
        each, inputs_done = stack.pop()
        if inputs_done:
            order[each] = None
        elif each not in order:
            stack.append((each, True))
            needed = each.inputs if isinstance(each, Group) else each.node.operands if each.node else ()
            stack.extend((writer, False) for writer in writers(needed))
    return [each for each in order if isinstance(each, Group)]
