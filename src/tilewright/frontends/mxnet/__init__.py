"""The MXNet importer. It needs no MXNet."""

from tilewright.frontends.formats import is_checkpoint
from tilewright.frontends.mxnet.importer import import_checkpoint, import_symbol

__all__ = ["import_checkpoint", "import_symbol", "is_checkpoint"]
