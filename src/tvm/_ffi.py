"""The names that programs import from TVM's bridge to C++, of which there is none here."""

import numpy as np

from tvm.error import TVMError, register_error
from tvm.runtime import DataType, DataTypeCode, Device, Object, PackedFunc, TVMContext
from tvm.runtime.registry import get_global_func, list_global_func_names, register_func, remove_global_func

__all__ = ["DataType", "DataTypeCode", "Device", "Object", "PackedFunc", "TVMContext", "TVMError", "get_global_func"]
__all__ += ["list_global_func_names", "register_error", "register_func", "remove_global_func"]

string_types = (str,)
integer_types = (int, np.int32)
numeric_types = (*integer_types, float, np.float16, np.float32)
TVMType = DataType
py_str = bytes.decode
