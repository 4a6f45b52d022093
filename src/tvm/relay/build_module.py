"""Compiles Relay: it is lowered to Tilewright's graph, and goes the way of every other model from there."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.compiler.choices import Choices
from tilewright.graph import constant
from tilewright.graph.dependence import require_straight
from tvm._graph.build import build_graph
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay import transform
from tvm.relay._lower import Lowering, Purpose, as_graph
from tvm.relay.backend.interpreter import Executor
from tvm.relay.expr import Constant, Expr, Function, TupleWrapper, bind, require_function
from tvm.relay.transform import build_config as build_config
from tvm.relay.transform._pipeline import optimized
from tvm.runtime.devices import either_device
from tvm.transform import PassContext


def _module(mod: Any) -> IRModule:
    if not isinstance(mod, IRModule | Expr | TupleWrapper):
        raise TVMError(f"expected an IRModule or a Relay function, not a {type(mod).__name__}")
    return mod if isinstance(mod, IRModule) else IRModule.from_expr(mod)


def bind_params_by_name(func: Function, params: Mapping[str, Any]) -> Function:
    """The function with constants for its parameters of these names. Other names are ignored, as are their types."""
    if not isinstance(params, Mapping):
        raise TVMError(f"params must be a dictionary from names to arrays, not a {type(params).__name__}")
    bound = [param for param in require_function(func, "a model").params if param.name_hint in params]
    if len({param.name_hint for param in bound}) < len(bound):
        raise TVMError("can't bind parameters by name, since several have the same one")
    values = {param: constant(np.asarray(params[param.name_hint]), name=param.name_hint) for param in bound}
    return bind(func, {param: Constant(value) for param, value in values.items()})


def _with_params(mod: Any, params: Mapping[str, Any] | None) -> IRModule:
    module = _module(mod).clone()
    module["main"] = bind_params_by_name(module["main"], params or {})
    return module


def build(
    ir_mod: Any = None,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    *,
    mod: Any = None,
    executor: Any = None,
    runtime: Any = None,
) -> Any:
    """A factory of graph executors, which also unpacks as (graph, library, params)."""
    if getattr(executor, "name", "graph") != "graph" or getattr(runtime, "name", "cpp") != "cpp":
        raise TVMError('relay.build makes modules for the "graph" executor and the "cpp" runtime only')
    dispatcher = sys.modules.get("tvm.autotvm.task.dispatcher")  # without it, no log can be in force
    with dispatcher.logged_choices() if dispatcher else contextlib.nullcontext() as choices:
        return build_with(choices, mod if ir_mod is None else ir_mod, target, target_host, params, mod_name)


def build_with(
    choices: Choices | None,
    mod: Any,
    target: Any,
    target_host: Any,
    params: Mapping[str, Any] | None,
    mod_name: str = "default",
) -> Any:
    module, context = transform.before_build(_with_params(mod, params), target), PassContext.current()
    main = module["main"]
    lowering = Lowering(module.by_name, Purpose.GRAPH_EXECUTOR)
    args = [lowering.parameter(param) for param in main.params]
    graph = as_graph(args, lowering.apply(main, args))
    require_straight(graph, "unlike create_executor, relay.build's program")
    return build_graph(
        graph,
        target,
        target_host,
        placement=lowering.placement,
        fallback_device=context.fallback_device or context.config.get("relay.fallback_device_type"),
        opt_level=context.opt_level,
        mod_name=mod_name,
        choices=choices,
    )


def optimize(mod: Any, target: Any = None, params: Mapping[str, Any] | None = None) -> tuple[IRModule, dict[str, Any]]:
    """The module with its parameters bound, simplified and fused, and the parameters that remain: none."""
    return optimized(_with_params(mod, params), target), {}


def create_executor(
    kind: str = "debug",
    mod: Any = None,
    device: Any = None,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    ctx: Any = None,
) -> Executor:
    """The kinds are one here: each compiles for the shapes that it is called with."""
    if kind not in ("debug", "graph", "vm"):
        raise TVMError(f'unknown kind of executor {kind!r}; use "debug", "graph" or "vm"')
    module = IRModule(_module(mod).by_name if mod is not None else {})
    if params:
        module["main"] = bind_params_by_name(module["main"], params)
    given = None if device is None and ctx is None else either_device(device, ctx)
    return Executor(module, given, target)
