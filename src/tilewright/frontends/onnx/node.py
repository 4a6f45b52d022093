"""An ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.reader import ModelFile
from tilewright.graph import Value
from tilewright.graph.constants import elements
from tilewright.ir import Dim, as_dim

_REQUIRED: Any = object()

Converter = Callable[..., Any]
"""Takes the node and then its inputs, with None for one that is left out. Gives a value, or a sequence of them."""

CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class OnnxNode:
    """An attribute that its converter never asks for is refused, so that none is ignored by accident."""

    def __init__(self, proto: onnx.NodeProto, opset: int, file: ModelFile) -> None:
        self.op_type, self.opset, self.output_count, self._file = proto.op_type, opset, len(proto.output), file
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self._attributes)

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
        found = known_sizes(value, name)
        if not all(isinstance(number, int) for number in found):
            raise Error(f"its {name} must be constant, but depend on the inputs' shapes")
        return found


def known_sizes(value: Value, what: str) -> tuple[Dim, ...]:
    """The elements of an integer tensor that doesn't depend on the inputs' values."""
    found = elements(value) if value.dtype.is_integer else None
    if found is None:
        raise Error(f"its input '{what}' must be integers known from constants and shapes, not from the inputs' values")
    return tuple(map(as_dim, found))
