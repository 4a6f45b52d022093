"""The classic API of Apache TVM, 0.6 to 0.19 in any mix, on top of Tilewright. See docs/classic-tvm.md."""

from tvm import _modules  # First, since it imports the rest.

# isort: split
from tvm import _config, driver, error, instrument, ir, runtime, target, te, tir, transform
from tvm.driver import build, lower
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.runtime import DataType, DataTypeCode, Object, TVMContext, context, convert
from tvm.runtime import ndarray as nd
from tvm.runtime.devices import *
from tvm.runtime.registry import PackedFunc as Function
from tvm.runtime.registry import get_global_func, list_global_func_names, register_func
from tvm.te import *
from tvm.tir import decl_buffer, trace
from tvm.tir.intrinsic_rules import register_intrin_rule

__version__ = "0.19.0"
"""The last release whose programs run here."""


float32, int32, handle = "float32", "int32", "handle"


def build_config(**options: object) -> transform.PassContext:
    """The options of 0.6 for lowering, which later became those of a `PassContext`."""
    return transform.PassContext(config=_config.from_early_options(options))


__getattr__ = _modules.missing_attribute(__name__)
