"""Walks an ONNX graph, and builds ours."""

from __future__ import annotations

import functools
import os
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

import onnx

from tilewright.environment import current_operators
from tilewright.errors import Error
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.custom import apply_definition
from tilewright.frontends.inputs import Declared
from tilewright.frontends.onnx import control
from tilewright.frontends.onnx.functions import Functions, subgraphs
from tilewright.frontends.onnx.node import CONVERTERS, Converter, NeedsValues, OnnxNode, Subgraph, inputs_behind
from tilewright.frontends.onnx.order import needed_nodes, node_name, outer_names
from tilewright.frontends.onnx.reader import ModelFile, read_model
from tilewright.frontends.onnx.signature import declares_zeros, model_inputs, standard_opset
from tilewright.graph import Graph, Value, effects
from tilewright.graph.containers import unwrap
from tilewright.graph.dependence import everything, name_items
from tilewright.graph.measuring import comes_from_data, stretched, unchecked
from tilewright.graph.statements import Statement, is_tensor, type_of
from tilewright.te.tensor import Requirement

_OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_DEEPEST_NESTING = 50


def import_onnx(
    source: str | os.PathLike[str] | onnx.ModelProto, shapes: Mapping[str, Declared] | None = None
) -> Graph:
    return import_file(ModelFile(source) if isinstance(source, onnx.ModelProto) else read_model(source), shapes)


def import_file(file: ModelFile, shapes: Mapping[str, Declared] | None = None) -> Graph:
    try:
        return _import(file, shapes, zeros_are_open=True)
    except Error:
        if not declares_zeros(file.model):
            raise
    # An operator needs to know that an input is empty, as Resize does of its scales.
    return _import(file, shapes, zeros_are_open=False)


def apply_onnx(source: str | os.PathLike[str] | onnx.ModelProto, inputs: Mapping[str, Value]) -> list[Value]:
    """The outputs of a model that is part of a larger graph, whose values it takes as its inputs."""
    file = ModelFile(source) if isinstance(source, onnx.ModelProto) else read_model(source)
    graph, importer = file.model.graph, _Importer(file)
    nodes = needed_nodes(graph)
    opset = _opset(standard_opset(file.model), list(importer.functions.used_by(nodes)))
    outputs = importer.run(graph, nodes, {**file.initializers(), **inputs}, opset)
    return _requiring(outputs, unchecked(importer.measured, outputs))


def _import(file: ModelFile, shapes: Mapping[str, Declared] | None, *, zeros_are_open: bool) -> Graph:
    graph, importer = file.model.graph, _Importer(file)
    nodes = needed_nodes(graph)
    used = list(importer.functions.used_by(nodes))
    _require_text(graph, used)
    version = standard_opset(file.model)
    assumed = version or onnx.defs.onnx_opset_version()
    refuse_unsupported((_operator(node), node_name(node)) for node in used if not importer.supports(node, assumed))
    opset = _opset(version, used)
    if not graph.output:
        raise Error("the model has no outputs")
    values = file.initializers()
    inputs = model_inputs(file.model, shapes, zeros_are_open=zeros_are_open)
    values.update((x.name, x) for x in inputs)
    outputs = importer.run(graph, nodes, values, opset)
    requires = unchecked(importer.measured, outputs)
    outputs = _requiring(outputs, [each for each in requires if comes_from_data(each.condition)])
    named = [(y.name, value) for y, value in zip(graph.output, outputs, strict=True)]
    return Graph(inputs, named, [each for each in requires if not comes_from_data(each.condition)])


def used_operators(file: ModelFile) -> list[tuple[str, str, bool]]:
    """Each needed node's operator and name, and whether it is supported; in subgraphs and functions too."""
    importer, opset = _Importer(file), standard_opset(file.model) or onnx.defs.onnx_opset_version()
    used = list(importer.functions.used_by(needed_nodes(file.model.graph)))
    _require_text(file.model.graph, used)
    return [(_operator(node), node_name(node), importer.supports(node, opset)) for node in used]


@dataclass
class _Calls:
    """Of one node's subgraphs: the tensors whose shapes they took, and their results before checks were added."""

    measured: list[Value] = field(default_factory=list)
    unchecked: dict[Value, Value] = field(default_factory=dict)


