"""The graph executor's name up to 0.7."""

from tvm.contrib.graph_executor import GraphModule, create

__all__ = ["GraphModule", "create"]
