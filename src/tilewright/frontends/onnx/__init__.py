"""The ONNX importer."""

from tilewright.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx"]
