"""The MXNet importer. It needs no MXNet."""

from tilewright.frontends.mxnet.importer import import_checkpoint, import_symbol

__all__ = ["import_checkpoint", "import_symbol"]
