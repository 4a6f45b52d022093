"""Walks a TFLite model, and builds our graph."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.converters import Converters, refuse_unsupported
from tilewright.frontends.inputs import Declared, make_inputs
from tilewright.frontends.tflite import detection, quantised, recurrent  # noqa: F401  (they fill the tables)
from tilewright.frontends.tflite.codes import Coding, Quantised
from tilewright.frontends.tflite.reader import ModelFile, Operator, Subgraph, read_model
from tilewright.frontends.tflite.table import MOVING, QUANTISED, REAL
from tilewright.frontends.tflite.tensors import Tensor
from tilewright.graph import Graph, Value, constant, flow
from tilewright.graph.dependence import name_items
from tilewright.graph.state import OwnState
from tilewright.options import parse_shapes

_SUBGRAPH_OPTIONS = {
    "CALL_ONCE": ["init_subgraph"],
    "IF": ["then_subgraph", "else_subgraph"],
    "STABLEHLO_COMPOSITE": ["decomposition_subgraph"],
    "WHILE": ["cond_subgraph", "body_subgraph"],
}
_ON_VARIABLES = ("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE")
_WITH_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_RAW_PRODUCT = ["int8", "int8", "int32"]
"""The types for which LiteRT multiplies the codes themselves, whatever their scales and zero points."""
_DEEPEST_NESTING = 20
_MOST_NODES = 1_000_000
_MOST_ITERATIONS_WRITTEN_OUT = 1024


def import_tflite(
    source: str | os.PathLike[str] | bytes, shapes: Mapping[str, Declared] | None = None, *, plain: bool = False
) -> Graph:
    return import_file(read_model(source), shapes, plain=plain)


def import_file(file: ModelFile, shapes: Mapping[str, Declared] | None = None, *, plain: bool = False) -> Graph:
    """In a `plain` graph, an LSTM starts from zeros at each run, and loops of a known length are written out."""
    main = file.subgraphs[0]
    refuse_unsupported((each.kind, each.name) for each in used_operators(file) if not is_supported(each))
    if not main.outputs:
        raise Error("the model has no outputs")
    inputs, importer = model_inputs(main, shapes), _Importer(file, plain)
    with np.errstate(all="ignore"):
        outputs = list(zip((y.name for y in main.outputs), importer.run(main, inputs), strict=True))
    for state, variable in importer.state.items():
        outputs.append((state.output_name, importer.variables[variable]))
    return Graph([*inputs, *importer.state], outputs)


def is_supported(operator: Operator) -> bool:
    return any(operator.kind in table for table in (REAL, MOVING, _SUBGRAPH_OPTIONS, _ON_VARIABLES))


def used_operators(file: ModelFile) -> list[Operator]:
    """Those of the first subgraph, and of all that it calls."""
    graphs, seen = [file.subgraphs[0]], {id(file.subgraphs[0])}
    for graph in graphs:
        for called in (called for operator in graph.operators for called in _called(file, operator)):
            if id(called) not in seen:
                seen.add(id(called))
                graphs.append(called)
    return [operator for graph in graphs for operator in graph.operators]


def _called(file: ModelFile, operator: Operator) -> list[Subgraph]:
    found = []
    for option in _SUBGRAPH_OPTIONS.get(operator.kind, ()):
        number = operator.options.get(option, 0)
        if not (isinstance(number, int) and 0 < number < len(file.subgraphs)):
            raise Error(f"node {operator.name!r} ({operator.kind}) calls subgraph {number!r}, which it can't")
        found.append(file.subgraphs[number])
    return found


def model_inputs(graph: Subgraph, shapes: Mapping[str, Declared] | None) -> list[Value]:
    """As with LiteRT's `resize_tensor_input`, `shapes` may also change a size that the file fixes."""
    given, declared = dict(parse_shapes(shapes)), {}
    for x in graph.inputs:
        x.require_possible_shape()
        if x.name in declared:
            raise Error(f"the model has several inputs named {x.name!r}")
        wanted = given.get(x.name, ())
        is_changed = [axis < len(wanted) and wanted[axis] is not None for axis in range(len(x.shape))]
        sizes = [None if size < 0 or changed else size for size, changed in zip(x.signature, is_changed, strict=True)]
        declared[x.name] = x.dtype, sizes
    return make_inputs(declared, shapes)


def _is_quantised(tensor: Tensor | None, most_bits: int = 16) -> bool:
    return bool(tensor and tensor.quantisation and tensor.dtype.is_integer and tensor.dtype.bits <= most_bits)


