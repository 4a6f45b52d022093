"""Tensor expressions and schedules."""

from tvm._modules import missing_attribute
from tvm.te.operation import (
    compute,
    decl_tensor_intrin,
    extern,
    placeholder,
    reduce_axis,
    scan,
    size_var,
    tag_scope,
    thread_axis,
    var,
)
from tvm.te.schedule import Schedule, Stage, create_schedule
from tvm.te.tensor import ComputeOp, ExternOp, PlaceholderOp, ScanOp, Tensor, TensorSlice
from tvm.tir import op as _op
from tvm.tir.op import *

__all__ = [
    *("ComputeOp", "ExternOp", "PlaceholderOp", "ScanOp", "Schedule", "Stage", "Tensor", "TensorSlice", "compute"),
    *("create_schedule", "decl_tensor_intrin", "extern", "placeholder", "reduce_axis", "scan", "size_var"),
    *("tag_scope", "thread_axis", "var"),
]
__all__ += _op.__all__
__getattr__ = missing_attribute(__name__)
