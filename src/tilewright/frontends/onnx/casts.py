"""Converters that change a tensor's element type."""

from __future__ import annotations

from tilewright import ops
from tilewright.frontends.onnx.node import OnnxNode, converts
from tilewright.frontends.onnx.reader import element_type
from tilewright.graph import Value


@converts("Cast", "CastLike")
def _cast(node: OnnxNode, x: Value, like: Value | None = None) -> Value:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats
    return ops.cast(x, dtype=like.dtype if like else element_type(node.attr("to"), "its result"))
