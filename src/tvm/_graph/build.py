"""From one of Tilewright's graphs to the classic factory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.compiler.build import cpu_source
from tilewright.compiler.choices import Choices
from tilewright.compiler.model import compile_graph
from tilewright.graph import Graph
from tilewright.ir import Function
from tilewright.ir.shapes import is_static
from tilewright.options import Options
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.plan import Kernel
from tilewright.target import parse_target
from tilewright.target.placement import Placement
from tvm._graph.factory import GraphExecutorFactoryModule
from tvm._graph.split import Split
from tvm._postproc import registered_callbacks
from tvm.error import InvalidValue
from tvm.runtime.devices import device
from tvm.runtime.kernels import KernelModule
from tvm.runtime.threads import requested_threads
from tvm.target import Target


def placement_for(
    target: Any,
    target_host: Any = None,
    placement: Mapping[str, Any] | None = None,
    fallback_device: Any = None,
    shares_copies: bool = True,
) -> Placement:
    """`target` is one, a list, or a dictionary from devices. `placement` gives devices for nodes or operators."""
    given = target or Target.current() or "llvm"
    if isinstance(given, Mapping) and "kind" not in given:
        named = list(given.items())
    else:
        named = [(None, each) for each in (given if isinstance(given, list | tuple) else [given])]
    targets: dict[str, Any] = {}
    for key, spelling in named:
        parsed = parse_target(Target(spelling, target_host).spec)
        kind = parsed.kind
        if key is not None and _kind(key) != kind:
            raise InvalidValue(f"the target '{spelling}' is given for the device {_kind(key)}, but it is for {kind}")
        if targets.setdefault(kind, parsed) != parsed:
            raise InvalidValue(f"there are two targets for {kind}: '{targets[kind]}' and '{parsed}'")
    rules = {name: _kind(where) for name, where in (placement or {}).items()}
    if len(targets) == 1 and not rules:
        fallback = next(iter(targets))  # classic programs name the CPU as the fallback, even beside one GPU target
    elif fallback_device is not None:
        fallback = _kind(fallback_device)
    else:
        fallback = "cpu" if "cpu" in targets else next(iter(targets))
    if "cpu" in (fallback, *rules.values()) and "cpu" not in targets:
        targets["cpu"] = next(iter(targets.values())).host
    return Placement(targets, fallback, rules, shares_copies)


def _kind(where: Any) -> str:
    return device(where if isinstance(where, str) or hasattr(where, "kind") else int(where)).kind


def build_graph(
    graph: Graph,
    target: Any,
    target_host: Any = None,
    *,
    placement: Mapping[str, Any] | None = None,
    fallback_device: Any = None,
    opt_level: int = 2,
    mod_name: str = "default",
    shares_copies: bool = True,
    choices: Choices | None = None,
) -> GraphExecutorFactoryModule:
    """Named constants come back as parameters. Weights that are inputs are packed whenever they are set."""
    for value in graph.inputs:
        if not is_static(value.shape):
            raise InvalidValue(
                f"the graph executor needs fixed sizes, but an input is {value!r}; "
                'fix them, or use create_executor("vm") or tilewright.compile'
            )
    where = placement_for(target, target_host, placement, fallback_device, shares_copies)
    functions: dict[str, Function] = {}
    options = Options(where, thread_count(requested_threads()), opt_level, late_weights=True)
    with registered_callbacks():
        plan = compile_graph(graph, options, functions=functions, choices=choices)

    def source(kernels: Sequence[Kernel], fmt: str) -> str:
        return cpu_source([functions[kernel.name] for kernel in kernels], where.host, fmt)

    split = Split(plan, f"tvmgen_{mod_name}_fused", source)
    library = KernelModule(split.functions, where.host.triple)
    return GraphExecutorFactoryModule.of(split.description.json(), library, split.params, mod_name)
