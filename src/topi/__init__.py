"""`tvm.topi`, under the name that it had up to TVM 0.6."""

import sys

import tvm.topi

sys.modules.update(
    {name[4:]: module for name, module in list(sys.modules.items()) if name.startswith(tvm.topi.__name__)}
)