class _Importer:
    def __init__(self, file: ModelFile, plain: bool) -> None:
        self._file, self._plain, self._depth, self._converted = file, plain, 0, 0
        self._constant = functools.cache(Tensor.constant)
        self._handles: dict[Tensor, str] = {}
        self._is_starting = False
        self.variables: dict[str | Tensor, Value] = {}
        """What each holds now. Resource variables go by their names."""
        self.state: dict[OwnState, str | Tensor] = {}
        """What those that change held when the run began."""

    def run(self, graph: Subgraph, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise Error(f"its subgraph takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
        if self._depth > _DEEPEST_NESTING:
            raise Error(f"subgraphs are nested more than {_DEEPEST_NESTING} deep")
        self._depth += 1
        scope = dict(zip(graph.inputs, inputs, strict=True))
        for operator in graph.operators:
            self._converted += 1
            if self._converted > _MOST_NODES:
                raise Error(f"the model has more than the limit of {_MOST_NODES:,} nodes")
            if operator.kind in _ON_VARIABLES:
                self._access(operator, scope)
                continue
            results = self._convert(operator, [self._value(x, scope) if x else None for x in operator.inputs])
            name_items(results, operator.name, operator.kind)
            scope.update(zip(operator.outputs, results, strict=False))
        self._depth -= 1
        return [self._value(y, scope) for y in graph.outputs]

    def _value(self, tensor: Tensor, scope: Mapping[Tensor, Value]) -> Value:
        if tensor in scope:
            return scope[tensor]
        if tensor.span and not tensor.is_variable:
            return self._constant(tensor)
        tensor.require_possible_shape()
        zeros = ops.broadcast_to(constant(0, tensor.dtype), shape=tensor.shape)
        if tensor.is_variable and tensor not in self.variables:
            self._require_outermost(tensor.name)
            self.variables[tensor] = zeros if self._plain else self._as_state(tensor, tensor.name, zeros)
        if tensor.is_variable:
            return self.variables[tensor]
        if math.prod(tensor.shape):
            raise Error(f"nothing computes the tensor {tensor.name!r}")
        return zeros

    def _as_state(self, variable: str | Tensor, name: str, initial: Value) -> OwnState:
        taken = {x.name for x in self.state} | {x.name for x in self._file.subgraphs[0].inputs}
        state = OwnState(f"{name} {len(self.state)}" if name in taken else name, initial.shape, initial)
        self.state[state] = variable
        return state

    def _require_outermost(self, name: str) -> None:
        if self._depth > 1 + self._is_starting:
            raise Error(f"the variable {name!r} is used in a branch or a loop, which is not supported")

    def _access(self, operator: Operator, scope: dict[Tensor, Value]) -> None:
        """Names, reads or assigns a resource variable."""
        self._require_outermost(operator.name)
        match operator.kind, operator.inputs, operator.outputs:
            case "VAR_HANDLE", [], [handle]:
                self._handles[handle] = _variable_name(operator)
            case "READ_VARIABLE", [Tensor() as handle], [result] if self._handles.get(handle, "") in self.variables:
                scope[result] = self.variables[self._handles[handle]]
            case "ASSIGN_VARIABLE", [Tensor() as handle, Tensor() as source], [] if handle in self._handles:
                self.variables[self._handles[handle]] = self._value(source, scope)
            case _:
                raise Error(f"node {operator.name!r} ({operator.kind}) uses a variable that has no first value")

    def _start(self, graph: Subgraph) -> None:
        """Gives resource variables their first values. Those that the model goes on to assign are state."""
        self._require_outermost("CALL_ONCE")
        self._is_starting = True
        self.run(graph, [])
        self._is_starting = False
        operators = self._file.subgraphs[0].operators
        assigned = {x for each in operators if each.kind == "ASSIGN_VARIABLE" for x in each.inputs[:1]}
        names = [_variable_name(each) for each in operators if assigned.intersection(each.outputs)]
        for name in (name for name in dict.fromkeys(names) if name in self.variables):
            if self._plain or not self.variables[name].is_constant:
                raise Error(f"the model keeps its variable {name!r} from run to run; use tilewright.compile")
            self.variables[name] = self._as_state(name, name, self.variables[name])

    def _convert(self, operator: Operator, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if operator.kind in _SUBGRAPH_OPTIONS:
            results = self._call(operator.kind, _called(self._file, operator), [x for x in inputs if x])
        else:
            results = _apply(operator, inputs)
        if operator.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            results, last = results[:1], results[1:]
            for position, value in zip(recurrent.STATE_POSITIONS, last, strict=True):
                variable = operator.inputs[position]
                if variable is None or not variable.is_variable or variable.dtype is not value.dtype:
                    raise Error(f"node {operator.name!r} ({operator.kind}): its state must be float variables")
                self.variables[variable] = value
        found, declared = ([str(y.dtype) for y in each] for each in (results, operator.outputs))
        if found != declared:
            raise Error(f"node {operator.name!r} ({operator.kind}): it gives {found}, but the file says {declared}")
        return results

    def _call(self, kind: str, graphs: Sequence[Subgraph], inputs: Sequence[Value]) -> Sequence[Value]:
        if kind == "CALL_ONCE":
            self._start(graphs[0])
            return []
        if kind == "WHILE":
            return self._while(graphs[0], graphs[1], inputs)
        if kind == "IF" and inputs:
            then, otherwise = (functools.partial(self.run, graph, inputs[1:]) for graph in graphs)
            return flow.branch(inputs[0], then, otherwise, inputs[1:])
        return self.run(graphs[0], inputs)

    def _while(self, condition: Subgraph, body: Subgraph, first: Sequence[Value]) -> Sequence[Value]:
        if len(condition.outputs) != 1 or len(body.outputs) != len(first):
            raise Error("a loop must have one condition, and its body must give as many values as it takes")
        state = first
        for _ in range(_MOST_ITERATIONS_WRITTEN_OUT if self._plain else 0):
            goes_on = flow.known_scalar(self.run(condition, state)[0])
            if goes_on is None:
                break
            if not goes_on:
                return state
            state = self.run(body, state)
        # What the body only hands on stays outside, so that weights are still constants.
        carried = [n for n, (x, y) in enumerate(zip(body.inputs, body.outputs, strict=False)) if x is not y]

        def whole(values: Sequence[Value]) -> list[Value]:
            changed = dict(zip(carried, values, strict=True))
            return [changed.get(n, x) for n, x in enumerate(first)]

        def iteration(_: Value, held: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            results = self.run(body, whole(held))
            return self.run(condition, results)[0], [results[n] for n in carried]

        (start,), captured = self.run(condition, first), [x for x in first if not x.is_constant]
        return whole(flow.loop(iteration, [first[n] for n in carried], None, start, captured))


def _variable_name(operator: Operator) -> str:
    return "/".join(str(operator.options[key]) for key in ("container", "shared_name") if operator.options.get(key))


def _apply(operator: Operator, inputs: Sequence[Value | None]) -> list[Value]:
    kind, pairs = operator.kind, list(zip(inputs, operator.inputs, strict=True))

    def by(table: Converters, operands: Sequence[Value | Quantised | None]) -> list[Value]:
        return table.convert(
            kind, operator.name, operands, {**operator.options, "kind": kind, "results": operator.outputs}
        )

    if kind == "BATCH_MATMUL" and [x and x.type for x in (*operator.inputs, *operator.outputs)] == _RAW_PRODUCT:
        return by(REAL, [x and ops.cast(x, dtype="int32") for x in inputs])
    # The other operands of an 8-bit operator are its bias, sizes and axes.
    data = [x for x in (*operator.inputs, *operator.outputs[:1]) if x and x.type != "int32"]
    is_in_integers = all(_is_quantised(x, 8) for x in data)
    if kind == "QUANTIZE":
        data = [x for x in (*operator.inputs, *operator.outputs[:1]) if x]
        is_in_integers = all(_is_quantised(x, 32) for x in data)
    if kind in QUANTISED and operator.outputs and data and is_in_integers:
        return by(QUANTISED, [Quantised(x, tensor) if x and tensor in data else x for x, tensor in pairs])
    if kind in MOVING and (kind == "CAST" or not any(y.dtype.is_float for y in operator.outputs)):
        return by(MOVING, inputs)
    most_bits = 64 if kind in _WITH_BIAS else 16
    real = [
        Quantised(x, tensor).real() if x and tensor and _is_quantised(tensor, most_bits) else x for x, tensor in pairs
    ]
    results = by(MOVING if kind in MOVING else REAL, real)
    for n, tensor in enumerate(operator.outputs[: len(results)]):
        if results[n].dtype.is_float and _is_quantised(tensor):
            results[n] = Coding.of(tensor).quantised(results[n])
    return results
