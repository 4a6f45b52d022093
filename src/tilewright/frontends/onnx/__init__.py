"""The ONNX importer."""

from tilewright.frontends.onnx import attention, microsoft, microsoft_attention, pooling, random, recurrent, signal  # noqa: F401  (they fill CONVERTERS)
from tilewright.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx"]
