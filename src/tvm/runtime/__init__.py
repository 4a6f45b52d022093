"""Devices, arrays, modules and the function registry."""

from tvm._views import Object
from tvm.runtime import container, devices, module, ndarray
from tvm.runtime.container import ShapeTuple, String
from tvm.runtime.data_type import DataType, DataTypeCode
from tvm.runtime.devices import *
from tvm.runtime.devices import enabled
from tvm.runtime.module import Module, load, load_module, num_threads, system_lib
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import (
    load_param_dict,
    load_param_dict_from_file,
    save_param_dict,
    save_param_dict_to_file,
)
from tvm.runtime.profiling import Report
from tvm.runtime.registry import ObjectGeneric, ObjectTypes, PackedFunc, convert, convert_to_object
from tvm.tir.op import const

context, TVMContext = devices.device, devices.Device
