"""Operators that are defined by other operators: a model's own functions, and those of the standard."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.rounding import widened
from tilewright.frontends.onnx.signature import opset_versions
from tilewright.graph import Value
from tilewright.ops.rules import accumulator

_MOST_NODES = 1_000_000
"""Nested calls can double a small file's nodes at every level."""


@dataclass(frozen=True)
class Body:
    """What one call computes. The graph sees no value outside it, and its names are its own."""

    graph: onnx.GraphProto
    opset: int
    arguments: dict[str, Any]
    """The values of the graph's inputs."""
    results: list[str]
    """The caller's name for each of the graph's outputs."""


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._local = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._opsets = opset_versions(entry for f in model.functions for entry in f.opset_import)
        self._opsets |= opset_versions(model.opset_import)
        calls = {key: [_key(node) for node in nested_nodes(f.node)] for key, f in self._local.items()}
        try:
            callees_first = list(graphlib.TopologicalSorter(calls).static_order())
        except graphlib.CycleError as error:
            raise Error(f"the model's function {error.args[1][0][1]!r} calls itself") from None
        counts: dict[tuple[str, str, str], int] = {}
        for key in callees_first:
            counts[key] = 1 + sum(counts[callee] for callee in calls.get(key, ()))
            if counts[key] > _MOST_NODES:
                raise Error(f"the model's function {key[1]!r} stands for more than {_MOST_NODES:,} nodes")

    def is_local(self, node: onnx.NodeProto) -> bool:
        """Whether the model defines the operator, which then means that and nothing else."""
        return _key(node) in self._local

    def can_expand(self, node: onnx.NodeProto, opset: int) -> bool:
        return self.is_local(node) or self._schema(node, opset) is not None

    def used_by(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        """These nodes, and those of the subgraphs and the model's functions that they reach."""
        waiting, seen = [nodes], set()
        while waiting:
            for node in nested_nodes(waiting.pop()):
                yield node
                if self.is_local(node) and _key(node) not in seen:
                    seen.add(_key(node))
                    waiting.append(self._local[_key(node)].node)

    def expand(self, node: onnx.NodeProto, opset: int, inputs: Sequence[Any], name: str) -> Body:
        """The body for a node called `name`. An input is None if it is left out."""
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if self.is_local(node):
            function = self._local[_key(node)]
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            known = {*function.attribute, *defaults}
        else:
            schema = self._schema(node, opset)
            defaults = {key: x.default_value for key, x in schema.attributes.items() if x.default_value.name}
            known = set(schema.attributes)
            narrow = _narrow_outputs(schema, node, inputs)
            inputs = [widened(x) if narrow and isinstance(x, Value) else x for x in inputs]
            function = _standard_body(schema, node, self._version(node, opset), inputs)
            _round_outputs(function, narrow)
        if unknown := attributes.keys() - known:
            raise Error(f"the attribute {min(unknown)!r} is not supported")
        if any(node.input[len(function.input) :]) or any(node.output[len(function.output) :]):
            raise Error(f"it takes {len(function.input)} inputs and gives {len(function.output)} outputs at most")

        arguments = {x: value for x, value, given in zip(function.input, inputs, node.input, strict=False) if given}
        wanted = [(y, result) for y, result in zip(function.output, node.output, strict=False) if result]
        graph = onnx.GraphProto(
            node=function.node,
            input=[onnx.ValueInfoProto(name=x) for x in arguments],
            output=[onnx.ValueInfoProto(name=y) for y, _ in wanted],
        )
        _bind(graph, set(function.input) - set(arguments), defaults | attributes)
        for inner in nested_nodes(graph.node):
            inner.name = f"{name}/{inner.name or inner.op_type}" if self.is_local(node) else name
        return Body(graph, opset_versions(function.opset_import).get("", opset), arguments, [y for _, y in wanted])

    def _version(self, node: onnx.NodeProto, opset: int) -> int:
        return self._opsets.get(node.domain, 1) if _domain(node.domain) else opset

    def _schema(self, node: onnx.NodeProto, opset: int) -> Any:
        """The standard's description of an operator, if that has a body."""
        try:
            schema = onnx.defs.get_schema(node.op_type, self._version(node, opset), _domain(node.domain))
        except (onnx.defs.SchemaError, TypeError):
            return None
        return schema if schema.has_function or schema.has_context_dependent_function else None  # type: ignore[attr-defined]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for x in node.attribute for graph in ([x.g] if x.HasField("g") else x.graphs)]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return _domain(node.domain), node.op_type, node.overload


def _standard_body(schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """Some bodies are made for the node's attributes and the types of its inputs."""
    tailored = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if tailored else schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    types = [_type_of(x).SerializeToString() for x in inputs]
    try:
        if tailored:
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        else:
            body = schema.get_function_with_opset_version(version)
    except (IndexError, RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"its inputs or attributes are not what the operator takes ({error})") from None
    if not body:
        raise Error("the standard defines no result for its inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _narrow_outputs(schema: Any, node: onnx.NodeProto, inputs: Sequence[Any]) -> dict[int, DType]:
    """By their positions, the types of the outputs to round, if the body is to take narrow floats in float32."""
    given = {x.type_str: value.dtype for x, value in zip(schema.inputs, inputs, strict=False) if value is not None}
    if subgraphs(node) or any(y.type_str not in given for y in schema.outputs):
        return {}  # The body chooses its types itself.
    dtypes = [given[y.type_str] for y in schema.outputs]
    return {n: dtype for n, dtype in enumerate(dtypes) if accumulator(dtype) is not dtype}


def _round_outputs(function: onnx.FunctionProto, dtypes: Mapping[int, DType]) -> None:
    for n, name in enumerate(list(function.output)):
        if n in dtypes:
            function.output[n] = f"{name}, rounded"
            code = onnx.helper.np_dtype_to_tensor_dtype(dtypes[n].numpy)
            function.node.append(onnx.helper.make_node("Cast", [name], [function.output[n]], to=code))


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)


def _bind(graph: onnx.GraphProto, absent: set[str], attributes: Mapping[str, onnx.AttributeProto]) -> None:
    """Leaves out the inputs that the caller left out, and puts in the caller's attributes."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for subgraph in subgraphs(node):
            _bind(subgraph, absent - {x.name for x in subgraph.input}, attributes)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
