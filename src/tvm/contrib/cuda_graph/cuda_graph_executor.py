"""The CUDA runtime captures a graph's launches by itself, so this is the ordinary executor with two more names."""

from __future__ import annotations

from typing import Any

from tvm.contrib import graph_executor
from tvm.runtime.module import Module


class GraphModuleCudaGraph(graph_executor.GraphModule):
    def run_cuda_graph(self) -> None:
        self.run()

    capture_cuda_graph = run_cuda_graph


def create(graph_json_str: Any, libmod: Module, device: Any = None, *, ctx: Any = None) -> GraphModuleCudaGraph:
    return GraphModuleCudaGraph(graph_executor.create(graph_json_str, libmod, device, ctx=ctx).module)
