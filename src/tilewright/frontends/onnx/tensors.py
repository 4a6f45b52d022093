"""Every tensor that an ONNX model holds, wherever it is."""

from __future__ import annotations

from collections.abc import Iterable

import onnx


def all_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """In an order that depends on the model alone."""
    tensors: list[onnx.TensorProto] = []
    graphs = [model.graph]

    def visit(attributes: Iterable[onnx.AttributeProto]) -> None:
        for attribute in attributes:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.HasField("g"):
                graphs.append(attribute.g)

    for function in model.functions:
        visit(function.attribute_proto)
        visit(attribute for node in function.node for attribute in node.attribute)
    for graph in graphs:
        tensors += graph.initializer
        visit(attribute for node in graph.node for attribute in node.attribute)
    return tensors


def data_locations(model: onnx.ModelProto) -> list[str]:
    """The names of its files of external data."""
    external = (tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL)
    names = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    return sorted(name for name in names if isinstance(name, str))  # protobuf gives bytes for what is not UTF-8
