"""A graph executor that also times each node, and gives its results."""

from __future__ import annotations

import statistics
from typing import Any

from tilewright.ir.shapes import format_shape
from tvm._graph.description import GraphNode
from tvm._graph.executor import GraphExecutor
from tvm.error import InvalidValue
from tvm.runtime.devices import cpu
from tvm.runtime.ndarray import NDArray
from tvm.runtime.pauses import Pauses
from tvm.runtime.profiling import Duration, Percent, Ratio, Report


class DebugExecutor(GraphExecutor):
    type_key = "GraphExecutorDebug"
    EXPORTED = (*GraphExecutor.EXPORTED, "debug_get_output", "get_output_tensors", "profile", "run_individual")

    def run_individual(
        self, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0, pauses: Pauses | None = None
    ) -> list[list[float]]:
        """For each node and each batch of `number` runs of the whole graph, the seconds that the node took in one."""
        if min(number, repeat) < 1:
            raise InvalidValue(f"number and repeat must be positive, not {number} and {repeat}")
        self._prepare_for_timing()
        instance, batches = self._instance(self._steps), []
        instance.run()
        for batch in range(1, repeat + 1):
            runs: list[list[float]] = []
            seconds = 0.0
            while len(runs) < number or 0 < seconds * 1e3 < min_repeat_ms:
                runs.append(instance.trace().seconds)
                seconds += sum(runs[-1])
            batches.append(list(map(statistics.fmean, zip(*runs, strict=True))))
            (pauses or Pauses()).cool_down(batch)
        steps = iter(zip(*batches, strict=True))
        return [list(next(steps)) if node.function else [0.0] * repeat for node in self.graph.nodes]

    def profile(
        self, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0, pauses: Pauses | None = None
    ) -> Report:
        times = list(map(statistics.fmean, self.run_individual(number, repeat, min_repeat_ms, pauses)))
        timed = [(node, seconds) for node, seconds in zip(self.graph.nodes, times, strict=True) if node.function]
        return Report([self._row(node, seconds, sum(times)) for node, seconds in timed], {}, {})

    def debug_get_output(self, node: str | int, out: NDArray | None = None) -> NDArray:
        """Runs the graph as far as a node, and gives a copy of its first result, shaped as it lies in memory."""
        names = [each.name for each in self.graph.nodes]
        if node not in names and node not in range(len(names)):
            raise InvalidValue(f"the graph has no node {node!r}; its nodes are {', '.join(map(repr, names))}")
        number = names.index(node) if isinstance(node, str) else node
        self._begin()
        self._instance(self._steps[: sum(bool(each.function) for each in self.graph.nodes[: number + 1])]).run()
        result = self._delivered(self.graph.nodes[number].outputs[0], out, f"the result of {names[number]!r}")
        return result if out is not None else result.copyto(result.device)

    def get_output_tensors(self) -> dict[str, NDArray]:
        """Runs the graph, and copies each node's results before others take their memory."""
        self._begin()
        tensors, steps = [], iter(self._steps)
        for node in self.graph.nodes:
            if node.function:
                step = next(steps)
                self._instance(range(step, step + 1)).run()
            tensors += [NDArray(self._array(entry)).copyto(cpu()) for entry in node.outputs]
        self._has_results = True
        return dict(zip(self.graph.result_names(), tensors, strict=True))

    def _row(self, node: GraphNode, seconds: float, total: float) -> dict[str, Any]:
        flops = str(node.attrs.get("flops"))
        entries = [self.graph.entries[entry] for entry in node.outputs]
        return {
            "Name": node.name,
            "Function": node.function,
            "Time (us)": Duration(seconds * 1e6),
            "Time (%)": Percent(100 * seconds / (total or 1)),
            "GFLOP/s": Ratio(int(flops) / seconds / 1e9) if flops.isdecimal() and int(flops) and seconds else None,
            "Results": ", ".join(f"{entry.dtype}{format_shape(entry.shape)}" for entry in entries),
            "Operators": str(node.attrs.get("nodes", "")),
        }
