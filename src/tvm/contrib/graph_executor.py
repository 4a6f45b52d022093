"""Runs a built graph. See docs/graph-executor.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm._graph.executor import GraphExecutor
from tvm.error import InvalidValue
from tvm.runtime.devices import Device, RemoteDevice, either_device
from tvm.runtime.module import BenchmarkResult, Module
from tvm.runtime.ndarray import NDArray


def create(graph_json_str: Any, libmod: Module, device: Any = None, *, ctx: Any = None) -> GraphModule:
    """An executor for JSON text or an NNVM graph, on a device or across a list of them."""
    if hasattr(libmod, "graph_executor"):  # a server holds it
        return GraphModule(libmod.graph_executor(graph_text(graph_json_str), device_list(device, ctx)))
    return GraphModule(GraphExecutor(graph_text(graph_json_str), libmod, device_list(device, ctx)))


def graph_text(graph: Any) -> Any:
    return graph.json() if hasattr(graph, "json") else graph


def device_list(device: Any, ctx: Any) -> Sequence[Any]:
    given = ctx if device is None else device
    return given if isinstance(given, list | tuple) else [given]


def get_device(libmod: Module, device: Any) -> tuple[list[Device], int, list[int]]:
    """The devices, how many of them are remote, and the type and the number of each in turn."""
    devices = [either_device(each) for each in device_list(device, None)]
    remote = sum(isinstance(each, RemoteDevice) for each in devices)
    if remote and (remote < len(devices) or libmod.type_key != "rpc"):
        raise InvalidValue("a library and all its devices must be in one place, here or in an RPC session")
    return devices, remote, [n for each in devices for n in (Device.STR2MASK[each.kind], each.device_id)]


class GraphModule:
    """Wraps the module that `factory["default"](device)` gives."""

    def __init__(self, module: Module) -> None:
        if not (isinstance(module, Module) and module.implements_function("set_input")):
            raise InvalidValue(f'expected an executor, such as lib["default"](tvm.cpu()), not {module!r}')
        self.module, self._run = module, module["run"]

    def __getitem__(self, key: str) -> Callable[..., Any]:
        return self.module[key]

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """Copies values in. Of those given by keyword, any that the graph doesn't take is passed over."""
        if key is not None:
            self["set_input"](key, value)
        for name, array in params.items():
            if self.get_input_index(name) >= 0:
                self["set_input"](name, array)

    def set_input_zero_copy(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """From now on the graph reads these very arrays."""
        if key is not None:
            self["set_input_zero_copy"](key, value)
        for name, array in params.items():
            self["set_input_zero_copy"](name, array)

    def set_output_zero_copy(self, key: int, value: NDArray) -> None:
        self["set_output_zero_copy"](key, value)

    def run(self, /, **input_dict: Any) -> None:
        for name, array in input_dict.items():
            if self.get_input_index(name) >= 0:
                self["set_input"](name, array)
        self._run()

    def get_num_inputs(self) -> int:
        return self["get_num_inputs"]()

    def get_num_outputs(self) -> int:
        return self["get_num_outputs"]()

    def get_input(self, index: str | int, out: NDArray | None = None) -> NDArray:
        """Without `out`, the executor's own array, which may be written to."""
        if not isinstance(out, NDArray | None):
            raise InvalidValue(f"expected an array from tvm.nd, not a {type(out).__name__}")
        own = self["get_input"](index)
        return own if out is None else out.copyfrom(own)

    def get_input_index(self, name: str) -> int:
        """-1 if there is no such input."""
        return self["get_input_index"](name)

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shapes and the types, by name."""
        info = self["get_input_info"]()
        return info["shape"], info["dtype"]

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """Without `out`, the executor's own array, which the next run overwrites."""
        if out is None:
            return self["get_output"](index)
        self["get_output"](index, out)
        return out

    def debug_get_output(self, node: str | int, out: NDArray) -> NDArray:
        raise InvalidValue("only a debug executor keeps each node's result; use debug_executor.create")

    def load_params(self, params_bytes: bytes | bytearray) -> None:
        self["load_params"](params_bytes)

    def share_params(self, other: GraphModule, params_bytes: bytes | bytearray) -> None:
        """Uses the very arrays of `other` for the inputs that `params_bytes` names."""
        self["share_params"](other.module, params_bytes)

    def benchmark(
        self,
        device: Device,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        **kwargs: Any,
    ) -> BenchmarkResult:
        """Inputs that are not set are filled for the time being. `end_to_end` counts copying `kwargs` and outputs."""
        self.set_input(**kwargs)
        if end_to_end:
            sources = {name: np.asarray(value) for name, value in kwargs.items() if self.get_input_index(name) >= 0}
            arguments, func_name = [x for pair in sources.items() for x in pair], "run_from_inputs"
        else:
            arguments = []
        pauses = limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown
        return self.module.time_evaluator(func_name, device, number, repeat, min_repeat_ms or 0, *pauses)(*arguments)
