"""Devices, arrays, modules and the function registry."""

from tilewright.dtype import as_dtype as DataType
from tvm._modules import missing_attribute
from tvm.runtime import container, devices, module, ndarray
from tvm.runtime.container import ShapeTuple, String
from tvm.runtime.devices import *
from tvm.runtime.devices import enabled
from tvm.runtime.module import Module, load, load_module, system_lib
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import (
    load_param_dict,
    load_param_dict_from_file,
    save_param_dict,
    save_param_dict_to_file,
)
from tvm.runtime.registry import PackedFunc, convert
from tvm.tir.op import const

context, TVMContext = devices.device, devices.Device

__getattr__ = missing_attribute(__name__)
