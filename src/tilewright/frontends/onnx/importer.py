"""Walks an ONNX graph, and builds ours."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx

from tilewright.dtype import DType
from tilewright.errors import Error
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.inputs import Declared, make_inputs
from tilewright.frontends.onnx import casts, layers, maths, quantised, sampling, shaping  # noqa: F401  (they fill CONVERTERS)
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode
from tilewright.frontends.onnx.reader import ModelFile, element_type, read_model
from tilewright.graph import Graph, Value
from tilewright.graph.nodes import name_nodes

_OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(
    source: str | os.PathLike[str] | onnx.ModelProto, shapes: Mapping[str, Declared] | None = None
) -> Graph:
    file = ModelFile(source) if isinstance(source, onnx.ModelProto) else read_model(source)
    graph = file.model.graph
    nodes = _needed_nodes(graph)
    _require_text(graph, nodes)
    refuse_unsupported((_operator(node), _name(node)) for node in nodes if _operator(node) not in CONVERTERS)
    opset, values = _opset(file.model), file.initializers()
    # Old exporters list the weights among the inputs.
    inputs = make_inputs({x.name: _declared(x) for x in graph.input if x.name not in values}, shapes)
    values.update((x.name, x) for x in inputs)
    for proto in nodes:
        try:
            values.update(_convert(proto, OnnxNode(proto, opset, file), values))
        except Error as error:
            raise Error(f"node {_name(proto)!r} ({proto.op_type}): {error}") from None
    missing = [y.name for y in graph.output if y.name not in values]
    if missing or not graph.output:
        raise Error(f"nothing computes the model's output {missing[0]!r}" if missing else "the model has no outputs")
    return Graph(inputs, [(y.name, values[y.name]) for y in graph.output])


def _opset(model: onnx.ModelProto) -> int:
    version = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), None)
    if version is None:
        raise Error("the model doesn't say which ONNX opset it uses; it may be cut short or damaged")
    if version < _OLDEST_OPSET:
        raise Error(
            f"the model uses opset {version}; convert it to {_OLDEST_OPSET} or newer with onnx.version_converter"
        )
    return version


def _name(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, producers first, in whatever order the file has them."""
    nodes = list(graph.node)
    given = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise Error(f"the model defines the value {name!r} twice")
            makers[name] = number
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = [(makers[y.name], False) for y in reversed(graph.output) if y.name in makers]
    while stack:
        number, inputs_done = stack.pop()
        if inputs_done:
            order[number] = None
        elif number not in order:
            if number in entered:
                raise Error(f"node {_name(nodes[number])!r} depends on its own result")
            entered.add(number)
            stack.append((number, True))
            stack.extend((makers[name], False) for name in reversed(nodes[number].input) if name in makers)
    return [nodes[number] for number in order]


def _require_text(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Protobuf gives a name as bytes if it is not UTF-8."""
    names = [x.name for x in (*graph.input, *graph.output)] + [_name(node) for node in nodes]
    for name in names + [size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim]:
        if not isinstance(name, str):
            raise Error(f"the model is damaged: the name {name!r} is not text")


def _declared(value: onnx.ValueInfoProto) -> tuple[DType, Declared | None]:
    if not value.type.HasField("tensor_type"):
        raise Error(f"input {value.name!r} is not a tensor; sequences, maps and optionals are not supported")
    tensor = value.type.tensor_type
    shape = [size.dim_value if size.HasField("dim_value") else size.dim_param or None for size in tensor.shape.dim]
    return element_type(tensor.elem_type, f"input {value.name!r}"), shape if tensor.HasField("shape") else None


def _convert(proto: onnx.NodeProto, node: OnnxNode, values: Mapping[str, Value]) -> dict[str, Value]:
    for name in proto.input:
        if name and name not in values:
            raise Error(f"nothing computes its input {name!r}")
    try:
        result = CONVERTERS[_operator(proto)](node, *(values.get(name) if name else None for name in proto.input))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = _breach_of_schema(proto, node.opset) or error
        raise Error(f"its inputs or attributes are not what the operator takes ({reason})") from error
    if node.unread:
        raise Error(f"the attribute {min(node.unread)!r} is not supported")
    results = [result] if isinstance(result, Value) else list(result)
    extra = [name for name in proto.output[len(results) :] if name]
    if extra:
        raise Error(f"its output {extra[0]!r} is not supported")
    name_nodes(results, [_name(proto)], proto.op_type)
    return {name: value for name, value in zip(proto.output, results, strict=False) if name}


def _breach_of_schema(proto: onnx.NodeProto, opset: int) -> str | None:
    """What the standard's own checker finds wrong with a node."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        return str(error).splitlines()[0].strip().rstrip(".") if proto.domain in _STANDARD_DOMAINS else None
    return None
