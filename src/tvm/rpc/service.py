"""What a server offers to classic programs: modules, the graph executor, timing and registered functions."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from tilewright.rpc.service import PREFIX, Service
from tvm._graph.executor import GraphExecutor
from tvm.runtime.devices import Device
from tvm.runtime.module import Module, load_module, system_lib
from tvm.runtime.ndarray import from_native, to_native
from tvm.runtime.registry import get_global_func


class ClassicService(Service):
    def find(self, name: str) -> Callable[..., Any] | None:
        if own := super().find(name):
            return own
        functions: dict[str, Callable[..., Any]] = {
            f"{PREFIX}load_module": lambda name: load_module(self.existing(name)),
            f"{PREFIX}ModuleGetFunction": lambda module, name, in_imports: module._find(name, bool(in_imports)),
            f"{PREFIX}ImportModule": Module.import_module,
            "tvm.graph_executor.create": _create_executor,
            "tvm.graph_runtime.create": _create_executor,
            "runtime.RPCTimeEvaluator": _time_evaluator,
            "runtime.SystemLib": lambda prefix="": system_lib(),
        }
        return _adapted(functions.get(name) or get_global_func(name, allow_missing=True))

    def is_module(self, value: Any) -> bool:
        return isinstance(value, Module)


def _adapted(value: Any) -> Any:
    """A classic function as one of Tilewright's arrays and devices, and any other value as its own counterpart."""
    if isinstance(value, Module) or not callable(value):
        return to_native(value)
    return lambda *arguments: _adapted(value(*map(from_native, arguments)))


def _create_executor(graph_json: str, library: Module, *numbers: int) -> Module:
    return GraphExecutor(graph_json, library, list(map(Device, numbers[::2], numbers[1::2])))


def _time_evaluator(
    module: Module | None, name: str, code: int, index: int, number: int, repeat: int, least_ms: int, *later: Any
) -> Callable[..., bytes]:
    module = module or Module({name: get_global_func(name)})
    evaluator = module.time_evaluator(name, Device(code, index), number, repeat, least_ms, *later)
    return lambda *arguments: struct.pack(f"<{repeat}d", *evaluator(*arguments).results)
