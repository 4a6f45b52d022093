"""Calls that give their operand's own memory in eager, although their schemas don't say so.

They are a dropout that drops nothing, and an einsum that sums nothing. It matters once either tensor is changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from tilewright.errors import Error
from tilewright.frontends.pytorch.distinct import changed_by, maker

aten = torch.ops.aten
_DROPOUTS = {
    torch.nn.functional.dropout: "training",
    torch.dropout: "train",
    aten.dropout: "train",
    aten.dropout.default: "train",
}
"""Each with the name of its third parameter."""


def _calls(module: torch.nn.Module) -> list[fx.Node]:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def _idle_operand(call: fx.Node) -> fx.node.Argument:
    """The operand of a dropout that drops nothing, or else None."""
    if call.target not in _DROPOUTS:
        return None
    mode = _DROPOUTS[call.target]
    given = dict(zip(("input", "p", mode), call.args, strict=False)) | dict(call.kwargs)
    return given["input"] if given.get(mode) is False or given.get("p") == 0 else None


@contextlib.contextmanager
def idle_dropouts_as_views(module: fx.GraphModule) -> Iterator[None]:
    """For the time that it takes to trace the module, which may be the user's."""
    idle = {call: (call.target, call.args, call.kwargs) for call in _calls(module) if _idle_operand(call) is not None}
    for call in idle:
        call.args, call.kwargs, call.target = (_idle_operand(call),), {}, aten.alias.default
    _recompile(module, idle)
    try:
        yield
    finally:
        for call, (target, arguments, keywords) in idle.items():
            call.target, call.args, call.kwargs = target, arguments, keywords
        _recompile(module, idle)


def _recompile(module: fx.GraphModule, changed: Iterable[fx.Node]) -> None:
    graphs = {call.graph for call in changed}
    for each in module.modules():
        if isinstance(each, fx.GraphModule) and each.graph in graphs:
            each.recompile()


def refuse_changed_einsums(module: fx.GraphModule) -> None:
    """An exported program keeps its einsums whole, so a change of one's result would not reach its operand."""
    shared: set[fx.Node] = set()
    for call in _calls(module):
        if call.target is aten.einsum.default and _sums_nothing(call):
            shared |= {call, maker(call.all_input_nodes[0])}
        elif not shared.isdisjoint(map(maker, changed_by(call))):
            raise Error("an einsum gives a view of a tensor that is then changed in place; use permute or diagonal")


def _sums_nothing(einsum: fx.Node) -> bool:
    equation, operands = einsum.args[:2]
    if not isinstance(operands, list | tuple) or len(operands) != 1 or not isinstance(operands[0], fx.Node):
        return False
    ones = torch.empty([1] * operands[0].meta["val"].ndim, device="meta")
    return torch.einsum(equation, ones)._is_view()
