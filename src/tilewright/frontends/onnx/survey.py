"""Describes an ONNX model, whether or not it can be imported."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping

import onnx

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.importer import import_onnx, used_operators
from tilewright.frontends.onnx.reader import read_model
from tilewright.frontends.onnx.signature import fed_inputs, standard_opset
from tilewright.frontends.survey import Described, Survey, inferred


def survey(path: str | os.PathLike[str], shapes: Mapping[str, Declared] | None = None) -> Survey:
    file = read_model(path)
    graph, inputs = file.model.graph, list(map(_declared, fed_inputs(file.model, shapes)))
    outputs, used = list(map(_declared, graph.output)), used_operators(file)
    unsupported: dict[str, list[str]] = {}
    for operator, name, supported in used:
        if not supported:
            unsupported.setdefault(operator, []).append(name)
    problem = None
    try:
        if not unsupported:
            imported = import_onnx(path, shapes)
            inputs, outputs = (
                list(map(inferred, inputs, imported.inputs)),
                list(map(inferred, outputs, imported.outputs)),
            )
    except Error as error:
        problem = str(error)
    operators = Counter(operator for operator, _, _ in used)
    return Survey(standard_opset(file.model), inputs, outputs, operators, unsupported, problem)


def _declared(value: onnx.ValueInfoProto) -> Described:
    kind, words = value.type, ""
    while (case := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind, words = (
            getattr(kind, case).elem_type,
            words + ("optional " if case == "optional_type" else "sequence of "),
        )
    if case != "tensor_type":
        return str(value.name), words + (case or "unknown").removesuffix("_type"), ["..."]
    tensor = kind.tensor_type
    try:
        dtype = str(element_type(tensor.elem_type, ""))
    except Error:
        known = tensor.elem_type in onnx.TensorProto.DataType.values()
        dtype = onnx.TensorProto.DataType.Name(tensor.elem_type).lower() if known else "unknown"
    shape = [size.dim_value if size.HasField("dim_value") else size.dim_param or "?" for size in tensor.shape.dim]
    return str(value.name), words + dtype, shape if tensor.HasField("shape") else ["..."]
