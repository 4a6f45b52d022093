"""The OneFlow importer. It reads a compiled graph's text, and needs no OneFlow itself."""

from tilewright.frontends.oneflow.importer import import_oneflow

__all__ = ["import_oneflow"]
