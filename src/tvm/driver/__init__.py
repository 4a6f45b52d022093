"""Lowering schedules to loops, and building them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler import build as compiler
from tilewright.runtime.plan import PythonCall, walk
from tvm._postproc import registered_callbacks
from tvm._views import native
from tvm.error import InvalidValue
from tvm.ir import IRModule
from tvm.runtime.kernels import KernelModule
from tvm.runtime.module import Module, system_lib
from tvm.runtime.registry import register_libraries
from tvm.target import Target
from tvm.te import Schedule, Tensor
from tvm.tir import Buffer, decl_buffer
from tvm.tir.intrinsic_rules import with_rules_applied

OperatorModule = KernelModule


def lower(
    inp: Any = None,
    args: Any = None,
    name: str = "main",
    binds: Any = None,
    simple_mode: bool = False,
    *,
    sch: Any = None,
) -> IRModule:
    """The loops of a schedule, to print or to build."""
    inp = inp or sch
    if isinstance(inp, IRModule):
        return inp
    if not isinstance(inp, Schedule) or not isinstance(args, list | tuple):
        raise InvalidValue(f"expected a schedule and a list of its arguments, but got {inp!r} and {args!r}")
    return IRModule({name: compiler.lower(inp.native, native(args), name, native(binds))})


def schedule_to_module(sch: Schedule, args: Any = None, name: str = "main", binds: Any = None) -> IRModule:
    return lower(sch, args or [], name, binds)


def get_binds(
    args: Sequence[object], compact: bool = False, binds: Mapping[Tensor, Buffer] | None = None
) -> tuple[dict[Tensor, Buffer], list[object]]:
    """A buffer for each tensor, and the arguments with those in place. Unless `compact`, symbolic ones broadcast."""
    buffers = dict(binds or {})
    for tensor in args:
        if isinstance(tensor, Tensor) and tensor not in buffers:
            is_symbolic = not all(isinstance(size, int) for size in tensor.native.shape)
            kind = "auto_broadcast" if is_symbolic and not compact else ""
            buffers[tensor] = decl_buffer(tensor.shape, tensor.dtype, tensor.name, buffer_type=kind)
    return buffers, [buffers[arg] if isinstance(arg, Tensor) else arg for arg in args]


def _functions(inputs: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(inputs, list | tuple):
        for each in inputs:
            yield from _functions(each)
    elif isinstance(inputs, IRModule):
        for name, function in inputs.by_name.items():
            if not isinstance(function, compiler.Lowered):
                raise InvalidValue(f"'{name}' did not come from tvm.lower; a model is built by relay.build")
            yield name, function
    elif isinstance(inputs, compiler.Lowered):
        yield inputs.name, inputs
    else:
        raise InvalidValue(f"can't build {inputs!r}: expected a schedule, or what tvm.lower gives")


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    *later: Any,
    name: str = "default_function",
    binds: Any = None,
    runtime: Any = None,
) -> Module:
    """Builds a schedule, lowered functions, or a dictionary from targets to lowered functions."""
    # Some releases have `runtime` before `name` and `binds`.
    name = next((each for each in later if isinstance(each, str)), name)
    binds = next((each for each in later if isinstance(each, Mapping)), binds)
    by_target = inputs if isinstance(inputs, Mapping) else {target or Target.current() or "llvm": inputs}
    runtime = next((each for each in later if hasattr(each, "attrs")), runtime)
    built, triple, is_system = {}, None, getattr(runtime, "attrs", {}).get("system-lib", False)
    for spelling, lowered in by_target.items():
        chosen = Target(spelling, target_host)
        spec = chosen.spec
        host = spec if spec.device == "cpu" else spec.options.get("host", spec)
        triple = triple or (host.options.get("mtriple") if host.device == "cpu" else None)
        is_system = is_system or host.options.get("system-lib", False)
        is_schedule = isinstance(lowered, Schedule)
        for own_name, function in [(name, lowered.native)] if is_schedule else _functions(lowered):
            if own_name in built:
                raise InvalidValue(f"two functions are named {own_name!r}; give tvm.lower a name for each")
            if is_schedule:
                ready = with_rules_applied(function, spec.kind)
            else:
                ready = replace(function, schedule=with_rules_applied(function.schedule, spec.kind))
            with registered_callbacks():
                built[own_name] = compiler.build(ready, native(args), spec, own_name, native(binds))
    calls = [item for each in built.values() for item in walk(each.plan.body) if isinstance(item, PythonCall)]
    if any(call.function.startswith("tvm.contrib.") for call in calls):
        register_libraries()
    module = KernelModule(built, triple)
    module.name = name
    if is_system:
        system_lib().functions.update(module.functions)
    return module
