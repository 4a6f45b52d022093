"""What an ONNX model declares of itself: its opsets and its inputs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import cast

import onnx

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared, make_inputs
from tilewright.frontends.onnx.node import declared_type
from tilewright.graph import Value
from tilewright.graph.statements import Opaque

_FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed among the inputs."""


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """By domain, with "" for the standard's. Of a domain that is imported twice, the highest version counts."""
    ascending = sorted(imports, key=lambda entry: entry.version)
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in ascending}


def standard_opset(model: onnx.ModelProto) -> int | None:
    for entry in (x for owner in (model, *model.functions) for x in owner.opset_import):
        if not 0 <= entry.version < 2**31:
            raise Error(f"the model is damaged: it asks for opset {entry.version}")
    return opset_versions(model.opset_import).get("")


def defaults(model: onnx.ModelProto) -> dict[str, int]:
    """The rank of each initializer that is only the default of an input."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    listed = {x.name for x in model.graph.input}
    return {tensor.name: len(tensor.dims) for tensor in model.graph.initializer if tensor.name in listed}


def fed_inputs(model: onnx.ModelProto, named: Container[str] | None = None) -> list[onnx.ValueInfoProto]:
    """The inputs that a run is given. One that has a default is a constant, unless it is `named`."""
    overridden = {name for name in defaults(model) if named is not None and name in named}
    constants = {tensor.name for tensor in model.graph.initializer} - overridden
    return [x for x in model.graph.input if x.name not in constants]


def declares_zeros(model: onnx.ModelProto) -> bool:
    sizes = (size for x in model.graph.input for size in x.type.tensor_type.shape.dim)
    return any(size.HasField("dim_value") and size.dim_value == 0 for size in sizes)


def model_inputs(model: onnx.ModelProto, shapes: Mapping[str, Declared] | None, *, zeros_are_open: bool) -> list[Value]:
    """Some exporters declare a size that they leave open as 0."""
    declared = fed_inputs(model, shapes if isinstance(shapes, Mapping) else None)
    types = {x.name: declared_type(x.type, f"input {x.name!r}") for x in declared}
    containers = {name: kind for name, kind in types.items() if kind.sequence or kind.optional}
    if containers and isinstance(shapes, Mapping):
        for name in containers.keys() & shapes.keys():
            own = cast("Declared | None", types[name].shape)
            (element,) = make_inputs({name: (types[name].dtype, own)}, {name: shapes[name]})
            shape = tuple(size if isinstance(size, int) else None for size in element.shape)
            containers[name] = replace(types[name], shape=shape)
        shapes = {name: shape for name, shape in shapes.items() if name not in containers}
    tensors = {
        x.name: (types[x.name].dtype, _shape(x.type.tensor_type, zeros_are_open))
        for x in declared
        if x.name not in containers
    }
    made = {x.name: x for x in make_inputs(tensors, shapes)}
    return [Opaque(containers[name], name=name) if name in containers else made[name] for name in types]


def _shape(tensor: onnx.TypeProto.Tensor, zeros_are_open: bool) -> Declared | None:
    if not tensor.HasField("shape"):
        return None
    shape = [size.dim_value if size.HasField("dim_value") else size.dim_param or None for size in tensor.shape.dim]
    return [None if size == 0 and zeros_are_open else size for size in shape]
