"""From a symbol to graph JSON, a library and parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from nnvm._lower import Lowered, as_symbol
from nnvm._nodes import VARIABLE, Node, Output, in_order
from nnvm.graph import Graph
from nnvm.symbol import Symbol
from tilewright.graph import constant, graph_input
from tilewright.graph.constants import constant_array
from tvm._graph.build import build_graph
from tvm._scopes import Scope, innermost
from tvm._views import sizes
from tvm.error import InvalidValue, OpNotImplemented
from tvm.runtime import ndarray
from tvm.runtime.module import Module
from tvm.runtime.ndarray import NDArray

_PRECOMPUTING_LEVEL = 2


@dataclass(frozen=True)
class BuildConfig(Scope):
    """An operator runs on `op_name_device[its type]`, or else on `fallback_device`."""

    opt_level: int = 2
    add_pass: Iterable[str] | None = None
    fallback_device: Any = None
    op_name_device: Mapping[str, Any] | None = None


def _current() -> BuildConfig:
    return innermost(BuildConfig) or BuildConfig()


def build_config(**options: Any) -> BuildConfig:
    """Options that are not given are those of the enclosing `with`."""
    known = [field.name for field in fields(BuildConfig)]
    if not set(options) <= set(known):
        raise InvalidValue(f"build_config takes {', '.join(known)}, not {', '.join(sorted(set(options) - set(known)))}")
    return replace(_current(), **options)


def build(
    graph: Symbol | Graph,
    target: Any = None,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, Any] = "float32",
    params: Mapping[str, Any] | None = None,
    target_host: Any = None,
    layout: str | Mapping[str, str] | None = None,
) -> tuple[Graph, Module, dict[str, NDArray] | None]:
    """The parameters stay inputs under their own names, which the executor packs when they are set."""
    config, symbol, shapes = _current(), as_symbol(graph), shape or {}
    for name, table, values in (("shape", shapes, "shapes"), ("params", params or {}, "arrays")):
        if not isinstance(table, Mapping):
            kind = type(table).__name__
            raise InvalidValue(f"`{name}` must be a dictionary from the inputs' names to their {values}, not a {kind}")
    _require_own_layouts(symbol, layout)
    initial = {node.name: node.initial for node in in_order(symbol.outputs) if node.initial is not None}
    arrays = {name: ndarray.array(value) for name, value in {**initial, **(params or {})}.items()}
    for name in arrays.keys() & shapes.keys():
        if sizes(shapes[name]) != arrays[name].shape:
            raise InvalidValue(
                f"parameter {name!r} has the shape {arrays[name].shape}, but `shape` says {shapes[name]}"
            )
    if config.opt_level >= _PRECOMPUTING_LEVEL or "PrecomputePrune" in (config.add_pass or ()):
        symbol = _precompute(symbol, arrays)
    arrays = {name: arrays[name] for name in symbol.list_input_names() if name in arrays}

    lowered = Lowered(symbol, shapes, dtype, {name: graph_input(name, x.dtype, x.shape) for name, x in arrays.items()})
    devices = config.op_name_device or {}
    graph_json, library, _ = build_graph(
        lowered.graph(),
        target,
        target_host,
        placement={name: devices[op] for name, op in lowered.operators.items() if op in devices},
        fallback_device=config.fallback_device,
        opt_level=config.opt_level,
        shares_copies=False,
    )
    return Graph(graph_json), library, None if params is None and not initial else arrays


def _precompute(symbol: Symbol, params: dict[str, NDArray]) -> Symbol:
    """Where an operator reads both data and something computed from `params` alone, that is added to them."""
    nodes = in_order(symbol.outputs)
    fixed: set[Node] = set()
    for node in nodes:
        if node.name in params if node.op == VARIABLE else node.inputs and all(x.node in fixed for x in node.inputs):
            fixed.add(node)
    read = (x for node in nodes if node not in fixed for x in node.inputs)
    wanted = list(dict.fromkeys(x for x in read if x.node in fixed and x.node.op != VARIABLE))
    if not wanted:
        return symbol
    part, taken, new = Symbol(wanted), set(symbol.list_input_names()), {}
    constants = {name: constant(params[name].native.numpy()) for name in part.list_input_names()}
    for output, (name, value) in zip(wanted, Lowered(part, {}, given=constants).outputs, strict=True):
        while name in taken:
            name += "_"
        taken.add(name)
        params[name], new[output] = ndarray.array(np.asarray(constant_array(value))), Output(Node(VARIABLE, name, {}))
    for node in nodes:
        if node.inputs and node not in fixed:
            rebuilt = replace(node, inputs=tuple(new.get(x, x) for x in node.inputs))
            new.update((Output(node, n), Output(rebuilt, n)) for n in range(node.output_count))
    return Symbol(output if output.node in fixed else new.get(output, output) for output in symbol.outputs)


def _require_own_layouts(symbol: Symbol, layout: str | Mapping[str, str] | None) -> None:
    """NNVM could convert inputs to the layouts that its operators name. Here they must be in those already."""
    given = set(layout.values() if isinstance(layout, Mapping) else [layout]) - {None, "__undef__"}
    operators = [node.attributes for node in in_order(symbol.outputs) if node.op != VARIABLE and given]
    named = {attrs[key] for attrs in operators for key in ("layout", "kernel_layout") if key in attrs}
    if named and not given <= named:
        raise OpNotImplemented(f"inputs in the layouts {given - named} are not converted; give the operators `layout=`")
