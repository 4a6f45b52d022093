"""A symbol as JSON, before or after it is built."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from nnvm._gradient import gradients as gradients
from nnvm._nodes import VARIABLE, Node, Output, in_order
from nnvm.symbol import Symbol
from tvm._graph.description import read_document, require
from tvm._modules import missing_attribute
from tvm.error import InvalidValue, refuse_options


class GraphIndex:
    """A graph's nodes by number, as its JSON has them."""

    def __init__(self, document: dict[str, Any], output_counts: Sequence[int]) -> None:
        self.nodes, self.arg_nodes, self.output_entries = (document[key] for key in ("nodes", "arg_nodes", "heads"))
        self.entry_ptr = [0, *itertools.accumulate(output_counts)]
        self.num_nodes, self.num_node_entries = len(self.nodes), self.entry_ptr[-1]
        self.input_names = [self.nodes[number]["name"] for number in self.arg_nodes]

    def node_id(self, key: str) -> int:
        return {node["name"]: number for number, node in enumerate(self.nodes)}[key]

    def entry_id(self, key: str | int | Sequence[int], value_index: int = 0) -> int:
        """For a node's name or number, or a reference."""
        if not isinstance(key, str | int):
            key, value_index = key[:2]
        return self.entry_ptr[self.node_id(key) if isinstance(key, str) else key] + value_index


class Graph:
    input_shapes: Mapping[str, Sequence[int]] = {}
    input_dtypes: str | Mapping[str, str] = "float32"

    def __init__(self, text: str, symbol: Symbol | None = None) -> None:
        self._text, self._document = text, read_document(text)
        nodes: list[Node] = []

        def output(reference: Sequence[int]) -> Output:
            node = nodes[reference[0]]
            require(reference[1] < node.output_count, f"node {node.name!r} has no output {reference[1]}")
            return Output(node, reference[1])

        for record in self._document["nodes"]:
            attrs = {key: str(value) for key, value in record["attrs"].items()}
            require(attrs.get("num_outputs", "1").isdecimal(), f"node {record['name']!r} has no count of outputs")
            nodes.append(Node(record["op"], record["name"], attrs, tuple(map(output, record["inputs"]))))
        heads = Symbol(map(output, self._document["heads"]))
        self.symbol, self._nodes = symbol or heads, nodes
        self.index = GraphIndex(self._document, [node.output_count for node in nodes])

    def json(self) -> str:
        return self._text

    def json_attr(self, key: str) -> Any:
        """One of a built graph's tables, such as "shape", or None."""
        tables = self._document.get("attrs")
        table = tables.get(key) if isinstance(tables, dict) else None
        return table[1] if isinstance(table, list) and len(table) == 2 else None

    def apply(self, passes: str | Sequence[str]) -> Graph:
        """InferShape adds the table "shape", and InferType "dtype". Both need the shapes of `graph_attr`."""
        from nnvm._lower import Lowered
        from nnvm.compiler.graph_attr import DTYPE_TO_TCODE

        names = [passes] if isinstance(passes, str) else passes
        if others := [name for name in names if name not in ("InferShape", "InferType")]:
            raise InvalidValue(f"NNVM's pass {others[0]} is left out; nnvm.compiler.build does all that a build needs")
        entries = [Output(node, n) for node in self._nodes for n in range(node.output_count)]
        values = [value for _, value in Lowered(Symbol(entries), self.input_shapes, self.input_dtypes).outputs]
        tables = dict(self._document.get("attrs") or {})
        if "InferShape" in names:
            tables["shape"] = ["list_shape", [value.shape for value in values]]
        if "InferType" in names:
            tables["dtype"] = ["list_int", [DTYPE_TO_TCODE.get(value.dtype, -1) for value in values]]
        result = Graph(json.dumps(json.loads(self._text) | {"attrs": tables}, indent=1), self.symbol)
        result.input_shapes, result.input_dtypes = self.input_shapes, self.input_dtypes
        return result

    def ir(self, join_entry_attrs: Any = None, join_node_attrs: Any = None) -> str:
        refuse_options("ir", join_entry_attrs=join_entry_attrs, join_node_attrs=join_node_attrs)
        return self.symbol.debug_str()


def create(symbol: Symbol) -> Graph:
    if not isinstance(symbol, Symbol):
        raise InvalidValue(f"expected a symbol, not a {type(symbol).__name__}")
    numbers = {node: number for number, node in enumerate(in_order(symbol.outputs))}

    def references(outputs: Sequence[Output]) -> list[list[int]]:
        return [[numbers[node], number, 0] for node, number in outputs]

    def record(node: Node) -> dict[str, Any]:
        attrs = {"attrs": node.attrs} if node.attrs else {}
        return {"op": node.op, "name": node.name, **attrs, "inputs": references(node.inputs)}

    document = {
        "nodes": list(map(record, numbers)),
        "arg_nodes": [number for node, number in numbers.items() if node.op == VARIABLE],
        "node_row_ptr": [0, *itertools.accumulate(node.output_count for node in numbers)],
        "heads": references(symbol.outputs),
    }
    return Graph(json.dumps(document, indent=1), symbol)


def load_json(json_str: str) -> Graph:
    return Graph(json_str)


__getattr__ = missing_attribute(__name__)
