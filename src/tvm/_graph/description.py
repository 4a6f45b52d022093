"""Classic graph JSON, read with every fault named, and written."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.parsing import parse_json
from tilewright.runtime.plan import Image
from tilewright.runtime.textures import image_of
from tvm.error import InvalidValue

COPY, NOP = "__copy", "__nop"


@dataclass(frozen=True)
class Entry:
    """One result of one node. Those with the same `storage` begin at the same byte."""

    dtype: str
    shape: tuple[int, ...]
    storage: int
    device_type: int | None = None
    scope: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * as_dtype(self.dtype).bytes

    @property
    def image(self) -> Image | None:
        return image_of(self.scope, self.dtype, self.shape)


@dataclass(frozen=True)
class GraphNode:
    """With no function it is an input. Its inputs and outputs are the numbers of entries."""

    name: str
    outputs: range
    function: str = ""
    inputs: tuple[int, ...] = ()
    attrs: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    nodes: tuple[GraphNode, ...]
    entries: tuple[Entry, ...]
    arguments: tuple[int, ...]
    """The nodes that are inputs, in the order of their indices."""
    heads: tuple[int, ...]

    def result_names(self) -> list[str]:
        """Each entry's name in a debug executor's dump."""
        results = ((n, node, output) for n, node in enumerate(self.nodes) for output in range(len(node.outputs)))
        return [f"{node.name}____topo-index:{n}____output-num:{output}" for n, node, output in results]

    def json(self) -> str:
        references = [[n, output, 0] for n, node in enumerate(self.nodes) for output in range(len(node.outputs))]

        def record(node: GraphNode) -> dict[str, Any]:
            if not node.function:
                return {"op": "null", "name": node.name, "inputs": []}
            counts = {"num_inputs": str(len(node.inputs)), "num_outputs": str(len(node.outputs))}
            attrs = {"func_name": node.function, **counts, "flatten_data": "0", **node.attrs}
            return {"op": "tvm_op", "name": node.name, "attrs": attrs, "inputs": [references[x] for x in node.inputs]}

        tables = {
            "dltype": ["list_str", [entry.dtype for entry in self.entries]],
            "shape": ["list_shape", [entry.shape for entry in self.entries]],
            "storage_id": ["list_int", [entry.storage for entry in self.entries]],
        }
        if all(entry.device_type is not None for entry in self.entries):
            tables["device_index"] = ["list_int", [entry.device_type for entry in self.entries]]
        if any(entry.scope not in ("", "global") for entry in self.entries):
            tables["storage_scope"] = ["list_str", [entry.scope for entry in self.entries]]
        document = {
            "nodes": list(map(record, self.nodes)),
            "arg_nodes": self.arguments,
            "heads": [references[head] for head in self.heads],
            "attrs": tables,
            "node_row_ptr": [0, *(node.outputs.stop for node in self.nodes)],
        }
        return json.dumps(document, indent=1)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidValue(f"the graph JSON is not valid: {problem}")


def read_document(text: Any) -> dict[str, Any]:
    """What graphs have in common, before and after they are built: nodes that read only earlier ones, and heads."""
    if not isinstance(text, str | bytes | bytearray):
        raise InvalidValue(f"expected a graph's JSON text, not a {type(text).__name__}")
    try:
        document = parse_json(text)
    except ValueError as error:
        raise InvalidValue(f"the graph is not JSON text, or is cut short: {error}") from None
    require(isinstance(document, dict), "it is not an object")
    for key in ("nodes", "arg_nodes", "heads"):
        require(isinstance(document.get(key), list), f"it has no list of {key!r}")
    nodes = document["nodes"]
    for number, node in enumerate(nodes):
        kinds = {"op": str, "name": str, "inputs": list}
        whole = isinstance(node, dict) and all(isinstance(node.get(key), kind) for key, kind in kinds.items())
        require(whole, f"node {number} needs an 'op', a 'name' and 'inputs'")
        node["attrs"] = attrs = node.get("attrs", node.get("attr", {}))
        require(isinstance(attrs, dict), f"the attributes of node {node['name']!r} are not an object")
        for reference in node["inputs"]:
            require(_refers(reference, number), f"node {node['name']!r} reads {reference}, which is no earlier node")
    for head in document["heads"]:
        require(_refers(head, len(nodes)), f"the head {head} is no node")
    variables = [number for number, node in enumerate(nodes) if node["op"] == "null"]
    listed = _are_counts(document["arg_nodes"]) and sorted(document["arg_nodes"]) == variables
    require(listed, f"'arg_nodes' must list the inputs, which are the nodes {variables}")
    return document


def read_description(text: Any) -> Description:
    """A graph that has been built."""
    document = read_document(text)
    for node in document["nodes"]:
        if node["op"] not in ("null", "tvm_op"):
            raise InvalidValue(
                f"node {node['name']!r} is a {node['op']!r}, so this graph has not been built; "
                "give the JSON that relay.build or nnvm.compiler.build returns"
            )
    starts = document.get("node_row_ptr", [])
    whole = _are_counts(starts) and len(starts) == len(document["nodes"]) + 1 and starts == sorted(starts)
    require(whole and starts[0] == 0, "'node_row_ptr' must count the nodes' outputs, from 0")
    entries = _read_entries(document.get("attrs"), starts[-1])
    outputs = list(itertools.starmap(range, itertools.pairwise(starts)))

    def entry(reference: list[int]) -> int:
        node, output = reference[:2]
        require(output < len(outputs[node]), f"node {document['nodes'][node]['name']!r} has no output {output}")
        return outputs[node][output]

    nodes = []
    for record, results in zip(document["nodes"], outputs, strict=True):
        name, attrs, inputs = record["name"], record["attrs"], tuple(map(entry, record["inputs"]))
        if record["op"] == "null":
            require(len(results) == 1 and not inputs, f"the input {name!r} must read nothing and have one output")
            nodes.append(GraphNode(name, results))
            continue
        function = attrs.get("func_name")
        require(function and isinstance(function, str), f"node {name!r} has no 'func_name'")
        for key, count in (("num_inputs", len(inputs)), ("num_outputs", len(results))):
            require(str(attrs.get(key)) == str(count), f"node {name!r} must give its {key!r} as {count}")
        nodes.append(GraphNode(name, results, function, inputs, attrs))
    return Description(tuple(nodes), entries, tuple(document["arg_nodes"]), tuple(map(entry, document["heads"])))


def _read_entries(tables: Any, count: int) -> tuple[Entry, ...]:
    def table(key: str, default: Any = ...) -> list[Any]:
        found = tables.get(key) if isinstance(tables, dict) else None
        if found is None and default is not ...:
            return [default] * count
        whole = isinstance(found, list) and len(found) == 2 and isinstance(found[1], list) and len(found[1]) == count
        require(whole, f"its 'attrs' need a table {key!r} with an item for each of the {count} entries")
        return found[1]  # type: ignore[index]

    entries = []
    columns = table("dltype"), table("shape"), table("storage_id"), table("device_index", None)
    for dtype, shape, storage, device_type, scope in zip(*columns, table("storage_scope", ""), strict=True):
        require(_are_counts(shape), f"{shape} is not a shape of fixed sizes")
        require(_are_counts([storage, device_type or 0]), f"{storage} is no storage id, or {device_type} no device")
        require(isinstance(dtype, str) and isinstance(scope, str), f"{dtype} is not a type, or {scope} not a scope")
        try:
            entries.append(Entry(as_dtype(dtype), tuple(shape), storage, device_type, scope))
        except Error as error:
            require(False, str(error))
    return tuple(entries)


def _are_counts(items: Any) -> TypeGuard[list[int]]:
    return isinstance(items, list) and all(type(item) is int and item >= 0 for item in items)


def _refers(reference: Any, nodes: int) -> bool:
    return _are_counts(reference) and len(reference) in (2, 3) and reference[0] < nodes
