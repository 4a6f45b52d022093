"""Tensor expressions and schedules."""

from tvm.te.autodiff import gradient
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
from tvm.te.schedule import AXIS_SEPARATOR, Schedule, SpecializedCondition, Stage, create_schedule
from tvm.te.tensor import ComputeOp, ExternOp, PlaceholderOp, ScanOp, Tensor, TensorComputeOp, TensorSlice
from tvm.tir import op as _op
from tvm.tir.op import *
from tvm.tir.tracing import trace

__all__ = [
    *("ComputeOp", "ExternOp", "PlaceholderOp", "ScanOp", "Schedule", "Stage", "Tensor", "TensorSlice", "compute"),
    *("create_schedule", "decl_tensor_intrin", "extern", "placeholder", "reduce_axis", "scan", "size_var"),
    *("gradient", "tag_scope", "thread_axis", "var"),
]
__all__ += _op.__all__
