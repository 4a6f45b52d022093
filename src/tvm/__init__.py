"""The classic API of Apache TVM, 0.6 to 0.19 in any mix, on top of Tilewright. See docs/classic-tvm.md."""

import sys as _sys
from types import ModuleType as _ModuleType

from tvm import _config, _modules, driver, error, ir, runtime, target, te, tir, transform
from tvm.driver import build, lower
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.runtime import DataType, TVMContext, context, convert
from tvm.runtime.devices import *
from tvm.runtime.registry import PackedFunc as Function
from tvm.runtime.registry import get_global_func, list_global_func_names, register_func
from tvm.te import *
from tvm.tir import decl_buffer, trace

__version__ = "0.19.0"
"""The last release whose programs run here."""


float32, int32, handle = "float32", "int32", "handle"


def build_config(**options: object) -> transform.PassContext:
    """The options of 0.6 for lowering, which later became those of a `PassContext`."""
    return transform.PassContext(config=_config.from_early_options(options))


_api_internal = _ModuleType("tvm._api_internal")
vars(_api_internal)["_context_test"] = lambda *args: _sys.modules[__name__].testing.device_test(*args)

_modules.alias(_api_internal, "tvm._api_internal")
_ffi = _ModuleType("tvm._ffi")
vars(_ffi).update(register_func=register_func, get_global_func=get_global_func)
_modules.alias(_ffi, "tvm._ffi")
_modules.alias(error, "tvm._ffi.base")
_modules.alias(runtime, "tvm._ffi.runtime_ctypes")
_modules.alias(runtime.container, "tvm.container", "tvm.ir.container")
_modules.alias(runtime.ndarray, "tvm.nd", "tvm.ndarray")
_modules.alias(runtime.module, "tvm.module")
_modules.alias(driver, "tvm.build_module")
_modules.alias(tir.expr, "tvm.expr", "tvm.make")
_modules.alias(tir.op, "tvm.intrin")
_modules.alias(tir.ir_builder, "tvm.ir_builder")
_modules.alias(te.schedule, "tvm.schedule")
_modules.alias(te.tensor, "tvm.tensor")
_modules.alias(transform, "tvm.ir.transform")
_modules.alias(target, "tvm.codegen")
_modules.spread("tvm.driver", "build_module")
_modules.spread("tvm.ir", "base expr module op")
_modules.spread("tvm.target", "codegen target")
__getattr__ = _modules.missing_attribute(__name__)
