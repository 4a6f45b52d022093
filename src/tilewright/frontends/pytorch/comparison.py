"""Whether two traces of a module make the same calls, once some sizes of the first are put in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from tilewright.frontends.pytorch.assertions import ASSERTIONS
from tilewright.frontends.pytorch.sizes import SYMBOLIC

aten = torch.ops.aten
_ELIDED = (aten.alias, aten.contiguous, aten.expand, aten.reshape, aten.slice, aten.view)
"""PyTorch leaves some calls of these out where they change nothing."""


def is_special_case(special: ExportedProgram, general: ExportedProgram, sizes: Mapping[Any, Any]) -> bool:
    """`sizes` gives numbers for some of PyTorch's symbols."""
    try:
        same_calls = _calls(special.graph_module, {}) == _calls(general.graph_module, sizes)
    except ZeroDivisionError:
        return False
    return same_calls and special.call_spec == general.call_spec and _same_constants(special, general)


def _same_constants(first: ExportedProgram, second: ExportedProgram) -> bool:
    def same(a: Any, b: Any) -> bool:
        return a is b or (a.dtype == b.dtype and a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))

    a, b = first.constants, second.constants
    return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)


def _calls(module: fx.GraphModule, sizes: Mapping[Any, Any]) -> list[Any]:
    """Each with its arguments, among which a tensor is the place of the call that gave it, and its result's shape."""
    calls: list[Any] = []
    places: dict[fx.Node, Any] = {}

    def spelt(thing: Any) -> Any:
        if isinstance(thing, fx.Node):
            return places[thing]
        if isinstance(thing, torch.Tensor):
            return thing.dtype, spelt(thing.shape)
        if isinstance(thing, tuple | list):
            return list(map(spelt, thing))
        if isinstance(thing, SYMBOLIC):
            return _number(thing.node.expr.xreplace(sizes), type(thing))
        return repr(thing)

    for node in module.graph.nodes:
        example, family = node.meta.get("val"), getattr(node.target, "overloadpacket", None)
        is_arithmetic = isinstance(example, (*SYMBOLIC, int, float)) and family is not aten.item
        if is_arithmetic:
            places[node] = spelt(example)
        elif family in _ELIDED and spelt(example) == spelt(node.all_input_nodes[0].meta["val"]):
            places[node] = spelt(node.args[0])
        elif node.op == "get_attr":
            places[node] = _calls(getattr(module, str(node.target)), sizes)
        elif family is not aten._assert_tensor_metadata:
            arguments = _arguments(node, spelt)
            if node.target in ASSERTIONS:
                arguments = arguments[:1]  # its message names nodes
            places[node] = len(calls)
            calls.append((node.target, arguments, spelt(example) if node.op != "output" else None))
    return calls


def _number(formula: Any, kind: type) -> str:
    if getattr(formula, "free_symbols", None):
        return str(formula)
    return repr(bool(formula) if kind is torch.SymBool else float(formula) if kind is torch.SymFloat else int(formula))


def named_arguments(node: Any) -> dict[str, Any]:
    """All those of a call of an ATen operator, with the defaults filled in."""
    schema = node.target._schema.arguments
    by_position = {x.name: given for x, given in zip(schema, node.args, strict=False)}
    return {**{x.name: x.default_value for x in schema}, **by_position, **node.kwargs}


def _arguments(node: fx.Node, spelt: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    given: dict[Any, Any] = named_arguments(node) if is_operator else {**dict(enumerate(node.args)), **node.kwargs}
    if node.target is aten.slice.Tensor:  # which has several spellings; its end shows in its shape
        given |= {"start": 0 if given["start"] is None else given["start"], "end": None}
    if node.target is aten.scaled_dot_product_attention.default:
        # Models turn causality off for a single token, from which it would hide nothing.
        has_one_key = spelt(given["key"].meta["val"].shape[-2]) in ("0", "1")
        given["is_causal"] = given["is_causal"] and not has_one_key
    return [(key, spelt(x)) for key, x in given.items()]
