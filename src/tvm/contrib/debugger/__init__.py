"""The graph executor that times each node."""

from tvm._modules import alias
from tvm.contrib.debugger import debug_executor

alias(debug_executor, f"{__name__}.debug_runtime")
