"""The model as a graph of operators, and the passes over it. Internal."""

from tilewright.graph.nodes import Graph, Node, Symbol, Value, apply, constant, graph_input, lazy_constant

__all__ = ["Graph", "Node", "Symbol", "Value", "apply", "constant", "graph_input", "lazy_constant"]
