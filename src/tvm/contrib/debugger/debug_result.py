"""What a debug executor's last run found: each node's results and times."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.files import atomic_write
from tvm._graph.description import read_description
from tvm.runtime import ndarray
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import save_param_dict, save_param_dict_to_file
from tvm.runtime.profiling import Duration, Report

GRAPH_DUMP_FILE_NAME = "graph.json"
CHROME_TRACE_FILE_NAME = "trace.json"


class ChromeTraceEvent(NamedTuple):
    ts: float
    tid: int
    pid: int
    name: str
    ph: str


class DebugResult:
    def __init__(self, graph_json: str, dump_path: str | os.PathLike[str] | None) -> None:
        self._text, self._graph, self._folder = graph_json, read_description(graph_json), Path(dump_path or ".")
        self._tensors: dict[str, NDArray] = {}
        self.report = Report([], {}, {})

    def get_graph_nodes(self) -> list[dict[str, Any]]:
        """As in the JSON, but with names for inputs, the function as `op`, and the first result's shape."""
        nodes, entries = self._graph.nodes, self._graph.entries
        owners = [node.name for node in nodes for _ in node.outputs]
        return [
            {
                "op": node.function or "param",
                "name": node.name,
                "inputs": [owners[entry] for entry in node.inputs],
                "attrs": {
                    **node.attrs,
                    "num_outputs": str(len(node.outputs)),
                    "T": f"type: {entries[node.outputs[0]].dtype}",
                },
                "shape": list(entries[node.outputs[0]].shape),
            }
            for node in nodes
        ]

    def get_graph_node_shapes(self) -> list[object]:
        return ["list_shape", [list(entry.shape) for entry in self._graph.entries]]

    def get_graph_node_dtypes(self) -> list[object]:
        return ["list_str", [str(entry.dtype) for entry in self._graph.entries]]

    def get_graph_node_output_num(self, node: Mapping[str, Any]) -> int:
        return int(node["attrs"]["num_outputs"])

    def update_output_tensors(self, tensors: Sequence[object]) -> None:
        """Takes every result of every node, in order."""
        names = self._graph.result_names()
        self._tensors = {
            name: x if isinstance(x, NDArray) else ndarray.array(x) for name, x in zip(names, tensors, strict=True)
        }

    def get_output_tensors(self) -> dict[str, NDArray]:
        return dict(self._tensors)

    def get_debug_result(self, sort_by_time: bool = True) -> str:
        return self.report.table(sort=sort_by_time)

    def display_debug_result(self, sort_by_time: bool = True) -> None:
        print(self.get_debug_result(sort_by_time))

    def _path(self, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self._path(name)) as file:
            file.write(text.encode())

    def dump_output_tensor(self) -> None:
        save_param_dict_to_file(self._tensors, self._path("output_tensors.params"))

    def dump_chrome_trace(self) -> None:
        """The nodes' mean times, end to end, for chrome://tracing."""
        times = [next(x for x in call.values() if isinstance(x, Duration)) for call in self.report.calls]
        spans = itertools.pairwise(itertools.accumulate(map(float, times), initial=0.0))
        events = [
            ChromeTraceEvent(moment, 1, 1, str(call["Name"]), phase)._asdict()
            for call, span in zip(self.report.calls, spans, strict=True)
            for moment, phase in zip(span, "BE", strict=True)
        ]
        self._write(CHROME_TRACE_FILE_NAME, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}))

    def dump(self) -> None:
        self._write(GRAPH_DUMP_FILE_NAME, self._text)
        self._write("times.csv", self.report.csv())
        self.dump_output_tensor()
        self.dump_chrome_trace()


def save_tensors(params: Mapping[str, object]) -> bytearray:
    return save_param_dict(params)
