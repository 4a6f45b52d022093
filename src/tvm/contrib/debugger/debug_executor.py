"""Runs a built graph, and shows the time and the results of each node."""

from __future__ import annotations

import os
from typing import Any

from tvm._graph.debug import DebugExecutor, Report
from tvm.contrib.debugger.debug_result import DebugResult
from tvm.contrib.graph_executor import GraphModule, device_list, graph_text
from tvm.error import InvalidValue, refuse_options
from tvm.runtime.module import BenchmarkResult, Module
from tvm.runtime.ndarray import NDArray
from tvm.runtime.pauses import Pauses


def create(
    graph_json_str: Any, libmod: Module, device: Any = None, dump_root: Any = None, *, ctx: Any = None
) -> GraphModuleDebug:
    text, devices = graph_text(graph_json_str), device_list(device, ctx)
    return GraphModuleDebug(DebugExecutor(text, libmod, devices), devices, text, dump_root)


class GraphModuleDebug(GraphModule):
    """With a `dump_root`, each run leaves the graph, the times and every node's results in that folder."""

    def __init__(
        self, module: Module, device: Any, graph_json_str: str, dump_root: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(module)
        if not module.implements_function("run_individual"):
            raise InvalidValue('expected a debug executor, such as lib["debug_create"]("default", device)')
        self.debug_datum, self._dump_root = DebugResult(graph_json_str, dump_root), dump_root

    def run(
        self,
        /,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 1,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        sort_by_time: bool = True,
        **inputs: Any,
    ) -> None:
        """Runs the graph, and prints each node's time."""
        super().run(**inputs)
        pauses = Pauses(limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown)
        self.debug_datum.report = self["profile"](number, repeat, min_repeat_ms, pauses)
        self.debug_datum.update_output_tensors(list(self.get_output_tensors().values()))
        self.debug_datum.display_debug_result(sort_by_time)
        if self._dump_root is not None:
            self.debug_datum.dump()

    def run_individual(
        self,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
    ) -> list[list[float]]:
        """For each node, inputs included, its seconds in each of `repeat` batches."""
        pauses = Pauses(limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown)
        return self["run_individual"](number, repeat, min_repeat_ms, pauses)

    def run_individual_node(
        self,
        index: int,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
    ) -> BenchmarkResult:
        pauses = limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown
        times = self.run_individual(number, repeat, min_repeat_ms, *pauses)
        if index not in range(len(times)):
            raise InvalidValue(f"there is no node {index!r}: the graph has {len(times)}")
        return BenchmarkResult(times[index])

    def profile(self, /, collectors: Any = None, **inputs: Any) -> Report:
        refuse_options("profile", collectors=collectors)
        self.set_input(**inputs)
        return self["profile"]()

    def debug_get_output(self, node: str | int, out: NDArray | None = None) -> NDArray:
        return self["debug_get_output"](node, out)

    def get_output_tensors(self) -> dict[str, NDArray]:
        return self["get_output_tensors"]()

    def exit(self) -> None:
        """There is no temporary folder to remove."""
