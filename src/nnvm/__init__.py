"""NNVM, the graph builder of TVM up to 0.6, on top of Tilewright. See docs/graph-executor.md."""

from nnvm import graph, symbol
from tvm._modules import alias, missing_attribute
from tvm.error import TVMError as NNVMError

alias(symbol, "nnvm.sym")
__getattr__ = missing_attribute(__name__)
