"""Compiles Relay: it is lowered to Tilewright's graph, and goes the way of every other model from there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.compiler.choices import Choices
from tilewright.graph import Graph, constant
from tilewright.graph.dependence import require_straight
from tvm._graph.build import build_graph
from tvm._graph.factory import GraphExecutorFactoryModule
from tvm._modules import missing_member
from tvm.error import TVMError, refuse_options
from tvm.ir import IRModule
from tvm.relay import transform
from tvm.relay._lower import Lowering, Purpose, as_graph
from tvm.relay.backend._compile import fallback_device, logged_choices
from tvm.relay.backend.interpreter import Executor
from tvm.relay.expr import Constant, Expr, Function, TupleWrapper, bind, require_function
from tvm.relay.transform import build_config as build_config
from tvm.relay.transform._pipeline import optimized
from tvm.runtime.devices import either_device
from tvm.runtime.module import Module, system_lib
from tvm.runtime.ndarray import NDArray
from tvm.target import Target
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


def with_params(mod: Any, params: Mapping[str, Any] | None) -> IRModule:
    module = _module(mod).clone()
    module["main"] = bind_params_by_name(module["main"], params or {})
    return module


def build(
    ir_mod: Any = None,
    target: Any = None,
    target_host: Any = None,
    executor: Any = None,
    runtime: Any = None,
    workspace_memory_pools: object = None,
    constant_memory_pools: object = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str | None = "default",
    *,
    mod: Any = None,
) -> GraphExecutorFactoryModule:
    """A factory of graph executors, which also unpacks as (graph, library, params)."""
    if isinstance(executor, Mapping):  # Before 0.9, the parameters came fourth and the name fifth.
        executor, runtime, params, mod_name = None, None, executor, runtime or mod_name
    if getattr(executor, "name", "graph") != "graph" or getattr(runtime, "name", "cpp") != "cpp":
        raise TVMError('relay.build makes modules for the "graph" executor and the "cpp" runtime only')
    pools = {"workspace_memory_pools": workspace_memory_pools, "constant_memory_pools": constant_memory_pools}
    refuse_options("relay.build", **pools)
    with logged_choices() as choices:
        source = mod if ir_mod is None else ir_mod
        factory = build_with(choices, source, target, target_host, params, mod_name or "default")
    factory.ir_mod, factory.target, factory.executor = _module(source), target, executor
    if runtime is not None and runtime.attrs.get("system-lib"):
        system_lib().functions.update(factory.lib.functions)
    return factory


def lowered(mod: Any, target: Any, params: Mapping[str, Any] | None) -> tuple[Graph, Mapping[str, Any]]:
    """The graph that `build` compiles, and the devices that the program names for its nodes."""
    module = transform.before_build(with_params(mod, params), target)
    main = module["main"]
    lowering = Lowering(module.by_name, Purpose.GRAPH_EXECUTOR)
    args = [lowering.parameter(param) for param in main.params]
    return as_graph(args, lowering.apply(main, args)), lowering.placement


def build_with(
    choices: Choices | None,
    mod: Any,
    target: Any,
    target_host: Any,
    params: Mapping[str, Any] | None,
    mod_name: str = "default",
) -> GraphExecutorFactoryModule:
    (graph, placement), context = lowered(mod, target, params), PassContext.current()
    require_straight(graph, "unlike create_executor, relay.build's program")
    return build_graph(
        graph,
        target,
        target_host,
        placement=placement,
        fallback_device=fallback_device(context),
        opt_level=context.opt_level,
        mod_name=mod_name,
        choices=choices,
    )


def optimize(mod: Any, target: Any = None, params: Mapping[str, Any] | None = None) -> tuple[IRModule, dict[str, Any]]:
    """The module with its parameters bound, simplified and fused, and the parameters that remain: none."""
    return optimized(with_params(mod, params), target), {}


class BuildModule:
    """`build` and `optimize`, as an object that keeps the last factory's parts."""

    def __init__(self) -> None:
        self._factory: GraphExecutorFactoryModule | None = None

    def build(self, mod: Any, *args: Any, **kwargs: Any) -> tuple[str, Module, dict[str, NDArray]]:
        self._factory = build(mod, *args, **kwargs)
        return self.get_graph_json(), self.get_module(), self.get_params()

    def optimize(
        self, mod: Any, target: Any = None, target_host: Any = None, params: Mapping[str, Any] | None = None
    ) -> tuple[IRModule, dict[str, Any]]:
        return optimize(mod, Target(target, target_host) if target_host else target, params)

    def _built(self) -> GraphExecutorFactoryModule:
        if self._factory is None:
            raise TVMError("nothing has been built yet; call build first")
        return self._factory

    def get_graph_json(self) -> str:
        return self._built().graph_json

    def get_module(self) -> Module:
        return self._built().lib

    def get_params(self) -> dict[str, NDArray]:
        return self._built().params

    __getattr__ = missing_member(f"{__name__}.BuildModule")


GraphExecutor = Executor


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
