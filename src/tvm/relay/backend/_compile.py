"""A Relay function as one Plan, with its branches, loops and symbolic sizes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir
from tilewright.compiler.build import cpu_source
from tilewright.compiler.choices import Choices
from tilewright.compiler.flow import compile_model
from tilewright.graph.dependence import is_straight
from tilewright.options import Options
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.plan import Plan
from tilewright.target.placement import Placement
from tvm._graph.build import placement_for
from tvm._postproc import registered_callbacks
from tvm._vm.program import Signature
from tvm._vm.values import each_leaf
from tvm.error import TVMError
from tvm.ir import IRModule, Type
from tvm.relay._lower import Lowering, Purpose, as_graph, settled
from tvm.relay.expr import Function
from tvm.runtime.threads import requested_threads
from tvm.transform import PassContext


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    signature: Signature
    placement: Placement
    functions: Mapping[str, ir.Function]

    def source(self, fmt: str) -> str:
        kernels = dict.fromkeys(each.name for each in self.plan.kernels if each.device == "cpu")
        return cpu_source([self.functions[name] for name in kernels], self.placement.host, fmt)


def logged_choices() -> contextlib.AbstractContextManager[Choices | None]:
    dispatcher = sys.modules.get("tvm.autotvm.task.dispatcher")  # without it, no log can be in force
    return dispatcher.logged_choices() if dispatcher else contextlib.nullcontext()


def fallback_device(context: PassContext) -> object:
    return context.fallback_device or context.config.get("relay.fallback_device_type")


def compile_function(
    mod: IRModule,
    function: Function,
    types: Sequence[Type | None],
    context: PassContext,
    target: Any,
    target_host: Any = None,
) -> Compiled:
    """For arguments of these types. A weight that has none gets it from the operator that uses it."""
    lowering, names = Lowering(mod.by_name, Purpose.EXECUTOR), tuple(param.name_hint for param in function.params)
    labels = [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names)]
    args = tuple(map(lowering.inputs, labels, types))
    result = lowering.apply(function, args)
    graph = as_graph(args, result)
    placement = placement_for(target, target_host, lowering.placement, fallback_device(context))
    # Between the pieces of a graph with statements, what looks like a weight may change at every run.
    options = Options(placement, thread_count(requested_threads()), context.opt_level, late_weights=is_straight(graph))
    functions: dict[str, ir.Function] = {}
    with registered_callbacks(), logged_choices() as choices:
        plan = compile_model(graph, options, functions=functions, choices=choices)
    for port in plan.inputs:
        if port.symbol:
            raise TVMError(f"the size {port.name!r} must be the whole of some parameter's axis, for a run to find it")
    params, returned = each_leaf(lambda value: str(value.dtype), settled((args, result)))
    return Compiled(plan, Signature(names, params, returned), placement, functions)
