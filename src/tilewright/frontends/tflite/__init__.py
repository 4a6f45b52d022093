"""The TFLite importer."""

from tilewright.frontends.tflite.importer import import_file, import_tflite
from tilewright.frontends.tflite.reader import read_model

__all__ = ["import_file", "import_tflite", "read_model"]
