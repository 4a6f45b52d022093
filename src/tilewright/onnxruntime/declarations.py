"""What a model says of itself, as ONNX Runtime tells it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from tilewright.dtype import as_dtype
from tilewright.signature import TensorSpec

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


def tensor_type_name(element: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return tensor_type_name(kind.tensor_type.elem_type)


def _size(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None


def node_arg(value: onnx.ValueInfoProto, compiled: TensorSpec | None = None) -> NodeArg:
    """A size that the compiler has found to be a number overrules a name."""
    tensor = (value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type).tensor_type
    name, shape = _type_name(value.type), list(map(_size, tensor.shape.dim))
    if compiled is None or compiled.sequence or compiled.shape == ("...",):
        return NodeArg(value.name, name, shape)
    if not value.type.WhichOneof("value"):
        name = tensor_type_name(onnx.helper.np_dtype_to_tensor_dtype(as_dtype(compiled.dtype).numpy))
    if len(shape) != len(compiled.shape):
        shape = [None] * len(compiled.shape)
    for axis, size in enumerate(compiled.shape):
        if isinstance(size, int) or (shape[axis] is None and size.isidentifier()):
            shape[axis] = size
    return NodeArg(value.name, name, shape)
