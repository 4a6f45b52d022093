"""Joins two groups with heavy operators into one, where a kernel family can interleave them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.graph.fusion import Group
from tilewright.graph.nodes import Graph


def chain(graph: Graph, groups: Sequence[Group], pays: Callable[[Group, Group], bool]) -> list[Group]:
    """A group may lead another if its one result is that group's first operand, and nothing else needs it."""
    makers = {group.outputs[0]: group for group in groups if len(group.outputs) == 1}
    joined: dict[Group, Group | None] = {}
    for group in groups:
        link = next(iter(group.anchor.operands), None)
        lead = makers.get(link) if link and graph.use_count(link) == 1 else None
        whole = lead and joined.get(lead, lead)
        if lead is not None and whole is not None and pays(whole, group):
            inputs = dict.fromkeys(x for x in whole.inputs + group.inputs if x is not link)
            nodes = dict.fromkeys(whole.nodes + group.nodes)
            joined[lead], joined[group] = (
                None,
                Group(group.anchor, group.epilogue, [*nodes], [*inputs], group.outputs, whole),
            )
    return [kept for group in groups if (kept := joined.get(group, group))]
