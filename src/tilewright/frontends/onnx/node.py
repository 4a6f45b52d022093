"""An ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.reader import ModelFile
from tilewright.graph import Node, Value
from tilewright.graph.constants import elements
from tilewright.graph.dependence import everything
from tilewright.graph.measuring import integers
from tilewright.graph.statements import Opaque, Type
from tilewright.ir import Dim, Expr

_REQUIRED: Any = object()

Converter = Callable[..., Any]
"""Takes the node and then its inputs, with None for one that is left out. Gives a value, or a sequence of them."""

Subgraph = Callable[..., list[Value]]
"""From its inputs to its outputs. Each call adds its nodes anew."""

CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class NeedsValues(Error):
    """The model could be compiled if these of its `inputs` were constants."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


class OnnxNode:
    """An attribute that its converter never asks for is refused, so that none is ignored by accident.

    `outer` are the values that its subgraphs take from around it.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        opset: int,
        file: ModelFile,
        read_graph: Callable[[onnx.GraphProto], Subgraph],
        outer: Sequence[Value],
    ) -> None:
        self.op_type, self.opset, self.output_count, self._file = proto.op_type, opset, len(proto.output), file
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread, self._read_graph, self.outer = set(self._attributes), read_graph, outer

    def graph(self, name: str) -> Subgraph:
        return self._read_graph(self.attr(name))

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """Text comes as str, a list as a tuple, and a tensor as a constant."""
        self.unread.discard(name)
        if name not in self._attributes:
            if default is _REQUIRED:
                raise Error(f"the attribute {name!r} is missing")
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto):
            return self._file.constant(value)
        return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value

    def ignore(self, *names: str) -> None:
        """For attributes that don't change the result of inference."""
        self.unread.difference_update(names)

    def integers(self, name: str, value: Value | None, default: Any = None) -> Any:
        """Numbers that older opsets give as an attribute, and newer ones as an input."""
        if value is None:
            return self.attr(name, default)
        return tuple(map(int, known_values(value, name)))


def inputs_behind(values: Sequence[Value]) -> list[str]:
    """The names of the model's input tensors from whose elements the values come."""
    used = [
        *values,
        *(x for item in everything(values) for x in (item.operands if isinstance(item, Node) else item.inputs)),
    ]
    return list(
        dict.fromkeys(x.name for x in used if x.name and not (x.is_constant or x.node or isinstance(x, Opaque)))
    )


def known_values(value: Value, what: str) -> list[Any]:
    """The elements of a tensor that decides what the model computes, so that they must be known now."""
    found = elements(value)
    if found is not None and not any(isinstance(number, Expr) for number in found):
        return found
    if inputs := inputs_behind([value]):
        listed = ", ".join(map(repr, inputs))
        raise NeedsValues(f"its {what} must be constant, but come from the values of the input {listed}", inputs)
    raise Error(f"its {what} must be constant, but are known only when the model runs; try fixing the inputs' shapes")


def known_sizes(value: Value, what: str) -> tuple[Dim, ...]:
    """The elements of a short tensor of integers. Those that come from data are read when the model runs."""
    try:
        return integers(value)
    except Error as error:
        raise Error(f"its input '{what}' can't be used: {error}") from None


def declared_type(proto: onnx.TypeProto, owner: str) -> Type:
    """Any size that is not a number is left open."""
    optional = proto.HasField("optional_type")
    proto = proto.optional_type.elem_type if optional else proto
    sequence = proto.HasField("sequence_type")
    proto = proto.sequence_type.elem_type if sequence else proto
    if not proto.HasField("tensor_type"):
        raise Error(f"{owner} must be a tensor, a sequence of tensors, or an optional one of those")
    tensor = proto.tensor_type
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None for size in tensor.shape.dim
    )
    return Type(element_type(tensor.elem_type, owner), shape if tensor.HasField("shape") else None, sequence, optional)