def _requiring(results: Sequence[Value], requires: Sequence[Requirement]) -> list[Value]:
    checks = [check for each in requires for check in effects.check(each.condition, each.message)]
    return [effects.after(y, checks) if is_tensor(y) else y for y in results]


def _has_made_regions(results: Sequence[Value]) -> bool:
    """Of the node that is being converted, whose items alone have no names yet."""
    own = everything(results, lambda item: bool(item.origin))
    return any(isinstance(item, Statement) and item.regions for item in own)


class _Importer:
    def __init__(self, file: ModelFile) -> None:
        self._file, self.functions, self._depth = file, Functions(file.model), 0
        self.measured: list[Value] = []
        """The tensors whose shapes are taken in the graph that is being read."""

    def supports(self, node: onnx.NodeProto, opset: int) -> bool:
        return _converter(node) is not None or self.functions.can_expand(node, opset)

    def run(
        self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], scope: MutableMapping[str, Value], opset: int
    ) -> list[Value]:
        """The graph's outputs. `scope` holds its inputs and constants, and gains all its values."""
        self._depth += 1
        if self._depth > _DEEPEST_NESTING:
            raise Error(f"subgraphs and functions are nested more than {_DEEPEST_NESTING} deep")
        for proto in nodes:
            scope.update(self._convert(proto, scope, opset))
        self._depth -= 1
        for y in graph.output:
            if y.name not in scope:
                raise Error(f"nothing computes the {'subgraph' if self._depth else 'model'}'s output {y.name!r}")
        return [scope[y.name] for y in graph.output]

    def _subgraph(
        self,
        outer: MutableMapping[str, Value],
        captured: Sequence[Value],
        opset: int,
        calls: _Calls,
        graph: onnx.GraphProto,
    ) -> Subgraph:
        """Its constants are read once, so that the turns of an unrolled loop share them."""
        constants = {tensor.name: self._file.constant(tensor) for tensor in graph.initializer}
        names, nodes = [x.name for x in graph.input if x.name not in constants], []
        for proto in needed_nodes(graph):
            if _operator(proto) == "Constant":
                constants.update(self._convert(proto, constants, opset))
            else:
                nodes.append(proto)

        def call(*inputs: Value) -> list[Value]:
            if len(names) != len(inputs):
                raise Error(f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
            around, self.measured, given = self.measured, [], dict.fromkeys([*inputs, *captured])
            try:
                scope = ChainMap(dict(zip(names, inputs, strict=True)), constants, outer)
                results = self.run(graph, nodes, scope, opset)
                # A subgraph may never be entered, so it checks its own conditions.
                around += given if self.measured else ()
                checked = _requiring(results, unchecked(self.measured, results, given))
                calls.measured += self.measured
                calls.unchecked.update(zip(checked, results, strict=True))
                return checked
            finally:
                self.measured = around

        return call

    def _convert(self, proto: onnx.NodeProto, scope: MutableMapping[str, Value], opset: int) -> dict[str, Value]:
        """A node's results by their names."""
        inputs = [scope.get(name) if name else None for name in proto.input]
        try:
            for name in (*proto.input, *outer_names(proto)):
                if name and name not in scope:
                    raise Error(f"nothing computes its input {name!r}")
            is_redefined = _operator(proto) in current_operators.get()
            if is_redefined or (_operator(proto) in CONVERTERS and not self.functions.is_local(proto)):
                return self._apply(proto, inputs, scope, opset)
            if not self.supports(proto, opset):
                raise Error("the operator is not supported")
            body = self.functions.expand(proto, opset, inputs, node_name(proto))
            results = self.run(body.graph, needed_nodes(body.graph), body.arguments, body.opset)
            return dict(zip(body.results, results, strict=True))
        except Error as error:
            message = f"node {node_name(proto)!r} ({proto.op_type}): {error}"
            # An operator may be unable to work with sizes that are read from the inputs.
            given = [x for x in inputs if x]
            needed = error.inputs if isinstance(error, NeedsValues) else _deciding_inputs(given, bool(subgraphs(proto)))
            raise (NeedsValues(message, needed) if needed else Error(message)) from error.__cause__

    def _apply(
        self, proto: onnx.NodeProto, inputs: list[Value | None], scope: MutableMapping[str, Value], opset: int
    ) -> dict[str, Value]:
        if proto.op_type not in control.TAKE_OPTIONALS:
            inputs = [x and unwrap(x) for x in inputs]
        for name, x in zip(proto.input, inputs, strict=True):
            if x and not is_tensor(x) and proto.op_type not in control.TAKE_SEQUENCES:
                raise Error(f"its input {name!r} must be a tensor, but is {type_of(x)}")
        if proto.op_type in control.BROADCAST and inputs and all(inputs):
            inputs = list(stretched([x for x in inputs if x]))
        if proto.op_type in ("Shape", "Size"):
            self.measured += filter(None, inputs)
        captured, calls = [scope[name] for name in outer_names(proto)], _Calls()
        read_subgraph = functools.partial(self._subgraph, scope, captured, opset, calls)
        node = OnnxNode(proto, opset, self._file, read_subgraph, captured)
        convert = _converter(proto)
        assert convert is not None
        try:
            result = convert(node, *inputs)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            reason = _breach_of_schema(proto, opset) or error
            raise Error(f"its inputs or attributes are not what the operator takes ({reason})") from error
        if node.unread:
            raise Error(f"the attribute {min(node.unread, key=str)!r} is not supported")
        results = [result] if isinstance(result, Value) else list(result)
        extra = [name for name in proto.output[len(results) :] if name]
        if extra:
            raise Error(f"its output {extra[0]!r} is not supported")
        if calls.measured and not _has_made_regions(results):
            # Its subgraph was written out, and so is certainly entered, though its results may yet be folded away.
            self.measured += calls.measured
            results = [calls.unchecked.get(y, y) for y in results]
        name_items(results, node_name(proto), proto.op_type)
        return {name: value for name, value in zip(proto.output, results, strict=False) if name}


def _converter(proto: onnx.NodeProto) -> Converter | None:
    if define := current_operators.get().get(_operator(proto)):
        names = [attribute.name for attribute in proto.attribute]
        return lambda node, *inputs: apply_definition(define, inputs, {name: node.attr(name) for name in names})
    return CONVERTERS.get(_operator(proto))


def _deciding_inputs(operands: Sequence[Value], has_subgraphs: bool) -> list[str]:
    """The model's inputs that decide the sizes or the course of a node with these operands."""
    read = [x for item in everything(operands) if isinstance(item, Statement) and item.symbols for x in item.inputs]
    steering = operands[:1] if has_subgraphs else operands[1:]
    return inputs_behind(read + [x for x in steering if x.ndim <= 1 and not x.dtype.is_float and is_tensor(x)])


def _opset(version: int | None, nodes: Sequence[onnx.NodeProto]) -> int:
    """An opset before our oldest will do if none of the model's operators has changed since."""
    if version is None:
        raise Error("the model doesn't say which ONNX opset it uses; it may be cut short or damaged")
    if version >= _OLDEST_OPSET:
        return version
    for name in {node.op_type for node in nodes if node.domain in _STANDARD_DOMAINS}:
        if not onnx.defs.has(name, _OLDEST_OPSET) or onnx.defs.get_schema(name, _OLDEST_OPSET).since_version > version:
            raise Error(
                f"the model uses opset {version}; convert it to {_OLDEST_OPSET} or newer with onnx.version_converter"
            )
    return _OLDEST_OPSET


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _require_text(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Protobuf gives a name as bytes if it is not UTF-8."""
    names = [x.name for x in (*graph.input, *graph.output)]
    for node in nodes:
        names += (node_name(node), node.op_type, node.domain, *(attribute.name for attribute in node.attribute))
    for name in names + [size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim]:
        if not isinstance(name, str):
            raise Error(f"the model is damaged: the name {name!r} is not text")


def _breach_of_schema(proto: onnx.NodeProto, opset: int) -> str | None:
    """What the standard's own checker finds wrong with a node."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        return str(error).splitlines()[0].strip().rstrip(".") if proto.domain in _STANDARD_DOMAINS else None
    return None
